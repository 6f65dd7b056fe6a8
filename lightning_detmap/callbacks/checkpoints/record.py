"""The checkpoint record: what a file's weights scored. Only weights that earned it get one."""

from collections.abc import Mapping
from os import PathLike
from typing import Any, NamedTuple

from pytorch_lightning import Trainer

from lightning_detmap.callbacks.checkpoints.storage import peek
from lightning_detmap.callbacks.checkpoints.weights import Checksums
from lightning_detmap.callbacks.loaders.evaluation import LoaderEvaluation
from lightning_detmap.comparison import scored_record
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


def storage_key(prefix: str) -> str:
    """Of one callback's record in a checkpoint, and of its state."""
    return f"{RECORD_KEY}[{prefix}]" if prefix else RECORD_KEY


def make_record(trainer: Trainer, loader: LoaderEvaluation) -> Record:
    return {
        "version": FORMAT_VERSION,
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "loader": loader.keys.group,
        **scored_record(loader.reports),
        "scores": {name: plain_number(value) for name, value in loader.scores.items()},
    }


def read_record(path: str | PathLike[str], prefix: str | None = None) -> Record:
    """Read what a checkpoint's weights scored, without running any of the file's code.

    Args:
        path: A checkpoint, local or at an fsspec URL.
        prefix: That of the callback whose record to read. By default, of the one that saved the
            file, or else the first.

    Returns:
        The scoring rule, the scores, and each class's AP and best threshold, as plain data.

    Raises:
        ValueError: If the file is no checkpoint, has no record, or is from a later release.
    """
    checkpoint = peek(path)
    states = checkpoint.get("callbacks", {})
    keys = [key for key in checkpoint if str(key).partition("[")[0] == RECORD_KEY]
    keys.sort(key=lambda key: not states.get(key, {}).get("own_name"))
    key = next(iter(keys), None) if prefix is None else storage_key(prefix)
    if key is None or key not in checkpoint:
        raise ValueError(
            f"{path} has no mAP record: it was saved without MeanAPCallback or MeanAPMonitor, "
            "or with weights that were not just validated"
        )
    check_version(checkpoint[key])
    return checkpoint[key]


def check_version(stored: Mapping[str, Any]) -> None:
    if stored["version"] > FORMAT_VERSION:
        raise ValueError(
            f"This checkpoint has format version {stored['version']}, but this release reads up to "
            f"{FORMAT_VERSION}: upgrade lightning-detmap"
        )
