"""What each type of error costs, overall and in the classes that lose most."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from lightning_detmap.figures.canvas import add_axes, canvas, inches, short_names
from lightning_detmap.figures.data import Plottable, well_represented

_COLOURS = ["#d62f2f", "#e8890c", "#7b52ab", "#17becf", "#5f6368", "#1f6fb4"]
_CLASSES = 10
_PITCH, _WIDTH = 0.3, 4.2  # inches


def errors(report: Plottable) -> Figure:
    """The AP that fixing each error type alone would add."""
    if report.errors is None:
        raise ValueError("This report has no error types: use `MeanAP(error_analysis=True)`")
    gains, counts = np.nan_to_num([*report.errors.gains.values()]), report.errors.counts
    types = [
        f"{name} [{counts[name]:,}]  {gain:.3f}" for name, gain in zip(counts, gains, strict=True)
    ]
    by_class = np.column_stack([*report.errors.gains_per_class.values()]).clip(0)
    candidates, names = well_represented(report.instances, _CLASSES), short_names(report)
    shown = candidates[np.argsort(-by_class[candidates].sum(1), kind="stable")[:_CLASSES]]
    classes = [f"{names[i]} [{report.instances[i]}]" for i in shown]
    margin, lower = inches(types + classes, 10) + 0.1, _PITCH * max(1, len(classes))
    iou = report.iou_thresholds[report.operating_index]
    with canvas(report, margin + _WIDTH + 0.3, lower + _PITCH * len(types) + 1.7) as figure:
        top = add_axes(figure, margin, lower + 1.25, _WIDTH, _PITCH * len(types))
        _draw_stacks(
            top, np.diag(gains.clip(0)), types, f"mAP@{iou:g} gained by fixing each type [errors]"
        )
        scope = (
            "By class"
            if len(shown) == np.count_nonzero(report.instances)
            else "Classes that lose most"
        )
        bottom = add_axes(figure, margin, 0.45, _WIDTH, lower)
        _draw_stacks(bottom, by_class[shown], classes, f"{scope} [targets]")
    return figure


def _draw_stacks(axes: Axes, values: np.ndarray, labels: list[str], title: str) -> None:
    """`values` are (rows, error types)."""
    ends = values.cumsum(1)
    bars = [
        [(start, y - 0.38), (end, y - 0.38), (end, y + 0.38), (start, y + 0.38)]
        for y in range(len(values))
        for start, end in zip(ends[y] - values[y], ends[y], strict=True)
    ]
    axes.add_collection(PolyCollection(bars, facecolors=_COLOURS, lw=0, zorder=2))
    step = min(
        one
        for one in (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 2)
        if 4 * one >= ends.max(initial=0)
    )
    axes.set_xticks(step * np.arange(5), [f"{step * i:.3g}" for i in range(5)])
    axes.set(xlim=(0, 4 * step), ylim=(max(1, len(labels)) - 0.5, -0.5), yticks=[])
    axes.set_title(title, size=12)
    axes.grid()
    for y, label in enumerate(labels):
        axes.text(-0.08 * step, y, label, ha="right", va="center", size=10)
