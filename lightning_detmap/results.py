"""The plain values that a `Report` and the figures are made of. None of them needs torch."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True, eq=False)
class OperatingPoint:
    """The scores at one confidence threshold. Each mean is over the classes that define it."""

    confidence: float
    precision: float
    recall: float
    f1: float
    precision_per_class: np.ndarray  # (classes,)
    recall_per_class: np.ndarray
    f1_per_class: np.ndarray
    pooled_precision: float  # over all detections, whatever their class
    pooled_recall: float


class ConfidenceCurves(NamedTuple):
    confidence: np.ndarray  # (points,)
    precision: np.ndarray  # (classes, points)
    recall: np.ndarray
    f1: np.ndarray


class ImageErrors(NamedTuple):
    sample_id: int | str  # its dataset index, or its position if it had no id
    false_positives: int
    misses: int
    cost: float  # what fitness would gain without this image; mAP, if fitness has no influences


@dataclass(frozen=True, eq=False)
class ErrorBreakdown:
    """Each is by error type. A gain is the AP at IoU 0.5 that fixing this type alone would add."""

    counts: dict[str, int]
    gains: dict[str, float]
    counts_per_class: dict[str, np.ndarray]  # (classes,) by the predicted class, or the missed one
    gains_per_class: dict[str, np.ndarray]  # (classes,), NaN without targets


class SuspectLabel(NamedTuple):
    sample_id: int | str
    target_label: int
    predicted_label: int
    score: float
    target: int  # its position in the image, without padding


class MissingLabel(NamedTuple):
    sample_id: int | str
    predicted_label: int
    score: float
    detection: int  # its position in the image, without padding


class ReliabilityBin(NamedTuple):
    low: float
    high: float
    detections: int
    confidence: float  # their mean
    precision: float  # the share of true positives among them


class Calibration(NamedTuple):
    """NaN and no bins if there are no detections, or a score is outside 0 to 1."""

    ece: float  # the gap between confidence and precision, averaged over detections
    mce: float  # the largest gap of a bin
    bins: list[ReliabilityBin]


@dataclass(frozen=True, eq=False)
class ConfusionMatrix:
    """Indices follow `Report.classes`, with the background last. Only filled cells are kept."""

    confidence: float  # detections that reach it take part; under YOLO's rules, those above it
    size: int  # classes + 1
    actual: np.ndarray  # (cells,)
    predicted: np.ndarray
    counts: np.ndarray

    def dense(self) -> np.ndarray:
        """(size, size): rows are the actual classes, columns the predicted ones."""
        matrix = np.zeros((self.size, self.size), dtype=np.int64)
        matrix[self.actual, self.predicted] = self.counts
        return matrix


class Outline(NamedTuple):
    """How to draw one object."""

    paths: list[np.ndarray]  # lines through (points, 2), in the coordinates of the input
    region: np.ndarray | None = None  # (H, W) bool, stretched over the whole image
