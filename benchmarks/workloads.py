"""Per-image tensors to time on: a recorded set, and generated ones that look like a model's."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

Images = list[dict[str, torch.Tensor]]
WIDTH, HEIGHT = 640, 480


@dataclass(frozen=True)
class Workload:
    preds: Images
    targets: Images
    cap: int = 100
    batch_size: int = 32
    iou_type: str = "bbox"

    def batches(self) -> list[tuple[Images, Images]]:
        size = self.batch_size
        starts = range(0, len(self.preds), size)
        return [(self.preds[i : i + size], self.targets[i : i + size]) for i in starts]

    def to(self, device: str) -> "Workload":
        def move(images: Images) -> Images:
            return [{key: value.to(device) for key, value in image.items()} for image in images]

        return replace(self, preds=move(self.preds), targets=move(self.targets))


def voc() -> Workload:
    """YOLOv2's detections on the VOC2007 test set."""
    if "DETMAP_DATA" not in os.environ:
        raise FileNotFoundError("set DETMAP_DATA to the folder of recorded data sets")
    data = np.load(Path(os.environ["DETMAP_DATA"]) / "voc2007-yolov2" / "boxes.npz")

    def side(name: str, keys: list[str]) -> Images:
        counts = np.bincount(data[f"{name}_image"], minlength=len(data["image_ids"]))
        return _per_image(counts, **{key: data[f"{name}_{key}"] for key in keys})

    return Workload(
        side("pred", ["boxes", "scores", "labels"]), side("target", ["boxes", "labels"])
    )


def generated(images: int, classes: int, detections: int, seed: int, crowded: int = 0) -> Workload:
    """Several near-duplicates per object, many low scores and uneven class sizes.

    An image has about 7 objects of a few classes, or exactly `crowded` small ones.
    """
    rng = np.random.default_rng(seed)
    popularity = 1 / np.arange(1, classes + 1)
    popularity /= popularity.sum()
    counts = np.full(images, crowded) if crowded else rng.geometric(1 / 7.3, images)
    sides = (16, 48) if crowded else (10, 350)
    first = np.cumsum(counts) - counts
    themes = rng.choice(classes, (images, 4), p=popularity)
    labels = themes[np.repeat(np.arange(images), counts), rng.integers(4, size=counts.sum())]
    boxes = _random_boxes(rng, counts.sum(), sides)

    total = images * detections
    image = np.repeat(np.arange(images), detections)
    source = first[image] + rng.integers(counts[image])
    on_object = rng.random(total) < np.minimum(0.8, 5 * counts[image] / detections)
    error = rng.uniform(0.02, 0.25, total)
    size = np.tile(boxes[source, 2:] - boxes[source, :2], 2)
    found = boxes[source] + size * error[:, None] * rng.uniform(-1.7, 1.7, (total, 4))
    found = np.where(on_object[:, None], found, _random_boxes(rng, total, sides))
    right_class = rng.random(total) < np.where(on_object, 0.8, 0.25)
    guesses = np.where(right_class, labels[source], rng.choice(classes, total, p=popularity))
    logit = np.where(on_object & right_class, 1.5 - 18 * error, -4) + rng.normal(0, 1.2, total)
    order = np.lexsort((-logit, image))
    preds = _per_image(
        np.full(images, detections),
        boxes=found[order].astype(np.float32),
        scores=(1 / (1 + np.exp(-logit[order]))).astype(np.float32),
        labels=guesses[order],
    )
    targets = _per_image(counts, boxes=boxes.astype(np.float32), labels=labels)
    return Workload(preds, targets, cap=detections if crowded else 100)


def with_masks(workload: Workload) -> Workload:
    """Replace each box with a dense, image-sized mask of the ellipse inside it."""
    x, y = torch.arange(WIDTH), torch.arange(HEIGHT)[:, None]

    def convert(image: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        left, top, right, bottom = image["boxes"].T[..., None, None]
        across = ((2 * x - left - right) / (right - left)) ** 2
        down = ((2 * y - top - bottom) / (bottom - top)) ** 2
        rest = {key: value for key, value in image.items() if key != "boxes"}
        return {**rest, "masks": across <= 1 - down}

    preds, targets = [*map(convert, workload.preds)], [*map(convert, workload.targets)]
    return Workload(preds, targets, batch_size=4, iou_type="segm")


def _random_boxes(rng: np.random.Generator, count: int, sides: tuple[int, int]) -> np.ndarray:
    size = np.exp(rng.uniform(*np.log(sides), (count, 1)) + rng.uniform(-0.3, 0.3, (count, 2)))
    corner = rng.random((count, 2)) * ([WIDTH, HEIGHT] - size)
    return np.hstack([corner, corner + size])


def _per_image(counts: np.ndarray, **columns: np.ndarray) -> Images:
    parts = [torch.from_numpy(column).split(counts.tolist()) for column in columns.values()]
    return [
        {key: value.clone() for key, value in zip(columns, image, strict=True)}
        for image in zip(*parts, strict=True)
    ]
