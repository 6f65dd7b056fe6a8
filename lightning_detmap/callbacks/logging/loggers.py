"""Sends grouped scores and figures to each kind of logger. Rank 0 only."""

import io
import locale
import re
from collections.abc import Mapping
from typing import Any

import fsspec
from PIL import Image
from pytorch_lightning import Trainer
from pytorch_lightning.loggers import Logger

from lightning_detmap.callbacks.failures import optional_work
from lightning_detmap.callbacks.internals import is_a
from lightning_detmap.callbacks.logging import tensorboard
from lightning_detmap.figures.encoding import EncodedFigure
from lightning_detmap.ops.text import encodable, made_unique


def log_grouped_scores(
    trainer: Trainer, scores: Mapping[str, tuple[int, float]], step: int
) -> None:
    """`scores` has a label or other number and a value, by key."""
    if not scores:
        return
    for logger in trainer.loggers:
        keys = list(scores)
        if is_a(logger, "MLFlowLogger"):
            keys = [_mlflow_key(key, label) for key, (label, _) in scores.items()]
            keys = made_unique(keys, [label for label, _ in scores.values()], "{} {}")
        elif is_a(logger, "CSVLogger"):  # it writes in the system's encoding
            keys = [encodable(key, locale.getpreferredencoding(False)) for key in keys]
        values = dict(zip(keys, (value for _, value in scores.values()), strict=True))
        logger.log_metrics(values | {"epoch": trainer.current_epoch}, step)
        logger.save()


def log_figure(trainer: Trainer, tag: str, step: int, figure: EncodedFigure) -> None:
    logger: Any
    for logger in trainer.loggers:
        with optional_work(f"send {tag} to {type(logger).__name__}"):
            name = f"{tag}/step_{step:08d}.png"
            if is_a(logger, "TensorBoardLogger"):
                tensorboard.log_figure(logger.experiment, tag, figure, step)
            elif is_a(logger, "WandbLogger"):
                logger.log_image(tag, [_decoded(figure)], step)
            elif is_a(logger, "MLFlowLogger"):
                logger.experiment.log_image(logger.run_id, _decoded(figure), artifact_file=name)
            else:
                files, path = fsspec.url_to_fs(f"{run_folder(trainer, logger)}/figures/{name}")
                files.makedirs(path.rpartition("/")[0], exist_ok=True)
                files.pipe_file(path, figure.png)


def run_folder(trainer: Trainer, logger: Logger | None) -> str:
    """Where Lightning puts this logger's run, and by default its checkpoints."""
    if logger is None:
        return trainer.default_root_dir
    root = logger.save_dir or trainer.default_root_dir
    return logger.log_dir or f"{root}/{logger.name}/{logger.version}"


def _decoded(figure: EncodedFigure) -> Image.Image:
    return Image.open(io.BytesIO(figure.png)).convert("RGB")


def _mlflow_key(key: str, label: int) -> str:
    """MLflow allows few characters, and reads keys as paths. A changed name gains its label."""
    group, name = key.split("/", 1)
    safe = re.sub(r"[^A-Za-z0-9_ -]", "_", name)[:200]
    return f"{group}/{name}" if safe == name else f"{group}/{safe} {label}"
