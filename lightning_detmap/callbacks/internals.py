"""Every use of Lightning's and torch's private names, and of Lightning's two packages.

`lightning.pytorch` and `pytorch_lightning` hold unrelated copies of every class, and each Trainer
recognises only its own. So our callbacks inherit from both, and classes are compared by name.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple

from pytorch_lightning import Trainer
from torch.utils.data import DataLoader

if TYPE_CHECKING:
    from pytorch_lightning.callbacks import Callback as Callback
    from pytorch_lightning.callbacks import ModelCheckpoint as ModelCheckpoint
else:
    _PACKAGES = ["pytorch_lightning"]
    if find_spec("lightning") and find_spec("lightning.pytorch"):
        _PACKAGES.insert(0, "lightning.pytorch")

    class _EveryCopy:
        """In a list of base classes, it stands for the class of this name in each package."""

        def __init__(self, name: str) -> None:
            self.copies = [getattr(import_module(f"{one}.callbacks"), name) for one in _PACKAGES]

        def __mro_entries__(self, bases: tuple) -> tuple:
            return tuple(self.copies)

    Callback, ModelCheckpoint = _EveryCopy("Callback"), _EveryCopy("ModelCheckpoint")


def is_a(instance: object, class_name: str) -> bool:
    return any(cls.__name__ == class_name for cls in type(instance).__mro__)


def callbacks_of(trainer: Any) -> list[Any]:
    return list(trainer.callbacks)


def is_trial(trainer: Any) -> bool:
    return bool(trainer.fast_dev_run)


@contextmanager
def replaced(owner: object, **attributes: Any) -> Iterator[None]:
    """Give one object other attributes for a while, past any `__setattr__`."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


# Places where Lightning has no hook


class LoopPlan(NamedTuple):
    """What an evaluation loop is about to do on this rank. The lists follow `dataloader_idx`."""

    loaders: list[Any]  # loaders that are zipped into one batch give one None
    names: list[str]  # their keys, if they came in a dict
    batches: list[float]  # infinite if unknown
    resumes: bool  # from a checkpoint that may have been saved in the middle of this loop


def surround_evaluations(
    trainer: Trainer, around: Callable[[Trainer, LoopPlan], AbstractContextManager]
) -> None:
    """Enter `around` before a loader starts, and leave it after every hook, also on an idle rank.

    Lightning starts to load before the first hook, and calls none on a rank without batches.
    """
    for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        _wrap_once(loop, "run", _run_within, loop=loop, around=around)


def before_each_step(trainer: Trainer, look: Callable[[], None]) -> AbstractContextManager:
    """Call `look` between the last `on_..._batch_start`, which is the module's, and the step."""
    name = "test_step" if trainer.testing else "validation_step"
    step = getattr(trainer.strategy, name)

    def look_then_step(*args: Any, **kwargs: Any) -> Any:
        look()
        return step(*args, **kwargs)

    return replaced(trainer.strategy, **{name: look_then_step})


def after_each_batch(trainer: Trainer, look: Callable[[], None]) -> AbstractContextManager:
    """Call `look` after the last `on_..._batch_end`, which is the module's."""
    end_batch = trainer._logger_connector.on_batch_end

    def end_then_look() -> None:
        end_batch()
        look()

    return replaced(trainer._logger_connector, on_batch_end=end_then_look)


def after_checkpoint_hooks(trainer: Trainer, finish: Callable[[Trainer, dict], None]) -> None:
    """Let `finish` see each checkpoint after every `on_save_checkpoint` has changed it."""
    _wrap_once(
        trainer._checkpoint_connector, "dump_checkpoint", _dump_then, trainer=trainer, finish=finish
    )


def before_weights_load(trainer: Trainer, look: Callable[[Trainer, dict], None]) -> None:
    """Let `look` see each `ckpt_path`. Lightning 2.4 shows it to callbacks only in `fit`."""
    _wrap_once(
        trainer._checkpoint_connector, "restore_model", _look_then_load, trainer=trainer, look=look
    )


class _Wrapped:
    """One object's method, behind `wrapper(method, ...)`. Unlike a bound method, it pickles."""

    def __init__(self, owner: object, name: str, wrapper: Callable) -> None:
        self.owner, self.name, self.wrapper = owner, name, wrapper
        self.own = vars(owner).get(name)  # if the user has replaced it too

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        method = self.own or partial(getattr(type(self.owner), self.name), self.owner)
        return self.wrapper(partial(method, *args, **kwargs))


def _wrap_once(owner: object, name: str, wrapper: Callable, **arguments: Any) -> None:
    if not isinstance(getattr(owner, name), _Wrapped):
        setattr(owner, name, _Wrapped(owner, name, partial(wrapper, **arguments)))


