"""Rotated boxes, and any other quadrilaterals. Every format is read into four corners."""

import math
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
    ShapePairs,
    Window,
    intersection_over_union,
)
from lightning_detmap.geometry.box_formats import COLUMNS, stated_format, to_corners
from lightning_detmap.geometry.boxes import Boxes
from lightning_detmap.inputs.batch import Objects
from lightning_detmap.inputs.fields import SIDES, Field, Side
from lightning_detmap.ops.devices import at_once, working_device
from lightning_detmap.ops.indexing import nonzero, take
from lightning_detmap.results import Outline
from lightning_detmap.rules.protocols import EvalProtocol

_PAIRS_AT_ONCE = 1 << 12  # each needs 1 kB
_EPSILON = 1e-7  # probiou's


@dataclass
class Quadrilaterals(Boxes):
    """The edges are those of the upright box around each."""

    corners: Tensor  # (n, 8)
    exact_area: Tensor  # `area` is rounded, so that a turned 32 x 32 box stays at 32 ** 2

    def points(self, rows: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """x and y, (4, n) each."""
        return _points(self.corners if rows is None else take(self.corners, rows))


class RotatedGeometry(Geometry[Quadrilaterals]):
    iou_type = "bbox"

    @override
    @classmethod
    def serves(cls, options: GeometryOptions) -> bool:
        return options.is_rotated

    @override
    def fields(self) -> Sequence[Field]:
        return [
            Field(
                "boxes",
                (8,),
                (side,),
                convert=partial(self._as_corners, side),
                advice=self._advice(side),
            )
            for side in SIDES
        ]

    @override
    def shapes(self, objects: Objects, side: Side) -> Quadrilaterals:
        corners = objects.columns["boxes"]
        x, y = _points(corners)

        def cross(a: int, b: int, c: int, d: int) -> Tensor:
            return ((x[b] - x[a]) * (y[d] - y[c])).sub_((y[b] - y[a]) * (x[d] - x[c]))

        # The sides cross if neither diagonal cuts it into two triangles that turn the same way.
        whole = cross(0, 2, 1, 3)
        fractions = (cross(0, 1, 0, 2).div_(whole), cross(1, 2, 1, 3).div_(whole))
        first, second = (fraction.sub_(0.5).abs_() <= 0.5 + 1e-9 for fraction in fractions)
        area = whole.abs_().div_(2)
        valid = (first | second) & (area > 0) & area.isfinite()
        (left, right), (top, bottom) = x.aminmax(dim=0), y.aminmax(dim=0)
        return Quadrilaterals(area.float().double(), valid, left, top, right, bottom, corners, area)

    @override
    def similarity(self, pairs: ShapePairs[Quadrilaterals], rules: EvalProtocol) -> Tensor:
        ours = pairs.detections
        theirs = pairs.targets
        detection = pairs.detection
        target = pairs.target
        if self.protocol.rotated_similarity == "probiou":
            return _probiou(ours.points(detection), theirs.points(target)).to(rules.dtype)
        near = nonzero(
            ours.shared_length(theirs, pairs, 0) * ours.shared_length(theirs, pairs, 1) > 0
        )
        shared = ours.area.new_zeros(detection.shape)
        for part in near.split(at_once(near.device, _PAIRS_AT_ONCE)):
            both = ours.points(take(detection, part)), theirs.points(take(target, part))
            shared.scatter_(0, part, _shared_area(*both))
        ours, theirs = (replace(one, area=one.exact_area) for one in (ours, theirs))
        exact = replace(pairs, detections=ours, targets=theirs)
        return intersection_over_union(shared, exact, rules).clamp_(max=1)

    @override
    def window(self, shapes: Quadrilaterals, axis: int, threshold: float) -> Window:
        if self.protocol.rotated_similarity != "probiou":
            return Window(*shapes.edges(axis))
        # The distance in probiou is at least the centres' offset squared over 4 summed variances.
        centre, variance, _, determinant = _gaussian(shapes.points())
        reach = variance[axis].sqrt() * 2 * math.sqrt(-math.log(1 - (1 - threshold) ** 2))
        reach.masked_fill_(determinant < 1e-3, math.inf)  # where its epsilon outweighs that
        return Window(centre[axis] - reach, centre[axis] + reach)

    @override
    def invalid_targets(self) -> tuple[str, str]:
        return (
            "rotated 'boxes' have no area, have crossed sides or are not finite",
            "Corners must follow the outline, in either direction, and sizes must be above 0.",
        )

    @override
    def bounds(self, objects: Objects, side: Side) -> Tensor:
        corners = self._as_corners(side, None, objects.columns["boxes"].cpu()).double()
        return torch.cat(corners.view(-1, 4, 2).aminmax(dim=1), dim=1)

    @override
    def outlines(self, image: Mapping[str, Any], objects: Objects, side: Side) -> list[Outline]:
        corners = objects.columns["boxes"].cpu().double().view(-1, 4, 2)
        return [Outline([path]) for path in corners[:, [0, 1, 2, 3, 0]].numpy()]

    @override
    def to_coco(self, image: Mapping[str, Any], objects: Objects, side: Side) -> dict[str, list]:
        raise ValueError("COCO files can't hold rotated boxes, so they can't be exported or saved")

    def _advice(self, side: Side) -> str:
        box_format = self.options.format_of(side)
        if COLUMNS[box_format] == 8:
            return "Five columns need box_format='cxcywhr' or 'xywhr'."
        return (
            f"Besides those corners, box_format={box_format!r} takes {COLUMNS[box_format]} columns."
        )

    def _as_corners(self, side: Side, given: Any, boxes: Tensor) -> Tensor:
        box_format = stated_format(given) or self.options.format_of(side)
        if boxes.shape[-2:] == (4, 2):
            return boxes.flatten(-2)
        if boxes.shape[-1:] != (COLUMNS[box_format],) or boxes.shape[-1] == 8:
            return boxes
        rows = boxes.reshape(-1, boxes.shape[-1]).to(working_device(boxes.device)).double()
        return to_corners(rows, box_format)


def _points(corners: Tensor) -> tuple[Tensor, Tensor]:
    table = corners.T.to(torch.float64, memory_format=torch.contiguous_format)
    return table[0::2], table[1::2]


def _shared_area(ours: tuple[Tensor, Tensor], theirs: tuple[Tensor, Tensor]) -> Tensor:
    """Of two simple polygons, in any winding. No step depends on how their edges meet.

    A polygon is the sum of the areas under its edges, each signed by the edge's direction. So the
    shared area is the signed sum, over pairs of edges, of the area under the lower one. Every term
    of that cancels except half the area between the two.
    """
    a, b = [one[:, None] for one in _edges(*ours)], _edges(*theirs)
    (a_left, a_right, a_start, a_slope, a_sign), (b_left, b_right, b_start, b_slope, b_sign) = a, b
    left = torch.maximum(a_left, b_left)
    width = torch.minimum(a_right, b_right).sub_(left).clamp_(min=0)
    first = (
        (a_start - b_start).addcmul_(left - a_left, a_slope).sub_(left.sub_(b_left).mul_(b_slope))
    )
    last = (a_slope - b_slope).mul_(width).add_(first)
    spread = first.abs().add_(last.abs())
    crossing = first.mul_(last).clamp_(max=0).div_(spread).nan_to_num_(0)
    between = crossing.add_(spread, alpha=0.5).mul_(width).mul_(b_sign).mul_(a_sign)
    # Added row by row, since `sum` would round a pair by its position in the tensor.
    total = (between[0] + between[1]).add_(between[2]).add_(between[3])
    return (total[0] + total[1]).add_(total[2]).add_(total[3]).abs_().div_(2)


def _edges(x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
    """(4, n) each: left and right ends, the height at the left one, slope and direction."""
    next_x, next_y = x.roll(-1, 0), y.roll(-1, 0)
    run = next_x - x
    slope = (next_y - y).div_(run).nan_to_num_(0, 0, 0)
    return (
        torch.minimum(x, next_x),
        torch.maximum(x, next_x),
        y.where(run > 0, next_y),
        slope,
        run.sign(),
    )


def _gaussian(points: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Centre (2, n), variances (2, n), covariance and determinant of an evenly filled box."""
    a, b, c, d = torch.stack(points, 1)
    along, across = (b - a + c - d) / 2, (d - a + c - b) / 2
    variance = (along * along + across * across) / 12
    covariance = (along[0] * along[1] + across[0] * across[1]) / 12
    determinant = (variance[0] * variance[1] - covariance * covariance).clamp_(min=0)
    return (a + b + c + d) / 4, variance, covariance, determinant


def _probiou(ours: tuple[Tensor, Tensor], theirs: tuple[Tensor, Tensor]) -> Tensor:
    """One minus the Hellinger distance between the boxes' Gaussians."""
    a, b = _gaussian(ours), _gaussian(theirs)
    (x, y), (xx, yy), xy = a[0] - b[0], a[1] + b[1], a[2] + b[2]
    determinant = xx * yy - xy * xy
    offset = (yy * x * x + xx * y * y - 2 * xy * x * y) / (4 * (determinant + _EPSILON))
    shape = (determinant / (4 * (a[3] * b[3]).sqrt() + _EPSILON) + _EPSILON).log() / 2
    distance = (offset + shape).clamp(_EPSILON, 100)
    return (1 - (1 - (-distance).exp() + _EPSILON).sqrt()).nan_to_num_(0).clamp_(min=0)
