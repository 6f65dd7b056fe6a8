"""Hints that the two sides' coordinates don't go together, from the first images of an epoch."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from lightning_detmap.inputs.batch import Batch, Objects
from lightning_detmap.inputs.fields import SCORES, Annotations, Side
from lightning_detmap.report import Report
from lightning_detmap.rules.settings import Settings

_IMAGES = 64
_OBJECTS = 50  # per image
_ENOUGH_TARGETS = 8
_ROUNDING = {
    "bf16-true": (torch.bfloat16, "1003 becomes 1004"),
    "16-true": (torch.float16, "1025.5 becomes 1026"),
}


class CoordinateSample:
    """Nothing is read from the device unless the scores are low."""

    def __init__(self) -> None:
        self.batches: list[Batch] = []
        self.target_dtypes: set[torch.dtype] = set()
        self._images = 0

    def offer(self, batch: Batch, targets: Annotations) -> None:
        if self._images < _IMAGES and any(batch.targets.counts) and any(batch.detections.counts):
            self._images += len(targets)
            fullest = targets[int(np.argmax(batch.targets.counts))]
            kept = {key: one for key, one in batch.targets.columns.items() if torch.is_tensor(one)}
            shaped = [fullest[key] for key in kept if kept[key].ndim > 1 and key in fullest]
            self.target_dtypes |= {one.dtype for one in shaped if torch.is_tensor(one)}
            self.batches += [batch] if shaped else []


class _Image(NamedTuple):
    """Its targets, and twice as many of its most confident detections."""

    detections: np.ndarray  # (n, 4) xyxy
    targets: np.ndarray  # (m, 4)
    same_class: np.ndarray  # (n, m)


def position_hints(
    report: Report, sample: CoordinateSample, settings: Settings, precision: str
) -> Iterator[tuple[str, str]]:
    """Topics and sentences."""
    dtype, example = _ROUNDING.get(precision, (None, ""))
    if dtype in sample.target_dtypes:
        yield (
            "rounding",
            f"precision={precision!r} has rounded the target boxes ({example}): use "
            f"{precision.replace('true', 'mixed')!r}, or have the loader give them as integer "
            "tensors or NumPy arrays.",
        )
    images = _images(sample, settings, report.iou_type) if report.map < 0.1 else []
    if images and (sentence := _normalised(images, report) or _swapped(images) or _scaled(images)):
        yield "coordinates", sentence


def _normalised(images: list[_Image], report: Report) -> str | None:
    sides = {
        "predicted": np.concatenate([image.detections[:, 2:] for image in images]),
        "target": np.concatenate([image.targets[:, 2:] for image in images]),
    }
    normalised = [name for name, e in sides.items() if e.max() <= 1.5 and np.median(e) > 0.05]
    in_pixels = [name for name, edges in sides.items() if np.median(edges) > 4]
    if not normalised or not in_pixels or report.map > 0.01:
        return None
    return (
        f"The {normalised[0]} boxes look normalised (0 to 1) but the {in_pixels[0]} boxes are in "
        f"pixels: multiply the {normalised[0]} boxes by the image's width and height."
    )


def _swapped(images: list[_Image]) -> str | None:
    if not _explains(images, lambda image: image.detections[:, [1, 0, 3, 2]], 0.5):
        return None
    return (
        "The predictions fit the targets once x and y are swapped: give the side that has y first "
        "as `box_format='yxyx'` or `target_box_format='yxyx'`."
    )


def _scaled(images: list[_Image]) -> str | None:
    def factors(image: _Image) -> np.ndarray:
        """Of those that put one of the best detections on a target, the ones that fit most."""
        ours, theirs = np.nonzero(image.same_class[:2])
        options = image.targets[theirs[:20], 2:] / image.detections[ours[:20], 2:].clip(1e-9)

        def fit(option: np.ndarray) -> float:
            return _best_ious(image, image.detections * np.tile(option, 2)).sum()

        return max(options, key=fit, default=np.ones(2))

    own = {id(image): factors(image) for image in images}
    typical = np.median([*own.values()], axis=0)
    # A factor for each image fits by chance more easily, so it has to fit better.
    if not (
        _explains(images, lambda image: image.detections * np.tile(typical, 2), 0.5)
        or _explains(images, lambda image: image.detections * np.tile(own[id(image)], 2), 0.65)
    ):
        return None
    return (
        f"The predictions and targets look like they are at different scales, by a factor of about "
        f"{typical.mean():.2g}: bring both to the same pixels, those of either the original or the "
        "resized image."
    )


def _explains(images: list[_Image], change: Callable[[_Image], np.ndarray], iou: float) -> bool:
    """Whether changing the detections finds many more targets than chance would."""
    targets = sum(len(image.targets) for image in images)
    before = sum((_best_ious(image, image.detections) > 0.5).sum() for image in images)
    after = sum((_best_ious(image, change(image)) > iou).sum() for image in images)
    return after >= max(_ENOUGH_TARGETS, 0.4 * targets, 3 * before)


def _best_ious(image: _Image, detections: np.ndarray) -> np.ndarray:
    """(m,) for each target, with a detection of its class."""
    ours, theirs = detections[:, None], image.targets[None]
    sides = np.minimum(ours[..., 2:], theirs[..., 2:]) - np.maximum(ours[..., :2], theirs[..., :2])
    shared = sides.clip(0).prod(-1)
    areas = sum((one[..., 2:] - one[..., :2]).prod(-1) for one in (ours, theirs))
    return (shared / np.maximum(areas - shared, 1e-12) * image.same_class).max(0)


def _images(sample: CoordinateSample, settings: Settings, iou_type: str) -> list[_Image]:
    def by_image(objects: Objects, side: Side) -> Iterator[np.ndarray]:
        """(n, 5) each: xyxy and label, the most confident first."""
        bounds = settings.geometries[iou_type].bounds(objects, side)
        if bounds is None:
            return
        confidences = objects.columns.get(SCORES.key, objects.labels * 0)
        rows = np.column_stack([bounds, objects.labels.cpu(), confidences.cpu()])
        for part in np.split(rows, np.cumsum(objects.counts)[:-1]):
            part = part[np.isfinite(part).all(1) & (part[:, 2] > part[:, 0])]
            yield part[np.argsort(-part[:, 5], kind="stable")][:_OBJECTS]

    return [
        _Image(
            ours[: 2 * len(theirs), :4], theirs[:, :4], ours[: 2 * len(theirs), 4:5] == theirs[:, 4]
        )
        for batch in sample.batches
        for ours, theirs in zip(
            by_image(batch.detections, "preds"), by_image(batch.targets, "target"), strict=True
        )
        if len(ours) and len(theirs)
    ]
