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
from lightning_detmap.ops.indexing import is_finite, take
from lightning_detmap.results import Outline
from lightning_detmap.rules.protocols import EvalProtocol

# The nose, then the left and right eye, ear, shoulder, elbow, wrist, hip, knee and ankle
_OF_EACH_SIDE = (0.025, 0.035, 0.079, 0.072, 0.062, 0.107, 0.087, 0.089)
COCO_SIGMAS = (0.026, *(sigma for sigma in _OF_EACH_SIDE for _ in range(2)))
_LIMBS = ([3, 1, 0, 2, 4], [9, 7, 5, 6, 8, 10], [15, 13, 11, 12, 14, 16], [5, 11], [6, 12])
_PAIRS_AT_ONCE = 1 << 12
_SHARE_OF_BOX = 0.53  # what a person covers of their box, by ultralytics' estimate


@dataclass
class Poses(Shapes):
    points: Tensor  # (n, 2, K) x, then y
    extent: Tensor  # (n, 2, 2) the low and the high corner around the points


@dataclass
class TargetPoses(Poses):
    """Under COCO's rules, a target without labelled points has them all at its box's centre."""

    counted: Tensor  # (m, K) 1 for the points that OKS averages over, else 0
    slack: Tensor  # (m, 2) how far off such a target's points may be at no cost
    unlabelled: Tensor  # (m,) bool: which targets those are

    @override
    def ignored(self) -> Tensor:
        return self.unlabelled


class KeypointGeometry(Geometry[Poses]):
    iou_type = "keypoints"

    def __init__(self, options: GeometryOptions, protocol: EvalProtocol) -> None:
        super().__init__(options, protocol)
        self._boxes = (RotatedGeometry if options.is_rotated else BoxGeometry)(options, protocol)
        self._is_cocos = protocol.keypoint_similarity == "coco"
        self._sigmas = options.keypoint_sigmas or (COCO_SIGMAS if self._is_cocos else None)
        self.cost = 1 + len(self._sigmas or COCO_SIGMAS) // 6

    @override
    def fields(self) -> Sequence[Field]:
        points = Field(
            "keypoints",
            (len(self._sigmas) if self._sigmas else "K", 3),
            convert=self._with_visibility,
            advice="For another number of points, give a sigma for each in `keypoint_sigmas`.",
        )
        return [points, *(replace(field, optional=True) for field in self._boxes.fields())]

    @override
    def shapes(self, objects: Objects, side: Side) -> Poses:
        given, dtype = objects.columns["keypoints"], self.protocol.dtype
        given = given if given.shape[1] else given.new_zeros((0, 1, 3))
        points = given.mT[:, :2].to(torch.promote_types(given.dtype, torch.float32)).contiguous()
        if side == "target":
            labelled = given[:, None, :, 2] > 0
            # Points that are not labelled move onto one that is, so that they don't widen it.
            first = labelled.byte().argmax(2, keepdim=True).expand(-1, 2, 1)
            points = points.where(labelled, points.gather(2, first).where(labelled.any(2, True), 0))
        extent = torch.stack([points.amin(2), points.amax(2)], 1).to(dtype)
        width, height = (extent[:, 1] - extent[:, 0]).T
        area, box = width * height, extent
        valid = is_finite(area)
        if "boxes" in objects.columns:
            boxes = self._boxes.shapes(objects, side)
            has_box = objects.columns["boxes"].bool().any(1)
            area, valid = boxes.area.where(has_box, area), valid & (boxes.valid | ~has_box)
            box = torch.stack([boxes.left, boxes.top, boxes.right, boxes.bottom], 1).view(-1, 2, 2)
        if side == "preds":
            return Poses(area, valid, points, extent)

        area, stated = area * _SHARE_OF_BOX, objects.columns.get(AREA.key)
        if self._is_cocos and stated is not None:
            area = stated.to(dtype).where(stated > 0, area)
        unlabelled = ~labelled.any(2) & self._is_cocos
        # Then anywhere within one width and height of the box will do.
        centre = (box[:, 0] + box[:, 1]) / 2
        slack = (box[:, 1] - box[:, 0]).where(unlabelled, 0) * 1.5
        points = torch.where(unlabelled[..., None], centre[..., None], points.to(dtype))
        extent = torch.where(unlabelled[..., None], centre[:, None], extent)
        counted = (labelled[:, 0] | unlabelled).to(dtype)
        return TargetPoses(area, valid, points, extent, counted, slack, unlabelled[:, 0])

    @override
    def similarity(self, pairs: ShapePairs[Poses], rules: EvalProtocol) -> Tensor:
        ours = pairs.detections
        theirs = pairs.targets
        size = at_once(pairs.target.device, _PAIRS_AT_ONCE)
        assert isinstance(theirs, TargetPoses)
        sigmas = constant(self._sigmas_for(ours.points.shape[2]), pairs.target.device)
        per_point = (-1 / (8 * sigmas.square())).to(theirs.area.dtype)
        per_target = 1 / (theirs.area + (2.0**-52 if self._is_cocos else 1e-7))
        sums = []
        for detection, target in zip(
            pairs.detection.split(size), pairs.target.split(size), strict=True
        ):
            offset = take(theirs.points, target).sub_(take(ours.points, detection)).abs_()
            squares = offset.sub_(take(theirs.slack, target)[..., None]).clamp_(min=0).square_()
            exponent = (
                (squares[:, 0] + squares[:, 1])
                .mul_(per_point)
                .mul_(take(per_target, target)[:, None])
            )
            # Far points would give subnormal numbers, which are slow.
            sums.append(exponent.clamp_(min=-80).exp_().mul_(take(theirs.counted, target)).sum(1))
        counts = theirs.counted.sum(1) + (0 if self._is_cocos else 1e-7)
        return torch.cat(sums).div_(take(counts, pairs.target)).nan_to_num_(0).to(rules.dtype)

    @override
    def window(self, shapes: Poses, axis: int, threshold: float) -> Window:
        """At least one labelled point must reach the threshold by itself."""
        axis = 1 - axis  # axis 1 prunes first, and people stand side by side
        low, high = shapes.extent[..., axis].double().T
        if not isinstance(shapes, TargetPoses):
            return Window(low, high)
        sigma = max(self._sigmas_for(shapes.points.shape[2]))
        reach = (shapes.area + 1e-7).mul_(8 * math.log(1 / threshold)).sqrt_().mul_(sigma)
        reach += shapes.slack[:, axis]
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
        return self.shapes(objects, side).extent.flatten(1).cpu().double()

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
        else:  # pycocotools wants a box in every result, if the first has one
            low, high = poses.extent.unbind(1)
            columns["bbox"] = torch.cat([low, high - low], 1).tolist()
        if side == "target":
            columns |= {
                "num_keypoints": (points[..., 2] > 0).sum(1).tolist(),
                "area": poses.area.tolist(),
            }
        return columns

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
