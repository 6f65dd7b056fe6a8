"""The per-class table that YOLO users know, from a report's plain data."""

from collections.abc import Callable, Mapping
from typing import Any

from tabulate import tabulate

from lightning_detmap.ops.text import printable

_COLUMNS = {
    "Images": "images",
    "Instances": "instances",
    "P": "precision",
    "R": "recall",
    "mAP50": "map_50",
    "mAP50-95": "map",
}


def class_table(
    data: Mapping[str, Any], style: str = "plain", escape: Callable[[str], str] = str
) -> str:
    """`data` is from `Report.summary`. Classes without targets have no figures, and no row."""
    overall = {"name": "all", "images": data["images"], "instances": data["instances"]}
    rows = [overall | data["scores"], *(row for row in data["classes"] if row["instances"])]
    cells = [
        [escape(printable(row["name"])), *(_cell(row[key]) for key in _COLUMNS.values())]
        for row in rows
    ]
    thresholds = data["iou_thresholds"]
    span = dict.fromkeys(f"{100 * value:.0f}" for value in (min(thresholds), max(thresholds)))
    headers = ["Class", *list(_COLUMNS)[:-1], "mAP" + "-".join(span)]
    alignment = ["left", *["right"] * len(_COLUMNS)]
    return tabulate(cells, headers, tablefmt=style, disable_numparse=True, colalign=alignment)


def fitness_line(data: Mapping[str, Any]) -> str:
    """Empty if fitness is undefined."""
    fitness, error = data["scores"]["fitness"], data.get("fitness_error")
    if fitness is None or error is None:
        return "" if fitness is None else f"fitness {fitness:.3f}"
    digits = 4 if 0 < error < 0.001 else 3
    return f"fitness {fitness:.{digits}f} ± {error:.{digits}f}"


def _cell(value: float | None) -> str:
    return "-" if value is None else str(value) if isinstance(value, int) else f"{value:.3f}"
