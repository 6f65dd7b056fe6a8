"""`MeanAPCallback`: the monitor, with the hooks that save checkpoints."""

import inspect
import string
from collections.abc import Callable, Sequence
from typing import Any, Literal

from pytorch_lightning import LightningModule, Trainer
from typing_extensions import override

from lightning_detmap.callbacks import internals
from lightning_detmap.callbacks.checkpoints.saving_search import SavingSearch
from lightning_detmap.callbacks.logging.keys import LoaderKeys
from lightning_detmap.callbacks.monitor import MeanAPMonitor
from lightning_detmap.inputs.class_names import ClassNames
from lightning_detmap.metric import MeanAP
from lightning_detmap.ops.text import as_file_name


class MeanAPCallback(MeanAPMonitor, internals.ModelCheckpoint):
    """Evaluates, logs and draws as `MeanAPMonitor` does, and keeps the best and last checkpoints.

    It is a `ModelCheckpoint`, so that `ckpt_path="best"`, `"last"` and the loggers find its files.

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
        monitor: The key that decides: "val/fitness", or "val_1/fitness" for the second loader.
        mode: By default "max" for this callback's keys, and "min" for others.
        filename: The best checkpoint's name, as a `ModelCheckpoint` template.
        auto_insert_metric_name: By default on, unless a "/" in a key would make a folder.
        save_last: Whether to write `last.ckpt` after each epoch.
        checkpoint_options: `ModelCheckpoint`'s other options, such as `dirpath` and `save_top_k`.

    Raises:
        ValueError: If an argument is of the wrong kind, or the metric defines no fitness.
        TypeError: If it is given one of `MeanAP`'s options.
    """

    _search: SavingSearch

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
        monitor: str | None = None,
        mode: Literal["min", "max"] | None = None,
        filename: str | None = None,
        auto_insert_metric_name: bool | None = None,
        save_last: bool = True,
        **checkpoint_options: Any,
    ) -> None:
        MeanAPMonitor.__init__(
            self,
            metric,
            class_names,
            extract,
            figures_every,
            confusion_matrix,
            error_analysis=error_analysis,
            predict=predict,
            read_from=read_from,
            prefix=prefix,
            print_table=print_table,
            save_predictions=save_predictions,
        )
        monitor = monitor or f"{prefix}val/fitness"
        filename = filename or as_file_name(prefix) + "best-{epoch}-{step}"
        if misplaced := checkpoint_options.keys() & inspect.signature(MeanAP).parameters.keys():
            name = min(misplaced)
            raise TypeError(f"`{name}` belongs to the metric: pass `metric=MeanAP({name}=...)`")
        own_keys = LoaderKeys.of_validation_key(monitor, self._factory.settings, prefix)
        if auto_insert_metric_name is None:
            fields = [field or "" for _, field, _, _ in string.Formatter().parse(filename)]
            auto_insert_metric_name = "/" not in "".join(fields)
        super(MeanAPMonitor, self).__init__(
            monitor=monitor,
            mode=mode or ("max" if own_keys else "min"),
            filename=filename,
            auto_insert_metric_name=auto_insert_metric_name,
            save_last=bool(save_last),  # a link would point at the best, not the last
            **checkpoint_options,
        )
        self._search = SavingSearch(self, own_keys)
        self._given_dirpath = self.dirpath

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and trainer.global_step == 0:  # a new Trainer logs to a new folder
            self.dirpath = self._given_dirpath
        super().setup(trainer, pl_module, stage)
        _move_ahead_of_unmonitored(self, trainer)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._search.files.start_clock()

    @override
    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        super().on_train_batch_end(trainer, *args, **kwargs)
        self._search.files.save_last_if_due(trainer)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._search.files.save_last(trainer)

    @override
    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        super().on_exception(trainer, pl_module, exception)
        self._search.files.save_on_exception(trainer)

    @override
    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._search.files.fill(checkpoint)


def _move_ahead_of_unmonitored(callback: MeanAPCallback, trainer: Any) -> None:
    """`ckpt_path="best"` asks the first checkpoint callback, which should have a monitor."""
    callbacks = internals.callbacks_of(trainer)  # a copy: Lightning is iterating over its own
    place = callbacks.index(callback)
    for index, other in enumerate(callbacks[:place]):
        if internals.is_a(other, "Checkpoint") and getattr(other, "monitor", None) is None:
            callbacks.insert(index, callbacks.pop(place))
            break
    trainer.callbacks = callbacks
