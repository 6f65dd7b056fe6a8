"""Notes which dataset indices went into each batch, while the loader yields what it always does."""

import itertools
import operator
import pickle
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from pytorch_lightning.utilities.seed import isolate_rng
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from lightning_detmap.callbacks import internals
from lightning_detmap.callbacks.loaders.collation import Digest, SampleMarks, digest, rows_behind

Index = int | str  # a dataset's index, or the `repr` of one that is no integer
_clock = itertools.count(1)


class ImageSource(NamedTuple):
    sample: Index
    part: int = 0  # where one sample gives several images
    other_candidates: str = ""  # the batch's other indices, if it could be from any of them


@dataclass
class LoadedSamples:
    """What one rank's loader fetched in one pass."""

    dataset_size: int | None
    is_sharded: bool  # by a `DistributedSampler`, so every rank has the same data set
    sampler_size: int | None  # before any sharding
    has_plain_batches: bool  # no batch sampler of the user's comes after the sampler
    sampled: list[Index]  # from the sampler, before Lightning's sharding
    fetched: list[Index]
    digests: dict[Index, Digest]
    is_augmented: bool  # loading a sample drew random numbers


@dataclass
class _CollateNotes:
    samples: int | None = None  # fewer than the indices if the data set dropped some
    may_drop: bool = False  # the collate function is not torch's own
    origins: dict[int, list[int]] = field(default_factory=dict)
    digests: list[Digest] = field(default_factory=list)
    is_augmented: bool = False


def trackable(loader: Any) -> DataLoader | None:
    """The map-style `DataLoader` that this is, or that it passes on, as a prefetcher does."""
    parts = [loader] if isinstance(loader, DataLoader) else getattr(loader, "__dict__", {}).values()
    inner = [part for part in parts if isinstance(part, DataLoader)]
    if len(inner) != 1 or isinstance(inner[0].dataset, IterableDataset):
        return None
    return inner[0] if length_of(inner[0]) == length_of(loader) else None


