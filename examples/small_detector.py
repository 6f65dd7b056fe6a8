"""A detector small enough to train on a CPU: torchvision's FCOS on a five-layer backbone."""

import argparse
import sys
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOSHead
from torchvision.ops import Conv2dNormActivation

TENSORBOARD = Path(sys.executable).with_name("tensorboard")  # works without activating a venv


class SmallDetector(pl.LightningModule):
    def __init__(self, classes: int, image_size: int, learning_rate: float = 4e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        backbone = nn.Sequential(
            Conv2dNormActivation(3, 16, stride=2),
            Conv2dNormActivation(16, 32, stride=2),
            Conv2dNormActivation(32, 64, stride=2),
            Conv2dNormActivation(64, 64, dilation=2),
            Conv2dNormActivation(64, 64, dilation=2),
        )
        backbone.out_channels = 64
        self.model = FCOS(
            backbone,
            classes,
            min_size=image_size,
            max_size=image_size,
            anchor_generator=AnchorGenerator(sizes=((8,),), aspect_ratios=((1.0,),)),
            head=FCOSHead(64, num_anchors=1, num_classes=classes, num_convs=1),
            score_thresh=0.05,
            nms_thresh=0.5,
            topk_candidates=300,
        )
        # FCOS predicts distances through a ReLU, which learns nothing while they start below zero.
        nn.init.constant_(self.model.head.regression_head.bbox_reg.bias, 1.5)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        images, targets = batch
        loss = sum(self.model(images, targets).values())
        self.log("train/loss", loss, batch_size=len(images))
        return loss

    def validation_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        images, targets = batch
        return {"preds": self.model(images), "targets": targets}

    test_step = validation_step

    def configure_optimizers(self) -> dict[str, Any]:
        rate, steps = self.hparams.learning_rate, self.trainer.estimated_stepping_batches
        optimizer = torch.optim.AdamW(self.parameters(), rate)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def collate(samples: list[Any]) -> tuple[Any, ...]:
    return tuple(zip(*samples, strict=True))


def loader(dataset: Dataset, **options: Any) -> DataLoader:
    return DataLoader(dataset, batch_size=8, collate_fn=collate, **options)


def argument_parser(description: str | None, epochs: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--epochs", type=int, default=epochs)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--accelerator", help="by default GPUs, if there are enough")
    parser.add_argument("--out", default="runs", help="folder for logs and checkpoints")
    return parser


def make_trainer(args: argparse.Namespace, *callbacks: pl.Callback) -> pl.Trainer:
    pl.seed_everything(0)
    # With "auto", a second device on a machine with one GPU or a Mac would be an error.
    too_few_gpus = args.devices > max(1, torch.cuda.device_count())
    return pl.Trainer(
        callbacks=list(callbacks),
        max_epochs=args.epochs,
        devices=args.devices,
        accelerator=args.accelerator or ("cpu" if too_few_gpus else "auto"),
        default_root_dir=args.out,
        log_every_n_steps=5,
    )
