"""One validation or test epoch: every loader, on every rank."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from pytorch_lightning import Trainer

from lightning_detmap.callbacks import internals
from lightning_detmap.callbacks.checkpoints.weights import WeightSnapshot
from lightning_detmap.callbacks.loaders.batch_reader import BatchReader
from lightning_detmap.callbacks.loaders.evaluation import LoaderEvaluation
from lightning_detmap.callbacks.loaders.loop import EvaluationLoop
from lightning_detmap.callbacks.ranks import all_gather


class EvaluationEpoch:
    def __init__(
        self,
        trainer: Trainer,
        loop: EvaluationLoop,
        loaders: list[LoaderEvaluation],
        reader: BatchReader,
    ) -> None:
        self._trainer, self.loop, self.loaders, self._reader = trainer, loop, loaders, reader
        self._failure: str | None = None
        self._unread: tuple[Any, int, int] | None = None  # a batch that is left to the metric
        self._is_first_batch = False
        self.weights: WeightSnapshot | None = None  # as they were at the first batch
        self.is_complete = False

    @contextmanager
    def reading(self) -> Iterator[None]:
        with ExitStack() as stack:
            listen = partial(self._reader.metric_input.listen, self._trainer, stack)
            stack.enter_context(internals.before_each_step(self._trainer, listen))
            stack.enter_context(internals.after_each_batch(self._trainer, self._end_batch))
            yield

    def add(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int) -> None:
        self._is_first_batch = batch_idx == 0 and self.loop.all_get_a_batch[dataloader_idx]
        if self._failure:
            return
        with self._sharing_failures(batch_idx):
            if step := self._reader.from_outputs(outputs, batch):
                self.loaders[dataloader_idx].add(step, batch, batch_idx)
            else:
                self._unread = batch, batch_idx, dataloader_idx

    def finish(self, class_names: Mapping[int, str], confidences: Mapping[str, float]) -> None:
        """Every rank calls this, and gets the same reports."""
        trainer = self._trainer
        cut_short = self.loop.was_cut_short(sum(loader.counts.batches for loader in self.loaders))
        own = (
            self._failure,
            cut_short,
            self.weights is not None,
            [one.rank_result() for one in self.loaders],
        )
        failures, cuts, have_weights, by_rank = zip(*all_gather(trainer, own), strict=True)
        _raise_first(failures)
        for loader, results in zip(self.loaders, zip(*by_rank, strict=True), strict=True):
            loader.finish(results, trainer.global_rank, class_names, confidences)
        self.weights = self.loop.filled_in(self.weights, have_weights)
        self.is_complete = not any(cuts) and not trainer.sanity_checking
        # One batch on each rank is too few to tell a step that skips it from one without `return`.
        enough = trainer.world_size if trainer.sanity_checking or any(cuts) else 0
        batches = sum(loader.counts.batches for loader in self.loaders)
        if sum(loader.counts.skipped for loader in self.loaders) == batches > enough:
            raise self._reader.error

    def free_device(self) -> None:
        """The reports outlive the epoch, and training needs the memory."""
        for loader in self.loaders:
            for report in loader.reports.values():
                report.free_device()

    def _end_batch(self) -> None:
        unread, self._unread = self._unread, None
        if unread:
            batch, batch_idx, dataloader_idx = unread
            with self._sharing_failures(batch_idx):
                step, layout = self._reader.from_metric() or (None, None)
                self.loaders[dataloader_idx].add(step, batch, batch_idx, layout)
        self._reader.metric_input.forget()
        if self._is_first_batch:
            _raise_first(all_gather(self._trainer, self._failure))

    @contextmanager
    def _sharing_failures(self, batch_idx: int) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            if self._trainer.world_size == 1:
                raise
            # The other ranks can only be told where they all meet.
            self._failure = f"On rank {self._trainer.global_rank}, in batch {batch_idx}: {error}"


def _raise_first(failures: Sequence[str | None]) -> None:
    if first := next(filter(None, failures), None):
        raise ValueError(first)
