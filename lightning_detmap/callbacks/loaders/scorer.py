"""The callback's arguments that decide the scores, and the objects that an epoch needs for them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pytorch_lightning import Trainer

from lightning_detmap.callbacks.loaders.epoch import EvaluationEpoch
from lightning_detmap.callbacks.loaders.evaluation import LoaderEvaluation
from lightning_detmap.callbacks.loaders.loop import EvaluationLoop
from lightning_detmap.callbacks.logging.keys import LoaderKeys
from lightning_detmap.evaluator import Evaluator
from lightning_detmap.metric import MeanAP
from lightning_detmap.rules.scores import defined_scores


class Scorer:
    def __init__(
        self, metric: MeanAP, extract: Callable[[Any, Any], Any] | None, confusion_matrix: bool
    ) -> None:
        if not isinstance(metric, MeanAP):
            raise ValueError(f"Expected `metric` to be a MeanAP, but got {metric!r:.80}")
        rules = metric.settings.protocol
        if metric.fitness_weights.keys() - {*defined_scores(metric.settings.rules.values())}:
            raise ValueError(
                "The default fitness needs 0.5 among `iou_thresholds`: add it, or give the metric "
                "`fitness_weights={'map': 1}`"
            )
        if rules.caps and metric.settings.given.isdisjoint({"caps", "uncap_dense"}):
            rules = replace(rules, uncap_dense=True)
        self.settings = replace(
            metric.settings,
            protocol=rules,
            confusion_matrix=confusion_matrix,
            extended_summary=False,
        )
        self._fitness_weights, self._extract = dict(metric.fitness_weights), extract

    def rule(self) -> dict[str, Any]:
        """What decides the scores, as plain data."""
        return self.settings.describe() | {
            "rec_thresholds": list(self.settings.protocol.recall_thresholds),
            "fitness_weights": self._fitness_weights,
        }

    def new_epoch(self, trainer: Trainer, loop: EvaluationLoop, drawn: bool) -> EvaluationEpoch:
        loaders = [
            LoaderEvaluation(
                LoaderKeys(self.settings, "test" if trainer.testing else "val", index),
                Evaluator(self.settings, self._fitness_weights),
                tracker,
                drawn,
            )
            for index, tracker in enumerate(loop.trackers)
        ]
        return EvaluationEpoch(trainer, loop, loaders, self._extract)
