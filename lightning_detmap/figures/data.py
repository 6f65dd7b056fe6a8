"""The plain data that the plots draw. The drawing process gets this, and so needs no torch."""

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Union

import numpy as np

from lightning_detmap.results import (
    ConfidenceCurves,
    ConfusionMatrix,
    ErrorBreakdown,
    OperatingPoint,
)

if TYPE_CHECKING:
    from lightning_detmap.report import Report

Plottable = Union["Report", "PlotData"]
_ENOUGH_TARGETS = 10


@dataclass(frozen=True)
class PlotData:
    """Each field is that of a `Report`."""

    classes: np.ndarray
    names: list[str]
    instances: np.ndarray
    iou_thresholds: np.ndarray
    recall_thresholds: np.ndarray
    operating_index: int
    ap: np.ndarray
    pr_curves: np.ndarray
    operating_point: OperatingPoint
    confidence_curves: ConfidenceCurves
    confusion_matrix: ConfusionMatrix | None
    errors: ErrorBreakdown | None

    @classmethod
    def of(cls, report: "Report") -> "PlotData":
        return cls(*(getattr(report, field.name) for field in fields(cls)))


def well_represented(instances: np.ndarray, at_least: int) -> np.ndarray:
    """The classes with enough targets for their AP to mean much, or else those with the most."""
    by_size = np.argsort(-instances, kind="stable")[: np.count_nonzero(instances)]
    return by_size[: max(at_least, np.count_nonzero(instances >= _ENOUGH_TARGETS))]
