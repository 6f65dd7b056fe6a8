"""Batches that have been read, and wait to be matched together."""

from collections.abc import Sequence

import torch

from lightning_detmap.inputs.batch import Batch, join_batches
from lightning_detmap.inputs.fields import Field, Side
from lightning_detmap.ops.threads import thread_count

_JOIN_AT_COUNT = 32  # each batch is a dozen Python objects, which slow the allocator and the GC
_JOIN_AT_BYTES = 56 << 20
_SMALL_COST = 1 << 15
_CHUNK_COST = 1 << 18


class WaitingBatches:
    def __init__(self, fields: dict[Side, tuple[Field, ...]]) -> None:
        self.cost = 0  # of matching them, in boxes
        self._fields = fields
        self._older: list[Batch] = []
        self._recent: list[Batch] = []
        self._spare_bytes = 0

    def add(self, batch: Batch) -> None:
        self._recent.append(batch)
        self.cost += batch.cost
        self._spare_bytes += batch.spare_bytes
        if len(self._recent) == _JOIN_AT_COUNT or self._spare_bytes >= _JOIN_AT_BYTES:
            self._compact_recent()

    def chunks(self) -> tuple[list[list[Batch]], torch.device]:
        """The batches in order, in tasks of about equal cost, and where to match them."""
        batches = self._older + self._recent
        device, count = _device_of(batches), 1
        if device.type == "cpu":
            threads = thread_count(device, self.cost)
            count = threads * max(1, round(self.cost / (threads * _CHUNK_COST)))
        chunks: list[list[Batch]] = [[] for _ in range(count)]
        before = 0
        for batch in batches:
            middle = before + batch.cost // 2
            chunks[middle * count // (self.cost + 1)].append(batch)
            before += batch.cost
        return [chunk for chunk in chunks if chunk], device

    def __bool__(self) -> bool:
        return bool(self._older or self._recent)

    def _compact_recent(self) -> None:
        recent, cost = self._recent, sum(batch.cost for batch in self._recent)
        if self._spare_bytes or cost < _SMALL_COST:  # larger ones would make the chunks uneven
            recent = [join_batches(recent, self._fields, _device_of(recent))]
            self.cost += recent[0].cost - cost
        self._older += recent
        self._recent, self._spare_bytes = [], 0


def _device_of(batches: Sequence[Batch]) -> torch.device:
    """An image without detections often comes as empty CPU tensors, so go by the fullest."""
    return max(batches, key=lambda batch: batch.detections.labels.numel()).device
