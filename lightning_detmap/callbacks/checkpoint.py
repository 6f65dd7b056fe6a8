"""`MeanAPCallback`: the monitor, as a `ModelCheckpoint`."""

import copy
import inspect
import re
import uuid
import weakref
from collections.abc import Callable, Mapping
from os.path import basename
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer

from lightning_detmap.callbacks.checkpoints.storage import save_atomically, states_of_run
from lightning_detmap.callbacks.internals import AnyModelCheckpoint, callbacks_of, is_a, is_trial
from lightning_detmap.callbacks.monitor import MeanAPMonitor
from lightning_detmap.metric import MeanAP
from lightning_detmap.names import ClassNames

_OUR_KEY = re.compile(
    r"val(_(?P<loader>\d+))?"
    r"(/(bbox_|segm_)?(fitness|precision|recall|f1|map|ma[pr]_.+)|_(bbox_|segm_)?ap/.+)"
)
_RANKING = (
    "best_k_models",
    "best_model_path",
    "best_model_score",
    "kth_best_model_path",
    "kth_value",
    "best_record",
)
_TRAINING_STATE = ("optimizer_states", "lr_schedulers", "current_model_state", "averaging_state")


class MeanAPCallback(MeanAPMonitor, AnyModelCheckpoint):
    """Evaluates, logs and draws as `MeanAPMonitor` does, and keeps the best and last checkpoints.

    Args:
        metric: The rules to score by. The callback works on copies, and leaves this one empty.
        class_names: A list, or a dict by label.
        extract: `(outputs, batch) -> (preds, targets)`, for a step that returns something else.
        figures_every: Draw at every this many validations, and at each test. 0 never draws.
        confusion_matrix: Whether to compute one.
        monitor: The logged key that decides. "val_1/fitness" is that of the second loader.
        mode: "max" for this callback's keys, else "min".
        filename: The best checkpoint's name, as a `ModelCheckpoint` template.
        auto_insert_metric_name: By default on, unless a "/" in a key would make a folder.
        save_last: Whether to write `last.ckpt` after each epoch.
        checkpoint_options: `ModelCheckpoint`'s other options, such as `dirpath` and `save_top_k`.
    """

    def __init__(
        self,
        metric: MeanAP | None = None,
        class_names: ClassNames | None = None,
        extract: Callable[[Any, Any], Any] | None = None,
        figures_every: int = 1,
        confusion_matrix: bool = True,
        *,
        monitor: str = "val/fitness",
        mode: str | None = None,
        filename: str = "best-{epoch}-{step}",
        auto_insert_metric_name: bool | None = None,
        save_last: bool = True,
        **checkpoint_options: Any,
    ) -> None:
        MeanAPMonitor.__init__(self, metric, class_names, extract, figures_every, confusion_matrix)
        if not monitor:
            raise ValueError("MeanAPCallback needs a `monitor`. To save nothing, use MeanAPMonitor")
        for name in checkpoint_options.keys() & inspect.signature(MeanAP).parameters.keys():
            raise TypeError(f"`{name}` belongs to the metric: pass `metric=MeanAP({name}=...)`")
        ours = _OUR_KEY.fullmatch(monitor)
        if auto_insert_metric_name is None:
            auto_insert_metric_name = not re.search(r"{[^}]*/", filename or "")
        AnyModelCheckpoint.__init__(
            self,
            monitor=monitor,
            mode=mode or ("max" if ours else "min"),
            filename=filename,
            auto_insert_metric_name=auto_insert_metric_name,
            save_last=bool(save_last),  # a link would point at the best, not the last
            **checkpoint_options,
        )
        self._monitor, self._given_dirpath = monitor, self.dirpath
        self._deciding_loader = int(ours["loader"] or 0) if ours else 0
        self._run_id = uuid.uuid4().hex  # tells this run's files from others in the same folder
        self._saving: str | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        # `ckpt_path="best"` asks the first checkpoint callback, and for one without a monitor
        # that is the last epoch. The list is new because Lightning is iterating over the old one.
        callbacks = callbacks_of(trainer)
        place = callbacks.index(self)
        for index, other in enumerate(callbacks[:place]):
            if is_a(other, "Checkpoint") and getattr(other, "monitor", None) is None:
                callbacks.insert(index, callbacks.pop(place))
                break
        trainer.callbacks = callbacks  # type: ignore[attr-defined]

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        # Step and time triggers refresh `last.ckpt`. With a monitor they would wait for a score.
        monitor, self.monitor = self.monitor, None
        try:
            super().on_train_batch_end(*args, **kwargs)
        finally:
            self.monitor = monitor

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_epoch_end(trainer, pl_module)
        self._refresh_last(trainer)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        super().on_exception(trainer, pl_module, exception)
        # Under the usual name, `save_on_exception` could overwrite the best.
        filename, self.filename = self.filename, "exception-{epoch}-{step}"
        try:
            AnyModelCheckpoint.on_exception(self, trainer, pl_module, exception)
        finally:
            self.filename = filename

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        super().on_save_checkpoint(trainer, pl_module, checkpoint)
        # Lightning's own weights-only save skips this hook, and with it the record and the
        # averaged weights that were validated.
        if self._saving and self.save_weights_only:
            for key in _TRAINING_STATE:
                checkpoint.pop(key, None)

    def state_dict(self) -> dict[str, Any]:
        scores = {path: float(score) for path, score in self.best_k_models.items()}
        return super().state_dict() | {
            "run": self._run_id,
            "dirpath": str(self.dirpath),
            "best_k_models": scores,
            "own_score": scores.get(self._saving or ""),  # if this file is among the best
            "best_model_path": self.best_model_path,
            "last_model_path": self.last_model_path,
        }

    def _rule(self) -> dict[str, Any]:
        return super()._rule() | {"monitor": self._monitor, "mode": self.mode}

    def _keep_if_best(self, trainer: Trainer) -> None:
        if self.save_top_k == 0 or is_trial(trainer):
            super()._keep_if_best(trainer)
        elif (trainer.current_epoch + 1) % (self.every_n_epochs or 1) == 0:
            self._rank_and_save(trainer)
        if not trainer.is_last_batch:
            self._refresh_last(trainer)

    def _rank_and_save(self, trainer: Trainer) -> None:
        candidates = self._monitor_candidates(trainer)
        if self._monitor not in candidates and any(run.logs(self._monitor) for run in self._runs):
            if not self._monitor.endswith("/fitness"):
                sentence = f"{self._monitor} is undefined, so it chose no best model."
                self._adviser.say_once(trainer, "monitor", sentence)
            return
        before = {name: copy.copy(getattr(self, name)) for name in _RANKING}
        try:
            AnyModelCheckpoint._save_topk_checkpoint(self, trainer, candidates)
        except BaseException:
            # Lightning ranks a file before it writes it.
            if self._saving:
                vars(self).update(before, _saving=None)
            raise

    def _save_topk_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """Lightning's other triggers would file later weights under an earlier score."""

    def _refresh_last(self, trainer: Trainer) -> None:
        self._save_last_checkpoint(trainer, self._monitor_candidates(trainer))

    def _save_last_checkpoint(self, trainer: Trainer, monitor_candidates: dict[str, Any]) -> None:
        if not is_trial(trainer):
            super()._save_last_checkpoint(trainer, monitor_candidates)

    def _save_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        if filepath == self.best_model_path:
            self.best_record = self._record
        self._saving = filepath
        save_atomically(trainer, filepath)
        self._saving = None
        self._last_global_step_saved, self._last_checkpoint_saved = trainer.global_step, filepath
        for logger in trainer.loggers if trainer.is_global_zero else ():
            logger.after_save_checkpoint(weakref.proxy(self))

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self._adopt({})
        self.dirpath = self._given_dirpath
        self.last_model_path = self._last_checkpoint_saved = ""
        self._run_id = uuid.uuid4().hex

    def _resume(self, trainer: Trainer, state: dict[str, Any], comparable: bool) -> None:
        if "run" not in state:  # saved under MeanAPMonitor
            return
        found = {}
        if trainer.is_global_zero:
            found = states_of_run(
                state, self.state_key, str(trainer.ckpt_path), self.FILE_EXTENSION
            )
        found = trainer.strategy.broadcast(found)
        self._adopt(found if comparable else {})
        self._run_id = state["run"] if comparable else uuid.uuid4().hex
        for path, own in found.items():
            last = own["last_model_path"]
            if basename(path) == basename(last) and own["dirpath"] == str(self.dirpath):
                self.last_model_path = last

    def _load_for_evaluation(self, state: dict[str, Any]) -> None:
        self.best_model_path = self.best_model_path or state.get("best_model_path", "")

    def _adopt(self, states: Mapping[str, Mapping[str, Any]]) -> None:
        """Rank these files by the scores that they were saved with."""
        scores = {p: own["own_score"] for p, own in states.items() if own["own_score"] is not None}
        paths = sorted(scores, key=scores.__getitem__, reverse=self.mode == "max")
        paths = paths if self.save_top_k < 0 else paths[: self.save_top_k]
        self.best_k_models = {path: torch.tensor(scores[path]) for path in paths}
        self.best_model_path, self.kth_best_model_path = (
            (paths[0], paths[-1]) if paths else ("", "")
        )
        self.best_model_score = self.best_k_models.get(self.best_model_path)
        self.kth_value = self.best_k_models.get(self.kth_best_model_path, self.kth_value)
        self.best_record = states[paths[0]]["best_record"] if paths else None
