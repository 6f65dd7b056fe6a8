"""One run of Lightning's validation or test loop, as all ranks see it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

from pytorch_lightning import Trainer
from torch.utils.data import DataLoader

from lightning_detmap.callbacks.internals import LoopPlan
from lightning_detmap.callbacks.loaders.tracking import LoaderTracker, length_of, trackable
from lightning_detmap.callbacks.ranks import all_gather

T = TypeVar("T")


class EvaluationLoop:
    """Every rank makes one, at the same time. The lists follow `dataloader_idx`."""

    def __init__(self, trainer: Trainer, plan: LoopPlan) -> None:
        self._trainer, self.plan = trainer, plan
        inner = [trackable(loader) for loader in plan.loaders]
        by_rank = all_gather(trainer, (plan.batches, [loader is not None for loader in inner]))
        self.working_ranks = [rank for rank, (batches, _) in enumerate(by_rank) if sum(batches)]
        # Whether every rank is known to get a first batch, where it can meet the others.
        self.all_get_a_batch = [
            all(i < len(batches) and batches[i] > 0 and tracked[i] for batches, tracked in by_rank)
            for i in range(len(plan.loaders))
        ]
        self.trackers = [*map(self._tracker, inner, self.all_get_a_batch)]

    def _tracker(self, loader: DataLoader | None, can_meet: bool) -> LoaderTracker | None:
        gather = partial(all_gather, self._trainer) if can_meet else None
        return None if loader is None else LoaderTracker(loader, self._trainer.world_size, gather)

    @property
    def is_idle(self) -> bool:
        """Whether this rank has no batches, so that Lightning calls none of its hooks."""
        return self._trainer.global_rank not in self.working_ranks

    @property
    def is_leading(self) -> bool:
        """Whether this is the first rank that has batches."""
        return self._trainer.global_rank == self.working_ranks[0]

    @property
    def may_lead(self) -> bool:
        """Whether this rank may be the first to get a batch. Iterable data can turn out empty."""
        return self.is_leading or not any(self.all_get_a_batch)

    def from_leading_rank(self, value: T) -> T:
        values: list[Any] = all_gather(self._trainer, value if self.is_leading else None)
        return values[self.working_ranks[0]]

    def filled_in(self, value: T | None, has_one: Sequence[bool]) -> T | None:
        """This rank's value. A rank that got no batch has none, and takes that of another."""
        if all(has_one) or not any(has_one):
            return value
        source = has_one.index(True)
        given = all_gather(self._trainer, value if self._trainer.global_rank == source else None)
        return given[source] if value is None else value

    def begin_batch(self, index: int) -> None:
        if tracker := self.trackers[index]:
            tracker.begin_batch()

    def is_limited(self, index: int) -> bool:
        """Whether the Trainer stops before a tracked loader's end, as for `limit_val_batches`."""
        length = length_of(self.plan.loaders[index])
        return self.plan.batches[index] < (math.inf if length is None else length)

    def was_cut_short(self, batches_seen: int) -> bool:
        """After a resume, Lightning runs only as many batches as the loop had left."""
        return self.plan.resumes and batches_seen < sum(self.plan.batches) < math.inf

    @contextmanager
    def tracking(self) -> Iterator[None]:
        with ExitStack() as stack:
            for tracker in filter(None, self.trackers):
                stack.enter_context(tracker.tracking())
            yield
