"""Steps that turn an earlier release's stored state into the next version, in place."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

Columns = dict[str, dict[str, Tensor]]  # by stored table, then by column


def _from_version_1(header: dict[str, Any], stored: Columns) -> None:
    settings = header["settings"]
    settings["uncap_dense"], header["texts"] = False, {}
    renamed = {
        "scores": "confidences",
        "rank": "turn",
        "hits": "true_positives",
        "found": "is_paired",
    }
    for name in list(stored):
        columns = {renamed.get(key, key): column for key, column in stored.pop(name).items()}
        stored[name.replace("ious/", "similarities/")] = columns
    # All IoU types shared the targets' ranges.
    ranges = stored["targets"]["ranges"]
    stored["targets"]["ranges"] = ranges[:, None].repeat(1, len(settings["iou_types"]))


MIGRATIONS: dict[int, Callable[[dict[str, Any], Columns], None]] = {1: _from_version_1}
