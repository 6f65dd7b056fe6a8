"""Lightning's two packages, and the few things that it does not make public.

`lightning.pytorch` and `pytorch_lightning` hold unrelated copies of every class, and each Trainer
recognises only its own. So our callbacks inherit from both, and classes are compared by name.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from pytorch_lightning import Trainer

if TYPE_CHECKING:
    from pytorch_lightning.callbacks import Callback as AnyCallback
    from pytorch_lightning.callbacks import ModelCheckpoint as AnyModelCheckpoint
else:
    _PACKAGES = ["pytorch_lightning"]
    if find_spec("lightning") and find_spec("lightning.pytorch"):
        _PACKAGES.insert(0, "lightning.pytorch")
    _COPIES = [import_module(f"{package}.callbacks") for package in _PACKAGES]

    class AnyCallback(*(copy.Callback for copy in _COPIES)):
        pass

    class AnyModelCheckpoint(*(copy.ModelCheckpoint for copy in _COPIES)):
        pass


__all__ = ["AnyCallback", "AnyModelCheckpoint"]


def is_a(instance: object, class_name: str) -> bool:
    return any(cls.__name__ == class_name for cls in type(instance).__mro__)


def callbacks_of(trainer: Any) -> list[Any]:
    return list(trainer.callbacks)


def is_trial(trainer: Any) -> bool:
    return bool(trainer.fast_dev_run)


def evaluation_loaders(trainer: Trainer) -> list[Any]:
    """One per `dataloader_idx`. Loaders that are zipped into one batch give one None."""
    loop: Any = trainer._active_loop
    return list(loop._combined_loader.flattened) if loop._is_sequential else [None]


def restart_loaders(trainer: Trainer) -> None:
    """Lightning starts to load before it calls the first hook of an evaluation."""
    loop: Any = trainer._active_loop
    iter(loop._data_fetcher)


def logging_step(trainer: Trainer) -> int:
    """The step at which Lightning has just logged this evaluation's scalars."""
    chosen = trainer._logger_connector.metrics["log"].get("step")
    return trainer.fit_loop.epoch_loop._batches_that_stepped if chosen is None else int(chosen)


def withdraw(trainer: Trainer, key: str) -> None:
    """Take back a score that is now undefined, and let whatever watches it skip a turn."""
    for metrics in (trainer.callback_metrics, trainer.progress_bar_metrics, trainer.logged_metrics):
        metrics.pop(key, None)
    watchers: list[Any] = [*callbacks_of(trainer), *trainer.lr_scheduler_configs]
    for watcher in watchers:
        if getattr(watcher, "monitor", None) != key:
            continue
        if hasattr(watcher, "strict"):  # EarlyStopping and ReduceLROnPlateau
            watcher.strict = False
        else:  # ModelCheckpoint raises for a missing key only after validation has run
            trainer.fit_loop.epoch_loop.val_loop._has_run = False
