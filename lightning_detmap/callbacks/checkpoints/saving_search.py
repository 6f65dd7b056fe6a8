"""The search for the best model, where the best is the file with the best monitored score."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from pytorch_lightning import Trainer
from typing_extensions import override

from lightning_detmap.callbacks import internals
from lightning_detmap.callbacks.checkpoints.files import CheckpointFiles
from lightning_detmap.callbacks.checkpoints.record import Record
from lightning_detmap.callbacks.checkpoints.search import BestSearch
from lightning_detmap.callbacks.checkpoints.state import State
from lightning_detmap.callbacks.checkpoints.weights import WeightSnapshot, checksums
from lightning_detmap.callbacks.loaders.epoch import EvaluationEpoch
from lightning_detmap.callbacks.loaders.loop import EvaluationLoop
from lightning_detmap.callbacks.logging.diagnostics import warn
from lightning_detmap.callbacks.logging.keys import LoaderKeys


class SavingSearch(BestSearch):
    def __init__(
        self,
        options: "internals.ModelCheckpoint",
        own_keys: LoaderKeys | None,
    ) -> None:
        """`own_keys` are those among which the monitored key is, unless the user logs it."""
        self._options, self._own_keys, self._key = options, own_keys, str(options.monitor)
        super().__init__(own_keys.loader if own_keys else 0)

    @override
    def _begin_run(self) -> None:
        super()._begin_run()
        self.files = CheckpointFiles(self._options)
        self._has_warned = False

    @override
    def begin_evaluation(self, trainer: Trainer) -> None:
        super().begin_evaluation(trainer)
        is_training = trainer.state.fn == "fit" and not trainer.sanity_checking
        if is_training and internals.saves_on_exception(self._options):
            # A validation that fails may leave an EMA's weights in place.
            self.files.training_weights = WeightSnapshot(trainer, True, trainer.is_global_zero)

    @override
    def snapshot(self, trainer: Trainer, loop: EvaluationLoop) -> WeightSnapshot:
        due = self._is_due(trainer)
        return WeightSnapshot(trainer, copy_shards=due, copy_whole=due and loop.may_lead)

    @override
    def after_validation(self, trainer: Trainer, epoch: EvaluationEpoch) -> None:
        self.files.training_weights = None
        if epoch.is_complete and epoch.weights and self._is_due(trainer):
            score, latest = self._monitored_score(trainer, epoch), self.history.latest
            if score is not None and latest:
                # The best record is part of the file, so it follows the ranking in `state`.
                self.files.offer(trainer, score, latest.record, epoch.weights)
                self.best_record = self.files.best_record
        super().after_validation(trainer, epoch)
        if not trainer.is_last_batch:
            self.files.save_last(trainer)

    @override
    def record_for(self, checkpoint: Mapping[str, Any]) -> Record | None:
        saving, latest = self.files.saving, self.history.latest
        if not (saving and saving.weights and latest):
            return super().record_for(checkpoint)
        # It got the validated weights, but the module's own hook may have replaced them since.
        agrees = saving.weights.agrees_with(checksums(checkpoint["state_dict"]))
        return latest.record if agrees else None

    @override
    def state(self) -> State:
        best = self.files.best_record or self.best_record
        return super().state() | self.files.state() | {"best_record": best}

    @override
    def resume(self, trainer: Trainer, state: State) -> None:
        if weights := state.get("training_weights"):
            trainer.strategy.load_model_state_dict({"state_dict": weights}, strict=False)
        if "run" in state:  # not if `MeanAPMonitor` saved it
            self.files.resume(trainer, state)
        super().resume(trainer, state)
        if self._has_top_k:
            self.best_record = self.files.best_record

    @override
    def note_file_under_test(self, record: Record | None, state: State) -> None:
        super().note_file_under_test(record, state)
        options = self._options
        options.best_model_path = options.best_model_path or state.get("best_model_path", "")

    @override
    def _choice_rule(self) -> dict[str, Any]:
        return {"monitor": self._key, "mode": self._options.mode}

    @override
    def _keep_if_best(self, trainer: Trainer, record: Record) -> None:
        if not self._keeps_files(trainer):
            super()._keep_if_best(trainer, record)

    @override
    def _start_afresh(self, trainer: Trainer, what: str, details: list[str]) -> None:
        super()._start_afresh(trainer, what, details)
        self.files.forget_ranking()

    @property
    def _has_top_k(self) -> bool:
        """`every_n_epochs=0` turns it off, but is also what Lightning sets for another trigger."""
        options = self._options
        has_trigger = options.every_n_epochs or any(internals.checkpoint_triggers(options))
        return bool(options.save_top_k and has_trigger)

    def _keeps_files(self, trainer: Trainer) -> bool:
        return self._has_top_k and not internals.is_trial(trainer)

    def _is_due(self, trainer: Trainer) -> bool:
        is_its_epoch = (trainer.current_epoch + 1) % (self._options.every_n_epochs or 1) == 0
        return trainer.state.fn == "fit" and self._keeps_files(trainer) and is_its_epoch

    def _monitored_score(self, trainer: Trainer, epoch: EvaluationEpoch) -> float | None:
        index = self.deciding_loader
        if self._own_keys and index < len(epoch.loaders) and self._key in epoch.loaders[index].keys:
            # Not from the logged metrics, where the user's code may have put another value.
            score = epoch.loaders[index].logged_scores.get(self._key, math.nan)
        else:
            logged = trainer.callback_metrics.get(self._key)
            given = epoch.loop.from_leading_rank(None if logged is None else float(logged))
            if given is not None:
                return given
            raise ValueError(
                f"MeanAPCallback could not find the monitored key {self._key!r} among "
                f"{list(trainer.callback_metrics)}: log it by the end of the validation."
            )
        if not math.isnan(score):
            return torch.tensor(score).item()  # as it is logged, and as files have stored it
        if not self._has_warned and not self._key.endswith("/fitness"):  # that has its own warning
            self._has_warned = True
            warn(trainer, f"{self._key} is undefined, so it chose no best model.")
        return None
