"""The outputs and labels of Hugging Face's DETR, RT-DETR and their kin -> per-image dicts."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_detmap.geometry.box_formats import to_xyxy
from lightning_detmap.inputs.fields import as_tensor

_PASSED_ON = ("iscrowd", "image_id", "orig_size")


def from_huggingface(
    outputs: Any, labels: Sequence[Mapping[str, Any]], image_processor: Any
) -> tuple[list[dict[str, Tensor]], list[dict[str, Tensor]]]:
    """`(preds, target)` for `MeanAP`, or to return from `validation_step`.

    Args:
        outputs: What the model returned.
        labels: `batch["labels"]`: per image, `class_labels` (n,), `boxes` (n, 4) as cx, cy, w, h
            from 0 to 1, and `orig_size` as height and width.
        image_processor: The one that made the batch.

    Returns:
        A dict per image for each side, with xyxy boxes in the original image's pixels. No
        detection is dropped for its score.

    Raises:
        ValueError: If a label lacks one of those keys.
    """
    for index, label in enumerate(labels):
        if lacking := [key for key in ("class_labels", "boxes", "orig_size") if key not in label]:
            raise ValueError(
                f"Expected labels[{index}] to have {lacking}, as the image processor gives them, "
                f"but it has {[*label]}"
            )
    frames = [_frame(label, image_processor) for label in labels]
    process, options = image_processor.post_process_object_detection, {}
    if "top_k" in inspect.signature(process).parameters:
        options["top_k"] = outputs.logits.shape[1]
    # At size 1 the boxes stay from 0 to 1, so that half precision does not round their pixels.
    ones = torch.ones((len(labels), 2), dtype=torch.int64)
    results = process(outputs, threshold=-1.0, target_sizes=ones, **options)
    preds, targets = [], []
    for result, label, (height, width, area_scale) in zip(results, labels, frames, strict=True):
        scale = torch.tensor([width, height] * 2, dtype=torch.float32)
        boxes = result["boxes"].float()
        preds.append({**result, "boxes": boxes * scale.to(boxes.device)})
        boxes = to_xyxy(as_tensor(label["boxes"]).float().reshape(-1, 4), "cxcywh")
        target = {"boxes": boxes * scale.to(boxes.device), "labels": label["class_labels"]}
        if "area" in label and area_scale:
            target["area"] = as_tensor(label["area"]).float() * area_scale
        targets.append(target | {key: label[key] for key in _PASSED_ON if key in label})
    return preds, targets


def _frame(label: Mapping[str, Any], processor: Any) -> tuple[float, float, float | None]:
    """The original pixels that 0 to 1 spans, and how many of them one resized pixel covers.

    A processor that pads with the annotations at hand normalises them by the padded size. The
    model learns to do the same.
    """
    height, width = as_tensor(label["orig_size"]).flatten().tolist()
    if "size" not in label:
        return height, width, None
    rows, columns = as_tensor(label["size"]).flatten().tolist()
    scale = _resize_scale(processor, height, width)
    if scale and (rows > scale * height + 1.5 or columns > scale * width + 1.5):
        return rows / scale, columns / scale, scale**-2
    return height, width, height * width / (rows * columns)


def _resize_scale(processor: Any, height: float, width: float) -> float | None:
    """None unless it keeps the aspect ratio, and so may need padding."""
    if not getattr(processor, "do_resize", True):
        return 1
    size: Any = getattr(processor, "size", None) or {}
    sides = {
        "shortest_edge": min(height, width),
        "longest_edge": max(height, width),
        "max_height": height,
        "max_width": width,
    }
    return min((size[key] / side for key, side in sides.items() if size.get(key)), default=None)
