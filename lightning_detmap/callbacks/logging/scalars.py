"""An epoch's scores, for the loggers and for whatever monitors them."""

import math
from collections.abc import Mapping

import torch
from pytorch_lightning import Trainer

from lightning_detmap.callbacks import internals
from lightning_detmap.callbacks.loaders.epoch import EvaluationEpoch
from lightning_detmap.callbacks.logging import loggers


class ScalarLog:
    def __init__(self) -> None:
        self._class_keys: set[str] = set()

    def publish(self, trainer: Trainer, epoch: EvaluationEpoch) -> None:
        """Every rank calls this, before `EarlyStopping` and its like look."""
        scores, by_class = _scores(epoch), _class_scores(epoch)
        defined = _defined(scores) if epoch.is_complete else {}
        by_class = by_class if epoch.is_complete else {}
        for key in (scores.keys() - defined.keys()) | (self._class_keys - by_class.keys()):
            internals.withdraw(trainer, key)
        self._class_keys = set(by_class)
        if not epoch.loop.is_idle:
            shown = {f"{loader.keys.group}/fitness" for loader in epoch.loaders}
            internals.log_without_reducing(trainer, defined, shown)
        # `log` is too slow for a value per class, and works only within a hook.
        direct = by_class | (defined if epoch.loop.is_idle else {})
        trainer.callback_metrics.update({key: torch.tensor(one) for key, one in direct.items()})

    def write(self, trainer: Trainer, epoch: EvaluationEpoch, step: int) -> None:
        """On rank 0: send the loggers what did not go through `log`."""
        if epoch.loop.is_idle:
            for logger in trainer.loggers:
                logger.log_metrics(_defined(_scores(epoch)), step)
        for loader in epoch.loaders:
            loggers.log_class_scores(trainer, loader.class_scores(), step)


def _scores(epoch: EvaluationEpoch) -> dict[str, float]:
    return {
        f"{loader.keys.group}/{name}": value
        for loader in epoch.loaders
        for name, value in loader.scores().items()
    }


def _class_scores(epoch: EvaluationEpoch) -> dict[str, float]:
    return {key: ap for one in epoch.loaders for key, (_, ap) in one.class_scores().items()}


def _defined(scores: Mapping[str, float]) -> dict[str, float]:
    return {key: value for key, value in scores.items() if not math.isnan(value)}
