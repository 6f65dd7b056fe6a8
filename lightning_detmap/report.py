"""`Report`: every analysis of one evaluation, as float64 arrays with NaN for undefined."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import is_dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch

from lightning_detmap.analysis import confusion, counts, label_mistakes, thresholds
from lightning_detmap.analysis import scores as scoring
from lightning_detmap.analysis.calibration import calibration
from lightning_detmap.analysis.error_types import error_breakdown
from lightning_detmap.analysis.influence import fitness_influence, standard_error
from lightning_detmap.analysis.matches import EpochMatches
from lightning_detmap.analysis.subsets import subset_matches
from lightning_detmap.analysis.worst_images import worst_images
from lightning_detmap.inputs.class_names import display_names
from lightning_detmap.ops.threads import engine_mode
from lightning_detmap.results import ConfusionMatrix, ImageErrors, OperatingPoint
from lightning_detmap.state.records import join_records
from lightning_detmap.table import class_table, fitness_line

REPORT_VERSION = 2
T = TypeVar("T")


def analysis(function: Callable[[EpochMatches], T]) -> "cached_property[T]":
    """A field of `Report` that is worked out when it is first read."""

    def run(report: "Report") -> T:
        with engine_mode(report._matches.records.device):
            return function(report._matches)

    run.__doc__ = function.__doc__
    return cached_property(run)


def _score(name: str) -> Any:
    return property(lambda self: self.scores[name], doc=f"`scores[{name!r}]`")


class Report:
    """The results of one IoU type. Each analysis runs when its field is first read.

    Per-class arrays follow `classes`, the labels seen in predictions or targets in rising order.
    docs/metric.md describes each field, and `print(report)` shows the per-class table.
    """

    def __init__(self, matches: EpochMatches, class_names: Mapping[int, str]) -> None:
        self._matches, self._class_names = matches, class_names
        rules = matches.rules
        self.protocol, self.iou_type = rules.name, matches.iou_type
        self.iou_thresholds = np.array(rules.iou_thresholds)
        self.recall_thresholds = np.array(rules.recall_thresholds)
        self.operating_index = rules.operating_index  # the IoU threshold of precision and recall
        self.images: int = matches.records.images.ids.shape[0]

    scores = analysis(scoring.scalar_scores)
    ap = analysis(scoring.ap_per_class)
    ar = analysis(scoring.recall_per_class)
    pr_curves = analysis(scoring.pr_curves)
    operating_point = analysis(thresholds.operating_point)
    confidence_curves = analysis(thresholds.confidence_curves)
    confusion_matrix = analysis(confusion.confusion_matrix)
    influence = analysis(fitness_influence)
    errors = analysis(error_breakdown)
    suspect_labels = analysis(label_mistakes.suspect_labels)
    missing_labels = analysis(label_mistakes.missing_labels)
    calibration = analysis(calibration)
    images_checksum = analysis(counts.images_checksum)
    uncapped = analysis(counts.uncapped_groups)
    bad_detections = analysis(counts.bad_detections)
    confidence_spread = analysis(counts.confidence_spread)
    _counts = analysis(counts.class_counts)
    _best_per_class = analysis(thresholds.best_per_class)

    fitness = _score("fitness")
    map = _score("map")
    map_50 = _score("map_50")
    map_75 = _score("map_75")
    precision = _score("precision")
    recall = _score("recall")
    f1 = _score("f1")
    confidence = property(lambda self: self.operating_point.confidence)
    classes = property(lambda self: self._counts.classes)
    instances = property(lambda self: self._counts.instances)
    detections = property(lambda self: self._counts.detections)
    images_per_class = property(lambda self: self._counts.images)
    beyond_cap = property(lambda self: self._counts.beyond_cap)
    best_confidence = property(lambda self: self._best_per_class[0])
    best_f1 = property(lambda self: self._best_per_class[1])

    @cached_property
    def names(self) -> list[str]:
        """A distinct name for each class."""
        return display_names(self.classes.tolist(), self._class_names)

    @cached_property
    def fitness_error(self) -> float:
        """The standard error of fitness over the choice of images."""
        return standard_error(self.influence)

    @cached_property
    def worst_images(self) -> list[ImageErrors]:
        """Those that cost the most fitness."""
        with engine_mode(self._matches.records.device):
            return worst_images(self._matches, self.influence)

    @cached_property
    def subsets(self) -> dict[str, "Report"]:
        """A report for each name that was given in `subsets`."""
        with engine_mode(self._matches.records.device):
            by_name = subset_matches(self._matches)
        return {name: Report(one, self._class_names) for name, one in by_name.items()}

    def scoring_rule(self, iou_types: Sequence[str] = ()) -> dict[str, Any]:
        """What decides the scores, as plain data. By default, of this report's IoU type alone."""
        settings = replace(self._matches.settings, iou_types=(*iou_types,) or (self.iou_type,))
        return settings.scoring_rule(self._matches.fitness_weights)

    def __getitem__(self, name: str) -> float:
        return self.fitness_error if name == "fitness_error" else self.scores[name]

    def __contains__(self, name: object) -> bool:
        return name == "fitness_error" or name in self.scores

    def __repr__(self) -> str:
        summary = self.summary()
        footer = "" if math.isnan(self.fitness_error) else f"\n{fitness_line(summary)}"
        return class_table(summary) + footer

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_matches": self._matches_on_cpu()}

    def free_device(self) -> None:
        """Keep only the match records, on the CPU. Fields that were not yet read use those."""
        self._matches = self._matches_on_cpu()
        for subset in vars(self).get("subsets", {}).values():
            subset.free_device()

    def at(self, confidence: float) -> OperatingPoint:
        """Score the detections that a filter with `scores >= confidence` keeps.

        Args:
            confidence: The threshold.

        Returns:
            Precision, recall and F1: the means over classes, and (classes,) arrays.

        Raises:
            ValueError: If `confidence` is NaN.
        """
        _check_confidence(confidence)
        with engine_mode(self._matches.records.device):
            return thresholds.filtered_at(self._matches.by_class, confidence)

    def threshold_for(
        self,
        precision: float | None = None,
        recall: float | None = None,
        label: int | str | None = None,
    ) -> float:
        """Find the confidence threshold that meets a goal, at the IoU of the operating point.

        Args:
            precision: The least that is wanted. Of such thresholds, it takes the best recall.
            recall: The least that is wanted. Alone, it takes the best precision.
            label: One class, by label or name. By default, all detections are pooled.

        Returns:
            A threshold for `scores >= threshold`.

        Raises:
            ValueError: If no threshold meets the goal. The message says what can be reached.
        """
        precision, recall = (None if goal is None else float(goal) for goal in (precision, recall))
        goals = [goal for goal in (precision, recall) if goal is not None]
        if not goals or not all(0 <= goal <= 1 for goal in goals):
            raise ValueError(f"Expected a `precision` or a `recall` from 0 to 1, but got {goals}")
        known: list[Any] = self.names if isinstance(label, str) else self.classes.tolist()
        if label is not None and label not in known:
            raise ValueError(f"This report has no class {label!r}: it has {known!r:.200}")
        index = None if label is None else known.index(label)
        with engine_mode(self._matches.records.device):
            return thresholds.threshold_for(self._matches.by_class.sweep, precision, recall, index)

    def confusion_at(self, confidence: float) -> ConfusionMatrix | None:
        """The `confusion_matrix` of the detections with `scores >= confidence`.

        Images from a version 1 state allow only the cut at 0.25, so that is used for them all.
        """
        _check_confidence(confidence)
        with engine_mode(self._matches.records.device):
            return confusion.confusion_matrix(self._matches, confidence)

    def counts(self, confidences: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Count the detections that reach each of several thresholds.

        Args:
            confidences: (thresholds,) rising.

        Returns:
            True positives and false positives, (classes, thresholds) each.

        Raises:
            ValueError: If `confidences` don't rise.
        """
        if not (np.diff(confidences) >= 0).all():
            raise ValueError(f"Expected rising `confidences`, but got {confidences}")
        with engine_mode(self._matches.records.device):
            return thresholds.counts_at(self._matches.by_class, confidences)

    def to_rows(self) -> list[dict[str, Any]]:
        """A dict per class, ready for `pandas.DataFrame`. None stands for undefined."""
        point, at_50 = self.operating_point, self.ap[:, self.operating_index]
        columns = {
            "label": self.classes,
            "name": np.array(self.names, dtype=object),
            "images": self.images_per_class,
            "instances": self.instances,
            "detections": self.detections,
            "precision": point.precision_per_class,
            "recall": point.recall_per_class,
            "f1": point.f1_per_class,
            "map_50": np.full_like(at_50, np.nan) if math.isnan(self.map_50) else at_50,
            "map": self.ap.mean(1),
            "best_confidence": self.best_confidence,
            "best_f1": self.best_f1,
        }
        rows = zip(*(_plain(column) for column in columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows]

    def summary(self) -> dict[str, Any]:
        """The scores, per class too, as plain data. Checkpoints hold this."""
        rows = zip(self.to_rows(), self.ap, strict=True)
        return {
            "version": REPORT_VERSION,
            "protocol": self.protocol,
            "iou_type": self.iou_type,
            "iou_thresholds": self.iou_thresholds.tolist(),
            "images": self.images,
            "instances": int(self.instances.sum()),
            "bad_detections": self.bad_detections,
            "scores": {name: plain_number(value) for name, value in self.scores.items()},
            "fitness_error": plain_number(self.fitness_error),
            "confidence": plain_number(self.confidence),
            "classes": [row | {"ap": _plain(ap)} for row, ap in rows],
        }

    def to_dict(self) -> dict[str, Any]:
        """Everything but the curves, as plain data that is valid JSON."""
        cells = None
        if matrix := self.confusion_matrix:
            labels = [*self.classes.tolist(), None]
            filled = zip(matrix.actual, matrix.predicted, matrix.counts.tolist(), strict=True)
            cells = [
                {"actual": labels[a], "predicted": labels[p], "count": n} for a, p, n in filled
            ]
        analyses = ("worst_images", "errors", "suspect_labels", "missing_labels", "calibration")
        return self.summary() | {
            "confusion_matrix": cells,
            **{name: _plain(getattr(self, name)) for name in analyses},
            "subsets": {name: report.summary() for name, report in self.subsets.items()},
        }

    def _matches_on_cpu(self) -> EpochMatches:
        cpu = torch.device("cpu")
        with engine_mode(cpu):
            return replace(self._matches, records=join_records([self._matches.records], cpu))


def mean_fitness(reports: Collection[Report]) -> float:
    """What ranks a model that has several IoU types."""
    return sum(report.fitness for report in reports) / len(reports)


def mean_influence(reports: Collection[Report]) -> np.ndarray:
    """(images,) each one's influence on the `mean_fitness`."""
    return np.mean([report.influence for report in reports], axis=0)


def bad_detections_warning(count: int) -> str:
    return (
        f"{count} detections have a NaN or infinite box, keypoint or score, or an inverted box, "
        "and count as false positives: check `box_format`, and whether training has diverged."
    )


def plain_number(value: float) -> float | None:
    """None for NaN, the one value that differs from itself."""
    return value if value == value else None


def _check_confidence(confidence: float) -> None:
    if math.isnan(confidence):
        raise ValueError("Expected `confidence` to be a number, but got NaN")


def _plain(value: Any) -> Any:
    """As lists and dicts, with None for NaN."""
    if isinstance(value, np.ndarray):
        return [plain_number(one) for one in value.tolist()]
    if isinstance(value, list):
        return [_plain(one) for one in value]
    if is_dataclass(value):
        return _plain(vars(value))
    if hasattr(value, "_asdict"):  # a named tuple
        return _plain(value._asdict())
    if isinstance(value, dict):
        return {name: _plain(one) for name, one in value.items()}
    return plain_number(value)
