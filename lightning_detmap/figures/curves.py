"""Precision against recall, and F1 against confidence."""

import math

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from lightning_detmap.figures.canvas import (
    BLUE,
    GREY,
    ORANGE,
    RED,
    add_axes,
    canvas,
    inches,
    short_names,
)
from lightning_detmap.figures.data import Plottable, well_represented

_NAMED = 10
_MOST_LINES = 200
_BEST_COLOURS = ["#1f6fb4", "#1e9e57", "#17becf", "#7b52ab", "#8a9a1b"]
_WORST_COLOURS = ["#e8890c", "#d62f2f", "#8c564b", "#e377c2", "#5f6368"]


def pr_curve(report: Plottable) -> Figure:
    """Each class's curve at IoU 0.5, and the mean curve at every IoU threshold."""
    names = short_names(report)
    with canvas(report, 5.45 + inches([*names, "1000 others"], 11), 7.7) as figure:
        by_class = add_axes(figure, 0.7, 4.1, 3.7, 3.2)
        by_threshold = add_axes(figure, 0.7, 0.55, 3.7, 2.6)
        iou = report.iou_thresholds[report.operating_index]
        _frame(by_class, f"Classes at IoU {iou:g}", "Recall", "Precision")
        _frame(by_threshold, "Mean of classes by IoU threshold", "Recall", "Precision")
        if report.instances.any():
            _draw_classes(by_class, report, names)
            _draw_thresholds(by_threshold, report)
    return figure


def f1_curve(report: Plottable) -> Figure:
    """Mean F1, precision and recall against confidence, with the chosen threshold marked."""
    confidence, precision, recall, f1 = report.confidence_curves
    point, defined = report.operating_point, report.instances > 0
    with canvas(report, 6.3, 4.3) as figure:
        axes = add_axes(figure, 0.7, 0.55, 3.8, 3.35)
        title = "Nothing found at any confidence"
        if not math.isnan(point.confidence):
            title = f"F1 {point.f1:.3f} at confidence {point.confidence:.3g}"
        _frame(
            axes, title, "Confidence threshold", "Mean of classes", (confidence[0], confidence[-1])
        )
        if defined.any():
            _draw_faint(axes, confidence, f1[defined], label="F1 by class")
            precision, recall, f1 = map(_mean_of_defined, (precision, recall, f1))
            for values, label, colour, width in [
                (precision, f"Precision {point.precision:.3f}", BLUE, 1.8),
                (recall, f"Recall {point.recall:.3f}", ORANGE, 1.8),
                (f1, f"F1 {point.f1:.3f}", "black", 3),
            ]:
                axes.plot(confidence, values, color=colour, lw=width, label=label)
            axes.axvline(point.confidence, color=RED, ls="--", label="Threshold")
            axes.plot(point.confidence, point.f1, "o", color=RED)
            _legend(axes, None)
    return figure


def _mean_of_defined(curves: np.ndarray) -> np.ndarray:
    return np.ma.masked_invalid(curves).mean(0).filled(np.nan)


def _draw_classes(axes: Axes, report: Plottable, names: list[str]) -> None:
    ap, curves = report.ap[:, report.operating_index], report.pr_curves[:, report.operating_index]
    ranked = np.lexsort((-report.instances, -ap))[: np.count_nonzero(report.instances)]
    recall, half = report.recall_thresholds, _NAMED // 2
    label = f"{ap[ranked].mean():.3f}  mean"
    axes.plot(recall, curves[ranked].mean(0), color="black", lw=3.5, zorder=3, label=label)
    named = ranked[np.isin(ranked, well_represented(report.instances, _NAMED))]
    named = named if len(named) <= _NAMED else np.r_[named[:half], named[-half:]]
    for place, (index, colour) in enumerate(
        zip(named, _BEST_COLOURS + _WORST_COLOURS, strict=False)
    ):
        if place == half and len(ranked) > _NAMED:
            _draw_faint(
                axes, recall, curves[np.setdiff1d(ranked, named)], f"{len(ranked) - _NAMED} others"
            )
        # The number comes first, as legends drop a label that starts with an underscore.
        axes.plot(
            recall, curves[index], color=colour, lw=1.5, label=f"{ap[index]:.3f}  {names[index]}"
        )
    _legend(axes, "AP")


def _draw_thresholds(axes: Axes, report: Plottable) -> None:
    defined, count = report.instances > 0, len(report.iou_thresholds)
    curves, ap = report.pr_curves[defined].mean(0), report.ap[defined].mean(0)
    colours = matplotlib.colormaps["viridis"](np.linspace(0, 0.9, count))
    for i, threshold in enumerate(report.iou_thresholds):
        label = f"{ap[i]:.3f}  at {threshold:.2f}" if i % math.ceil(count / _NAMED) == 0 else None
        axes.plot(report.recall_thresholds, curves[i], color=colours[i], lw=1.8, label=label)
    _legend(axes, f"mAP {ap.mean():.3f}")


def _draw_faint(axes: Axes, x: np.ndarray, curves: np.ndarray, label: str) -> None:
    """Many curves in grey. An even sample of them looks the same as a thousand."""
    shown = curves[:: math.ceil(len(curves) / _MOST_LINES)]
    lines = [np.column_stack([x, y]) for y in shown]
    alpha = 0.7 if len(shown) <= _NAMED else 0.35
    axes.add_collection(
        LineCollection(lines, colors=GREY, lw=0.7, alpha=alpha, zorder=1.6, label=label)
    )


def _frame(axes: Axes, title: str, x: str, y: str, span: tuple[float, float] = (0, 1)) -> None:
    axes.set(title=title, xlabel=x, ylabel=y, xlim=span, ylim=(0, 1.02))
    # Ticks that matplotlib made only when drawing would follow the user's settings.
    for axis, ticks in [(axes.xaxis, np.linspace(*span, 6)), (axes.yaxis, np.linspace(0, 1, 6))]:
        axis.set_ticks(ticks, [f"{tick:.3g}" for tick in ticks])
    axes.xaxis.set_label_coords(0.5, -0.3 / (axes.bbox.height / 100))
    axes.yaxis.set_label_coords(-0.42 / (axes.bbox.width / 100), 0.5)
    axes.grid()


def _legend(axes: Axes, title: str | None) -> None:
    axes.legend(
        title=title,
        loc="upper left",
        bbox_to_anchor=(1, 1.02),
        alignment="left",
        handlelength=1.2,
        handletextpad=0.5,
        labelspacing=0.35,
        borderaxespad=0.2,
    )
