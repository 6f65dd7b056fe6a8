"""An epoch's scores, for the loggers and for whatever monitors them."""

import math
from collections.abc import Iterable

import torch
from pytorch_lightning import Trainer

from lightning_detmap.callbacks import internals
from lightning_detmap.callbacks.loaders.epoch import EvaluationEpoch
from lightning_detmap.callbacks.logging import loggers


class ScalarLog:
    """A key that the user's code logs too stays theirs."""

    def __init__(self) -> None:
        self._published: dict[str, float] = {}
        self.users_keys: set[str] = set()

    def publish(self, trainer: Trainer, epoch: EvaluationEpoch) -> None:
        """Every rank calls this, before `EarlyStopping` and its like look."""
        scores = {key: one for loader in epoch.loaders for key, one in loader.logged_scores.items()}
        self._note_users_keys(trainer, scores.keys() | self._published.keys())
        defined = {
            key: value
            for key, value in scores.items()
            if epoch.is_complete and not math.isnan(value) and key not in self.users_keys
        }
        for key in (scores.keys() | self._published.keys()) - defined.keys() - self.users_keys:
            internals.withdraw(trainer, key)
        # `log` is too slow for a value per class, and works only within a hook.
        groups = () if epoch.loop.is_idle else tuple(f"{one.keys.group}/" for one in epoch.loaders)
        logged = {key: value for key, value in defined.items() if key.startswith(groups)}
        internals.log_without_reducing(trainer, logged, {f"{group}fitness" for group in groups})
        direct = {key: value for key, value in defined.items() if key not in logged}
        trainer.callback_metrics.update({key: torch.tensor(one) for key, one in direct.items()})
        self._published = defined

    def write(self, trainer: Trainer, epoch: EvaluationEpoch, step: int) -> None:
        """After the module's own hooks: send the loggers what did not go through `log`."""
        self._note_users_keys(trainer, self._published.keys())
        if not trainer.is_global_zero:
            return
        for loader in epoch.loaders:
            grouped = loader.grouped_scores
            ours = {key: one for key, one in grouped.items() if key not in self.users_keys}
            loggers.log_grouped_scores(trainer, ours, step)
            if epoch.loop.is_idle:
                scalars = loader.logged_scores.keys() & self._published.keys() - grouped.keys()
                for logger in trainer.loggers:
                    logger.log_metrics({key: self._published[key] for key in scalars}, step)

    def _note_users_keys(self, trainer: Trainer, keys: Iterable[str]) -> None:
        """Code that writes to the Trainer's metrics directly shows by a value that is not ours."""
        self.users_keys |= internals.keys_logged_by_others(trainer).intersection(keys)
        logged = trainer.callback_metrics
        for key in logged.keys() & keys:
            if not math.isclose(logged[key], self._published.get(key, math.nan), rel_tol=1e-6):
                self.users_keys.add(key)
