"""What a geometry must offer, and what it may."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from lightning_detmap.geometry.box_formats import BoxFormat, is_rotated
from lightning_detmap.geometry.coco_entries import CocoEntry
from lightning_detmap.inputs.batch import Objects
from lightning_detmap.inputs.fields import SIDES, Field, Side
from lightning_detmap.ops.indexing import take
from lightning_detmap.results import Outline
from lightning_detmap.rules.protocols import EvalProtocol

S = TypeVar("S", bound="Shapes")


@dataclass(frozen=True)
class GeometryOptions:
    """`MeanAP`'s arguments that only geometries read."""

    box_format: BoxFormat = "xyxy"
    target_box_format: BoxFormat | None = None
    keypoint_sigmas: tuple[float, ...] | None = None
    has_met_rotated: bool = False  # boxes that state a rotated format of their own

    @property
    def is_rotated(self) -> bool:
        return self.has_met_rotated or any(is_rotated(self.format_of(side)) for side in SIDES)

    def format_of(self, side: Side) -> BoxFormat:
        return (self.target_box_format if side == "target" else None) or self.box_format


class NeedsOptions(ValueError):
    """From a field's `convert`, for input that says itself that other options apply to it."""

    def __init__(self, message: str, options: GeometryOptions) -> None:
        super().__init__(message)
        self.options = options

    def __reduce__(self) -> tuple:
        return ValueError, self.args


@dataclass
class Shapes:
    """The shapes of n objects. A subclass adds tensors that have a row per object."""

    area: Tensor  # (n,), which decides the area range
    valid: Tensor  # (n,) bool. An invalid detection is a false positive, and a target an error.

    def select(self: S, rows: Tensor) -> S:
        columns = {name: one for name, one in vars(self).items() if isinstance(one, Tensor)}
        return replace(self, **{name: take(column, rows) for name, column in columns.items()})

    def has_extent(self) -> Tensor:
        """(n,) bool. A row without extent and with a negative label is padding."""
        return self.area > 0

    def ignored(self) -> Tensor | None:
        """(n,) bool: targets that don't count, and that each absorb one detection."""
        return None


class Window(NamedTuple):
    """An interval for each object. A pair can reach the threshold only if theirs overlap."""

    low: Tensor  # (n,) float64
    high: Tensor


@dataclass
class ShapePairs(Generic[S]):
    detections: S
    targets: S
    detection: Tensor  # (pairs,) rows of `detections`
    target: Tensor  # (pairs,) rows of `targets`
    is_crowd: Tensor | None  # (pairs,) bool, None if no target is a crowd


class Geometry(ABC, Generic[S]):
    """One kind of shape. A subclass needs `iou_type` and the three abstract methods."""

    iou_type: ClassVar[str]
    # As in COCO's files, a target that has a mask has that mask's area under every IoU type.
    has_exact_area: ClassVar[bool] = False
    is_in_torchmetrics: ClassVar[bool] = False
    cost = 1  # of matching one object, in boxes. It bounds how many wait in memory.

    def __init__(self, options: GeometryOptions, protocol: EvalProtocol) -> None:
        self.options, self.protocol = options, protocol

    @classmethod
    def serves(cls, options: GeometryOptions) -> bool:
        return True

    @abstractmethod
    def fields(self) -> Sequence[Field]:
        """The keys that it reads from each image's dict."""

    @abstractmethod
    def shapes(self, objects: Objects, side: Side) -> S:
        """From `objects.columns`, which has those fields, on the device of `objects.labels`."""

    @abstractmethod
    def similarity(self, pairs: ShapePairs[S], rules: EvalProtocol) -> Tensor:
        """(pairs,) from 0 to 1, in `rules.dtype`. It is what the IoU thresholds apply to."""

    def window(self, shapes: S, axis: int, threshold: float) -> Window | None:
        """On axis 0 or 1, to leave out pairs that can't match. Without one, all are compared."""
        return None

    def protocol_defaults(self) -> dict[str, Any]:
        """Fields of the protocol, such as `caps`, whose defaults differ for this geometry."""
        return {}

    def describe(self) -> dict[str, Any]:
        """Its options that change the scores, as plain data for the stored formats."""
        return {}

    def invalid_targets(self) -> tuple[str, str] | None:
        """For an error message: what is wrong with them, and what to do. None if none can be."""
        return f"shapes are not valid for iou_type={self.iou_type!r}", "Mend the labels."

    def bounds(self, objects: Objects, side: Side) -> Tensor | None:
        """(n, 4) float64 xyxy around each object, on the CPU. None if it has no coordinates."""
        return None

    def outlines(self, image: Mapping[str, Any], objects: Objects, side: Side) -> list[Outline]:
        """One for each object of one image, which is given both as it came and as it was read."""
        bounds = self.bounds(objects, side)
        if bounds is None:
            return [Outline([]) for _ in range(len(objects.labels))]
        corners = bounds[:, [0, 1, 2, 1, 2, 3, 0, 3, 0, 1]].reshape(-1, 5, 2)
        return [Outline([path]) for path in corners.numpy()]

    def from_coco(self, entry: CocoEntry, image: CocoEntry, side: Side) -> dict[str, Any]:
        """One object's value for each field. A `ValueError` says what is wrong with the entry."""
        raise ValueError(f"COCO files can't hold iou_type={self.iou_type!r}")

    def to_coco(self, image: Mapping[str, Any], objects: Objects, side: Side) -> dict[str, list]:
        """For one image, by COCO's keys, each object's value."""
        raise ValueError(f"COCO files can't hold iou_type={self.iou_type!r}")


def intersection_over_union(shared: Tensor, pairs: ShapePairs, rules: EvalProtocol) -> Tensor:
    """From each pair's shared area, with the rounding of the protocol's original."""
    shared = shared.to(rules.dtype)
    own = take(pairs.detections.area, pairs.detection).to(rules.dtype)
    union = (own + take(pairs.targets.area, pairs.target).to(rules.dtype)).sub_(shared)
    if rules.union_epsilon:
        union += rules.union_epsilon
    if pairs.is_crowd is not None:
        union = torch.where(pairs.is_crowd, own, union)
    return shared.div_(union).nan_to_num_(0)


def invalid_targets_error(geometries: Iterable[Geometry], count: int, where: str) -> ValueError:
    causes = filter(None, (one.invalid_targets() for one in geometries))
    faults, remedies = zip(*causes, strict=True)
    return ValueError(
        f"{count} target {' or '.join(faults)}, the first in {where}. {' '.join(remedies)}"
    )
