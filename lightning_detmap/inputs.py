"""Users' per-image dicts -> a checked `Batch` that shares no memory with them.

Tidy input costs one `torch.cat` per field and never waits for the device. Anything else goes
image by image, which is also where the error messages come from.
"""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_detmap.engine.batch import Batch, Objects
from lightning_detmap.engine.boxes import corners, from_corners
from lightning_detmap.engine.masks import pack_masks
from lightning_detmap.engine.primitives import working_device
from lightning_detmap.settings import Settings

Images = Sequence[Mapping[str, Any]]
SampleIds = Sequence[int | None] | Tensor | np.ndarray

_WIDE_FLOATS = (torch.float32, torch.float64)
_numel = Tensor.numel


def read_batch(preds: Images, target: Images, ids: SampleIds | None, settings: Settings) -> Batch:
    found, truth = _Reader("preds", preds, settings), _Reader("target", target, settings)
    if len(preds) != len(target):
        raise ValueError(
            f"Expected `preds` and `target` to have one dict per image each, "
            f"but got {len(preds)} and {len(target)}"
        )
    detections, targets = found.objects, truth.objects
    detections.scores = found.column("scores")
    targets.area = truth.optional("area")
    flagged = truth.optional(settings.protocol.flag_key)
    targets.flagged = None if flagged is None else flagged.bool()
    if "bbox" in settings.iou_types:
        detections.boxes, targets.boxes = found.column("boxes"), truth.column("boxes")
    if "segm" in settings.iou_types:
        for image in range(len(preds)):
            masks = found.masks(image), truth.masks(image)
            if masks[0].shape[1:] != masks[1].shape[1:] and masks[0].numel() and masks[1].numel():
                raise ValueError(
                    f"Expected preds[{image}]['masks'] and target[{image}]['masks'] to have one "
                    f"size, but got {tuple(masks[0].shape[1:])} and {tuple(masks[1].shape[1:])}"
                )
            detections.masks.append(pack_masks(masks[0]))
            targets.masks.append(pack_masks(masks[1]))
    return Batch(detections, targets, read_ids(ids, len(preds)))


def as_tensor(value: Any) -> Tensor:
    """A plain tensor without gradients, from a tensor, a subclass, an array or a list."""
    if isinstance(value, Tensor):
        plain = value if type(value) is Tensor else value.as_subclass(Tensor)
        return plain.detach() if plain.requires_grad else plain
    return torch.from_numpy(np.array(value, order="C"))


