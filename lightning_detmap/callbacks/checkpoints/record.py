"""The record that a checkpoint carries of the score that its weights earned."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

from pytorch_lightning import Trainer

from lightning_detmap.callbacks.checkpoints.storage import peek
from lightning_detmap.callbacks.loaders.evaluation import Run
from lightning_detmap.metric import MeanAP
from lightning_detmap.report import plain_number

RECORD_KEY = "lightning_detmap"
RECORD_VERSION = 1  # of the record, and of the callbacks' state

Record = dict[str, Any]


def scoring_rule(metric: MeanAP) -> dict[str, Any]:
    """Scores can be compared if these are equal."""
    return metric.settings.describe() | {
        "rec_thresholds": metric.rec_thresholds,
        "fitness_weights": dict(metric.fitness_weights),
    }


def make_record(trainer: Trainer, run: Run) -> Record:
    return {
        "version": RECORD_VERSION,
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "loader": run.group,
        **scoring_rule(run.metric),
        "scores": {name: plain_number(value) for name, value in run.scores().items()},
        "reports": {iou_type: report.summary() for iou_type, report in run.reports.items()},
    }


def read_record(path: str | PathLike[str]) -> Record:
    """The protocol, fitness rule, scores, per-class AP and thresholds stored in a checkpoint."""
    checkpoint = peek(path)
    if RECORD_KEY not in checkpoint:
        raise ValueError(
            f"{path} has no mAP record: it was saved without MeanAPCallback or MeanAPMonitor, "
            "by another callback's weights-only save, or with weights that were not just validated"
        )
    check_version(checkpoint[RECORD_KEY])
    return checkpoint[RECORD_KEY]


def check_version(stored: Mapping[str, Any]) -> None:
    if stored["version"] > RECORD_VERSION:
        raise ValueError(
            f"This checkpoint has format version {stored['version']}, but this release reads up to "
            f"{RECORD_VERSION}: upgrade lightning-detmap"
        )
