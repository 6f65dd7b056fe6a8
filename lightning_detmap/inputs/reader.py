"""Users' per-image dicts -> a checked `Batch` that shares no memory with them.

The fast reader here costs one `torch.cat` per field and no wait for the device. It runs for every
batch, and its Python overhead is most of a small batch's cost. `slow_reader` reads the rest.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_detmap.inputs.batch import Batch, Objects
from lightning_detmap.inputs.fields import (
    LABELS,
    Annotations,
    Field,
    Side,
    concatenate,
    has_visible_fractions,
    widen,
)
from lightning_detmap.inputs.label_lists import read_label_lists
from lightning_detmap.inputs.sample_ids import SampleIds, read_ids
from lightning_detmap.inputs.slow_reader import FieldReader
from lightning_detmap.inputs.subsets import Subsets, read_subsets
from lightning_detmap.rules.settings import Settings

_PLAIN = {Tensor}
_WIDE_FLOATS = (torch.float32, torch.float64)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.uint8)
_cat, _numel = torch.cat, Tensor.numel
_NO_KEYS = frozenset[str]()


def read_batch(
    preds: Annotations,
    target: Annotations,
    settings: Settings,
    ids: SampleIds | None = None,
    subsets: Subsets | None = None,
) -> Batch:
    of_preds, of_target = settings.fields["preds"], settings.fields["target"]
    detections = _read_fast(preds, of_preds) or FieldReader("preds", preds).objects(of_preds)
    targets = _read_fast(target, of_target) or FieldReader("target", target).objects(of_target)
    if len(preds) != len(target):
        raise ValueError(
            f"Expected `preds` and `target` to have one dict per image each, "
            f"but got {len(preds)} and {len(target)}"
        )
    objects, spare_bytes = sum(detections.counts) + sum(targets.counts), 0
    cost = len(preds) + objects * settings.cost_per_object
    for field in settings.packed_fields:
        assert field.pack
        packed = field.pack(
            FieldReader("preds", preds).tensors(field, detections.counts),
            FieldReader("target", target).tensors(field, targets.counts),
        )
        detections.columns[field.key], targets.columns[field.key] = packed
        cost += sum(part.cost for parts in packed for part in parts)
        spare_bytes += sum(part.spare_bytes for parts in packed for part in parts)
    if settings.protocol.is_federated:
        targets.columns |= read_label_lists(target)
    # Each object that is kept per batch also costs the garbage collector time.
    read = None if ids is None else read_ids(ids, len(preds))
    names = None if subsets is None else read_subsets(subsets, len(preds))
    return Batch(detections, targets, read, names, cost, spare_bytes)


def read_side(images: Annotations, side: Side, settings: Settings) -> Objects:
    """The predictions or the targets alone."""
    fields, reader = settings.fields[side], FieldReader(side, images)
    objects = _read_fast(images, fields) or reader.objects(fields)
    for field in fields:
        if field.pack:
            tensors = reader.tensors(field, objects.counts)
            objects.columns[field.key], _ = field.pack(tensors, [one[:0] for one in tensors])
    if settings.protocol.is_federated and side == "target":
        objects.columns |= read_label_lists(images)
    return objects


def _read_fast(images: Annotations, fields: Sequence[Field]) -> Objects | None:
    """None unless one `cat` per field gives the columns exactly."""
    try:
        parts = [*map(LABELS.get, images)]
        labels, keys = _cat(parts), _NO_KEYS.union(*images)
        if labels.dtype not in _INTEGERS:
            # One empty float tensor turns all labels into floats, which can round them.
            if any(part.dtype != labels.dtype for part in parts) or has_visible_fractions(labels):
                return None
            labels = widen(labels.detach(), LABELS)
        [total], counts, columns = labels.shape, [*map(_numel, parts)], {}
        for field in fields:
            if (field.optional and field.key not in keys) or field.in_parts:
                continue
            parts = [*map(field.get, images)]
            column = concatenate(parts) if len(parts) > 1 else _cat(parts)
            shape = column.shape
            if shape[0] != total or (len(parts) > 1 and not _have_counts(parts, counts, shape)):
                return None
            if field.convert and {*map(type, parts)} != _PLAIN:
                return None
            if column.dtype not in _WIDE_FLOATS or column.requires_grad:
                column = widen(column.detach(), field)
            if shape != (total, *field.row_shape):
                column = field.convert(None, column) if field.convert else column
                if len(column) != total or not field.fits(column.shape[1:]):
                    return None
            columns[field.key] = column
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError):
        return None
    return Objects(counts, labels, columns)


def _have_counts(parts: list[Tensor], counts: list[int], joined: torch.Size) -> bool:
    """Asking for each one's `numel` takes a fifth of the time of its `len`."""
    row = joined.numel() // max(joined[0], 1)
    return [*map(_numel, parts)] == (counts if row == 1 else [row * count for count in counts])
