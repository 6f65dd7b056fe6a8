"""The ways to write a box, upright or rotated. The rotated ones are torchvision's."""

from typing import Any, Literal

import torch
from torch import Tensor

BoxFormat = Literal["xyxy", "xywh", "cxcywh", "yxyx", "cxcywhr", "xywhr", "xyxyxyxy"]
CORNER_FORMATS = ("xyxy", "yxyx")
COLUMNS = {"xyxy": 4, "xywh": 4, "cxcywh": 4, "yxyx": 4, "cxcywhr": 5, "xywhr": 5, "xyxyxyxy": 8}


def is_rotated(box_format: str | None) -> bool:
    return COLUMNS.get(box_format or "", 4) > 4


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


def to_corners(boxes: Tensor, box_format: str) -> Tensor:
    """(n, 4 or 5) -> (n, 8), with NaN for a negative size. Degrees turn anticlockwise."""
    if not is_rotated(box_format):
        boxes = torch.nn.functional.pad(from_xyxy(to_xyxy(boxes, box_format), "xywh"), (0, 1))
    x, y, width, height, degrees = boxes.T
    # A quarter turn is exact, so that it can't move an IoU across a threshold.
    radians, half_turn = degrees.deg2rad(), degrees % 180
    cos, sin = radians.cos().mul_(half_turn != 90), radians.sin().mul_(half_turn != 0)
    cos.masked_fill_(torch.minimum(width, height) < 0, torch.nan)
    along, down = torch.stack([cos, -sin]).mul_(width), torch.stack([sin, cos]).mul_(height)
    first = torch.stack([x, y])
    if box_format == "cxcywhr":
        first -= (along + down) / 2
    return torch.cat([first, first + along, first + along + down, first + down]).T


def stated_format(boxes: Any) -> str:
    """That of torchvision's `BoundingBoxes`. Empty for anything else."""
    return getattr(getattr(boxes, "format", None), "name", "").lower()


def _swapped(boxes: Tensor) -> Tensor:
    return boxes.unflatten(1, (2, 2)).flip(2).flatten(1)
