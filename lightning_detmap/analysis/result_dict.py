"""An epoch's records -> the two forms of result: torchmetrics' dict, and `Report`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_detmap.analysis import images as errors
from lightning_detmap.analysis.curves import precision_on_grid
from lightning_detmap.analysis.extended import extended_summary
from lightning_detmap.analysis.matches import Evaluation
from lightning_detmap.analysis.thresholds import Sweep, protocol_rates
from lightning_detmap.inputs.class_names import display_names
from lightning_detmap.ops.indexing import nonzero
from lightning_detmap.ops.threads import engine_mode
from lightning_detmap.report import (
    ConfidenceCurves,
    ConfusionMatrix,
    ImageErrors,
    OperatingPoint,
    Report,
)
from lightning_detmap.rules.protocols import COCO, CONFUSION_CONFIDENCE
from lightning_detmap.rules.scores import OPERATING_SCORES, defined_mean, fitness, score_sources
from lightning_detmap.rules.settings import Settings, View
from lightning_detmap.state.records import Records, in_dataset_order

_WORST_IMAGES = 20
_CONFIDENCE_POINTS = 201


class Results:
    def __init__(self, records: Records, settings: Settings, weights: Mapping[str, float]) -> None:
        self.settings, self.weights = settings, weights
        with engine_mode(records.device):
            self.records = in_dataset_order(records)
            self._refuse_bad_targets()
            self.bad_detections = int(self.records.images.bad_detections.sum())
            self._views = {
                view: Evaluation(self.records, settings, view) for view in settings.views
            }

    def tensors(self, class_metrics: bool) -> dict[str, Any]:
        """float32 tensors on the CPU, -1 for undefined."""
        result: dict[str, Any] = {}
        fitnesses = []
        for iou_type in self.settings.iou_types:
            headline = self._views[self.settings.headline(iou_type)]
            by_class = self._views[View(iou_type)]
            with engine_mode(self.records.device):
                weighed = not self.weights.keys().isdisjoint(OPERATING_SCORES)
                scores = headline.scores(headline.rates(headline.confidence) if weighed else None)
                extended = extended_summary(headline) if self.settings.extended_summary else {}
                ap, ar = self._per_class(by_class) if class_metrics else (math.nan, math.nan)
            fitnesses.append(fitness(scores, self.weights))
            figures = {name: scores[name] for name in score_sources(headline.rules)} | {
                "map_per_class": ap,
                f"mar_{headline.rules.cap or COCO.cap}_per_class": ar,
                "fitness": fitnesses[-1],
            }
            prefix = self.settings.prefix(iou_type)
            result |= {prefix + name: _result(value) for name, value in figures.items()}
            result |= {prefix + name: _own(value) for name, value in extended.items()}
        classes = by_class.ranking.classes.cpu().clone()
        result["fitness"] = _result(sum(fitnesses) / len(fitnesses))
        result["classes"] = classes.int() if torch.equal(classes.int().long(), classes) else classes
        return result

    def report(
        self, iou_type: str, class_names: Mapping[int, str], confidence: float | None = None
    ) -> Report:
        """A given `confidence` replaces the protocol's own operating point."""
        headline = self._views[self.settings.headline(iou_type)]
        by_class = self._views[View(iou_type)]
        rules, ranking = by_class.rules, by_class.ranking
        with engine_mode(self.records.device):
            rates = Evaluation.rates if confidence is None else Evaluation.filtered_rates
            confidence = headline.confidence if confidence is None else confidence
            scores = headline.scores(rates(headline, confidence))
            sweep, _ = by_class.swept
            grid = _confidence_grid(sweep.scores)
            best_confidence, best_f1 = map(_host, sweep.best_class_thresholds())
            spread = errors.target_spread(by_class)
            undefined = ranking.targets[0, :, None] == 0
            curves = precision_on_grid(by_class.curves, rules).masked_fill_(undefined, torch.nan)
            worst = errors.worst_images(headline, confidence, _WORST_IMAGES).tolist()
            return Report(
                protocol=rules.name,
                iou_type=iou_type,
                scores={"fitness": fitness(scores, self.weights)} | scores,
                classes=_host(ranking.classes),
                names=display_names(ranking.classes.tolist(), class_names),
                iou_thresholds=np.array(rules.iou_thresholds),
                ap=by_class.figures["ap"][0].T.copy(),
                ar=by_class.figures["recall"][0].T.copy(),
                recall_thresholds=np.array(rules.recall_thresholds),
                pr_curves=_host(curves.transpose(0, 1)),
                operating_index=rules.operating_index,
                operating_point=_point(confidence, *rates(by_class, confidence)),
                best_confidence=best_confidence,
                best_f1=best_f1,
                confidence_curves=ConfidenceCurves(
                    grid, *map(_host, protocol_rates(sweep, rules, grid))
                ),
                images=self.records.images.ids.shape[0],
                images_per_class=_host(spread.images),
                instances=_host(ranking.targets[0]),
                detections=_host(ranking.starts.diff()),
                beyond_cap=_host(spread.beyond_cap),
                uncapped=int(
                    (
                        spread if headline is by_class else errors.target_spread(headline)
                    ).uncapped.sum()
                ),
                bad_detections=self.bad_detections,
                confusion_matrix=self._confusion_matrix(by_class),
                worst_images=[ImageErrors(*row) for row in worst],
                _thresholding=_Thresholding(sweep.cpu()),
            )

    def _per_class(self, by_class: Evaluation) -> tuple[Any, Any]:
        ap, ar = (by_class.figures[name][0].mean(0) for name in ("ap", "recall"))
        return ap, ar if by_class.rules.caps else np.full_like(ar, np.nan)

    def _confusion_matrix(self, by_class: Evaluation) -> ConfusionMatrix | None:
        if not self.settings.confusion_matrix:
            return None
        cells = _host(errors.confusion_cells(by_class))
        return ConfusionMatrix(
            CONFUSION_CONFIDENCE, by_class.ranking.classes.shape[0] + 1, *cells.T
        )

    def _refuse_bad_targets(self) -> None:
        images = self.records.images
        if bad := nonzero(images.bad_targets > 0)[:1].tolist():
            first = bad[0]
            where = f"sample {int(images.ids[first])}" if images.has_id[first] else f"image {first}"
            raise ValueError(
                f"{int(images.bad_targets.sum())} target 'boxes' are inverted or not finite, the "
                f"first in {where}. They were read with box_format={self.settings.box_format!r}: "
                "convert them to that format, or mend the labels. `box_format` applies to "
                "predictions too, so change it only if both sides have the other format."
            )


