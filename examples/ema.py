"""A hand-written EMA, as many code bases have: it swaps its averages in for each validation."""

from typing import Any

import pytorch_lightning as pl
from torch import Tensor


class Ema(pl.Callback):
    def __init__(self, decay: float) -> None:
        self.decay = decay
        self.averages: dict[str, Tensor] = {}

    def on_train_batch_end(self, trainer: pl.Trainer, model: pl.LightningModule, *_: Any) -> None:
        for name, value in model.state_dict().items():
            if value.is_floating_point():
                self.averages.setdefault(name, value.clone()).lerp_(value, 1 - self.decay)

    def on_validation_start(self, trainer: pl.Trainer, model: pl.LightningModule) -> None:
        self.training_weights = {name: value.clone() for name, value in model.state_dict().items()}
        model.load_state_dict(self.averages, strict=False)

    def on_validation_end(self, trainer: pl.Trainer, model: pl.LightningModule) -> None:
        model.load_state_dict(self.training_weights)
