"""Figures with a row per class: ranked AP, and the confusion matrix."""

import math

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from lightning_detmap.figures.canvas import BLUE, add_axes, canvas, inches, short_names
from lightning_detmap.figures.data import Plottable
from lightning_detmap.results import ConfusionMatrix

_MOST_CLASSES = 80
_ROWS_PER_PANEL = 40
_MOST_CONFUSED = 40  # shown when not all classes fit
_MOST_NUMBERED = 13  # rows, up to which every cell shows its count
_LIGHT_BLUE = "#b9d5ee"


def ap_per_class(report: Plottable) -> Figure:
    """Classes ranked by AP, with their numbers of targets. Beyond 80, the best and the worst."""
    ap, at_50 = report.ap.mean(1), report.ap[:, report.operating_index]
    ranked = np.lexsort((-report.instances, -ap))[: np.count_nonzero(report.instances)]
    total = len(ranked)
    if total > _MOST_CLASSES:
        # Among equally bad classes, those with the most targets matter most.
        worst = np.lexsort((-report.instances, ap))[:_ROWS_PER_PANEL][::-1]
        panels = [ranked[:_ROWS_PER_PANEL], worst]
        titles = [f"{end} {_ROWS_PER_PANEL} of {total} classes" for end in ("Best", "Worst")]
    else:
        panels = np.array_split(ranked, max(1, math.ceil(total / _ROWS_PER_PANEL)))
        titles = ["AP by class", ""]
    rows = max(1, len(panels[0]))
    names = short_names(report)
    labels = {i: f"{names[i]} [{report.instances[i]}]  {ap[i]:.2f}" for i in np.concatenate(panels)}
    pitch, margin = 0.36 if rows <= 12 else 0.22, inches(labels.values(), 10) + 0.1
    width = margin + (4 if len(panels) == 1 else 2.7)
    iou = report.iou_thresholds[report.operating_index]
    with canvas(report, width * len(panels), pitch * rows + 1.2) as figure:
        for i, (classes, title) in enumerate(zip(panels, titles, strict=False)):
            axes = add_axes(figure, width * i + margin, 0.8, width - margin - 0.2, pitch * rows)
            axes.set(title=title, xlim=(0, 1), ylim=(rows - 0.5, -0.5), yticks=[])
            axes.set_xticks([0, 0.25, 0.5, 0.75, 1], ["0", "0.25", "0.5", "0.75", "1"])
            axes.grid()
            for values, colour in [(at_50, _LIGHT_BLUE), (ap, BLUE)]:
                bars = [
                    [(0, y - 0.38), (value, y - 0.38), (value, y + 0.38), (0, y + 0.38)]
                    for y, value in enumerate(values[classes])
                ]
                axes.add_collection(PolyCollection(bars, color=colour, lw=0, zorder=2))
            for y, index in enumerate(classes):
                axes.text(-0.02, y, labels[index], ha="right", va="center", size=10)
        note = f"Class [targets], AP\nDark: over all IoU thresholds. Light: at {iou:g}."
        figure.text(0.5, 0.08 / figure.get_figheight(), note, ha="center", size=10)
    return figure


def confusion_matrix(report: Plottable) -> Figure:
    """Where each class's targets went. Beyond 80 classes, the 40 most confused."""
    if report.confusion_matrix is None:
        raise ValueError("This report has no confusion matrix: use `MeanAP(confusion_matrix=True)`")
    shown, counts, totals = _most_confused(report.confusion_matrix)
    size = len(counts)
    side = min(11.3, max(3.6, 0.5 * min(size, _MOST_NUMBERED), 0.24 * size))
    points = min(11, 0.82 * 72 * side / size)
    names = short_names(report)
    labels = [*(names[index] for index in shown), "(background)"]
    margin = 0.35 + inches(labels, points)
    with canvas(report, margin + side + 1.1, margin + side + 0.75) as figure:
        fraction = counts / np.maximum(totals, 1)[:, None]
        axes = add_axes(figure, margin, margin, side, side)
        axes.set(xlim=(0, size), ylim=(size, 0), xticks=[], yticks=[])
        axes.spines[:].set(visible=True, color="#bdc1c6")
        # The square root keeps a 5% confusion visible beside a 90% diagonal.
        shades = np.ma.masked_equal(fraction**0.5, 0)
        mesh = axes.pcolormesh(shades, cmap="Blues", vmin=-0.1, vmax=1)
        guides = np.r_[np.arange(0, size, 1 if size <= _MOST_NUMBERED else 5), size - 1]
        axes.hlines(guides, 0, size, color="#dadce0", lw=0.6)
        axes.vlines(guides, 0, size, color="#dadce0", lw=0.6)
        gap = 0.06 * size / side
        for i, label in enumerate(labels):
            axes.text(-gap, i + 0.5, label, ha="right", va="center", size=points)
            axes.text(i + 0.5, size + gap, label, ha="center", va="top", size=points, rotation=90)
        if size <= _MOST_NUMBERED:
            style = {"size": min(12, 22 * side / size), "ha": "center", "va": "center"}
            for row, column in np.argwhere(counts):
                colour = "white" if fraction[row, column] > 0.35 else "black"
                axes.text(column + 0.5, row + 0.5, str(counts[row, column]), style, color=colour)
        bar = figure.colorbar(mesh, cax=add_axes(figure, margin + side + 0.15, margin, 0.16, side))
        bar.set_ticks(
            [fraction**0.5 for fraction in (0.01, 0.1, 0.25, 0.5, 1)],
            labels=["1%", "10%", "25%", "50%", "100%"],
        )
        bar.ax.set_ylim(0, 1)
        classes, lowest = report.confusion_matrix.size - 1, report.confusion_matrix.confidence
        scope = "" if classes <= _MOST_CLASSES else f", {len(shown)} most confused of {classes}"
        axes.set_title(f"Confusion matrix{scope}\nFrom score {lowest:.2g}, shaded by row")
        middle, (across, down) = margin + side / 2, figure.get_size_inches()
        figure.text(middle / across, 0.08 / down, "Predicted", ha="center", size=12)
        figure.text(0.08 / across, middle / down, "Actual", va="center", rotation=90, size=12)
    return figure


def _most_confused(matrix: ConfusionMatrix) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The classes to show; their counts, with the background last; and each row's full total."""
    background = matrix.size - 1

    def per_class(cells: np.ndarray) -> np.ndarray:
        ends = np.r_[matrix.actual[cells], matrix.predicted[cells]]
        return np.bincount(ends, np.tile(matrix.counts[cells], 2), matrix.size)[:-1]

    shown = np.arange(background)
    if background > _MOST_CLASSES:
        wrong = matrix.actual != matrix.predicted
        mixed_up = wrong & (matrix.actual != background) & (matrix.predicted != background)
        shown = np.lexsort((-per_class(wrong), -per_class(mixed_up)))[:_MOST_CONFUSED]
    kept = np.r_[shown, background]
    place = np.full(matrix.size, len(kept))  # classes that are not shown share a spare place
    place[kept] = np.arange(len(kept))
    counts = np.zeros((len(kept) + 1,) * 2, dtype=np.int64)
    np.add.at(counts, (place[matrix.actual], place[matrix.predicted]), matrix.counts)
    return shown, counts[:-1, :-1], counts[:-1].sum(1)
