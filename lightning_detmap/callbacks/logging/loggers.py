"""Sends per-class scores and figures to each kind of logger. Rank 0 only."""

import io
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import fsspec
from matplotlib.figure import Figure
from PIL import Image
from pytorch_lightning import Trainer

from lightning_detmap import figures
from lightning_detmap.callbacks.failures import optional_work
from lightning_detmap.callbacks.internals import is_a
from lightning_detmap.callbacks.loaders.evaluation import Run
from lightning_detmap.callbacks.logging import tensorboard
from lightning_detmap.callbacks.logging.renderer import Painter
from lightning_detmap.figures.images import marked_images
from lightning_detmap.names import kept_apart
from lightning_detmap.protocols import CONFUSION_CONFIDENCE


def log_class_scores(trainer: Trainer, run: Run, step: int) -> None:
    scores = run.class_scores()
    for logger in trainer.loggers if scores else ():
        keys = list(scores)
        if is_a(logger, "MLFlowLogger"):
            keys = [_mlflow_key(key, label) for key, (label, _) in scores.items()]
            keys = kept_apart(keys, [label for label, _ in scores.values()], "{} {}")
        values = dict(zip(keys, (ap for _, ap in scores.values()), strict=True))
        logger.log_metrics(values | {"epoch": trainer.current_epoch}, step)
        logger.save()


def log_figures(trainer: Trainer, run: Run, step: int, painter: Painter) -> None:
    for iou_type, report in run.reports.items():
        if not report.instances.any():
            continue
        prefix = run.metric.settings.prefix(iou_type)
        for name, draw in _drawings(run, iou_type):
            tag = f"{run.group}/{prefix}{name}"
            painter.paint(tag, draw, partial(_deliver, trainer, tag, step))
        for logger in tensorboard.loggers(trainer):
            with optional_work("write TensorBoard's tables and interactive curves"):
                writer = logger.experiment
                tensorboard.log_tables(writer, f"{run.group}/{prefix}", report, step)
                tensorboard.log_pr_curves(writer, f"{run.group}_{prefix}pr", report, step)


def _drawings(run: Run, iou_type: str) -> Iterator[tuple[str, Callable[[], Figure]]]:
    # The ranked detections are large, and would make the drawing process import torch.
    report = replace(run.reports[iou_type], _thresholding=None)  # type: ignore[arg-type]
    for draw in (figures.pr_curve, figures.f1_curve, figures.ap_per_class):
        yield draw.__name__, partial(draw, report)
    if report.confusion_matrix:
        yield "confusion_matrix", partial(figures.confusion_matrix, report)
    confidence = CONFUSION_CONFIDENCE if math.isnan(report.confidence) else report.confidence
    images = []
    with optional_work("mark the images"):
        images = run.gallery.marked(iou_type, confidence) if run.gallery else []
    if images:
        yield "images", partial(marked_images, report, images, confidence)


def _deliver(trainer: Trainer, tag: str, step: int, png: bytes) -> None:
    logger: Any
    for logger in trainer.loggers:
        with optional_work(f"send {tag} to {type(logger).__name__}"):
            image, name = Image.open(io.BytesIO(png)), f"{tag}/step_{step:08d}.png"
            if is_a(logger, "TensorBoardLogger"):
                tensorboard.log_png(logger.experiment, tag, png, image.size, step)
            elif is_a(logger, "WandbLogger"):
                logger.log_image(tag, [image], step)
            elif is_a(logger, "MLFlowLogger"):
                logger.experiment.log_image(logger.run_id, image, artifact_file=name)
            else:
                root = logger.save_dir or trainer.default_root_dir
                folder = logger.log_dir or f"{root}/{logger.name}/{logger.version}"
                files, path = fsspec.url_to_fs(f"{folder}/figures/{name}")
                files.makedirs(path.rpartition("/")[0], exist_ok=True)
                files.pipe_file(path, png)


def _mlflow_key(key: str, label: int) -> str:
    """MLflow allows few characters, and reads keys as paths. A changed name gains its label."""
    group, name = key.split("/", 1)
    safe = re.sub(r"[^A-Za-z0-9_ -]", "_", name)[:200]
    return f"{group}/{name}" if safe == name else f"{group}/{safe} {label}"
