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


class ConfidenceCurves(NamedTuple):
    confidence: np.ndarray  # (points,)
    precision: np.ndarray  # (classes, points)
    recall: np.ndarray
    f1: np.ndarray


class ImageErrors(NamedTuple):
    sample_id: int | str  # its dataset index, or its position if it had no id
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


class Outline(NamedTuple):
    """How to draw one object."""

    paths: list[np.ndarray]  # lines through (points, 2), in the coordinates of the input
    region: np.ndarray | None = None  # (H, W) bool, stretched over the whole image
