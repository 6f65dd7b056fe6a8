"""Which dataset index each image of a batch has, worked out from the loader's sampler."""

from collections.abc import Sequence
from functools import cached_property
from numbers import Integral
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    SequentialSampler,
)

from lightning_detmap.callbacks.internals import is_a


class SampleOrder:
    """A sampler's padding repeats an index, so it counts once like any repeated id."""

    def __init__(self, loader: Any, ranks: int) -> None:
        self._ranks = ranks
        self._batches = _stock_batch_sampler(loader)
        self._sampler: Any = None if self._batches is None else self._batches.sampler

    def pin(self) -> bool:
        """Draw a lone process's sampler now, since a random one can't be asked what it drew."""
        sampler = self._sampler
        if self._ranks > 1 or self._batches is None or not hasattr(sampler, "__len__"):
            return False
        if type(sampler) in (SequentialSampler, list, range):
            return False
        self._batches.sampler = list(self._sampler)
        return True

    def unpin(self) -> None:
        if self._batches is not None:
            self._batches.sampler = self._sampler

    def ids(self, batch_idx: int, images: int) -> Sequence[int] | None:
        """None if position can't tell, or if collating changed the number of images."""
        if self._batches is None or self._indices is None:
            return None
        size = self._batches.batch_size
        ids = self._indices[batch_idx * size : (batch_idx + 1) * size]
        return ids if len(ids) == images else None

    @property
    def ranks_in_step(self) -> bool:
        """Whether every rank is known to get the same number of batches."""
        return self._indices is not None

    @cached_property
    def _indices(self) -> Sequence[int] | None:
        """Read at the first batch, when Lightning's wrapper has drawn this epoch's order."""
        if self._batches is None:
            return None
        sampler: Any = self._batches.sampler
        if self._ranks == 1:
            return _as_ids(list(sampler)) if hasattr(sampler, "__len__") else None
        # Under any other sampler, ranks may hold different data sets whose indices collide.
        if not isinstance(sampler, DistributedSampler) or sampler.num_replicas != self._ranks:
            return None
        if type(sampler).__iter__ is DistributedSampler.__iter__:
            return list(sampler)
        if is_a(sampler, "DistributedSamplerWrapper"):
            drawn: Any = sampler.dataset
            ids = _as_ids([drawn[position] for position in range(len(drawn))])
            return [ids[position] for position in DistributedSampler.__iter__(sampler)]
        return None


def _stock_batch_sampler(loader: Any) -> BatchSampler | None:
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None
    in_order = getattr(loader, "in_order", True) or loader.num_workers == 0
    batches: Any = loader.batch_sampler
    stock = isinstance(batches, BatchSampler) and type(batches).__iter__ is BatchSampler.__iter__
    return batches if stock and in_order else None


def _as_ids(drawn: list[Any]) -> Sequence[int]:
    """The indices themselves, unless they are no integers or are repeated on purpose."""
    if all(isinstance(index, Integral) for index in drawn) and len(set(drawn)) == len(drawn):
        return drawn
    return range(len(drawn))
