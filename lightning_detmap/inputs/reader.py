"""Users' per-image dicts -> a checked `Batch` that shares no memory with them.

Tidy input costs one `torch.cat` per field and no wait for the device. `fields` reads the rest.
This runs for every batch, and its Python overhead is most of a small batch's cost.
"""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_detmap.geometry.masks import pack_masks
from lightning_detmap.inputs.batch import Batch, Objects
from lightning_detmap.inputs.mending import Images, Source, has_fractions, widen
from lightning_detmap.rules.settings import Settings

SampleIds = Sequence[int | None] | Tensor | np.ndarray

_COLUMNS = {
    "boxes": "boxes",
    "scores": "scores",
    "area": "area",
    "iscrowd": "flagged",
    "difficult": "flagged",
}
_LISTS, _PLAIN = (list, tuple), {Tensor}
_WIDE_FLOATS = (torch.float32, torch.float64)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.uint8)
_cat, _numel = torch.cat, Tensor.numel


def read_batch(preds: Images, target: Images, ids: SampleIds | None, settings: Settings) -> Batch:
    found = _read_tidy(preds, True, settings) or _read_untidy("preds", preds, settings)
    truth = _read_tidy(target, False, settings) or _read_untidy("target", target, settings)
    if len(preds) != len(target):
        raise ValueError(
            f"Expected `preds` and `target` to have one dict per image each, "
            f"but got {len(preds)} and {len(target)}"
        )
    batch = Batch(found, truth, read_ids(ids, len(preds)))
    if "segm" in settings.iou_types:
        _read_masks(preds, target, batch)
    return batch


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


def _read_tidy(images: Images, scored: bool, settings: Settings) -> Objects | None:
    """None unless one `cat` per field gives the columns exactly."""
    if not isinstance(images, _LISTS):
        return None
    try:
        parts = [image["labels"] for image in images]
        counts, labels = [*map(_numel, parts)], _cat(parts)
        if labels.dtype not in _INTEGERS:
            labels = _widened(labels, parts, "labels")
        objects, tidy = Objects(counts, labels), labels.ndim == 1
        for key in _fields(images, scored, settings):
            parts = [image[key] for image in images]
            column, sizes = _cat(parts), [*map(_numel, parts)]
            if key == "boxes":
                tidy &= column.shape[1:] == (4,) and sizes == [4 * count for count in counts]
                tidy &= {*map(type, parts)} == _PLAIN  # a subclass may have a format of its own
            else:
                tidy &= column.ndim == 1 and sizes == counts
            if column.dtype not in _WIDE_FLOATS or column.requires_grad:
                column = _widened(column, parts, key)
            setattr(objects, _COLUMNS[key], column)
    except (LookupError, TypeError, ValueError, RuntimeError):
        return None
    return objects if tidy else None


def _widened(column: Tensor, parts: list[Tensor], key: str) -> Tensor:
    # Joining unlike types can round: one empty float tensor turns all labels into floats.
    if any(part.dtype != column.dtype for part in parts) or (
        key == "labels" and has_fractions(column)
    ):
        raise ValueError("not tidy")
    return widen(column.detach(), key)


def _read_untidy(name: str, images: Images, settings: Settings) -> Objects:
    if not isinstance(images, Sequence):
        raise ValueError(
            f"Expected `{name}` to be a list with one dict per image, not {type(images).__name__}"
        )
    source = Source(name, images, settings.box_format)
    labels, counts = source.labels()
    objects = Objects(counts, labels)
    for key in _fields(images, name == "preds", settings):
        column = source.column(key, counts, optional=key not in ("boxes", "scores"))
        setattr(objects, _COLUMNS[key], column)
    return objects


def _fields(images: Images, scored: bool, settings: Settings) -> list[str]:
    """The keys to read besides labels and masks."""
    keys = ["boxes"] if "bbox" in settings.iou_types else []
    if scored:
        return [*keys, "scores"]
    optional = {"area", settings.protocol.flag_key}
    return [*keys, *(set().union(*images) & optional)]


def _read_masks(preds: Images, target: Images, batch: Batch) -> None:
    found, truth = (
        [Source(name, images, "").masks(image, count) for image, count in enumerate(side.counts)]
        for name, images, side in [("preds", preds, batch.preds), ("target", target, batch.targets)]
    )
    for image, (ours, theirs) in enumerate(zip(found, truth, strict=True)):
        if len(ours) and len(theirs) and ours.shape[1:] != theirs.shape[1:]:
            raise ValueError(
                f"Expected preds[{image}]['masks'] and target[{image}]['masks'] to have one size, "
                f"but got {tuple(ours.shape[1:])} and {tuple(theirs.shape[1:])}"
            )
    packed = pack_masks(found + truth)
    batch.preds.masks = [part for stack in packed[: len(found)] for part in stack]
    batch.targets.masks = [part for stack in packed[len(found) :] for part in stack]
