"""Images' detections and targets as flat columns, waiting to be matched."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from lightning_detmap.inputs.fields import Field, Side, concatenate
from lightning_detmap.inputs.sample_ids import SampleId
from lightning_detmap.ops.devices import working_device


@dataclass(slots=True)
class Objects:
    """The detections or the targets of some images, image after image."""

    counts: list[int]  # per image
    labels: Tensor  # (n,) integers
    columns: dict[str, Any]  # by key: (n, ...), or a packed field's parts. Optional ones may lack.


@dataclass(slots=True)
class Batch:
    detections: Objects
    targets: Objects
    ids: list[SampleId | None] | None  # per image, if any were given
    subsets: list[list[str] | None] | None
    cost: int  # of matching it, in boxes
    spare_bytes: int = 0  # that `join_batches` would free

    @property
    def device(self) -> torch.device:
        return working_device(self.detections.labels.device)


def join_batches(
    batches: Sequence[Batch], fields: dict[Side, tuple[Field, ...]], device: torch.device
) -> Batch:
    sides = [
        join_objects([batch.detections for batch in batches], fields["preds"], device),
        join_objects([batch.targets for batch in batches], fields["target"], device),
    ]
    ids = _per_image(batches, [batch.ids for batch in batches])
    subsets = _per_image(batches, [batch.subsets for batch in batches])
    cost = sum(batch.cost for batch in batches)
    for field in filter(lambda field: field.pack, fields["preds"]):  # compacting changes their cost
        cost += sum(part.cost for side in sides for part in side.columns[field.key])
        before = [side for batch in batches for side in (batch.detections, batch.targets)]
        cost -= sum(part.cost for side in before for part in side.columns[field.key])
    return Batch(sides[0], sides[1], ids, subsets, cost)


def _per_image(batches: Sequence[Batch], lists: list[list | None]) -> list | None:
    if lists.count(None) == len(lists):
        return None
    pairs = zip(batches, lists, strict=True)
    return [one for batch, given in pairs for one in given or [None] * len(batch.targets.counts)]


def join_objects(
    parts: Sequence[Objects], fields: Sequence[Field], device: torch.device
) -> Objects:
    def column(pieces: list[Any], row_shape: tuple[int, ...]) -> Tensor:
        with suppress(AttributeError, ValueError, RuntimeError):  # some lack it, or are elsewhere
            return concatenate(pieces).to(device)
        row_shape = next(
            (one.shape[1:] for one in pieces if one is not None and len(one)), row_shape
        )
        zeros = torch.zeros((1, *row_shape), dtype=torch.bool, device=device)
        filled = (
            zeros.expand(sum(part.counts), *row_shape) if one is None else one.to(device)
            for part, one in zip(parts, pieces, strict=True)
            if any(part.counts)
        )
        return concatenate([zeros[:0], *filled])

    columns: dict[str, Any] = {}
    given = [part.columns for part in parts]
    keys = set[str]().union(*given)
    for field in fields:
        if field.in_parts:
            columns[field.key] = field.compact(list(chain.from_iterable(map(field.get, given))))
        elif not field.optional or field.key in keys:
            columns[field.key] = column(
                [one.get(field.key) for one in given], field.fixed_row_shape
            )
    counts = list(chain.from_iterable([part.counts for part in parts]))
    return Objects(counts, column([part.labels for part in parts], ()).long(), columns)
