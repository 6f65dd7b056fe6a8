"""One validation or test epoch: every loader, on every rank."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pytorch_lightning import Trainer

from lightning_detmap.callbacks.checkpoints.weights import WeightSnapshot
from lightning_detmap.callbacks.loaders.evaluation import LoaderEvaluation
from lightning_detmap.callbacks.loaders.loop import EvaluationLoop
from lightning_detmap.callbacks.loaders.outputs import read_step, unreadable
from lightning_detmap.callbacks.ranks import share


class EvaluationEpoch:
    def __init__(
        self,
        trainer: Trainer,
        loop: EvaluationLoop,
        loaders: list[LoaderEvaluation],
        extract: Callable[[Any, Any], Any] | None,
    ) -> None:
        self._trainer, self.loop, self.loaders, self._extract = trainer, loop, loaders, extract
        self._step = "extract" if extract else "test_step" if trainer.testing else "validation_step"
        self._failure: str | None = None
        self.weights: WeightSnapshot | None = None  # as they were at the first batch
        self.is_complete = False

    def add(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int) -> None:
        trainer = self._trainer
        try:
            if not self._failure:
                step = read_step(outputs, batch, self._extract, self._step)
                self.loaders[dataloader_idx].add(step, batch_idx)
        except ValueError as error:
            if trainer.world_size == 1:
                raise
            # The other ranks can only be told where they all meet.
            self._failure = f"On rank {trainer.global_rank}, in batch {batch_idx}: {error}"
        if batch_idx == 0 and self.loop.in_step[dataloader_idx]:
            _raise_first(share(trainer, self._failure))

    def finish(self, class_names: Mapping[int, str], confidences: Mapping[str, float]) -> None:
        """Every rank calls this, and gets the same reports."""
        trainer = self._trainer
        cut_short = self.loop.was_cut_short(sum(loader.batches for loader in self.loaders))
        own = self._failure, cut_short, [loader.rank_share() for loader in self.loaders]
        failures, cuts, by_rank = zip(*share(trainer, own), strict=True)
        _raise_first(failures)
        for loader, shares in zip(self.loaders, zip(*by_rank, strict=True), strict=True):
            loader.finish(shares, trainer.global_rank, class_names, confidences)
        self.weights = self.loop.filled_in(self.weights)
        self.is_complete = not any(cuts) and not trainer.sanity_checking
        # One batch on each rank is too few to tell a step that skips it from one without `return`.
        enough = trainer.world_size if trainer.sanity_checking or any(cuts) else 0
        batches = sum(loader.batches for loader in self.loaders)
        if sum(loader.skipped for loader in self.loaders) == batches > enough:
            raise unreadable("predictions", None, self._step)

    def free_device(self) -> None:
        """The reports outlive the epoch, and training needs the memory."""
        for loader in self.loaders:
            for report in loader.reports.values():
                report.free_device()


def _raise_first(failures: Sequence[str | None]) -> None:
    if first := next(filter(None, failures), None):
        raise ValueError(first)
