"""`MeanAPMonitor`: Lightning's hooks, over the objects that evaluate, log and track the best."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from typing_extensions import override

from lightning_detmap.callbacks import internals
from lightning_detmap.callbacks.checkpoints.record import (
    Record,
    storage_key,
)
from lightning_detmap.callbacks.checkpoints.search import BestSearch
from lightning_detmap.callbacks.checkpoints.state import State, read_state
from lightning_detmap.callbacks.loaders.batch_reader import Sources
from lightning_detmap.callbacks.loaders.epoch_factory import EpochFactory
from lightning_detmap.callbacks.loaders.loop import EvaluationLoop
from lightning_detmap.callbacks.logging.epoch_logger import EpochLogger
from lightning_detmap.inputs.class_names import ClassNames, read_class_names
from lightning_detmap.metric import MeanAP
from lightning_detmap.report import Report


class MeanAPMonitor(internals.Callback):
    """Scores each validation and test, logs the scores and draws them. It saves no checkpoints.

    Args:
        metric: The rules to score by. The callback only reads its settings.
        class_names: A list, or a dict by label.
        extract: `(outputs, batch) -> (preds, targets)`, for a step that returns something else.
        figures_every: Draw at every this many validations, and at each test. 0 never draws.
        confusion_matrix: Whether to compute one.
        error_analysis: Whether to find error types and likely label mistakes.
        predict: `(module, batch) -> preds`, for a step that computes only a loss.
        read_from: Which of the module's own mAP metrics to read, if several get different input.
        prefix: Goes before each logged key. Several callbacks in one Trainer each need their own.
        print_table: Whether to print the per-class table when a Trainer's call ends.
        save_predictions: Write a COCO results file after `validate` and `test`.

    Attributes:
        reports: Those of the latest evaluation, by loader and IoU type.

    Raises:
        ValueError: If an argument is of the wrong kind, or the metric defines no fitness.
    """

    def __init__(
        self,
        metric: MeanAP | None = None,
        class_names: ClassNames | None = None,
        extract: Callable[[Any, Any], Any] | None = None,
        figures_every: int = 1,
        confusion_matrix: bool = True,
        *,
        error_analysis: bool = True,
        predict: Callable[[Any, Any], Any] | None = None,
        read_from: str | Sequence[str] = (),
        prefix: str = "",
        print_table: bool = True,
        save_predictions: bool = False,
    ) -> None:
        if not isinstance(prefix, str):
            raise ValueError(f"Expected `prefix` to be text, but got {prefix!r}")
        if read_from and (extract or predict):
            raise ValueError("`read_from` reads a metric's input: drop it, or `extract`/`predict`")
        self.prefix, self.class_names = prefix, read_class_names(class_names)
        self.reports: list[dict[str, Report]] = []
        sources = Sources(
            extract, predict, [read_from] if isinstance(read_from, str) else read_from
        )
        self._factory = EpochFactory(
            metric, sources, prefix, confusion_matrix, error_analysis, save_predictions
        )
        self.metric = self._factory.metric
        self._search = BestSearch()
        self._logger = EpochLogger(prefix, figures_every, print_table)
        self._epoch: Any = None  # an EvaluationEpoch, while one runs

    @property
    def report(self) -> Report | None:
        """The latest report of the deciding loader, for the first IoU type."""
        latest = self.reports[: self._search.deciding_loader + 1]  # a test may have fewer loaders
        return next(iter(latest[-1].values())) if latest else None

    @property
    def best_record(self) -> Record | None:
        """The checkpoint record of the best validation."""
        return self._search.best_record

    @property
    def best_report(self) -> Report | None:
        """The `report` of the best validation. None while that is from before a resume."""
        loaders = self._search.best_loaders
        return (
            next(iter(loaders[self._search.deciding_loader].reports.values())) if loaders else None
        )

    @property
    def prediction_files(self) -> list[str]:
        """On rank 0, the files that `save_predictions` wrote last, by loader."""
        return self._logger.prediction_files

    @property
    @override
    def state_key(self) -> str:
        return storage_key(self.prefix)

    # A Trainer's call

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._search.begin_fit(trainer)
        super().setup(trainer, pl_module, stage)
        internals.surround_evaluations(trainer, _around_evaluation)
        internals.after_checkpoint_hooks(trainer, _add_records)
        internals.before_weights_load(trainer, _note_file_under_test)
        self._logger.begin_stage(trainer, stage)

    @override
    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._logger.renderer.collect()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._logger.renderer.finish()  # the user may close a logger in `on_fit_end`

    @override
    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._logger.renderer.finish()

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._logger.end_stage(trainer, stage, self._search)

    # A validation or test

    @contextmanager
    def _around_evaluation(self, trainer: Trainer, loop: EvaluationLoop) -> Iterator[None]:
        self._search.begin_evaluation(trainer)
        self._epoch = self._factory.new_epoch(
            trainer, loop, self._logger.begin_epoch(trainer, loop)
        )
        try:
            note_weights = partial(self._note_weights, trainer)
            with internals.before_each_step(trainer, note_weights), self._epoch.reading():
                yield
            if loop.is_idle:
                self.on_validation_epoch_end(trainer, trainer.lightning_module)
                self.on_validation_end(trainer, trainer.lightning_module)
            if trainer.state.fn == "fit" and not trainer.sanity_checking:
                self._search.after_validation(trainer, self._epoch)
                self._logger.write_best(trainer, self._epoch, self.best_record)
        finally:
            self._epoch.free_device()
            self._epoch = None

    @override
    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._epoch.loop.begin_batch(dataloader_idx)

    def _note_weights(self, trainer: Trainer) -> None:
        if not self._epoch.weights and not trainer.sanity_checking:
            self._epoch.weights = self._search.snapshot(trainer, self._epoch.loop)

    @override
    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._epoch.add(outputs, batch, batch_idx, dataloader_idx)

    @override
    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        epoch = self._epoch
        confidences = self._search.history.confidences_for(epoch) if trainer.testing else {}
        epoch.finish(self.class_names, confidences)
        if not trainer.sanity_checking:
            self._logger.publish(trainer, epoch, self.class_names)
        if epoch.is_complete:
            self.reports = [loader.reports for loader in epoch.loaders]
            if not trainer.testing:
                self._search.note_validation(trainer, epoch)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._epoch.is_complete:
            self._logger.write(trainer, self._epoch)

    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end

    # Checkpoints

    @override
    def state_dict(self) -> State:
        return self._search.state()

    @override
    def load_state_dict(self, state_dict: State) -> None:
        """Done in `on_load_checkpoint`, which knows whether training resumes."""

    @override
    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == "fit" and (state := read_state(checkpoint, self.state_key)):
            self._search.resume(trainer, state)


def _monitors(trainer: Trainer) -> list[MeanAPMonitor]:
    """Looked up each time, since Lightning's `Tuner` takes the callbacks away for a while."""
    return [one for one in internals.callbacks_of(trainer) if isinstance(one, MeanAPMonitor)]


@contextmanager
def _around_evaluation(trainer: Trainer, plan: internals.LoopPlan) -> Iterator[None]:
    with ExitStack() as stack:
        monitors = _monitors(trainer)
        if monitors and (loop := EvaluationLoop(trainer, plan)).working_ranks:
            stack.enter_context(loop.tracking())
            for monitor in reversed(monitors):  # so that they finish in their order
                stack.enter_context(monitor._around_evaluation(trainer, loop))
        yield


def _add_records(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    for monitor in _monitors(trainer):
        if record := monitor._search.record_for(checkpoint):
            checkpoint[monitor.state_key] = record


def _note_file_under_test(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    if trainer.state.fn != "fit":
        for monitor in _monitors(trainer):
            key = monitor.state_key
            monitor._search.note_file_under_test(
                checkpoint.get(key), read_state(checkpoint, key) or {}
            )
