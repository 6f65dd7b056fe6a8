"""Which figures and tables a loader's evaluation gets. Rank 0 only."""

import math
from collections.abc import Callable, Iterator
from functools import partial

from matplotlib.figure import Figure
from pytorch_lightning import Trainer

from lightning_detmap import figures
from lightning_detmap.callbacks.failures import optional_work
from lightning_detmap.callbacks.loaders.evaluation import LoaderEvaluation
from lightning_detmap.callbacks.logging import loggers, tensorboard
from lightning_detmap.callbacks.logging.renderer import FigureRenderer
from lightning_detmap.figures.data import PlotData
from lightning_detmap.figures.images import drawn_images
from lightning_detmap.rules.protocols import YOLO_CONFIDENCE


def log_figures(
    trainer: Trainer, loader: LoaderEvaluation, step: int, renderer: FigureRenderer
) -> None:
    keys = loader.keys
    for iou_type, report in loader.reports.items():
        if not report.instances.any():
            continue
        for name, draw in _drawings(loader, iou_type):
            tag = keys.of_type(iou_type, name)
            renderer.submit(tag, draw, partial(loggers.log_figure, trainer, tag, step))
        for logger in tensorboard.loggers(trainer):
            with optional_work("write TensorBoard's tables and interactive curves"):
                writer = logger.experiment
                tensorboard.log_tables(writer, keys.of_type(iou_type, ""), report, step)
                tensorboard.log_pr_curves(writer, keys.by_class(iou_type, "pr"), report, step)


def _drawings(
    loader: LoaderEvaluation, iou_type: str
) -> Iterator[tuple[str, Callable[[], Figure]]]:
    report = PlotData.of(loader.reports[iou_type])
    for draw in (figures.pr_curve, figures.f1_curve, figures.ap_per_class):
        yield draw.__name__, partial(draw, report)
    if report.confusion_matrix:
        yield "confusion_matrix", partial(figures.confusion_matrix, report)
    if report.errors:
        yield "errors", partial(figures.errors, report)
    chosen = report.operating_point.confidence
    confidence = YOLO_CONFIDENCE if math.isnan(chosen) else chosen
    groups = {}
    with optional_work("match the images to draw"):
        groups = loader.gallery.drawn(iou_type, confidence) if loader.gallery else {}
    for name, images in groups.items():
        yield name, partial(drawn_images, report, images, confidence)
