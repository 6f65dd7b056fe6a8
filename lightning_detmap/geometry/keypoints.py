"""Keypoints, compared by object keypoint similarity (OKS)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from lightning_detmap.geometry.base import Geometry, GeometryOptions, ShapePairs, Shapes, Window
from lightning_detmap.geometry.boxes import BoxGeometry
from lightning_detmap.geometry.coco_entries import CocoEntry, has_box, numbers
from lightning_detmap.geometry.rotated import RotatedGeometry
from lightning_detmap.inputs.batch import Objects
from lightning_detmap.inputs.fields import AREA, Field, Side
from lightning_detmap.ops.devices import at_once, constant
from lightning_detmap.ops.indexing import nonzero, positions, take
from lightning_detmap.results import Outline
from lightning_detmap.rules.protocols import EvalProtocol

# The nose, then the left and right eye, ear, shoulder, elbow, wrist, hip, knee and ankle
_OF_EACH_SIDE = (0.025, 0.035, 0.079, 0.072, 0.062, 0.107, 0.087, 0.089)
COCO_SIGMAS = (0.026, *(sigma for sigma in _OF_EACH_SIDE for _ in range(2)))
_LIMBS = ([3, 1, 0, 2, 4], [9, 7, 5, 6, 8, 10], [15, 13, 11, 12, 14, 16], [5, 11], [6, 12])
_PAIRS_AT_ONCE = 1 << 13
_SHARE_OF_BOX = 0.53  # what a person covers of their box, by ultralytics' estimate


@dataclass
class Poses(Shapes):
    x: Tensor  # (n, K)
    y: Tensor
    labelled: Tensor  # (n, K) bool. All of a detection's are.
    extent: Tensor  # (n, 4) xyxy around the labelled points, or else the box
    ignores_unlabelled: bool

    @override
    def ignored(self) -> Tensor | None:
        return ~self.labelled.any(1) if self.ignores_unlabelled else None


class KeypointGeometry(Geometry[Poses]):
    iou_type = "keypoints"

    def __init__(self, options: GeometryOptions, protocol: EvalProtocol) -> None:
        super().__init__(options, protocol)
        self._boxes = (RotatedGeometry if options.is_rotated else BoxGeometry)(options, protocol)
        self._is_cocos = protocol.keypoint_similarity == "coco"
        self._sigmas = options.keypoint_sigmas or (COCO_SIGMAS if self._is_cocos else None)

    @override
    def fields(self) -> Sequence[Field]:
        points = Field(
            "keypoints",
            (len(self._sigmas) if self._sigmas else "K", 3),
            mend=self._with_visibility,
            advice="For another number of points, give a sigma for each in `keypoint_sigmas`.",
        )
        return [points, *(replace(field, optional=True) for field in self._boxes.fields())]

    @override
    def shapes(self, objects: Objects, side: Side) -> Poses:
        points = objects.columns["keypoints"]
        points = points if points.shape[1] else points.new_zeros((0, 1, 3))
        x, y = (points[..., axis].to(self.protocol.dtype, copy=True) for axis in (0, 1))
        labelled = points[..., 2] > 0 if side == "target" else torch.ones_like(x, dtype=torch.bool)
        extent = _around(x, y, labelled if side == "target" else None)
        is_labelled = labelled.any(1)
        extent.masked_fill_(~is_labelled[:, None], 0)
        area, valid = (extent[:, 2:] - extent[:, :2]).prod(1), extent.isfinite().all(1)
        if "boxes" in objects.columns:
            boxes, has_box = (
                self._boxes.shapes(objects, side),
                objects.columns["boxes"].bool().any(1),
            )
            area, valid = boxes.area.where(has_box, area), valid & (boxes.valid | ~has_box)
            edges = torch.stack([boxes.left, boxes.top, boxes.right, boxes.bottom], 1)
            extent = extent.where(is_labelled[:, None], edges)
        if side == "target":
            area, stated = area * _SHARE_OF_BOX, objects.columns.get(AREA.key)
            if self._is_cocos and stated is not None:
                area = stated.to(area.dtype).where(stated > 0, area)
            x, y = x.masked_fill_(~labelled, 0), y.masked_fill_(~labelled, 0)
        return Poses(area, valid, x, y, labelled, extent, self._is_cocos)

    @override
    def similarity(self, pairs: ShapePairs[Poses], rules: EvalProtocol) -> Tensor:
        parts = positions(pairs.target).split(at_once(pairs.target.device, _PAIRS_AT_ONCE))
        return torch.cat(
            [
                self._oks(pairs, take(pairs.detection, part), take(pairs.target, part))
                for part in parts
            ]
        ).to(rules.dtype)

    @override
    def window(self, shapes: Poses, side: Side, axis: int, threshold: float) -> Window:
        """At least one labelled point must reach the threshold by itself."""
        low, high = shapes.extent[:, 1 - axis :: 2].double().T  # people stand side by side
        if side == "preds":
            return Window(low, high)
        sigma = max(self._sigmas_for(shapes.x.shape[1]))
        reach = (shapes.area + 1e-7).mul_(8 * math.log(1 / threshold)).sqrt_().mul_(sigma)
        reach += (high - low) * ~shapes.labelled.any(1)
        return Window(low - reach, high + reach)

    @override
    def protocol_defaults(self) -> dict[str, Any]:
        if self.protocol.class_cap is None:
            return {}
        ranges = tuple(one for one in self.protocol.area_ranges if one[0] != "small")
        return {"caps": (20,), "area_ranges": ranges, "recall_at_ious": (0.5, 0.75)}

    @override
    def describe(self) -> dict[str, Any]:
        return {"keypoint_sigmas": list(self._sigmas or ())}

    @override
    def invalid_targets(self) -> tuple[str, str]:
        return (
            "'keypoints' are not finite, or their 'boxes' are not valid",
            "Give a point that is not labelled the visibility 0, and check `box_format`.",
        )

    @override
    def bounds(self, objects: Objects, side: Side) -> Tensor:
        return self.shapes(objects, side).extent.cpu().double()

    @override
    def outlines(self, image: Mapping[str, Any], objects: Objects, side: Side) -> list[Outline]:
        points = objects.columns["keypoints"].cpu().double().numpy()
        # Detectors put a point that they did not find at the origin.
        shown = points[..., 2] > 0 if side == "target" else points[..., :2].any(-1)
        return [
            Outline(_skeleton(one[:, :2], flags)) for one, flags in zip(points, shown, strict=True)
        ]

    @override
    def from_coco(self, entry: CocoEntry, image: CocoEntry, side: Side) -> dict[str, Any]:
        values = numbers(entry["keypoints"], "keypoints")
        if len(values) % 3:
            raise ValueError(f"'keypoints' has {len(values)} numbers, not three for each point")
        points = torch.tensor(values, dtype=torch.float64).view(-1, 3)
        if side == "preds":
            return {"keypoints": points}
        points[:, 2] *= entry.get("num_keypoints") != 0
        box = self._boxes.from_coco(entry, image, side) if has_box(entry) else {"boxes": [0] * 4}
        return {"keypoints": points} | box

    @override
    def to_coco(self, image: Mapping[str, Any], objects: Objects, side: Side) -> dict[str, list]:
        poses, points = self.shapes(objects, side), objects.columns["keypoints"].nan_to_num(0)
        columns = {"keypoints": points.flatten(1).tolist()}
        if "boxes" in objects.columns:
            columns |= self._boxes.to_coco(image, objects, side)
        elif side == "target":
            low, high = poses.extent[:, :2], poses.extent[:, 2:]
            columns["bbox"] = torch.cat([low, high - low], 1).tolist()
        if side == "target":
            columns |= {
                "num_keypoints": poses.labelled.sum(1).tolist(),
                "area": poses.area.tolist(),
            }
        return columns

    def _oks(self, pairs: ShapePairs[Poses], detection: Tensor, target: Tensor) -> Tensor:
        ours, theirs = pairs.detections, pairs.targets
        counted = take(theirs.labelled, target)
        unlabelled = nonzero(~counted.any(1)) if self._is_cocos else target[:0]
        box = take(theirs.extent, take(target, unlabelled))
        counted.index_fill_(0, unlabelled, True)

        def squared_offset(found: Tensor, true: Tensor, low: Tensor, high: Tensor) -> Tensor:
            # Without labelled points, anywhere within one width and height of the box will do.
            found, true = take(found, detection), take(true, target)
            nearest = take(found, unlabelled).clamp_(2 * low - high, 2 * high - low)
            return found.sub_(true.index_copy_(0, unlabelled, nearest)).square_()

        exponent = squared_offset(ours.x, theirs.x, box[:, 0:1], box[:, 2:3])
        exponent += squared_offset(ours.y, theirs.y, box[:, 1:2], box[:, 3:4])
        sigmas = constant(self._sigmas_for(exponent.shape[1]), exponent.device)
        scale = take(theirs.area, target).add_(2.0**-52 if self._is_cocos else 1e-7)
        exponent.div_((-8 * sigmas.square()).to(exponent.dtype)).div_(scale[:, None])
        # Far points would give subnormal numbers, which are slow.
        total = exponent.clamp_(min=-80).exp_().mul_(counted).sum(1)
        return total.div_(counted.sum(1) + (0 if self._is_cocos else 1e-7)).nan_to_num_(0)

    def _sigmas_for(self, count: int) -> tuple[float, ...]:
        return self._sigmas or (COCO_SIGMAS if count == len(COCO_SIGMAS) else (1 / count,) * count)

    def _with_visibility(self, given: Any, points: Tensor) -> Tensor:
        if self._sigmas and len(self._sigmas) > 1 and points.shape[-1:] == (3 * len(self._sigmas),):
            return points.unflatten(-1, (-1, 3))  # as in COCO's files
        return (
            torch.nn.functional.pad(points, (0, 1), value=1)
            if points.shape[-1:] == (2,)
            else points
        )


def _around(x: Tensor, y: Tensor, counted: Tensor | None) -> Tensor:
    """(n, 4) xyxy around each row's points."""
    if counted is None:
        return torch.stack([x.amin(1), y.amin(1), x.amax(1), y.amax(1)], 1)
    lows = [one.where(counted, math.inf).amin(1) for one in (x, y)]
    return torch.stack([*lows, *(one.where(counted, -math.inf).amax(1) for one in (x, y))], 1)


def _skeleton(points: np.ndarray, shown: np.ndarray) -> list[np.ndarray]:
    """A small diamond on each point, and for a person the limbs between them."""
    if not shown.any():
        return []
    radius = 0.015 * np.ptp(points[shown], axis=0).max()
    diamond = radius * np.array([[1, 0], [0, 1], [-1, 0], [0, -1], [1, 0]])
    limbs = _LIMBS if len(points) == len(COCO_SIGMAS) else ()
    bones = [limb[i : i + 2] for limb in limbs for i in range(len(limb) - 1)]
    return [points[bone] for bone in bones if shown[bone].all()] + [
        *(points[shown, None] + diamond)
    ]
