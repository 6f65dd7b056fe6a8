"""Holds a few validation images, the same ones every epoch, until the threshold is known."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_detmap.callbacks.loaders.outputs import StepOutput
from lightning_detmap.figures.images import PANEL_PIXELS, MarkedBoxes, MarkedImage
from lightning_detmap.geometry.boxes import corners
from lightning_detmap.geometry.masks import cut
from lightning_detmap.inputs.batch import Batch, Objects
from lightning_detmap.inputs.mending import as_tensor
from lightning_detmap.inputs.reader import read_batch, read_ids
from lightning_detmap.matching.outcomes import mark
from lightning_detmap.rules.settings import Settings

_IMAGES = 4


class _Sample(NamedTuple):
    pixels: np.ndarray
    batch: Batch  # of this one image
    outlines: dict[str, list[Tensor]]  # by IoU type: detections' and targets' (n, 4), 0 to 1


class Gallery:
    """Keeps the images with the lowest ids, which a shuffled loader does not change."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._samples: dict[int, _Sample] = {}
        self._seen = 0

    def offer(self, step: StepOutput) -> None:
        count, first = len(step.preds), self._seen
        self._seen += count
        if not isinstance(step.images, Tensor | np.ndarray | list | tuple):
            return
        for i, known in enumerate(read_ids(step.sample_ids, count)):
            number = first + i if known is None else known
            if len(self._samples) == _IMAGES and number >= max(self._samples):
                continue
            image = _channels_first(step.images[i]) if len(step.images) == count else None
            if image is None:
                return
            self._samples[number] = self._sample(image, step.preds[i], step.targets[i])
            self._samples = dict(sorted(self._samples.items())[:_IMAGES])

    def marked(self, iou_type: str, confidence: float) -> list[MarkedImage]:
        images = []
        for number, (pixels, batch, outlines) in self._samples.items():
            marks = {}
            for kind, rows in mark(batch, self._settings, iou_type, confidence)._asdict().items():
                is_target = kind in ("found", "misses")
                objects = batch.targets if is_target else batch.preds
                scores = None if objects.scores is None else objects.scores.cpu()[rows].numpy()
                boxes, labels = outlines[iou_type][is_target][rows], objects.labels.cpu()[rows]
                marks[kind] = MarkedBoxes(boxes.numpy(), labels.numpy(), scores)
            images.append(MarkedImage(f"Image {number}", pixels, marks))
        return images

    def _sample(self, image: Tensor, pred: Any, target: Any) -> _Sample:
        batch = read_batch([pred], [target], None, self._settings)
        outlines = {}
        if "bbox" in self._settings.iou_types:
            outlines["bbox"] = [
                self._box_outlines(side, image) for side in (batch.preds, batch.targets)
            ]
        if "segm" in self._settings.iou_types:
            outlines["segm"] = [_mask_outlines(as_tensor(side["masks"])) for side in (pred, target)]
        return _Sample(_pixels(image), batch, outlines)

    def _box_outlines(self, objects: Objects, image: Tensor) -> Tensor:
        assert objects.boxes is not None
        boxes = corners(objects.boxes.cpu().float(), self._settings.box_format)
        height, width = image.shape[1:]
        return boxes / boxes.new_tensor([width, height] * 2) if (boxes > 2).any() else boxes


def _mask_outlines(masks: Tensor) -> Tensor:
    if not masks.numel():
        return torch.zeros(0, 4, device="cpu")
    masks = cut(masks).reshape(-1, *masks.shape[-2:])
    spans = [masks.any(axis).cpu().float() for axis in (1, 2)]
    low = [span.argmax(1) / span.shape[1] for span in spans]
    high = [1 - span.flip(1).argmax(1) / span.shape[1] for span in spans]
    return torch.stack(low + high, dim=1)


def _channels_first(value: Any) -> Tensor | None:
    """None for what is no picture, such as a feature map or an index."""
    if not isinstance(value, Tensor | np.ndarray) or value.ndim != 3:
        return None
    image = as_tensor(value)
    if image.shape[0] not in (1, 3, 4):
        image = image.permute(2, 0, 1)
    return image[: 3 if len(image) > 1 else 1] if image.shape[0] in (1, 3, 4) else None


def _pixels(image: Tensor) -> np.ndarray:
    scale = PANEL_PIXELS / max(image.shape[1:])
    size = [max(1, round(scale * side)) for side in image.shape[1:]]
    values = image.cpu().float().nan_to_num(0, 0, 0)
    low, high = values.amin((1, 2), keepdim=True), values.amax((1, 2), keepdim=True)
    if low.min() < 0 or high.max() > 255:  # normalised: stretching each channel about undoes it
        values = (values - low) / (high - low).clamp(min=1e-12)
    elif high.max() > 1.5:
        values = values / 255
    values = torch.nn.functional.interpolate(values[None], size, mode="bilinear", antialias=True)[0]
    return (values * 255).clamp(0, 255).byte().expand(3, -1, -1).permute(1, 2, 0).numpy()
