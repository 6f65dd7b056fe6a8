"""The search for the best model, which holds only while its scores can be compared."""

import math
from collections.abc import Mapping
from typing import Any

from pytorch_lightning import Trainer

from lightning_detmap.callbacks.checkpoints.data_facts import DataFacts, data_facts, stable_facts
from lightning_detmap.callbacks.checkpoints.history import ValidationHistory
from lightning_detmap.callbacks.checkpoints.record import (
    FORMAT_VERSION,
    Record,
    Validation,
    make_record,
)
from lightning_detmap.callbacks.checkpoints.state import State
from lightning_detmap.callbacks.checkpoints.weights import WeightSnapshot, checksums
from lightning_detmap.callbacks.loaders.epoch import EvaluationEpoch
from lightning_detmap.callbacks.loaders.evaluation import LoaderEvaluation
from lightning_detmap.callbacks.loaders.loop import EvaluationLoop
from lightning_detmap.callbacks.logging.diagnostics import warn


class BestSearch:
    """Keeps the record of the validation with the best fitness. Every rank has the same."""

    def __init__(self, deciding_loader: int = 0) -> None:
        self.deciding_loader = deciding_loader
        self._begin_run()

    def _begin_run(self) -> None:
        self.history = ValidationHistory()
        self.best_record: Record | None = None
        self.best_loaders: list[LoaderEvaluation] = []  # unless the best is from before a resume
        self._rule: dict[str, Any] = {}
        self._data: DataFacts | None = None
        self._may_have_other_data = False

    def begin_fit(self, trainer: Trainer) -> None:
        if trainer.global_step == 0:  # a new Trainer; a resume is loaded later
            self._begin_run()
        self._may_have_other_data = True

    def begin_evaluation(self, trainer: Trainer) -> None:
        self.history.begin_evaluation(trainer)

    def snapshot(self, trainer: Trainer, loop: EvaluationLoop) -> WeightSnapshot:
        """As much of the weights under evaluation as this search needs."""
        return WeightSnapshot(trainer)

    def note_validation(self, trainer: Trainer, epoch: EvaluationEpoch) -> None:
        """As soon as it is scored, so that the user's own checkpoints get its record."""
        if not epoch.weights or self.deciding_loader >= len(epoch.loaders):
            return
        loader = epoch.loaders[self.deciding_loader]
        record = make_record(trainer, loader)
        self.history.add(Validation(record, epoch.weights.checksums))
        if trainer.state.fn == "fit":
            rule = loader.keys.settings.scoring_rule(loader.fitness_weights)
            self._check_rule(trainer, rule | self._choice_rule())
            self._check_data(trainer, data_facts(record))
            self._keep_if_best(trainer, record)

    def after_validation(self, trainer: Trainer, epoch: EvaluationEpoch) -> None:
        """In `fit`, once every hook has put the training weights back."""
        if epoch.is_complete and self.history.note_best(self.best_record):
            self.best_loaders = epoch.loaders

    def record_for(self, checkpoint: Mapping[str, Any]) -> Record | None:
        """The record that is true of a finished checkpoint's weights."""
        validation = self.history.of(checksums(checkpoint["state_dict"]))
        return validation.record if validation else None

    def state(self) -> State:
        return {
            "version": FORMAT_VERSION,
            "rule": self._rule,
            "data": self._data,
            "best_record": self.best_record,
        }

    def resume(self, trainer: Trainer, state: State) -> None:
        self.best_record = state["best_record"]
        self._rule = state["rule"]
        self._data = state["data"]
        self.best_loaders = []

    def note_file_under_test(self, record: Record | None, state: State) -> None:
        """What the `ckpt_path` of a `validate` or `test` holds."""
        self.history.note_loaded(record)

    def _choice_rule(self) -> dict[str, Any]:
        """How the best is chosen among the scores."""
        return {}

    def _check_rule(self, trainer: Trainer, rule: dict[str, Any]) -> None:
        """At a validation, since only then are the settings of the user's metric known."""
        if changed := _differences(self._rule, rule):
            self._start_afresh(trainer, "scoring rule", changed)
        self._rule = rule

    def _keep_if_best(self, trainer: Trainer, record: Record) -> None:
        if _fitness(record) > _fitness(self.best_record):
            self.best_record = record

    def _check_data(self, trainer: Trainer, facts: DataFacts) -> None:
        if not facts["classes"]:  # such a validation has no fitness
            return
        if self._may_have_other_data and (changed := _differences(self._data or {}, facts)):
            self._start_afresh(trainer, "validation data", changed)
        self._data, self._may_have_other_data = stable_facts(self._data, facts), False

    def _start_afresh(self, trainer: Trainer, what: str, details: list[str]) -> None:
        self.best_record, self.best_loaders, self._data = None, [], None
        warn(
            trainer,
            f"The {what} has changed since this run began ({', '.join(details)}), so the search "
            "for the best model starts afresh. Earlier checkpoints stay on disk.",
        )


def _differences(stored: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [name for name, value in now.items() if stored.get(name, value) != value]


def _fitness(record: Record | None) -> float:
    fitness = record["scores"]["fitness"] if record else None
    return -math.inf if fitness is None else fitness
