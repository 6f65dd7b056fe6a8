"""Axis-aligned boxes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_detmap.ops.indexing import take
from lightning_detmap.rules.protocols import Protocol


def corners(boxes: Tensor, box_format: str) -> Tensor:
    """(n, 4) in any format -> (n, 4) xyxy."""
    first, second = boxes[:, :2], boxes[:, 2:]
    if box_format == "xywh":
        return torch.cat([first, first + second], dim=1)
    if box_format == "cxcywh":
        return torch.cat([first - second / 2, first + second / 2], dim=1)
    return boxes


def from_corners(boxes: Tensor, box_format: str) -> Tensor:
    """(n, 4) xyxy -> (n, 4) in any format."""
    low, high = boxes[:, :2], boxes[:, 2:]
    if box_format == "xyxy":
        return boxes
    return torch.cat([low if box_format == "xywh" else (low + high) / 2, high - low], dim=1)


@dataclass
class Boxes:
    low: list[Tensor]  # left and top, (n,) each
    high: list[Tensor]  # right and bottom
    area: Tensor  # (n,)
    extra_pixel: int

    @classmethod
    def read(cls, boxes: Tensor, box_format: str, rules: Protocol) -> tuple["Boxes", Tensor]:
        """The boxes, and whether each is finite and not inverted."""
        xyxy = boxes if box_format == "xyxy" else corners(boxes.to(rules.dtype), box_format)
        left, top, right, bottom = (column.to(rules.dtype).contiguous() for column in xyxy.T)
        if rules.xywh_arithmetic and box_format != "xyxy":
            width, height = (column.to(rules.dtype) for column in boxes.T[2:])
        else:
            width, height = right - left, bottom - top
        if rules.xywh_arithmetic:
            right, bottom = left + width, top + height
        extra = rules.extra_pixel
        area = (width + extra) * (height + extra) if extra else width * height
        # Zero times anything that is not finite is NaN, which fails the comparison.
        valid = (area + right).add_(bottom).mul_(0).add_(torch.minimum(width, height)) >= 0
        return cls([left, top], [right, bottom], area, extra), valid

    def select(self, index: Tensor) -> "Boxes":
        low, high = ([take(edge, index) for edge in edges] for edges in (self.low, self.high))
        return Boxes(low, high, take(self.area, index), self.extra_pixel)

    def has_extent(self) -> Tensor:
        return (self.high[0] > self.low[0]) & (self.high[1] > self.low[1])

    def intersection(self, rows: Tensor, others: "Boxes", other_rows: Tensor) -> Tensor:
        def shared_length(axis: int) -> Tensor:
            low = take(self.low[axis], rows).clamp_(min=take(others.low[axis], other_rows))
            high = take(self.high[axis], rows).clamp_(max=take(others.high[axis], other_rows))
            return high.sub_(low).add_(self.extra_pixel).clamp_(min=0)

        return shared_length(0).mul_(shared_length(1))

    def position(self, axis: int) -> Tensor:
        """Twice the centre."""
        return self.low[axis].double() + self.high[axis]

    def reach(self, axis: int, iou: float) -> Tensor:
        # Along one axis, twice the centres' distance is at most union - intersection, the union
        # at most intersection / iou, and the intersection at most this box's side.
        return (self.high[axis] - self.low[axis]).add_(self.extra_pixel).mul_(1 / iou - 1)
