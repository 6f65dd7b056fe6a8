"""What only TensorBoard gets: text tables, interactive PR curves and the HParams entry."""

import re
from typing import Any

import numpy as np
from pytorch_lightning import Trainer
from tabulate import tabulate
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard.summary import hparams

from lightning_detmap.callbacks.checkpoints.record import Record
from lightning_detmap.callbacks.internals import add_summary, callbacks_of, is_a
from lightning_detmap.figures.encoding import EncodedFigure
from lightning_detmap.ops.text import printable
from lightning_detmap.report import Report
from lightning_detmap.table import class_table, fitness_line

_HEADLINE = ("fitness", "map", "map_50")
_FINE_PR_CURVES = 20  # classes. Each fine curve adds 2.5 kB to the event file.
_MOST_PR_CURVES = 100
_LISTED = 20


def loggers(trainer: Trainer) -> list[Any]:
    return [logger for logger in trainer.loggers if is_a(logger, "TensorBoardLogger")]


def log_figure(writer: Any, tag: str, figure: EncodedFigure, step: int) -> None:
    # `add_image` would decode it, and store it as a far larger PNG.
    width, height = figure.size
    image = Summary.Image(
        width=width, height=height, colorspace=3, encoded_image_string=figure.compact
    )
    add_summary(writer, Summary(value=[Summary.Value(tag=tag, image=image)]), step)


def log_tables(writer: Any, prefix: str, report: Report, step: int) -> None:
    summary, name = report.summary(), dict(zip(report.classes.tolist(), report.names, strict=True))
    classes = class_table(summary, "pipe", _as_entities)
    writer.add_text(f"{prefix}classes", f"{classes}\n\n{fitness_line(summary)}", step)
    tables: dict[tuple[str, ...], list[tuple]] = {
        ("worst_images", "False positives", "Misses", "Cost in fitness"): [
            (*one[:3], f"{one.cost:.4f}") for one in report.worst_images
        ],
        ("suspect_labels", "Labelled", "Predicted", "Score"): [
            (one.sample_id, name[one.target_label], name[one.predicted_label], f"{one.score:.3f}")
            for one in (report.suspect_labels or [])[:_LISTED]
        ],
        ("missing_labels", "Predicted", "Score"): [
            (one.sample_id, name[one.predicted_label], f"{one.score:.3f}")
            for one in (report.missing_labels or [])[:_LISTED]
        ],
    }
    for (tag, *headers), rows in tables.items():
        if cells := [[_as_entities(printable(str(one))) for one in row] for row in rows]:
            table = tabulate(cells, ["Image", *headers], "pipe", disable_numparse=True)
            writer.add_text(prefix + tag, table, step)


def log_pr_curves(writer: Any, group: str, report: Report, step: int) -> None:
    """All classes together, and the hundred with the most targets, on an even grid of scores."""
    confidence = report.confidence_curves.confidence
    shown = np.argsort(-report.instances, kind="stable")[: np.count_nonzero(report.instances)]
    true_counts, false = report.counts(np.linspace(confidence[0], confidence[-1], 101))
    curves = {f"{group}/all": (true_counts.sum(0), false.sum(0), report.instances.sum())}
    points = slice(None, None, 1 if len(shown) <= _FINE_PR_CURVES else 5)
    for i in shown[:_MOST_PR_CURVES]:
        tag = f"{group}_by_class/{report.names[i]}"
        curves[tag] = true_counts[i, points], false[i, points], report.instances[i]
    for tag, (true, wrong, targets) in curves.items():
        precision, recall = true / np.maximum(true + wrong, 1), true / targets
        rejected = wrong[0] - wrong  # the nearest thing that detection has to true negatives
        counts = true, wrong, rejected, targets - true
        writer.add_pr_curve_raw(tag, *counts, precision, recall, step, len(true))


def declare_hparams(trainer: Trainer) -> None:
    """The HParams tab shows the last value of each metric that a run first declared."""
    own = ["hp_metric"] if "hp_metric" in trainer.callback_metrics else []
    prefixes = [one.prefix for one in callbacks_of(trainer) if is_a(one, "MeanAPMonitor")]
    metrics = dict.fromkeys(
        [f"{one}best/{name}" for one in prefixes for name in _HEADLINE] + own, 0
    )
    for logger in loggers(trainer):
        for summary in hparams(_flat_hparams(logger), metrics):
            add_summary(logger.experiment, summary)


def log_best(trainer: Trainer, prefix: str, record: Record, step: int) -> None:
    """Groups are sorted by name, so "best" opens the page."""
    for name in _HEADLINE:
        values = [report["scores"][name] for report in record["reports"].values()]
        if None in values:
            continue
        for logger in loggers(trainer):
            logger.experiment.add_scalar(f"{prefix}best/{name}", sum(values) / len(values), step)


def _flat_hparams(logger: Any) -> dict[str, Any]:
    return {
        str(name): value if isinstance(value, int | float) else str(value)
        for name, value in logger.hparams.items()
    }


def _as_entities(text: str) -> str:
    """TensorBoard reads text as Markdown and HTML."""
    return re.sub(r"[!-/:-@\[-`{-~]", lambda match: f"&#{ord(match[0])};", text)
