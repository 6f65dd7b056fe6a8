"""A model that replays given predictions, for tests with a real Trainer."""

import pytest
import pytorch_lightning as pl
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

from lightning_detmap import MeanAPCallback
from tests.scenes import pred, target

WeightAveraging = getattr(pl.callbacks, "WeightAveraging", None)
since_lightning_2_6 = pytest.mark.skipif(not WeightAveraging, reason="needs Lightning 2.6")
# torch 2.6 brought this option.
OUT_OF_ORDER = {"in_order": False} if "in_order" in vars(DataLoader([])) else {}
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
BOXES = [[20 * i, 0, 20 * i + 10, 10] for i in range(10)]


def columns(samples):
    return tuple(zip(*samples, strict=True))


def loader(preds, targets, batch_size=3, **options):
    """Its "images" are the predictions, which `Replay` hands back."""
    samples = list(zip(preds, targets, strict=True))
    return DataLoader(samples, batch_size=batch_size, collate_fn=columns, **options)


def train_loader(batches=2):
    return DataLoader(torch.zeros(batches, 1))


class Steps:
    """Its weight counts the optimizer's steps."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        return -self.weight

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return {"preds": batch[0], "targets": batch[1]}

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        return self.validation_step(batch, batch_idx, dataloader_idx)


class Replay(Steps, pl.LightningModule):
    pass


class Peaks(Steps):
    """Finds all ten boxes when its weight is at `peak`, and one fewer for each step away."""

    def __init__(self, peak=4, no_targets_at=()):
        super().__init__()
        self.peak, self.no_targets_at = peak, no_targets_at

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        found = max(0, 10 - round(abs(self.weight.item() - self.peak - 2 * dataloader_idx)))
        truth = [] if self.current_epoch in self.no_targets_at else BOXES
        return [pred(BOXES[:found], [0.9] * found)], [target(truth)]


class Peaked(Peaks, pl.LightningModule):
    pass


def make_trainer(folder, *callbacks, package=pl, **options):
    defaults = QUIET | {"default_root_dir": folder, "max_epochs": 4, "log_every_n_steps": 1}
    return package.Trainer(callbacks=list(callbacks), **defaults | options)


def fit(folder, *callbacks, model=None, batches=2, ckpt_path=None, **options):
    trainer = make_trainer(folder, *callbacks, **options)
    trainer.fit(model or Peaked(), train_loader(batches), train_loader(1), ckpt_path=ckpt_path)
    return trainer


def ours(**options):
    return MeanAPCallback(figures_every=0, **options)


def weight_in(path):
    return torch.load(path, weights_only=True)["state_dict"]["weight"].item()


def events(folder):
    kinds = ("images", "scalars", "tensors")
    return EventAccumulator(str(folder), size_guidance=dict.fromkeys(kinds, 0)).Reload()


def said(warnings):
    """Those of the caught warnings that are ours."""
    return [str(one.message) for one in warnings if "/lightning_detmap/" in one.filename]
