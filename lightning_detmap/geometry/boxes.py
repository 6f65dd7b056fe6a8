"""Axis-aligned boxes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_detmap.geometry.base import (
    Geometry,
    GeometryOptions,
    NeedsOptions,
    ShapePairs,
    Shapes,
    Window,
    intersection_over_union,
)
from lightning_detmap.geometry.box_formats import (
    CORNER_FORMATS,
    from_xyxy,
    is_rotated,
    stated_format,
    to_xyxy,
)
from lightning_detmap.geometry.coco_entries import CocoEntry, box_of
from lightning_detmap.inputs.batch import Objects
from lightning_detmap.inputs.fields import SIDES, Field, Side
from lightning_detmap.ops.devices import working_device
from lightning_detmap.ops.indexing import is_finite, take
from lightning_detmap.rules.protocols import EvalProtocol

_ADVICE = "Rotated boxes need box_format='cxcywhr', 'xywhr' or 'xyxyxyxy'."


@dataclass
class Boxes(Shapes):
    left: Tensor
    top: Tensor
    right: Tensor
    bottom: Tensor

    def edges(self, axis: int) -> tuple[Tensor, Tensor]:
        return (self.top, self.bottom) if axis else (self.left, self.right)

    def shared_length(
        self, targets: "Boxes", pairs: ShapePairs, axis: int, extra: int = 0
    ) -> Tensor:
        low, high = (take(edge, pairs.detection) for edge in self.edges(axis))
        floor, ceiling = (take(edge, pairs.target) for edge in targets.edges(axis))
        length = high.clamp_(max=ceiling).sub_(low.clamp_(min=floor))
        return (length.add_(extra) if extra else length).clamp_(min=0)

    @override
    def has_extent(self) -> Tensor:
        return (self.right > self.left) & (self.bottom > self.top)


class BoxGeometry(Geometry[Boxes]):
    iou_type = "bbox"
    is_in_torchmetrics = True

    @override
    @classmethod
    def serves(cls, options: GeometryOptions) -> bool:
        return not options.is_rotated

    @override
    def fields(self) -> Sequence[Field]:
        return [
            Field("boxes", (4,), (side,), convert=partial(self._in_format_of, side), advice=_ADVICE)
            for side in SIDES
        ]

    @override
    def shapes(self, objects: Objects, side: Side) -> Boxes:
        rules, box_format = self.protocol, self.options.format_of(side)
        boxes = objects.columns["boxes"]
        xyxy = boxes if box_format == "xyxy" else to_xyxy(boxes.to(rules.dtype), box_format)
        edges = xyxy.new_empty(xyxy.T.shape, dtype=rules.dtype).copy_(xyxy.T)
        low, high = edges[:2], edges[2:]
        has_sizes = rules.xywh_arithmetic and box_format not in CORNER_FORMATS
        size = boxes.T[2:].to(rules.dtype) if has_sizes else high - low
        if rules.xywh_arithmetic:
            torch.add(low, size, out=high)
        (left, top, right, bottom), (width, height) = edges.unbind(), size.unbind()
        extra = rules.extra_pixel
        area = (width + extra) * (height + extra) if extra else width * height
        valid = is_finite((area + right).add_(bottom)) & (torch.minimum(width, height) >= 0)
        return Boxes(area, valid, left, top, right, bottom)

    @override
    def similarity(self, pairs: ShapePairs[Boxes], rules: EvalProtocol) -> Tensor:
        width, height = (
            pairs.detections.shared_length(pairs.targets, pairs, axis, self.protocol.extra_pixel)
            for axis in (0, 1)
        )
        return intersection_over_union(width.mul_(height), pairs, rules)

    @override
    def window(self, shapes: Boxes, axis: int, threshold: float) -> Window:
        # The IoU along one axis is at least the boxes' own. So the shared length is at least
        # threshold / (1 + threshold) of both sides together, and the sides' middles overlap.
        low, high = (edge.double() for edge in shapes.edges(axis))
        high = high + self.protocol.extra_pixel if self.protocol.extra_pixel else high
        fraction = threshold / (1 + threshold)
        return Window(low.lerp(high, fraction), high.lerp(low, fraction))

    @override
    def invalid_targets(self) -> tuple[str, str]:
        return (
            "'boxes' are inverted or not finite",
            f"They were read with box_format={self.options.format_of('target')!r}: mend the "
            "labels, or give their format as `target_box_format`.",
        )

    @override
    def bounds(self, objects: Objects, side: Side) -> Tensor:
        return to_xyxy(objects.columns["boxes"].cpu().double(), self.options.format_of(side))

    @override
    def from_coco(self, entry: CocoEntry, image: CocoEntry, side: Side) -> dict[str, Any]:
        box = box_of(entry, image)
        if side == "target" and min(box[2:]) < 0:
            raise ValueError(f"'bbox' has a negative width or height: {box}")
        return {"boxes": box}

    @override
    def to_coco(self, image: Mapping[str, Any], objects: Objects, side: Side) -> dict[str, list]:
        boxes = objects.columns["boxes"].cpu().double()
        if self.options.format_of(side) != "xywh":
            boxes = from_xyxy(self.bounds(objects, side), "xywh")
        return {"bbox": boxes.tolist(), "area": (boxes[:, 2] * boxes[:, 3]).tolist()}

    def _in_format_of(self, side: Side, given: Any, boxes: Tensor) -> Tensor:
        stated, wanted = stated_format(given), self.options.format_of(side)
        if is_rotated(stated):
            rotated = replace(self.options, has_met_rotated=True)
            raise NeedsOptions(f"These boxes are {stated!r}. {_ADVICE}", rotated)
        if stated in ("", wanted) or boxes.shape[1:] != (4,):
            return boxes
        exact = boxes.to(working_device(boxes.device)).double()
        return from_xyxy(to_xyxy(exact, stated), wanted)