def _run_within(run: Callable, loop: Any, around: Callable) -> Any:
    with ExitStack() as rest_of_loop, ExitStack() as until_set_up:

        def set_up_then_enter() -> None:
            until_set_up.close()
            loop.setup_data()
            if batches := loop.max_batches:
                loaders = list(loop._combined_loader.flattened)
                given = loop._combined_loader.iterables
                is_named = isinstance(given, Mapping) and len(given) == len(loaders)
                names = [*map(str, given)] if is_named else [""] * len(loaders)
                if not loop._is_sequential:
                    loaders, names, batches = [None], [""], [max(batches)]
                plan = LoopPlan(loaders, names, batches, loop.restarting)
                rest_of_loop.enter_context(around(loop.trainer, plan))

        until_set_up.enter_context(replaced(loop, setup_data=set_up_then_enter))
        return run()


def _dump_then(dump: Callable, trainer: Trainer, finish: Callable) -> Any:
    checkpoint = dump()
    finish(trainer, checkpoint)
    return checkpoint


def _look_then_load(load: Callable, trainer: Trainer, look: Callable) -> None:
    if checkpoint := trainer._checkpoint_connector._loaded_checkpoint:
        look(trainer, checkpoint)
    load()


# Loaders


def intercepted_sampling(wrapper: Any, choose: Callable[[list], list]) -> AbstractContextManager:
    """Pass what Lightning's `DistributedSamplerWrapper` gets from a sampler through `choose`."""
    source = wrapper.dataset

    def reset() -> None:
        source._sampler_list = choose(list(source._sampler))

    return replaced(source, reset=reset)


def intercepted_iterators(loader: DataLoader, make: Callable) -> AbstractContextManager:
    """Have `make(make_own)` build the loader's iterators, below a subclass's `__iter__`."""
    return replaced(loader, _get_iterator=partial(make, loader._get_iterator))


def persistent_iterator(loader: DataLoader) -> Any:
    return loader._iterator if loader.persistent_workers else None


def renew_persistent_iterator(loader: DataLoader) -> None:
    loader._iterator = loader._get_iterator()


# Logging


def log_without_reducing(trainer: Trainer, scores: Mapping[str, float], shown: set[str]) -> None:
    """Every rank has these values already, and Lightning would spend a collective on each.

    They count as logged in another hook, since a key that is logged twice in one is an error.
    """
    with (
        replaced(trainer.strategy, reduce=_unreduced),
        replaced(trainer.lightning_module, _current_fx_name=_our_hook(trainer)),
    ):
        for key, value in scores.items():
            trainer.lightning_module.log(key, value, key in shown, sync_dist=True, reduce_fx="max")


def keys_logged_by_others(trainer: Trainer) -> set[str]:
    """With `log`, in any run of the current loop so far."""
    logged = [one.meta for one in (trainer._results or {}).values()]
    return {meta.name for meta in logged if meta.fx != _our_hook(trainer)}


def _our_hook(trainer: Trainer) -> str:
    return "on_test_epoch_start" if trainer.testing else "on_validation_epoch_start"


def _unreduced(value: Any, *args: Any, **kwargs: Any) -> Any:
    return value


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


def drop_placeholder_metric(logger: Any) -> None:
    """Lightning would fill TensorBoard's HParams tab with `hp_metric` = -1, at each `test` too."""
    logger._default_hp_metric = False


def add_summary(writer: Any, summary: Any, step: int | None = None) -> None:
    writer._get_file_writer().add_summary(summary, step)


# Checkpoints


def checkpoint_triggers(callback: ModelCheckpoint) -> tuple[int, Any]:
    """`every_n_train_steps` and `train_time_interval`, as `ModelCheckpoint` has checked them."""
    return callback._every_n_train_steps, callback._train_time_interval


def saves_on_exception(callback: ModelCheckpoint) -> bool:
    return getattr(callback, "save_on_exception", False)  # since Lightning 2.5.3


def counts_versions(callback: ModelCheckpoint) -> bool:
    return callback._enable_version_counter


def name_fields(callback: ModelCheckpoint, trainer: Trainer) -> dict[str, Any]:
    """The logged values, epoch and step, for the template of a file's name."""
    return callback._monitor_candidates(trainer)


def announce_save(callback: ModelCheckpoint, trainer: Trainer) -> None:
    callback._last_global_step_saved = trainer.global_step
    if trainer.is_global_zero:
        for logger in trainer.loggers:
            logger.after_save_checkpoint(weakref.proxy(callback))
