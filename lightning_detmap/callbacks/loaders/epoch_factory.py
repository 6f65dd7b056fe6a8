"""Makes each `EvaluationEpoch`, from the callback's arguments that decide the scores."""

from collections.abc import Sequence
from dataclasses import replace

from pytorch_lightning import Trainer

from lightning_detmap.callbacks.loaders.batch_reader import BatchReader, Sources
from lightning_detmap.callbacks.loaders.epoch import EvaluationEpoch
from lightning_detmap.callbacks.loaders.evaluation import LoaderEvaluation
from lightning_detmap.callbacks.loaders.loop import EvaluationLoop
from lightning_detmap.callbacks.loaders.metric_input import InputLayout
from lightning_detmap.callbacks.logging.gallery import Gallery
from lightning_detmap.callbacks.logging.keys import LoaderKeys
from lightning_detmap.evaluator import Evaluator
from lightning_detmap.inputs.adapters.coco_writer import coco_entries
from lightning_detmap.inputs.fields import LABELS
from lightning_detmap.metric import MeanAP
from lightning_detmap.rules.scores import defined_scores


class EpochFactory:
    def __init__(
        self,
        metric: MeanAP | None,
        sources: Sources,
        prefix: str,
        confusion_matrix: bool,
        error_analysis: bool,
        save_predictions: bool,
    ) -> None:
        self._has_own_iou_types = metric is not None
        self.metric = metric = MeanAP() if metric is None else metric
        if not isinstance(metric, MeanAP):
            raise ValueError(f"Expected `metric` to be a MeanAP, but got {metric!r:.80}")
        if metric.fitness_weights.keys() - {*defined_scores(metric.settings.rules.values())}:
            raise ValueError(
                "The default fitness needs 0.5 among `iou_thresholds`: add it, or give the metric "
                "`fitness_weights={'map': 1}`"
            )
        rules = metric.settings.protocol
        if rules.class_cap and metric.settings.given.isdisjoint({"caps", "uncap_dense"}):
            rules = replace(rules, uncap_dense=True)
        self.settings = replace(
            metric.settings,
            protocol=rules,
            confusion_matrix=confusion_matrix,
            error_analysis=metric.settings.error_analysis in (None, True) and error_analysis,
            extended_summary=False,
        )
        if save_predictions:  # a geometry that COCO files can't hold says so before training
            empty: dict[str, list] = {
                field.key: [] for field in (LABELS, *self.settings.fields["preds"])
            }
            coco_entries(empty, "preds", self.settings)
        self._sources, self._prefix, self._save_predictions = sources, prefix, save_predictions

    def new_epoch(
        self, trainer: Trainer, loop: EvaluationLoop, galleries: Sequence[Gallery | None]
    ) -> EvaluationEpoch:
        stage = "test" if trainer.testing else "val"
        loaders = [
            LoaderEvaluation(
                LoaderKeys(self.settings, self._prefix, stage, index, loop.plan.names[index]),
                self._new_evaluator,
                tracker,
                galleries[index],
                self._save_predictions and trainer.state.fn != "fit",
            )
            for index, tracker in enumerate(loop.trackers)
        ]
        return EvaluationEpoch(
            trainer, loop, loaders, BatchReader(trainer, self._sources, len(loaders))
        )

    def _new_evaluator(self, layout: InputLayout | None) -> Evaluator:
        """Input that is read from the user's metric is read as that metric reads it."""
        settings = self.settings
        if layout:
            is_kept = self._has_own_iou_types and {*settings.iou_types} <= {*layout.iou_types}
            iou_types = settings.iou_types if is_kept else layout.iou_types
            settings = replace(
                settings, iou_types=iou_types, geometry_options=layout.geometry_options
            )
        return Evaluator(settings, self.metric.fitness_weights)
