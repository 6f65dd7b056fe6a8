"""The rules of evaluation as data, and the named presets. docs/protocols.md explains them."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch

NO_CAP = 2**62
ProtocolName = Literal[
    "coco",
    "yolov5",
    "yolov9",
    "yolov5-4.0",
    "ultralytics",
    "voc07",
    "voc12",
    "lvis",
    "dota",
    "dota-all-points",
]


def _grid(first: float, last: float, points: int) -> tuple[float, ...]:
    # The originals use NumPy's values; torch.linspace differs in the last bit, and so would AP.
    return tuple(np.linspace(first, last, points).tolist())


@dataclass(frozen=True)
class EvalProtocol:
    """The defaults are pycocotools' rules."""

    name: str = "coco"
    iou_thresholds: tuple[float, ...] = _grid(0.5, 0.95, 10)

    # What is counted
    caps: tuple[int, ...] = (1, 10, 100)  # on detections, rising
    cap_scope: Literal["class", "image"] = "class"  # within an image, on each class or on all
    uncap_dense: bool = False  # no cap in an image and class with more targets than the cap
    area_limits: tuple[float, float] = (0, 1e10)
    area_ranges: tuple[tuple[str, float, float], ...] = (
        ("small", 0, 32**2),
        ("medium", 32**2, 96**2),
        ("large", 96**2, 1e10),
    )
    flag_key: str | None = "iscrowd"  # marks ignored targets
    flagged_absorb_all: bool = True  # any number of detections, not only one
    is_federated: bool = False  # a class is judged only in images where it is known to be or not

    # Overlap
    dtype: torch.dtype = torch.float64
    xywh_arithmetic: bool = True  # round as code that stores a corner and a size does
    extra_pixel: int = 0
    union_epsilon: float = 0
    flagged_are_crowds: bool = True  # their overlap is intersection / detection area
    rotated_similarity: Literal["iou", "probiou"] = "iou"
    keypoint_similarity: Literal["coco", "ultralytics"] = "coco"

    # Matching
    next_best: bool = True  # a detection whose best target is taken may take another
    decided_once: bool = False  # at the lowest threshold, for all of them
    strict: bool = False  # IoU must exceed the threshold, not only reach it
    highest_threshold: float = 1 - 1e-10
    last_target_wins_ties: bool = True

    # Curves
    recall_thresholds: tuple[float, ...] = _grid(0, 1, 101)
    integration: Literal["mean", "trapezoid", "steps"] = "mean"
    tail_width: float | None = 0  # trapezoid: recall over which precision fades; None: all the rest
    operating_point: Literal["best", "smoothed", "fixed"] = "best"
    fixed_confidence: float = 0.1
    cuts_confusion_as_yolo: bool = False  # above `YOLO_CONFIDENCE`, not at the operating point

    # Further scores
    recall_at_ious: tuple[float, ...] = ()
    class_groups: tuple[tuple[str, frozenset[int]], ...] = ()  # each gets the mAP of its labels

    @property
    def class_cap(self) -> int | None:
        """The cap within an image and class."""
        return self.cap if self.cap_scope == "class" else None

    @property
    def cap(self) -> int | None:
        return self.caps[-1] if self.caps else None

    @property
    def area_bounds(self) -> list[tuple[float, float]]:
        """The range of all areas, then the named ranges."""
        return [self.area_limits, *((low, high) for _, low, high in self.area_ranges)]

    @property
    def operating_index(self) -> int:
        """The IoU threshold of precision, recall and F1: 0.5, or the nearest to it."""
        return int(np.abs(np.array(self.iou_thresholds) - 0.5).argmin())

    @property
    def operating_iou(self) -> float:
        return self.iou_thresholds[self.operating_index]


COCO = EvalProtocol()

_PLAIN = EvalProtocol(
    caps=(),
    area_limits=(-math.inf, math.inf),
    area_ranges=(),
    flag_key=None,
    xywh_arithmetic=False,
    flagged_are_crowds=False,
    next_best=False,
    highest_threshold=1,
    last_target_wins_ties=False,
)
_YOLO = replace(
    _PLAIN,
    dtype=torch.float32,
    union_epsilon=1e-7,
    integration="trapezoid",
    operating_point="smoothed",
    cuts_confusion_as_yolo=True,
    keypoint_similarity="ultralytics",
)
_YOLOV5 = replace(_YOLO, name="yolov5", last_target_wins_ties=True, tail_width=None)
_VOC = replace(_PLAIN, flag_key="difficult", extra_pixel=1)
_DOTA = replace(_VOC, extra_pixel=0, strict=True)

PRESETS = {
    "coco": COCO,
    "yolov5": _YOLOV5,
    "yolov9": _YOLOV5,
    "yolov5-4.0": replace(
        _YOLO,
        name="yolov5-4.0",
        union_epsilon=0,
        decided_once=True,
        strict=True,
        tail_width=0.01,
        operating_point="fixed",
    ),
    "ultralytics": replace(_YOLO, name="ultralytics", next_best=True, rotated_similarity="probiou"),
    "voc07": replace(_VOC, name="voc07", recall_thresholds=_grid(0, 1, 11)),
    "voc12": replace(_VOC, name="voc12", integration="steps"),
    "dota": replace(_DOTA, name="dota", recall_thresholds=_grid(0, 1, 11)),
    "dota-all-points": replace(_DOTA, name="dota-all-points", integration="steps"),
    "lvis": EvalProtocol(
        name="lvis",
        caps=(300,),
        cap_scope="image",
        flag_key="ignore",
        flagged_absorb_all=False,
        flagged_are_crowds=False,
        is_federated=True,
    ),
}

YOLO_CONFIDENCE = 0.25  # also serves where there is no operating point
CONFUSION_IOU = 0.45
BACKGROUND_IOU = 0.1  # a false positive that overlaps no target by more is on the background


def confusion_rules(protocol: EvalProtocol) -> EvalProtocol:
    """The confusion matrix has its own matching, on the protocol's similarities."""
    thresholds = (CONFUSION_IOU,)
    return replace(
        _PLAIN, iou_thresholds=thresholds, dtype=protocol.dtype, strict=True, next_best=True
    )
