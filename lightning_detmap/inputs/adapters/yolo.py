"""YOLO's tensors -> per-image dicts."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_detmap.geometry.box_formats import to_xyxy
from lightning_detmap.inputs.fields import as_tensor, has_fractions

_BOX_COLUMNS, _ROTATED_COLUMNS = 6, 7
Columns = dict[str, Tensor]


def from_yolo(
    detections: Sequence[Any],
    targets: Any,
    image_size: int | Sequence[int],
    *,
    keypoints: Any = None,
    kpt_shape: Sequence[int] | None = None,
) -> tuple[list[Columns], list[Columns]]:
    """`(preds, target)` for `MeanAP`, or to return from `validation_step`.

    Args:
        detections: Per image after NMS, (n, 6): x1, y1, x2, y2 in pixels, score, class. For poses,
            the keypoints follow. For rotated boxes, (n, 7): cx, cy, w, h, score, class, radians.
        targets: For the batch, (m, 6): image, class, then cx, cy, w, h from 0 to 1. The keypoints
            from 0 to 1, or the radians, follow.
        image_size: `(height, width)` of the batch, as in `images.shape[-2:]`, or one side.
        keypoints: The targets' as (m, K, 2 or 3), if they are not among the columns.
        kpt_shape: `(K, 2 or 3)`, where the number of columns fits both.

    Returns:
        A dict per image for each side, in pixels. Boxes are "xyxy", or "cxcywhr" if rotated.

    Raises:
        ValueError: If a tensor lacks its columns, or the targets are not from 0 to 1.
    """
    size = as_tensor(image_size).flatten().tolist()
    if len(size) not in (1, 2):
        raise ValueError(f"Expected `image_size` to be (height, width), but got {image_size}")
    table = _table(targets, "targets")
    if keypoints is not None and len(table):
        points = as_tensor(keypoints).to(table.device)
        table, kpt_shape = torch.cat([table, points.flatten(1)], 1), points.shape[1:]
    elif keypoints is not None and as_tensor(keypoints).ndim == 3:
        kpt_shape = as_tensor(keypoints).shape[1:]
    tables = [_table(rows, f"detections[{i}]") for i, rows in enumerate(detections)]
    widths = {one.shape[1] for one in [table, *tables] if len(one)}
    if len(widths) > 1:
        raise ValueError(
            "Expected `detections` and `targets` to have as many columns, but got "
            f"{sorted(widths)}: give both their keypoints or angles, and drop mask coefficients"
        )
    stated = _BOX_COLUMNS + (math.prod(kpt_shape) if kpt_shape else 0)
    width = max(widths, default=max(stated, *(one.shape[1] for one in [table, *tables])))
    table, *tables = (one if len(one) else one.new_zeros((0, width)) for one in [table, *tables])
    if (
        width == _ROTATED_COLUMNS
        and tables
        and _has_angle_first(torch.cat([one.to(table.device) for one in tables]))
    ):
        tables = [rows[:, [0, 1, 2, 3, 5, 6, 4]] for rows in tables]
    preds = [_detections(rows, kpt_shape) for rows in tables]
    image, order = table[:, 0].sort(stable=True)
    sizes = (image == torch.arange(len(preds), device=image.device)[:, None]).sum(1)
    places = [one[..., :2].flatten(1) for one in _keypoints(table, kpt_shape).values()]
    fractions = torch.cat([table[:, 2:6], *places], 1)
    *counts, is_scaled = torch.cat([sizes, (fractions > 2).any()[None]]).tolist()
    if sum(counts) != len(table):
        raise ValueError(
            f"Expected the first column of `targets` to index the batch's {len(preds)} images, "
            f"but it holds {image.unique().tolist()}"
        )
    if is_scaled:
        raise ValueError(
            f"Expected `targets` from 0 to 1, but they reach {float(fractions.max()):g}: "
            "pass them before they are scaled to pixels"
        )
    columns = _targets(table[order], size[0], size[-1], kpt_shape)
    parts = {key: column.split(counts) for key, column in columns.items()}
    return preds, [{key: part[i] for key, part in parts.items()} for i in range(len(preds))]


def _detections(rows: Tensor, kpt_shape: Sequence[int] | None) -> Columns:
    is_rotated = rows.shape[1] == _ROTATED_COLUMNS
    boxes = _rotated(rows[:, :4], rows[:, 6]) if is_rotated else rows[:, :4]
    return {"boxes": boxes, "scores": rows[:, 4], "labels": rows[:, 5]} | _keypoints(
        rows, kpt_shape
    )


def _has_angle_first(rows: Tensor) -> bool:
    """As in `Results.obb.data`, which ends in the score and the class."""
    is_no_score = bool(((rows[:, 4] < 0) | (rows[:, 4] > 1)).any())
    return not has_fractions(rows[:, 6]) and (has_fractions(rows[:, 5]) or is_no_score)


def _targets(table: Tensor, height: int, width: int, kpt_shape: Sequence[int] | None) -> Columns:
    boxes, columns = table[:, 2:6], _keypoints(table, kpt_shape)
    for xy in [boxes.unflatten(1, (2, 2)), *columns.values()]:
        xy[..., 0] *= width
        xy[..., 1] *= height
    is_rotated = table.shape[1] == _ROTATED_COLUMNS
    boxes = _rotated(boxes, table[:, 6]) if is_rotated else to_xyxy(boxes, "cxcywh")
    return {"boxes": boxes, "labels": table[:, 1]} | columns


def _rotated(boxes: Tensor, radians: Tensor) -> Tensor:
    """ultralytics turns clockwise, and torchvision anticlockwise."""
    return torch.cat([boxes, -radians.rad2deg()[:, None]], 1)


def _keypoints(table: Tensor, kpt_shape: Sequence[int] | None) -> Columns:
    extra = table.shape[1] - _BOX_COLUMNS
    if table.shape[1] <= _ROTATED_COLUMNS:
        return {}
    fitting = [(extra // n, n) for n in (2, 3) if extra % n == 0]
    fitting = [one for one in fitting if kpt_shape is None or one == tuple(kpt_shape)]
    if len(fitting) != 1:
        raise ValueError(
            f"Can't tell how the {extra} columns after the first six make keypoints: give the "
            "data set's `kpt_shape`, such as (17, 3)"
        )
    return {"keypoints": table[:, _BOX_COLUMNS:].unflatten(1, fitting[0])}


def _table(rows: Any, name: str) -> Tensor:
    table = as_tensor([] if rows is None else rows)
    if not table.numel() and (table.ndim != 2 or table.shape[1] < _BOX_COLUMNS):
        table = table.new_zeros((0, _BOX_COLUMNS))
    if table.ndim != 2 or table.shape[1] < _BOX_COLUMNS:
        raise ValueError(f"Expected `{name}` to have shape (n, 6), but got {tuple(table.shape)}")
    return table.to(torch.promote_types(table.dtype, torch.float32))