class LoaderTracker:
    """For one pass over one loader. `all_gather` is given if every rank will get a batch."""

    def __init__(self, loader: DataLoader, ranks: int, all_gather: Callable | None) -> None:
        self._loader, self._all_gather = loader, all_gather
        self._sampler: Any = getattr(loader.batch_sampler, "sampler", loader.sampler)
        self._is_sharded = getattr(self._sampler, "num_replicas", 1) > 1 and isinstance(
            self._sampler, DistributedSampler
        )
        self._needs_digests = ranks > 1 and not self._is_sharded
        self._sampled: list[Index] | None = None
        self._rank_zeros_order: list[Index] = []
        self._recordings: list[_Recording] = []
        self._recording: _Recording | None = None

    @contextmanager
    def tracking(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(internals.intercepted_iterators(self._loader, self._new_iterator))
            kept = internals.persistent_iterator(self._loader)
            if isinstance(kept, _TrackedIterator):
                self._recordings.append(kept.recording)
            elif kept is not None:
                with isolate_rng(), _isolated(self._loader.generator):
                    internals.renew_persistent_iterator(self._loader)
            if internals.is_a(self._sampler, "DistributedSamplerWrapper"):
                stack.enter_context(
                    internals.intercepted_sampling(self._sampler, self._in_common_order)
                )
            yield

    def begin_batch(self) -> None:
        """The user's hooks may iterate the loader too. Lightning's iterator has just yielded."""
        if not self._recording:
            self._recording = max(self._recordings, key=lambda one: one.last_yield, default=None)

    def sources(
        self, batch_idx: int, batch: Any, targets: Sequence[Any]
    ) -> tuple[list[ImageSource], int] | None:
        """Where each of the targets came from, and how many of the batch's images are not there.

        None if the loader has an unknown way to make its batches.
        """
        if not self._recording or batch_idx >= len(self._recording.notes):
            return None
        indices, notes = self._recording.indices[batch_idx], self._recording.notes[batch_idx]
        images = len(targets)
        in_batch = notes.origins.get(images) or notes.origins.get(len(indices))
        order = in_batch or list(range(len(indices)))
        not_given = 0
        if len(order) > images and (notes.origins or not notes.may_drop):
            not_given, rows = len(order) - images, rows_behind(targets, batch, len(order))
            order = order if rows is None else [order[row] for row in rows]
        if len(order) == images and notes.samples in (None, len(indices)):
            return [ImageSource(indices[position]) for position in order], not_given
        others = repr(indices[1:]) if indices[1:] else ""
        return [ImageSource(indices[0], part, others) for part in range(images)], not_given

    def loaded_samples(self) -> LoadedSamples:
        recording, loader = self._recording or _Recording(()), self._loader
        batches = list(zip(recording.indices, recording.notes, strict=False))
        fetched = [index for indices, _ in batches for index in indices]
        plain = loader.batch_size is not None or type(loader.batch_sampler) is BatchSampler
        source = self._sampler.dataset if self._is_sharded else self._sampler
        return LoadedSamples(
            length_of(loader.dataset),
            self._is_sharded,
            length_of(source),
            plain or loader.batch_sampler is None,
            fetched if self._sampled is None else self._sampled,
            fetched,
            {i: one for ids, notes in batches for i, one in zip(ids, notes.digests, strict=False)},
            any(notes.is_augmented for _, notes in batches),
        )

    def _new_iterator(self, make_own: Callable[[], Any]) -> "_TrackedIterator":
        loader = self._loader
        batched = loader.batch_sampler is not None
        name = "batch_sampler" if batched else "sampler"
        recording = _Recording(getattr(loader, name), batched)
        collate = _Collate(loader.collate_fn, loader.worker_init_fn, batched, self._needs_digests)
        changes = {name: recording, "collate_fn": collate, "worker_init_fn": collate.start_worker}
        # Only batches that come in order can be paired with their indices.
        with internals.replaced(loader, in_order=True, **changes):
            iterator = make_own()
        self._recordings.append(recording)
        return _TrackedIterator(iterator, recording, collate)

    def _in_common_order(self, items: list[Any]) -> list[Any]:
        """Each rank takes its part of what its own sampler gave, so all need one order."""
        own = [_index(item) for item in items]
        # Only once, as a hook may iterate again on one rank.
        if self._all_gather and self._sampled is None:
            self._rank_zeros_order = self._all_gather(own)[0]
        order = self._rank_zeros_order if Counter(self._rank_zeros_order) == Counter(own) else own
        item_of = dict(zip(own, items, strict=True))
        items = [item_of[index] for index in order]
        self._sampled = [index for item in items for index in _indices(item, batched=False)]
        return items


class _Recording:
    """Stands in for the loader's sampler or batch sampler."""

    def __init__(self, sampler: Any, batched: bool = False) -> None:
        self._sampler, self._batched = sampler, batched
        self.indices: list[list[Index]] = []  # by batch
        self.notes: list[_CollateNotes] = []
        self.last_yield = 0

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        self.indices, self.notes = [], []
        return map(self._noted, self._sampler)

    def _noted(self, item: Any) -> Any:
        item = list(item) if self._batched and isinstance(item, Iterator) else item
        self.indices.append(_indices(item, self._batched))
        return item


class _Collate:
    """Runs in the loader's workers, and sends its notes along with each batch."""

    def __init__(self, collate: Callable, start: Any, batched: bool, needs_digests: bool) -> None:
        self._collate, self._start = collate, start
        self._batched, self._needs_digests = batched, needs_digests
        self._generators = b""

    def start_worker(self, worker: int) -> None:
        if self._start:
            self._start(worker)
        self.begin_batch()

    def begin_batch(self) -> None:
        self._generators = _generator_states() if self._needs_digests else b""

    def __call__(self, samples: Any) -> tuple[Any, _CollateNotes]:
        notes, marks = _CollateNotes(), None
        listed = self._batched and isinstance(samples, list)
        notes.samples = len(samples) if listed else None
        is_own = self._collate is not torch.utils.data.default_collate
        notes.may_drop = listed and is_own and len(samples) > 1
        # Samples may hold anything. Without notes, they are taken to keep their order.
        with suppress(Exception):
            if self._needs_digests:
                notes.is_augmented = _generator_states() != self._generators
                notes.digests = [digest(sample) for sample in (samples if listed else [samples])]
            if notes.may_drop:
                marks = SampleMarks(samples)
        batch = self._collate(samples)
        with suppress(Exception):
            notes.origins = marks.origins(batch) if marks else {}
        self.begin_batch()
        return batch, notes


class _TrackedIterator:
    """Takes the notes off each batch again."""

    def __init__(self, iterator: Any, recording: _Recording, collate: _Collate) -> None:
        self._own, self.recording, self._collate = iterator, recording, collate

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def __reduce__(self) -> tuple:
        return type(None), ()  # a loader's iterator can't be copied

    def __len__(self) -> int:
        return len(self._own)

    def __iter__(self) -> "_TrackedIterator":
        return self

    def __next__(self) -> Any:
        self._collate.begin_batch()
        batch, notes = next(self._own)
        self.recording.notes.append(notes)
        self.recording.last_yield = next(_clock)
        return batch


@contextmanager
def _isolated(generator: torch.Generator | None) -> Iterator[None]:
    state = generator.get_state() if generator else None
    yield
    if generator and state is not None:
        generator.set_state(state)


def _indices(item: Any, batched: bool) -> list[Index]:
    # With `batch_size=None`, a batch sampler may serve as the sampler.
    return [*map(_index, item)] if batched or isinstance(item, list) else [_index(item)]


def _index(item: Any) -> Index:
    try:
        return operator.index(item)
    except TypeError:
        return repr(item)


def length_of(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None


def _generator_states() -> bytes:
    return pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()))
