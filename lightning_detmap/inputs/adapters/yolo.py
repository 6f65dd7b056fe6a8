"""YOLO's tensors -> per-image dicts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_detmap.geometry.box_formats import to_xyxy
from lightning_detmap.inputs.fields import as_tensor


def from_yolo(
    detections: Sequence[Any], targets: Any, image_size: int | Sequence[int]
) -> tuple[list[dict[str, Tensor]], list[dict[str, Tensor]]]:
    """`(preds, target)` for `MeanAP`, or to return from `validation_step`.

    Args:
        detections: Per image after NMS, (n, 6): x1, y1, x2, y2 in pixels, score, class.
        targets: For the batch, (m, 6): image, class, then cx, cy, w, h from 0 to 1.
        image_size: `(height, width)` of the batch, as in `images.shape[-2:]`, or one side.

    Returns:
        A dict per image for each side, with xyxy boxes in pixels.

    Raises:
        ValueError: If a tensor lacks its six columns, or the targets are not from 0 to 1.
    """
    size = as_tensor(image_size).flatten().tolist()
    if len(size) not in (1, 2):
        raise ValueError(f"Expected `image_size` to be (height, width), but got {image_size}")
    height, width = size[0], size[-1]
    per_image = [_six_columns(rows, f"detections[{i}]") for i, rows in enumerate(detections)]
    preds = [
        {"boxes": rows[:, :4], "scores": rows[:, 4], "labels": rows[:, 5]} for rows in per_image
    ]

    table = _six_columns(targets, "targets")
    table = table.to(torch.promote_types(table.dtype, torch.float32))
    image, order = table[:, 0].sort(stable=True)
    counts = (image == torch.arange(len(per_image), device=image.device)[:, None]).sum(1).tolist()
    if sum(counts) != len(table):
        raise ValueError(
            f"Expected the first column of `targets` to index the batch's {len(per_image)} images, "
            f"but it holds {image.unique().tolist()}"
        )
    if (table[:, 2:] > 2).any():
        raise ValueError(
            f"Expected `targets` from 0 to 1, but they reach {float(table[:, 2:].max()):g}: "
            "pass them before they are scaled to pixels"
        )
    table = table[order]
    boxes = to_xyxy(table[:, 2:] * table.new_tensor([width, height, width, height]), "cxcywh")
    images = zip(boxes.split(counts), table[:, 1].split(counts), strict=False)
    return preds, [{"boxes": boxes, "labels": labels} for boxes, labels in images][: len(per_image)]


def _six_columns(rows: Any, name: str) -> Tensor:
    table = as_tensor([] if rows is None else rows)
    if not table.numel():
        return table.new_zeros((0, 6), dtype=torch.float32)
    if table.ndim != 2 or table.shape[1] != 6:
        raise ValueError(f"Expected `{name}` to have shape (n, 6), but got {tuple(table.shape)}")
    return table