class _Reader:
    """Reads the fields of `preds` or of `target`."""

    __slots__ = ("box_format", "images", "name", "objects")

    def __init__(self, name: str, images: Images, settings: Settings) -> None:
        if not isinstance(images, list | tuple) and not isinstance(images, Sequence):
            raise ValueError(
                f"Expected `{name}` to be a list with one dict per image, "
                f"but got {type(images).__name__}"
            )
        self.name, self.images, self.box_format = name, images, settings.box_format
        labels, counts = self._joined("labels")
        if labels is None:
            parts = [self._field(image, "labels", None) for image in range(len(images))]
            labels, counts = self._join_parts(parts, "labels"), list(map(_numel, parts))
        self.objects = Objects(counts, labels)

    def column(self, key: str) -> Tensor:
        counts = self.objects.counts
        column, sizes = self._joined(key)
        if column is None or sizes != ([4 * n for n in counts] if key == "boxes" else counts):
            return self._join_parts([self._field(i, key, n) for i, n in enumerate(counts)], key)
        return column

    def optional(self, key: str | None) -> Tensor | None:
        """None if no image has the key. Zeros for the images that lack it."""
        given = [image.get(key) is not None for image in self.images] if key else []
        if key is None or not any(given):
            return None
        if all(given):
            return self.column(key)
        parts = [
            self._field(image, key, count) if given[image] else torch.zeros(count, device="cpu")
            for image, count in enumerate(self.objects.counts)
        ]
        return self._join_parts(parts, key)

    def masks(self, image: int) -> Tensor:
        """(count, H, W)"""
        masks, count = self._tensor(image, "masks"), self.objects.counts[image]
        if count == 0 == masks.numel():
            return masks.reshape(0, 0, 0)
        if masks.ndim == 4 and masks.shape[1] == 1:
            masks = masks[:, 0]
        if masks.ndim != 3 or masks.shape[0] != count:
            raise self._wrong_shape(image, "masks", f"({count}, H, W) like its labels", masks)
        return masks

    def _joined(self, key: str) -> tuple[Tensor | None, list[int]]:
        """The column and each image's number of elements, if one `cat` gives it exactly."""
        boxes = key == "boxes"
        try:
            parts = [image[key] for image in self.images]
            if boxes and set(map(type, parts)) != {Tensor}:  # a subclass may have its own format
                return None, []
            column = torch.cat(parts)
        except (LookupError, TypeError, ValueError, RuntimeError):
            return None, []
        if column.shape[1:] != ((4,) if boxes else ()):
            return None, []
        dtype = column.dtype
        if dtype != torch.int64 if key == "labels" else dtype not in _WIDE_FLOATS:
            # Joining unlike types can round: an empty float tensor turns all labels into floats.
            if any(part.dtype != dtype for part in parts) or _has_fractions(column, key):
                return None, []
            column = _widen(column, key)
        return column.detach() if column.requires_grad else column, list(map(_numel, parts))

    def _join_parts(self, parts: list[Tensor], key: str) -> Tensor:
        filled = [_widen(part, key) for part in parts if part.numel()]
        if not filled:
            return _widen(torch.zeros((0, 4) if key == "boxes" else 0, device="cpu"), key)
        return torch.cat([part.to(filled[0].device) for part in filled])

    def _field(self, image: int, key: str, count: int | None) -> Tensor:
        value = self._tensor(image, key)
        if not count and not value.numel():
            return value
        if count is None:
            if value.ndim != 1:
                raise self._wrong_shape(image, key, "(n,)", value)
        elif value.shape != (shape := (count, 4) if key == "boxes" else (count,)):
            raise self._wrong_shape(image, key, f"{shape} like its labels", value)
        if _has_fractions(value, key):
            raise ValueError(
                f"Expected {self.name}[{image}]['labels'] to be whole numbers: {value}"
            )
        # torchvision's BoundingBoxes state their own format.
        own_format = getattr(getattr(self.images[image][key], "format", None), "name", "").lower()
        if own_format and own_format != self.box_format:
            exact = value.to(working_device(value.device)).double()
            return from_corners(corners(exact, own_format), self.box_format)
        return value

    def _tensor(self, image: int, key: str) -> Tensor:
        fields = self.images[image]
        if not isinstance(fields, Mapping):
            raise ValueError(
                f"Expected {self.name}[{image}] to be a dict, but got {type(fields).__name__}"
            )
        if key not in fields:
            raise ValueError(
                f"Expected {self.name}[{image}] to have {key!r}, but it has {[*fields]}"
            )
        try:
            return as_tensor(fields[key])
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"Expected {self.name}[{image}][{key!r}] to be a tensor or an array of numbers, "
                f"but got {fields[key]!r:.80}"
            ) from error

    def _wrong_shape(self, image: int, key: str, expected: str, value: Tensor) -> ValueError:
        return ValueError(
            f"Expected {self.name}[{image}][{key!r}] to have shape {expected}, "
            f"but got {tuple(value.shape)}"
        )


def _has_fractions(column: Tensor, key: str) -> bool:
    return key == "labels" and column.is_floating_point() and bool((column.frac() != 0).any())


def _widen(column: Tensor, key: str) -> Tensor:
    """To a type that joins with any other batch's column without rounding."""
    if key == "labels" or not column.is_floating_point():
        return column.long()
    return column if column.dtype in _WIDE_FLOATS else column.float()


def read_ids(ids: Any, images: int) -> list[int | None]:
    if ids is None:
        return [None] * images
    try:
        values = ids.tolist() if hasattr(ids, "tolist") else ids
        numbers = [None if value is None else operator.index(value) for value in values]
    except TypeError:
        raise ValueError(f"Expected `sample_ids` to be integers, but got {ids!r:.80}") from None
    if len(numbers) != images:
        raise ValueError(f"Expected {images} `sample_ids`, one per image, but got {len(numbers)}")
    if any(number and not -(2**63) <= number < 2**63 for number in numbers):
        raise ValueError(f"Expected `sample_ids` to fit in 64 bits, but got {ids!r:.80}")
    return numbers
