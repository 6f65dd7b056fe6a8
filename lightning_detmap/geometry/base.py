"""The one seam that knows geometry: what a kind of shape must offer, and IoU from that."""

import typing

import torch
from torch import Tensor

from lightning_detmap.geometry.boxes import Boxes
from lightning_detmap.geometry.masks import Masks
from lightning_detmap.inputs.batch import Objects
from lightning_detmap.ops.indexing import take
from lightning_detmap.rules.protocols import Protocol


class Shapes(typing.Protocol):
    area: Tensor  # (n,)

    def select(self, index: Tensor) -> "Shapes": ...

    def has_extent(self) -> Tensor:
        """(n,) bool: whether it covers any area."""

    def intersection(self, rows: Tensor, others: typing.Any, other_rows: Tensor) -> Tensor:
        """The shared area of each pair of rows. `others` is of the same kind."""

    def position(self, axis: int) -> Tensor:
        """(n,) float64. Shapes that overlap well have close positions on axes 0 and 1."""

    def reach(self, axis: int, iou: float) -> Tensor:
        """(n,) How far off the position of a shape with at least this IoU can be."""


def measure(
    objects: Objects, iou_type: str, box_format: str, rules: Protocol
) -> tuple[Shapes, Tensor]:
    """The objects' shapes, and whether each is well formed."""
    if iou_type == "segm":
        masks = Masks.join(objects.masks, objects.labels.device)
        return masks, torch.ones_like(objects.labels, dtype=torch.bool)
    assert objects.boxes is not None
    return Boxes.read(objects.boxes, box_format, rules)


class Overlap(typing.NamedTuple):
    detections: Shapes
    targets: Shapes
    crowds: Tensor | None  # (targets,) bool, None if there are none
    rules: Protocol

    def iou(self, detection: Tensor, target: Tensor) -> Tensor:
        """One value per pair, with the rounding of the protocol's original."""
        dtype = self.rules.dtype
        shared = self.detections.intersection(detection, self.targets, target).to(dtype)
        own = take(self.detections.area, detection).to(dtype)
        union = (own + take(self.targets.area, target).to(dtype)).sub_(shared)
        if self.rules.union_epsilon:
            union += self.rules.union_epsilon
        if self.crowds is not None:
            union = torch.where(take(self.crowds, target), own, union)
        return shared.div_(union).nan_to_num_(0)
