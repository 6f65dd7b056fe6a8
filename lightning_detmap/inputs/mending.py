"""Reads one field image by image: untidy input is mended here, and bad input gets its message."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_detmap.geometry.boxes import corners, from_corners
from lightning_detmap.ops.threads import working_device

Images = Sequence[Mapping[str, Any]]


class Source(NamedTuple):
    name: str  # "preds" or "target"
    images: Images
    box_format: str

    def labels(self) -> tuple[Tensor, list[int]]:
        """The column, and each image's count."""
        parts = [self._tensor(image, "labels") for image in range(len(self.images))]
        for image, part in enumerate(parts):
            if part.ndim != 1 and part.numel():
                raise self._wrong_shape(image, "labels", "(n,)", part)
            if has_fractions(part):
                odd = part[part.frac() != 0][0]
                raise ValueError(f"Expected {self.name}[{image}]['labels'] to be whole, not {odd}")
        return _join(parts, "labels"), [part.numel() for part in parts]

    def column(self, key: str, counts: list[int], optional: bool) -> Tensor:
        """An `optional` field is zero in the images that lack it."""
        parts = [
            torch.zeros(count, device="cpu")
            if optional and self.images[image].get(key) is None
            else self._field(image, key, count)
            for image, count in enumerate(counts)
        ]
        return _join(parts, key)

    def masks(self, image: int, count: int) -> Tensor:
        """(count, H, W)"""
        masks = self._tensor(image, "masks")
        if count == 0 == masks.numel():
            return masks.reshape(0, 0, 0)
        if masks.ndim == 4 and masks.shape[1] == 1:
            masks = masks[:, 0]
        if masks.ndim != 3 or masks.shape[0] != count:
            raise self._wrong_shape(image, "masks", f"({count}, H, W) like its labels", masks)
        return masks

    def _field(self, image: int, key: str, count: int) -> Tensor:
        value, shape = self._tensor(image, key), (count, 4) if key == "boxes" else (count,)
        if count == 0 == value.numel():
            return value
        if value.shape != shape:
            raise self._wrong_shape(image, key, f"{shape} like its labels", value)
        # torchvision's BoundingBoxes state their own format.
        own_format = getattr(getattr(self.images[image][key], "format", None), "name", "").lower()
        if own_format and own_format != self.box_format:
            exact = value.to(working_device(value.device)).double()
            return from_corners(corners(exact, own_format), self.box_format)
        return value

    def _tensor(self, image: int, key: str) -> Tensor:
        fields, where = self.images[image], f"{self.name}[{image}]"
        if not isinstance(fields, Mapping):
            raise ValueError(f"Expected {where} to be a dict, but got {type(fields).__name__}")
        if key not in fields:
            raise ValueError(f"Expected {where} to have {key!r}, but it has {[*fields]}")
        try:
            return as_tensor(fields[key])
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"Expected {where}[{key!r}] to be a tensor or an array of numbers, "
                f"but got {fields[key]!r:.80}"
            ) from error

    def _wrong_shape(self, image: int, key: str, expected: str, value: Tensor) -> ValueError:
        return ValueError(
            f"Expected {self.name}[{image}][{key!r}] to have shape {expected}, "
            f"but got {tuple(value.shape)}"
        )


def as_tensor(value: Any) -> Tensor:
    """A plain tensor without gradients, from a tensor, a subclass, an array or a list."""
    if isinstance(value, Tensor):
        plain = value if type(value) is Tensor else value.as_subclass(Tensor)
        return plain.detach() if plain.requires_grad else plain
    return torch.from_numpy(np.array(value, order="C"))


def has_fractions(labels: Tensor) -> bool:
    return labels.is_floating_point() and bool((labels.frac() != 0).any())


def widen(column: Tensor, key: str) -> Tensor:
    """To a type that joins with any other batch's column without rounding."""
    if key == "labels" or not column.is_floating_point():
        return column.long()
    return column if column.element_size() >= 4 else column.float()


def _join(parts: list[Tensor], key: str) -> Tensor:
    filled = [widen(part, key) for part in parts if part.numel()]
    if not filled:
        return widen(torch.zeros((0, 4) if key == "boxes" else 0, device="cpu"), key)
    return torch.cat([part.to(filled[0].device) for part in filled])
