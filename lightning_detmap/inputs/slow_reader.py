"""The slow reader: image by image, it tidies what it can and says what is wrong otherwise."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from lightning_detmap.inputs.batch import Objects
from lightning_detmap.inputs.fields import (
    LABELS,
    Annotations,
    Field,
    Side,
    as_tensor,
    concatenate,
    has_visible_fractions,
    widen,
)

_LEFT_BEHIND = (
    "A transform such as `SanitizeBoundingBoxes` may have removed objects from the other fields "
    "only: have its `labels_getter` return this field too, or drop the field."
)


class FieldReader:
    def __init__(self, side: Side, images: Annotations) -> None:
        self._side, self._images = side, images

    def objects(self, fields: Sequence[Field]) -> Objects:
        """With every field but those that come in parts."""
        labels = [self._labels(image) for image in range(len(self._images))]
        counts = [part.numel() for part in labels]
        columns = {
            field.key: _join(self.tensors(field, counts), field)
            for field in fields
            if not field.in_parts
            and (not field.optional or any(field.key in image for image in self._images))
        }
        return Objects(counts, _join(labels, LABELS), columns)

    def tensors(self, field: Field, counts: Sequence[int]) -> list[Tensor]:
        """One for each image."""
        return [self._checked(image, field, count) for image, count in enumerate(counts)]

    def _labels(self, image: int) -> Tensor:
        labels = self._tensor(image, LABELS)
        if labels.squeeze().ndim > 1 and labels.numel():
            raise self._wrong_shape(image, LABELS, "(n,)", labels)
        labels = labels.flatten()
        if has_visible_fractions(labels):
            odd = labels[labels.frac() != 0][0]
            raise ValueError(f"Expected {self._side}[{image}]['labels'] to be whole, not {odd}")
        return labels

    def _checked(self, image: int, field: Field, count: int) -> Tensor:
        if field.optional and self._images[image].get(field.key) is None:
            return torch.zeros((count, *field.fixed_row_shape), device="cpu")
        value = self._tensor(image, field)
        if count == 0 == value.numel():
            return value.reshape(0, *field.fixed_row_shape)
        if field.convert:
            value = field.convert(self._images[image][field.key], value)
        wanted = (count, *field.row_shape)
        if (reshaped := _reshaped(value, count, field)) is None:
            shape = str(wanted).replace("'", "")
            error = self._wrong_shape(image, field, f"{shape} like its labels", value)
            if field.optional and value.ndim and len(value) > count:
                raise ValueError(f"{error}. {_LEFT_BEHIND}")
            raise ValueError(f"{error}. {field.advice}") if field.advice else error
        return reshaped

    def _tensor(self, image: int, field: Field) -> Tensor:
        values: Any = self._images[image]
        where, key = f"{self._side}[{image}]", field.key
        if not isinstance(values, Mapping):
            raise ValueError(f"Expected {where} to be a dict, but got {type(values).__name__}")
        if key not in values:
            raise ValueError(f"Expected {where} to have {key!r}, but it has {[*values]}")
        try:
            return as_tensor(values[key])
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"Expected {where}[{key!r}] to be a tensor or an array of numbers, "
                f"but got {values[key]!r:.80}"
            ) from error

    def _wrong_shape(self, image: int, field: Field, expected: str, value: Tensor) -> ValueError:
        return ValueError(
            f"Expected {self._side}[{image}][{field.key!r}] to have shape {expected}, "
            f"but got {tuple(value.shape)}"
        )


def _reshaped(value: Tensor, count: int, field: Field) -> Tensor | None:
    """Axes of length 1 may be lacking or extra, as in (n, 1) scores or (n, 1, H, W) masks."""
    if value.shape[:1] == (count,) and field.fits(value.shape[1:]):
        return value
    fixed = [*takewhile(lambda length: isinstance(length, int), (count, *field.row_shape))]
    split = value.ndim - (1 + len(field.row_shape) - len(fixed))
    if split < 0 or [n for n in value.shape[:split] if n != 1] != [n for n in fixed if n != 1]:
        return None
    value = value.reshape(*map(int, fixed), *value.shape[split:])
    return value if field.fits(value.shape[1:]) else None


def _join(parts: list[Tensor], field: Field) -> Tensor:
    filled = [widen(part, field) for part in parts if part.numel()]
    if not filled:
        return widen(torch.zeros((0, *field.fixed_row_shape), device="cpu"), field)
    if len(shapes := {tuple(part.shape[1:]) for part in filled}) > 1:
        raise ValueError(f"Expected all {field.key!r} to have one shape, but got {sorted(shapes)}")
    return concatenate([part.to(filled[0].device) for part in filled])
