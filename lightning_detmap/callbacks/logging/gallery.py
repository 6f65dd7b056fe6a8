"""Holds a few validation images, the same ones every epoch, until the threshold is known."""

from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_detmap.callbacks.loaders.outputs import StepOutput
from lightning_detmap.figures.images import PANEL_PIXELS, DrawnImage, DrawnObject
from lightning_detmap.inputs.batch import Batch
from lightning_detmap.inputs.fields import SCORES, as_tensor
from lightning_detmap.inputs.reader import read_batch
from lightning_detmap.inputs.sample_ids import read_ids
from lightning_detmap.matching.outcomes import match_outcomes
from lightning_detmap.results import Outline
from lightning_detmap.rules.settings import Settings

_IMAGES = 4


class _KeptImage(NamedTuple):
    pixels: np.ndarray
    batch: Batch  # of this one image
    detections: dict[str, list[Outline]]  # by IoU type, in shares of the image's sides
    targets: dict[str, list[Outline]]


class Gallery:
    """Keeps the images with the lowest ids, which a shuffled loader does not change."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._samples: dict[int, _KeptImage] = {}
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

    def drawn(self, iou_type: str, confidence: float) -> list[DrawnImage]:
        return [
            DrawnImage(f"Image {number}", kept.pixels, self._objects(kept, iou_type, confidence))
            for number, kept in self._samples.items()
        ]

    def _objects(
        self, kept: _KeptImage, iou_type: str, confidence: float
    ) -> dict[str, list[DrawnObject]]:
        detections, targets = kept.batch.detections, kept.batch.targets
        confidences = detections.columns[SCORES.key].tolist()
        predicted = [
            *map(DrawnObject, kept.detections[iou_type], detections.labels.tolist(), confidences)
        ]
        actual = [*map(DrawnObject, kept.targets[iou_type], targets.labels.tolist(), repeat(None))]
        outcomes = match_outcomes(kept.batch, self._settings, iou_type, confidence)
        return {
            outcome: [(actual if outcome.endswith("targets") else predicted)[row] for row in rows]
            for outcome, rows in outcomes._asdict().items()
        }

    def _sample(self, image: Tensor, pred: Any, target: Any) -> _KeptImage:
        batch, size = (
            read_batch([pred], [target], None, self._settings),
            (image.shape[2], image.shape[1]),
        )
        detections, targets = {}, {}
        for kind, geometry in self._settings.geometries.items():
            detections[kind] = _in_shares(geometry.outlines(pred, batch.detections, "preds"), size)
            targets[kind] = _in_shares(geometry.outlines(target, batch.targets, "target"), size)
        return _KeptImage(_pixels(image), batch, detections, targets)


def _in_shares(outlines: list[Outline], size: tuple[float, float]) -> list[Outline]:
    """From pixels of an image of this width and height, unless they are shares already."""
    if not any((path > 2).any() for outline in outlines for path in outline.paths):
        return outlines
    return [one._replace(paths=[path / size for path in one.paths]) for one in outlines]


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
