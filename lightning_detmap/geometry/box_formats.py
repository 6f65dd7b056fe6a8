"""The ways to write an axis-aligned box as four numbers."""

from typing import Any, Literal

import torch
from torch import Tensor

BoxFormat = Literal["xyxy", "xywh", "cxcywh", "yxyx"]
CORNER_FORMATS = ("xyxy", "yxyx")


def to_xyxy(boxes: Tensor, box_format: str) -> Tensor:
    """(n, 4) in any format -> (n, 4) xyxy."""
    first, second = boxes[:, :2], boxes[:, 2:]
    if box_format == "xywh":
        return torch.cat([first, first + second], dim=1)
    if box_format == "cxcywh":
        return torch.cat([first - second / 2, first + second / 2], dim=1)
    return _swapped(boxes) if box_format == "yxyx" else boxes


def from_xyxy(boxes: Tensor, box_format: str) -> Tensor:
    """(n, 4) xyxy -> (n, 4) in any format."""
    low, high = boxes[:, :2], boxes[:, 2:]
    if box_format in CORNER_FORMATS:
        return to_xyxy(boxes, box_format)
    return torch.cat([low if box_format == "xywh" else (low + high) / 2, high - low], dim=1)


def stated_format(boxes: Any) -> str:
    """That of torchvision's `BoundingBoxes`. Empty for anything else."""
    return getattr(getattr(boxes, "format", None), "name", "").lower()


def _swapped(boxes: Tensor) -> Tensor:
    return boxes.unflatten(1, (2, 2)).flip(2).flatten(1)
