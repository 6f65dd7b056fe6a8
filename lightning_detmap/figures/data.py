"""The plain data that the plots draw. The drawing process gets this, and so needs no torch."""

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Union

import numpy as np

from lightning_detmap.results import ConfidenceCurves, ConfusionMatrix, OperatingPoint

if TYPE_CHECKING:
    from lightning_detmap.report import Report

Plottable = Union["Report", "PlotData"]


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

    @classmethod
    def of(cls, report: "Report") -> "PlotData":
        return cls(*(getattr(report, field.name) for field in fields(cls)))
