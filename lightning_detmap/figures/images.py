"""Validation images with what the model found and missed."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from lightning_detmap.figures.canvas import add_axes, canvas, short_names, shown_text
from lightning_detmap.figures.data import Plottable
from lightning_detmap.results import Outline

PANEL_PIXELS = 480
_CAPTIONS = 4  # per outcome and image; more would hide the picture
_STYLES = {
    "matched_targets": ("Target", "#4da3ff", 1.2, "-"),
    "missed_targets": ("Missed target", "#ffb000", 2, "--"),
    "false_positives": ("False positive", "#ff3b30", 1.6, "-"),
    "true_positives": ("True positive", "#19d65f", 1.8, "-"),
}


class DrawnObject(NamedTuple):
    outline: Outline  # in fractions of the image's sides
    label: int
    confidence: float | None


class DrawnImage(NamedTuple):
    title: str
    pixels: np.ndarray  # (H, W, 3) uint8, the longer side PANEL_PIXELS
    objects: dict[str, list[DrawnObject]]  # by the fields of `MatchOutcomes`


def drawn_images(report: Plottable, images: Sequence[DrawnImage], confidence: float) -> Figure:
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
            _draw_objects(axes, image, name_of)
        handles = [
            Patch(fill=False, label=label, color=colour, lw=2, ls=line)
            for label, colour, _, line in _STYLES.values()
        ]
        handles.append(Patch(color="none", label=f"at confidence {confidence:.3g}"))
        figure.legend(handles=handles, loc="lower center", ncols=len(handles), columnspacing=1.2)
    return figure


def _draw_objects(axes: Axes, image: DrawnImage, name_of: dict[int, str]) -> None:
    true, false, missed = (
        len(image.objects[outcome])
        for outcome in ("true_positives", "false_positives", "missed_targets")
    )
    axes.set_title(
        f"{shown_text(image.title)}: {true} true, {false} false, {missed} missed", size=11
    )
    axes.set_axis_off()
    for outcome, (_, colour, width, line) in _STYLES.items():
        objects = sorted(image.objects[outcome], key=lambda one: -(one.confidence or 0))
        paths = [path for one in objects for path in one.outline.paths]
        axes.add_collection(LineCollection(paths, colors=colour, lw=width, ls=line))
        regions = [one.outline.region for one in objects if one.outline.region is not None]
        if regions:
            overlay = _overlay(regions, colour, fill=0 if outcome == "matched_targets" else 0.3)
            axes.imshow(overlay, extent=(0, 1, 1, 0), aspect="auto", interpolation="bilinear")
        for one in objects[: 0 if outcome == "matched_targets" else _CAPTIONS]:
            _draw_caption(axes, one, name_of.get(one.label, str(one.label)), colour)
    axes.set(xlim=(0, 1), ylim=(1, 0))


def _overlay(regions: list[np.ndarray], colour: str, fill: float) -> np.ndarray:
    """(H, W, 4): the regions tinted, each with a solid edge."""
    stack = np.pad(regions, [(0, 0), (1, 1), (1, 1)])
    inner = stack[:, :-2, 1:-1] & stack[:, 2:, 1:-1] & stack[:, 1:-1, :-2] & stack[:, 1:-1, 2:]
    stack = stack[:, 1:-1, 1:-1]
    overlay = np.tile(to_rgba(colour), (*stack.shape[1:], 1))
    overlay[..., 3] = np.where((stack & ~inner).any(0), 1, fill * stack.any(0))
    return overlay


def _draw_caption(axes: Axes, drawn: DrawnObject, name: str, colour: str) -> None:
    paths, region = drawn.outline
    corners = [] if region is None else [np.argwhere(region)[:, ::-1] / region.shape[::-1]]
    points = np.concatenate([np.zeros((0, 2)), *paths, *corners]).clip(0.002, 0.998)
    if not len(points):
        return
    (left, top), (right, bottom) = points.min(0), points.max(0)
    x, side = (left, "left") if left < 0.7 else (right, "right")
    # Missed targets are captioned at the bottom, clear of a false positive on the same object.
    y, caption = (
        (bottom, name) if drawn.confidence is None else (top, f"{name} {drawn.confidence:.2f}")
    )
    place = "bottom" if drawn.confidence is None or y > 0.05 else "top"
    text = axes.text(x, y, caption, size=8, ha=side, va=place, clip_on=True)
    text.set_bbox({"fc": colour, "lw": 0, "pad": 1, "alpha": 0.85})
