"""Validation images with what the model found and missed."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from lightning_detmap.figures.canvas import add_axes, canvas, short_names
from lightning_detmap.report import Report

PANEL_PIXELS = 480
_CAPTIONS = 4  # per kind of mark and image; more would hide the picture
_STYLES = {
    "found": ("Target", "#4da3ff", 1.2, "-"),
    "misses": ("Missed target", "#ffb000", 2, "--"),
    "false_positives": ("False positive", "#ff3b30", 1.6, "-"),
    "hits": ("Hit", "#19d65f", 1.8, "-"),
}


class MarkedBoxes(NamedTuple):
    boxes: np.ndarray  # (n, 4) xyxy, as shares of the image's sides
    labels: np.ndarray  # (n,)
    scores: np.ndarray | None


class MarkedImage(NamedTuple):
    title: str
    pixels: np.ndarray  # (H, W, 3) uint8, the longer side PANEL_PIXELS
    marks: dict[str, MarkedBoxes]  # by the fields of `Marks`


def marked_images(report: Report, images: Sequence[MarkedImage], confidence: float) -> Figure:
    columns, rows = 2, math.ceil(len(images) / 2)
    width = PANEL_PIXELS / 100 + 0.1
    height = max(image.pixels.shape[0] for image in images) / 100 + 0.38
    with canvas(report, columns * width + 0.1, rows * height + 0.5) as figure:
        name_of = dict(zip(report.classes.tolist(), short_names(report), strict=True))
        for i, image in enumerate(images):
            down, across = np.array(image.pixels.shape[:2]) / 100
            top = 0.5 + (rows - i // columns) * height - 0.33
            axes = add_axes(figure, 0.1 + i % columns * width, top - down, across, down)
            axes.imshow(image.pixels, extent=(0, 1, 1, 0), aspect="auto", interpolation="nearest")
            _draw_marks(axes, image, name_of)
        handles = [
            Patch(fill=False, label=label, color=colour, lw=2, ls=line)
            for label, colour, _, line in _STYLES.values()
        ]
        handles.append(Patch(color="none", label=f"at confidence {confidence:.3g}"))
        figure.legend(handles=handles, loc="lower center", ncols=len(handles), columnspacing=1.2)
    return figure


def _draw_marks(axes: Axes, image: MarkedImage, name_of: dict[int, str]) -> None:
    count = {kind: len(marked.labels) for kind, marked in image.marks.items()}
    tally = f"{count['hits']} hit, {count['false_positives']} false, {count['misses']} missed"
    axes.set_title(f"{image.title}: {tally}", size=11)
    axes.set(xlim=(0, 1), ylim=(1, 0))
    axes.set_axis_off()
    for kind, (_, colour, width, line) in _STYLES.items():
        boxes, labels, scores = image.marks[kind]
        outlines = boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)
        axes.add_collection(PolyCollection([*outlines], fc="none", ec=colour, lw=width, ls=line))
        first = np.arange(len(labels)) if scores is None else np.argsort(-scores)
        for i in first[: 0 if kind == "found" else _CAPTIONS]:
            caption = name_of[labels[i]] + ("" if scores is None else f" {scores[i]:.2f}")
            # Misses are captioned at the bottom, clear of a false positive on the same object.
            left, top, right, bottom = boxes[i].clip(0.002, 0.998)
            x, side = (left, "left") if left < 0.7 else (right, "right")
            y = bottom if scores is None else top
            backing = {"fc": colour, "lw": 0, "pad": 1, "alpha": 0.85}
            place = "bottom" if scores is None or y > 0.05 else "top"
            axes.text(x, y, caption, size=8, ha=side, va=place, bbox=backing, clip_on=True)
