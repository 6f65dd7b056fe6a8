"""Figures that neither read nor change the user's matplotlib settings, and class names as text."""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager, ft2font
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from lightning_detmap.figures.data import Plottable
from lightning_detmap.ops.text import made_unique, printable

BLUE, ORANGE, GREEN, RED, GREY = "#1f6fb4", "#e8890c", "#1e9e57", "#d62f2f", "#9aa0a6"
_BASE_FONT = "DejaVu Sans"
_LONGEST_NAME = 24
_STYLE = {
    "font.size": 11,
    "text.parse_math": False,
    "axes.titlesize": 13,
    "axes.titlelocation": "left",
    "axes.titley": 1.0,  # a fixed place spares matplotlib from measuring every label
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e8eaed",
    "legend.frameon": False,
}


class NotebookFigure(Figure):
    """Shows in a notebook without pyplot, whose list of open figures would keep it alive."""

    def _repr_png_(self) -> bytes:
        return to_png(render(self))


@contextmanager
def _style(fonts: Sequence[str] = ()) -> Iterator[None]:
    # Setting the backend would make matplotlib choose one.
    defaults = {key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"}
    settings: Any = defaults | _STYLE | {"font.family": [_BASE_FONT, *fonts]}
    with matplotlib.rc_context(settings):
        yield


def short_names(report: Plottable) -> list[str]:
    """For each class, a short and distinct name that the installed fonts can show."""
    _, missing = _fonts_for(_characters(report))
    names = [_shorten(_spell_out(printable(name), missing)) for name in report.names]
    return made_unique(names, report.classes.tolist())


def shown_text(text: str) -> str:
    """Any other text of the user's, such as a file's name: its end, with only the base font."""
    text = printable(text).encode("latin-1", "backslashreplace").decode("latin-1")
    return text if len(text) <= _LONGEST_NAME else "…" + text[1 - _LONGEST_NAME :]


def inches(texts: Iterable[str], points: float) -> float:
    """About the width of the widest text. TensorBoard shrinks figures, so margins must be tight."""
    ems = (sum(map(_ems, text)) for text in texts)
    return (max(ems, default=0) + 0.5) * points / 72


@contextmanager
def canvas(report: Plottable, width: float, height: float) -> Iterator[Figure]:
    """A figure of this many inches, with fonts for the report's class names."""
    with _style(_fonts_for(_characters(report))[0]):
        figure = NotebookFigure(figsize=(width, height))
        FigureCanvasAgg(figure)
        yield figure


def add_axes(figure: Figure, left: float, bottom: float, width: float, height: float) -> Axes:
    """Placed in inches. Automatic layout would draw everything twice."""
    across, down = figure.get_size_inches()
    return figure.add_axes((left / across, bottom / down, width / across, height / down))


def render(figure: Figure) -> Image.Image:
    with _style():
        agg = FigureCanvasAgg(figure)
        agg.draw()
        return Image.fromarray(np.asarray(agg.buffer_rgba())).convert("RGB")


def to_png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "png", compress_level=4)
    return buffer.getvalue()


def _ems(char: str) -> float:
    return 0.78 if char.isupper() else 0.6 if char.islower() or char.isascii() else 1


def _characters(report: Plottable) -> frozenset[str]:
    return frozenset("".join(map(printable, report.names)))


def _shorten(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"


def _spell_out(name: str, missing: frozenset[str]) -> str:
    return "".join(ascii(char)[1:-1] if char in missing else char for char in name)


@cache
def _fonts_for(characters: frozenset[str]) -> tuple[list[str], frozenset[str]]:
    """Installed fonts that have the characters which the base font lacks, and what none has."""
    fonts, missing = [], frozenset(char for char in characters if not char.isascii())
    regular = {
        font.name
        for font in font_manager.fontManager.ttflist
        if font.style == "normal" and font.weight == 400 and "Last Resort" not in font.name
    }
    for name in [_BASE_FONT, *sorted(regular)]:
        if not missing:
            break
        try:
            font = ft2font.FT2Font(
                font_manager.findfont(font_manager.FontProperties(family=[name]))
            )
        except (OSError, RuntimeError):  # removed since matplotlib listed it, or broken
            continue
        if covered := {char for char in missing if font.get_char_index(ord(char))}:
            fonts.append(name)
            missing -= covered
    return fonts, missing