class _Thresholding:
    """Compares in the scores' own type, as torch does: float32(0.7) is below 0.7."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep

    def at(self, confidence: float) -> OperatingPoint:
        with engine_mode(self._sweep.scores.device):
            rates = self._sweep.rates(self._sweep.scores.new_tensor([confidence]))
            return _point(confidence, *(_host(rate[:, 0]) for rate in rates))

    def counts(self, confidences: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with engine_mode(self._sweep.scores.device):
            kept, hits = self._sweep.counts(self._sweep.scores.new_tensor(confidences))
            return _host(hits), _host(kept - hits)


def _point(confidence: float, *per_class: np.ndarray) -> OperatingPoint:
    precision, recall, f1 = map(defined_mean, per_class)
    return OperatingPoint(confidence, precision, recall, f1, *per_class)


def _result(value: float | np.ndarray) -> Tensor:
    single = np.asarray(value, dtype=np.float32)
    return torch.from_numpy(np.where(np.isnan(single), np.float32(-1), single))


def _own(value: Any) -> Any:
    """The engine's tensors are inference tensors, which a user could not change in place."""
    return value.clone() if isinstance(value, Tensor) else value


def _host(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().numpy().copy()


def _confidence_grid(scores: Tensor) -> np.ndarray:
    """0 to 1, and wider for scores such as logits."""
    low, high = torch.cat([scores.nan_to_num(0, 0, 0), scores.new_tensor([0, 1])]).aminmax()
    return np.linspace(float(low), float(high), _CONFIDENCE_POINTS)
