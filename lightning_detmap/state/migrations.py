"""Steps that turn an earlier release's stored state into the next version, in place."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_detmap.ops.indexing import nonzero, sum_by
from lightning_detmap.ops.runs import offsets, owners
from lightning_detmap.rules.protocols import YOLO_CONFIDENCE
from lightning_detmap.state.records import ONLY_CONFIDENT

Columns = dict[str, dict[str, Tensor]]  # by stored table, then by column


def _from_version_1(header: dict[str, Any], stored: Columns) -> None:
    settings = header["settings"]
    settings |= {"uncap_dense": False, "error_analysis": False}
    images = stored["images"]["ids"].shape[0]
    header["texts"] = {ONLY_CONFIDENT: [True] * images} if settings["confusion_matrix"] else {}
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
    for name in [name for name in stored if name.startswith("confusions/")]:
        stored[name] = _confusions_by_position(stored[name], stored["detections"])


def _confusions_by_position(
    old: dict[str, Tensor], detections: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Version 1 listed the labels of the confident detections that no ignored target absorbed.

    Detections of one image and label can stand in for each other, as long as the cut is the same.
    """
    outcomes: dict[tuple, list[tuple]] = defaultdict(list)
    columns = owners(old["counts"]), old["predicted"], old["is_paired"], old["actual"]
    for image, label, *outcome in zip(*(one.tolist() for one in columns), strict=True):
        outcomes[image, label].append(tuple(outcome))
    confident = nonzero(detections["confidences"] > YOLO_CONFIDENCE)
    image = owners(detections["counts"])[confident]
    position = confident - offsets(detections["counts"])[image]
    rows = []
    for *key, row in torch.stack([image, detections["labels"][confident], position], 1).tolist():
        listed = outcomes[tuple(key)]
        is_paired, actual = listed.pop() if listed else (None, 0)
        if is_paired is not False:
            rows.append((key[0], row, bool(is_paired), actual))
    image, position, paired, labels = confident.new_tensor(rows).view(-1, 4).T
    counts = sum_by(image, old["counts"].shape[0])
    return {
        "counts": counts,
        "position": position.int(),
        "is_paired": paired.bool(),
        "actual": labels,
    }


MIGRATIONS: dict[int, Callable[[dict[str, Any], Columns], None]] = {1: _from_version_1}
