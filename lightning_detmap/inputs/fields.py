"""The table of fields in an image's dict. Both readers follow it."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter, itemgetter
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from lightning_detmap.ops.devices import working_device
from lightning_detmap.rules.protocols import EvalProtocol

Annotations = Sequence[Mapping[str, Any]]  # a dict per image
Side = Literal["preds", "target"]
SIDES: tuple[Side, Side] = ("preds", "target")
_dtype = attrgetter("dtype")


@dataclass(frozen=True)
class Field:
    """A key that holds one value per object.

    Attributes:
        row_shape: Of one object's value. Text stands for a length that may be anything.
        sides: Whose dicts have it.
        optional: It is zero in the images that lack it.
        convert: `(value as given, its tensor) -> tensor`, before the shape is checked. The fast
            reader calls it with None for a whole batch, and only if the shape does not fit. It
            declines tensor subclasses, since they may state a format of their own.
        advice: Goes after the error for a wrong shape.
        per_image: It is one list of labels for the whole image.
        pack: For values too large to keep as they are: `(preds, targets)`, a tensor per image
            each, to two lists of parts. Each part has a `cost`, which is its matching's in boxes.
        compact: `parts -> parts`, to free their `spare_bytes`. Unlike `pack`, it may wait for the
            device.
    """

    key: str
    row_shape: tuple[int | str, ...] = ()
    sides: tuple[Side, ...] = SIDES
    optional: bool = False
    convert: Callable[[Any, Tensor], Tensor] | None = None
    advice: str = ""
    per_image: bool = False
    pack: Callable[[list[Tensor], list[Tensor]], tuple[list, list]] | None = None
    compact: Callable[[list], list] = list

    @cached_property
    def fixed_row_shape(self) -> tuple[int, ...]:
        """With 0 for each length that may be anything."""
        return tuple(0 if isinstance(length, str) else length for length in self.row_shape)

    @cached_property
    def get(self) -> Callable[[Mapping[str, Any]], Any]:
        return itemgetter(self.key)

    @cached_property
    def in_parts(self) -> bool:
        """Whether its column is a list of parts, not one tensor."""
        return bool(self.pack) or self.per_image

    def fits(self, row_shape: Sequence[int]) -> bool:
        return len(row_shape) == len(self.row_shape) and all(
            isinstance(wanted, str) or length == wanted
            for length, wanted in zip(row_shape, self.row_shape, strict=True)
        )


LABELS = Field("labels")  # read first, since it gives the number of objects
NOT_WHOLE = -(2**63)  # stands for a label such as 0.5
SCORES = Field("scores", sides=("preds",))
AREA = Field("area", sides=("target",), optional=True)
ZERO_AREA = sys.float_info.min  # how an area of 0 is stated, since 0 means that none is
RESULT_AREA = Field("result_area", sides=("preds",), optional=True)  # as pycocotools reads a file
LABEL_LISTS = tuple(
    Field(key, sides=("target",), optional=True, per_image=True)
    for key in ("neg_category_ids", "not_exhaustive_category_ids")
)


def field_table(
    of_geometries: Iterable[Field], rules: EvalProtocol
) -> dict[Side, tuple[Field, ...]]:
    """Each side's fields besides the labels."""
    flags = [Field(rules.flag_key, sides=("target",), optional=True)] if rules.flag_key else []
    lists = LABEL_LISTS if rules.is_federated else ()
    fields = [*of_geometries, SCORES, AREA, RESULT_AREA, *flags, *lists]
    # Where two geometries read one key, the one that requires it comes last and so decides.
    fields.sort(key=lambda field: not field.optional)
    return {
        side: tuple({field.key: field for field in fields if side in field.sides}.values())
        for side in SIDES
    }


def as_tensor(value: Any) -> Tensor:
    """A plain tensor without gradients, from a tensor, a subclass, an array or a list."""
    if isinstance(value, Tensor):
        plain = value if type(value) is Tensor else value.as_subclass(Tensor)
        return plain.detach() if plain.requires_grad else plain
    if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
        return torch.stack([as_tensor(row).to(value[0].device) for row in value])
    array = np.array(value, order="C")
    return torch.from_numpy(np.array(array.tolist()) if array.dtype == object else array)


def has_fractions(labels: Tensor) -> bool:
    return labels.is_floating_point() and bool((labels.frac() != 0).any())


def has_visible_fractions(labels: Tensor) -> bool:
    """Off the CPU, looking would need a wait. There `widen` marks them, for an error later."""
    return labels.is_cpu and has_fractions(labels)


def widen(column: Tensor, field: Field) -> Tensor:
    """To a type that joins with any other batch's column without rounding."""
    if field is LABELS and column.is_floating_point() and not column.is_cpu:
        return column.long().masked_fill_(column.frac() != 0, NOT_WHOLE)
    if field is LABELS or not column.is_floating_point():
        return column.long()
    return column if column.element_size() >= 4 else column.float()


def concatenate(parts: list[Tensor]) -> Tensor:
    """As `torch.cat`, but no integer is rounded, and empty parts have no say in the type."""
    if len({*map(_dtype, parts)}) > 1:
        parts = [part for part in parts if part.numel()] or parts[:1]
        if len({part.is_floating_point() for part in parts}) > 1:
            parts = [part.to(working_device(part.device)).double() for part in parts]
    return torch.cat(parts)
