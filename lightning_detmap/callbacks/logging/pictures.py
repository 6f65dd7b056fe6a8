"""An image of a batch as pixels to draw on, and the frame that its coordinates are in."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_detmap.callbacks.loaders.step_output import batch_targets
from lightning_detmap.figures.images import PANEL_PIXELS
from lightning_detmap.inputs.fields import as_tensor

_IMAGE_KEYS = ("images", "image", "img", "pixel_values")
_SENTINEL_BANDS, _SENTINEL_RGB = (12, 13), [3, 2, 1]


class Picture(NamedTuple):
    image: Tensor  # (1 or 3, H, W)
    unpadded: tuple[int, int]  # the height and width at its top left that are no padding
    original: tuple[float, float] | None  # the height and width before it was resized
    own_target: Mapping[str, Any]  # its target as the batch has it


def images_of(given: Any, batch: Any) -> Sequence[Any]:
    """Those that the step returned, or else the batch's. Empty if it has none."""
    if given is None and isinstance(batch, Mapping):
        given = next((batch[key] for key in _IMAGE_KEYS if key in batch), None)
    elif given is None and isinstance(batch, list | tuple) and batch:
        given = batch[0]
    given = getattr(given, "tensors", given)  # DETR's `NestedTensor`
    is_sequence = isinstance(given, list | tuple) or getattr(given, "ndim", 0) > 2
    return given if is_sequence else ()


def picture_of(image: Any, batch: Any, row: int, target: Mapping[str, Any]) -> Picture | None:
    """`row` is its position in the batch. None for what is no picture."""
    if not isinstance(image, Tensor | np.ndarray) or image.ndim not in (2, 3):
        return None
    bands = as_tensor(image)[None] if image.ndim == 2 else as_tensor(image)
    if bands.shape[-1] < bands.shape[0] or (
        bands.shape[0] not in (1, 3, 4) and bands.shape[-1] in (1, 3, 4)
    ):
        bands = bands.permute(2, 0, 1)
    count = len(bands)
    bands = bands[_SENTINEL_RGB] if count in _SENTINEL_BANDS else bands[: 3 if count > 2 else 1]
    in_batch = batch_targets(batch)
    own = in_batch[row] if isinstance(in_batch, list | tuple) and row < len(in_batch) else {}
    stated = target.get("orig_size", own.get("orig_size"))
    original = None if stated is None else as_tensor(stated).flatten().tolist()[:2]
    size = _unpadded_size(batch, row, bands.shape[1:])
    return Picture(bands, size, (original[0], original[1]) if original else None, own)


def in_frame(
    picture: Picture, target: Mapping[str, Any], points: np.ndarray
) -> tuple[np.ndarray, tuple[float, float]]:
    """The pixels, and the width and height in `points`' units that they span.

    `points` (n, 2) are those of the target that is scored, or else of its detections.
    """
    image, (height, width) = picture.image, picture.unpadded
    stated = [one.canvas_size for one in target.values() if hasattr(one, "canvas_size")]
    if stated and tuple(stated[0]) != image.shape[1:] and (points > 2).any():
        frame = stated[0]
    elif len(points) and not (points > 2).any():
        frame = 1, 1
    elif picture.original and (
        _was_converted(picture, target) or (points > (width + 1, height + 1)).any()
    ):
        frame = picture.original
    else:
        return _pixels(image), (image.shape[2], image.shape[1])
    return _pixels(image[:, :height, :width]), (frame[1], frame[0])


def _was_converted(picture: Picture, target: Mapping[str, Any]) -> bool:
    """Whether it differs from the batch's own target, which goes with the batch's pixels."""
    own = picture.own_target
    shared = [key for key in target if key in own and getattr(target[key], "ndim", 0) > 1]
    return not shared or not all(
        torch.equal(as_tensor(target[key]).cpu(), as_tensor(own[key]).cpu()) for key in shared
    )


def _unpadded_size(batch: Any, row: int, size: Sequence[int]) -> tuple[int, int]:
    valid = None
    if isinstance(batch, Mapping) and batch.get("pixel_mask") is not None:
        valid = as_tensor(batch["pixel_mask"][row]).bool()
    elif isinstance(batch, list | tuple) and getattr(batch[0], "mask", None) is not None:
        valid = ~as_tensor(batch[0].mask[row]).bool()
    if valid is None or tuple(valid.shape) != tuple(size) or not valid.any():
        return size[0], size[1]
    return int(valid.any(1).sum()), int(valid.any(0).sum())


def _pixels(image: Tensor) -> np.ndarray:
    scale = PANEL_PIXELS / max(image.shape[1:])
    size = [max(1, round(scale * side)) for side in image.shape[1:]]
    values = image.cpu().float().nan_to_num(0, 0, 0)
    low, high = values.amin((1, 2), keepdim=True), values.amax((1, 2), keepdim=True)
    if high.max() > 255:  # a sensor's counts, in which a few glints would leave the rest dark
        some = values.flatten(1)[:, :: 1 + values[0].numel() // 10_000]
        low, high = some.quantile(some.new_tensor([0.02, 0.98]), dim=1)[..., None, None]
    if values.min() < 0 or values.max() > 255:  # stretching each band about undoes normalising
        values = (values - low) / (high - low).clamp(min=1e-12)
    elif high.max() > 1.5:
        values = values / 255
    values = torch.nn.functional.interpolate(values[None], size, mode="bilinear", antialias=True)[0]
    return (values * 255).clamp(0, 255).byte().expand(3, -1, -1).permute(1, 2, 0).numpy()
