"""Exact and fast mAP for object detectors that train with PyTorch Lightning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Imported on first use: the metric needs no Lightning, and the drawing process no torch.
_HOMES = {
    "MeanAP": "metric",
    "MeanAPCallback": "callbacks.checkpoint",
    "MeanAPMonitor": "callbacks.monitor",
    "Report": "report",
    "compare": "comparison",
    "from_huggingface": "inputs.adapters.huggingface",
    "from_yolo": "inputs.adapters.yolo",
    "mean_ap": "metric",
    "scalars": "metric",
    "read_record": "callbacks.checkpoints.record",
}
__all__ = [
    "MeanAP",
    "MeanAPCallback",
    "MeanAPMonitor",
    "Report",
    "compare",
    "from_huggingface",
    "from_yolo",
    "mean_ap",
    "read_record",
    "scalars",
]

if TYPE_CHECKING:
    from lightning_detmap.callbacks.checkpoint import MeanAPCallback
    from lightning_detmap.callbacks.checkpoints.record import read_record
    from lightning_detmap.callbacks.monitor import MeanAPMonitor
    from lightning_detmap.comparison import compare
    from lightning_detmap.inputs.adapters.huggingface import from_huggingface
    from lightning_detmap.inputs.adapters.yolo import from_yolo
    from lightning_detmap.metric import MeanAP, mean_ap, scalars
    from lightning_detmap.report import Report
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
