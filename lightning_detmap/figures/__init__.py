"""Functions that take a `Report` and return a matplotlib `Figure`."""

from lightning_detmap.figures.classes import ap_per_class, confusion_matrix
from lightning_detmap.figures.curves import f1_curve, pr_curve
from lightning_detmap.figures.error_types import errors

__all__ = ["ap_per_class", "confusion_matrix", "errors", "f1_curve", "pr_curve"]
