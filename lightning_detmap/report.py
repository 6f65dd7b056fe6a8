"""`Report`: everything that one evaluation found, as float64 arrays with NaN for undefined."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from lightning_detmap.table import class_table

REPORT_VERSION = 1


@dataclass(frozen=True, eq=False)
class OperatingPoint:
    """The figures at one confidence threshold. Each mean is over the classes that define it."""

    confidence: float
    precision: float
    recall: float
    f1: float
    precision_per_class: np.ndarray  # (classes,)
    recall_per_class: np.ndarray
    f1_per_class: np.ndarray


class Thresholding(Protocol):
    """Answers for `Report.at` and `Report.counts`, from the ranked detections."""

    def at(self, confidence: float) -> OperatingPoint: ...

    def counts(self, confidences: np.ndarray) -> tuple[np.ndarray, np.ndarray]: ...


class ConfidenceCurves(NamedTuple):
    confidence: np.ndarray  # (points,)
    precision: np.ndarray  # (classes, points)
    recall: np.ndarray
    f1: np.ndarray


class ImageErrors(NamedTuple):
    sample_id: int  # its dataset index, or its position if it had no id
    false_positives: int
    misses: int


@dataclass(frozen=True, eq=False)
class ConfusionMatrix:
    """Indices follow `Report.classes`, with the background last. Only filled cells are kept."""

    confidence: float  # detections scored above it take part
    size: int  # classes + 1
    actual: np.ndarray  # (cells,)
    predicted: np.ndarray
    counts: np.ndarray

    def dense(self) -> np.ndarray:
        """(size, size): rows are the actual classes, columns the predicted ones."""
        matrix = np.zeros((self.size, self.size), dtype=np.int64)
        matrix[self.actual, self.predicted] = self.counts
        return matrix


def _score(name: str) -> Any:
    return property(lambda self: self.scores[name], doc=f"`scores[{name!r}]`")


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """Per-class arrays follow `classes`. docs/metric.md describes each field."""

    protocol: str
    iou_type: str
    scores: dict[str, float]
    classes: np.ndarray  # (classes,) labels seen in predictions or targets, rising
    names: list[str]

    iou_thresholds: np.ndarray  # (thresholds,)
    ap: np.ndarray  # (classes, thresholds)
    ar: np.ndarray  # (classes, thresholds) recall with every detection kept
    recall_thresholds: np.ndarray  # (points,)
    pr_curves: np.ndarray  # (classes, thresholds, points) precision

    operating_index: int  # the IoU threshold of precision, recall and F1
    operating_point: OperatingPoint
    best_confidence: np.ndarray  # (classes,) where the class's own F1 peaks
    best_f1: np.ndarray  # (classes,)
    confidence_curves: ConfidenceCurves

    images: int
    images_per_class: np.ndarray  # (classes,)
    instances: np.ndarray  # (classes,) counted targets
    detections: np.ndarray  # (classes,)
    beyond_cap: np.ndarray  # (classes,) targets that the detection cap puts out of reach
    uncapped: int  # pairs of image and class in which `uncap_dense` lifted the cap
    bad_detections: int  # not finite, or inverted
    confusion_matrix: ConfusionMatrix | None
    worst_images: list[ImageErrors]
    _thresholding: Thresholding

    fitness = _score("fitness")
    map = _score("map")
    map_50 = _score("map_50")
    map_75 = _score("map_75")
    precision = _score("precision")
    recall = _score("recall")
    f1 = _score("f1")

    @property
    def confidence(self) -> float:
        """The threshold at which `precision`, `recall` and `f1` hold."""
        return self.operating_point.confidence

    def __getitem__(self, name: str) -> float:
        return self.scores[name]

    def __repr__(self) -> str:
        return class_table(self.summary())

    def at(self, confidence: float) -> OperatingPoint:
        """The figures for detections filtered with `scores >= confidence`."""
        if math.isnan(confidence):
            raise ValueError("Expected `confidence` to be a number, but got NaN")
        return self._thresholding.at(confidence)

    def counts(self, confidences: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """True and false positives, (classes, confidences), at each of the rising thresholds."""
        if not (np.diff(confidences) >= 0).all():
            raise ValueError(f"Expected rising `confidences`, but got {confidences}")
        return self._thresholding.counts(confidences)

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
        rows = zip(*(_plain(column.tolist()) for column in columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows]

    def summary(self) -> dict[str, Any]:
        """The scores, per class too, as plain data. Checkpoints hold this."""
        rows = zip(self.to_rows(), self.ap.tolist(), strict=True)
        return {
            "version": REPORT_VERSION,
            "protocol": self.protocol,
            "iou_type": self.iou_type,
            "iou_thresholds": self.iou_thresholds.tolist(),
            "images": self.images,
            "instances": int(self.instances.sum()),
            "bad_detections": self.bad_detections,
            "scores": {name: plain_number(value) for name, value in self.scores.items()},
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
        worst = [image._asdict() for image in self.worst_images]
        return self.summary() | {"confusion_matrix": cells, "worst_images": worst}


def bad_detections_warning(count: int) -> str:
    return (
        f"{count} detections have a NaN or infinite box or score, or an inverted box, and count as "
        "false positives: check `box_format`, and whether training has diverged."
    )


def plain_number(value: float) -> float | None:
    """None for NaN, the one value that differs from itself."""
    return value if value == value else None


def _plain(values: list[Any]) -> list[Any]:
    return [plain_number(value) for value in values]
