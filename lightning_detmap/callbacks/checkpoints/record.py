"""The checkpoint record: what a file's weights scored. Only weights that earned it get one."""

from collections.abc import Mapping
from os import PathLike
from typing import Any, NamedTuple

from pytorch_lightning import Trainer

from lightning_detmap.callbacks.checkpoints.storage import peek
from lightning_detmap.callbacks.checkpoints.weights import Checksums
from lightning_detmap.callbacks.loaders.evaluation import LoaderEvaluation
from lightning_detmap.report import plain_number

RECORD_KEY = "lightning_detmap"
FORMAT_VERSION = 2  # of the record, and of the callbacks' state

Record = dict[str, Any]


class Validation(NamedTuple):
    """A record, and the weights that earned it."""

    record: Record
    weights: Checksums

    def is_true_of(self, weights: Checksums) -> bool:
        """A file may lack some tensors, such as a frozen backbone's, but holds no others."""
        return weights.items() <= self.weights.items() and bool(weights) == bool(self.weights)

    def confidences(self) -> dict[str, float]:
        """The thresholds that this validation chose, by IoU type."""
        chosen = {kind: report["confidence"] for kind, report in self.record["reports"].items()}
        return {kind: value for kind, value in chosen.items() if value is not None}


def make_record(trainer: Trainer, rule: Mapping[str, Any], loader: LoaderEvaluation) -> Record:
    return {
        "version": FORMAT_VERSION,
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "loader": loader.keys.group,
        **rule,
        "scores": {name: plain_number(value) for name, value in loader.scores().items()},
        "reports": {iou_type: report.summary() for iou_type, report in loader.reports.items()},
    }


def read_record(path: str | PathLike[str]) -> Record:
    """Read what a checkpoint's weights scored, without running any of the file's code.

    Args:
        path: A checkpoint, local or at an fsspec URL.

    Returns:
        The scoring rule, the scores, and each class's AP and best threshold, as plain data.

    Raises:
        ValueError: If the file is no checkpoint, has no record, or is from a later release.
    """
    checkpoint = peek(path)
    if RECORD_KEY not in checkpoint:
        raise ValueError(
            f"{path} has no mAP record: it was saved without MeanAPCallback or MeanAPMonitor, "
            "or with weights that were not just validated"
        )
    check_version(checkpoint[RECORD_KEY])
    return checkpoint[RECORD_KEY]


def check_version(stored: Mapping[str, Any]) -> None:
    if stored["version"] > FORMAT_VERSION:
        raise ValueError(
            f"This checkpoint has format version {stored['version']}, but this release reads up to "
            f"{FORMAT_VERSION}: upgrade lightning-detmap"
        )
