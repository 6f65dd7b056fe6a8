"""Exact and fast mAP for object detectors that train with PyTorch Lightning."""

from lightning_detmap.callbacks.checkpoint import MeanAPCallback
from lightning_detmap.callbacks.monitor import MeanAPMonitor
from lightning_detmap.callbacks.record import read_record
from lightning_detmap.metric import MeanAP, mean_ap
from lightning_detmap.report import Report
from lightning_detmap.yolo import from_yolo

__all__ = [
    "MeanAP",
    "MeanAPCallback",
    "MeanAPMonitor",
    "Report",
    "from_yolo",
    "mean_ap",
    "read_record",
]
