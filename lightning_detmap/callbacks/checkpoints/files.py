"""The best files and the last one, under `ModelCheckpoint`'s options and attributes."""

import itertools
import math
import time
import uuid
from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.utilities import rank_zero_info
from torch import Tensor

from lightning_detmap.callbacks import internals
from lightning_detmap.callbacks.checkpoints import storage
from lightning_detmap.callbacks.checkpoints.discovery import CheckpointFile, files_of_run
from lightning_detmap.callbacks.checkpoints.record import Record
from lightning_detmap.callbacks.checkpoints.state import State
from lightning_detmap.callbacks.checkpoints.weights import WeightSnapshot
from lightning_detmap.callbacks.ranks import on_rank_zero

_TRAINING_STATE = ("optimizer_states", "lr_schedulers", "current_model_state", "averaging_state")


class Save(NamedTuple):
    """A save in progress."""

    path: str
    score: float | None = None
    weights: WeightSnapshot | None = None  # the validated ones, for a file that is ranked


class CheckpointFiles:
    """Every rank calls its methods together."""

    def __init__(self, callback: "internals.ModelCheckpoint") -> None:
        self._callback = callback
        self.saving: Save | None = None
        self.training_weights: WeightSnapshot | None = None  # while a validation may swap them
        self._displaced: dict[str, Tensor] = {}
        self._last_saved_step = 0
        callback.last_model_path = ""
        self.start_clock()
        self.forget_ranking()

    @property
    def best_record(self) -> Record | None:
        return self._top_k[0].record if self._top_k else None

    def offer(
        self, trainer: Trainer, score: float, record: Record, weights: WeightSnapshot
    ) -> None:
        """Save these weights if they are among the best, then remove what they displace."""
        callback, before = self._callback, self._top_k
        if math.isnan(score):
            score = math.inf if callback.mode == "min" else -math.inf
        new = CheckpointFile("", score, record, is_ours=True)
        kept = self._best_of([*before, new])
        if callback.verbose:
            verdict = "is" if new in kept else "is not"
            rank_zero_info(
                f"Epoch {trainer.current_epoch}, global step {trainer.global_step}: "
                f"{callback.monitor!r} of {score:.5f} {verdict} in the top {callback.save_top_k}"
            )
        if new not in kept:
            return
        displaced = [file.path for file in before if file.is_ours and file not in kept]
        path = self._free_path(trainer, callback.filename, displaced)
        callback.current_score = torch.tensor(score)
        # The ranking is part of the file, so it changes first.
        others = [file for file in kept if file is new or not _same(file.path, path)]
        self._set_top_k([file._replace(path=path) if file is new else file for file in others])
        try:
            self._save(trainer, Save(path, score, weights))
        except BaseException:
            self._set_top_k(before)
            raise
        for old in displaced:
            if not _same(old, path) and not _same(old, trainer.ckpt_path):
                storage.remove_checkpoint(trainer, old)

    def save_last(self, trainer: Trainer) -> None:
        callback = self._callback
        if not callback.save_last or internals.is_trial(trainer):
            return
        previous = callback.last_model_path
        path = self._free_path(trainer, callback.CHECKPOINT_NAME_LAST, [previous])
        callback.last_model_path = path
        try:
            self._save(trainer, Save(path))
        except BaseException:
            callback.last_model_path = previous
            raise
        if previous and not _same(previous, path) and not _same(previous, trainer.ckpt_path):
            storage.remove_checkpoint(trainer, previous)

    def start_clock(self) -> None:
        self._last_timed_save = time.monotonic()

    def save_last_if_due(self, trainer: Trainer) -> None:
        """By `every_n_train_steps` or `train_time_interval`."""
        steps, interval = internals.checkpoint_triggers(self._callback)
        is_due = steps > 0 and trainer.global_step % steps == 0
        if interval is not None:
            elapsed = time.monotonic() - self._last_timed_save
            is_due = trainer.strategy.broadcast(elapsed >= interval.total_seconds())
        if is_due and trainer.global_step != self._last_saved_step:
            self.save_last(trainer)
            self.start_clock()

    def save_on_exception(self, trainer: Trainer) -> None:
        is_new = trainer.state.fn == "fit" and trainer.global_step != self._last_saved_step
        if (
            internals.saves_on_exception(self._callback)
            and is_new
            and not internals.is_trial(trainer)
        ):
            self._save(trainer, Save(self._free_path(trainer, "exception-{epoch}-{step}", [])))
            self.save_last(trainer)
        self.training_weights = None

    def fill(self, checkpoint: dict[str, Any]) -> None:
        """Give the file being saved what a resume needs, and drop what it is not to hold."""
        if not self.saving:
            return
        state = checkpoint["callbacks"][self._callback.state_key]
        if "current_model_state" in checkpoint:  # where `WeightAveraging` keeps the same
            checkpoint["current_model_state"].update(self._displaced)
        else:
            state["training_weights"] = self._displaced
        # Lightning's own weights-only save would skip `WeightAveraging`, and our state.
        if self._callback.save_weights_only:
            state.pop("training_weights", None)
            for key in _TRAINING_STATE:
                checkpoint.pop(key, None)

    def state(self) -> State:
        callback, dirpath = self._callback, str(self._callback.dirpath)
        return {
            "run": self._run,
            "dirpath": dirpath,
            "filename": callback.filename,
            "best_k_models": {file.path: file.score for file in self._top_k},
            "best_model_path": callback.best_model_path,
            "last_model_path": callback.last_model_path,
            "own_name": storage.name_within(dirpath, self.saving.path) if self.saving else None,
            "own_score": self.saving.score if self.saving else None,
        }

    def resume(self, trainer: Trainer, state: State) -> None:
        callback = self._callback
        resumed, folder = str(trainer.ckpt_path), str(callback.dirpath)
        find = partial(files_of_run, state, callback.state_key, resumed, folder, callback.filename)
        files = on_rank_zero(trainer, find)
        self._run = state["run"]
        self._set_top_k(self._best_of([file for file in files if file.score is not None]))
        fixed_start = callback.CHECKPOINT_NAME_LAST.partition("{")[0]
        for file in files:
            name = storage.name_within(folder, file.path) or ""
            if file.is_ours and file.score is None and name.startswith(fixed_start):
                callback.last_model_path = file.path

    def forget_ranking(self) -> None:
        """The files stay, and count as another run's from now on."""
        self._run = uuid.uuid4().hex
        self._set_top_k([])

    def _best_of(self, files: list[CheckpointFile]) -> list[CheckpointFile]:
        """Of equal scores, the earlier wins."""
        sign, count = -1 if self._callback.mode == "max" else 1, self._callback.save_top_k

        def order(file: Any) -> tuple[float, int]:
            return sign * file.score, (file.record or {}).get("global_step", 0)

        return sorted(files, key=order)[: None if count < 0 else count]

    def _set_top_k(self, files: list[CheckpointFile]) -> None:
        """The best comes first."""
        callback, self._top_k = self._callback, files
        scores = callback.best_k_models = {file.path: torch.tensor(file.score) for file in files}
        paths = [*scores] or [""]
        callback.best_model_path, callback.kth_best_model_path = paths[0], paths[-1]
        callback.best_model_score = scores.get(paths[0])
        callback.kth_value = scores.get(paths[-1], callback.kth_value)

    def _free_path(self, trainer: Trainer, template: str | None, ours: Collection[str]) -> str:
        """A name that no file has, except perhaps one of `ours`."""
        callback = self._callback
        fields = internals.name_fields(callback, trainer)

        def first_free() -> str:
            versions = itertools.chain([None], itertools.count(callback.STARTING_VERSION))
            paths = (callback.format_checkpoint_name(fields, template, ver) for ver in versions)
            return next(
                path
                for path in paths
                if not internals.counts_versions(callback)
                or any(_same(path, own) for own in ours)
                or not storage.exists(path)
            )

        return on_rank_zero(trainer, first_free)

    def _save(self, trainer: Trainer, save: Save) -> None:
        current_weights = trainer.strategy.lightning_module_state_dict

        def weights_to_save() -> dict[str, Any]:
            """They go in before any hook can rename or cast them."""
            state = current_weights()
            if save.weights:
                self._displaced = save.weights.put_into(state, trainer)
            elif self.training_weights:
                state.update(self.training_weights.tensors)
            return state

        self.saving = save
        try:
            with internals.replaced(trainer.strategy, lightning_module_state_dict=weights_to_save):
                storage.save_atomically(trainer, save.path, self._run)
        finally:
            self.saving, self._displaced = None, {}
        self._last_saved_step = trainer.global_step
        internals.announce_save(self._callback, trainer)


def _same(path: str, other: Any) -> bool:
    return bool(other) and storage.full_path(path) == storage.full_path(other)
