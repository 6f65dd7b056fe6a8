"""Per-image tensors to time on: a recorded set, and generated ones that look like a model's."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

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
    options: dict[str, Any] = field(default_factory=dict)  # further arguments of the metric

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


def with_masks(workload: Workload, width: int = WIDTH, height: int = HEIGHT) -> Workload:
    """Replace each box with a dense, image-sized mask of the ellipse inside it."""
    x, y = torch.arange(width) * WIDTH / width, torch.arange(height)[:, None] * HEIGHT / height

    def convert(image: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        left, top, right, bottom = image["boxes"].T[..., None, None]
        across = ((2 * x - left - right) / (right - left)) ** 2
        down = ((2 * y - top - bottom) / (bottom - top)) ** 2
        rest = {key: value for key, value in image.items() if key != "boxes"}
        return {**rest, "masks": across <= 1 - down}

    preds, targets = [*map(convert, workload.preds)], [*map(convert, workload.targets)]
    return Workload(preds, targets, batch_size=4, iou_type="segm")


def with_keypoints(workload: Workload, seed: int) -> Workload:
    """Seventeen points at fixed places in each box. A third of the targets have none labelled."""
    noise = torch.Generator().manual_seed(seed)
    shares = torch.rand(17, 2, generator=noise)

    def convert(image: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        low, high = image["boxes"][:, None, :2], image["boxes"][:, None, 2:]
        labelled = torch.rand(len(low), 17, 1, generator=noise) < 0.7
        labelled &= torch.rand(len(low), 1, 1, generator=noise) < 0.67
        area = {} if "scores" in image else {"area": (high - low).prod(2)[:, 0] / 2}
        return image | area | {"keypoints": torch.cat([low.lerp(high, shares), 2.0 * labelled], 2)}

    preds, targets = [*map(convert, workload.preds)], [*map(convert, workload.targets)]
    return Workload(preds, targets, cap=20, iou_type="keypoints")


def rotated(workload: Workload) -> Workload:
    """Each box turns by an angle that depends on its place, so that near boxes turn alike."""

    def convert(image: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        low, high = image["boxes"][:, :2], image["boxes"][:, 2:]
        centre = (low + high) / 2
        return image | {"boxes": torch.cat([centre, high - low, centre.sum(1, True) / 3], 1)}

    preds, targets = [*map(convert, workload.preds)], [*map(convert, workload.targets)]
    return Workload(preds, targets, options={"box_format": "cxcywhr"})


def federated(workload: Workload, classes: int, seed: int) -> Workload:
    """As in LVIS, about ten classes are known to be absent from each image."""
    rng = np.random.default_rng(seed)

    def convert(image: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        labels = image["labels"].numpy()
        absent = np.setdiff1d((classes ** rng.random(10)).astype(int) - 1, labels)
        lists = {
            "neg_category_ids": absent,
            "not_exhaustive_category_ids": labels[:1][labels[:1] % 5 == 0],
        }
        return image | {key: torch.from_numpy(one) for key, one in lists.items()}

    frequency = {label: "fcr"[3 * label // classes] for label in range(classes)}
    options = {"protocol": "lvis", "class_frequency": frequency}
    return Workload(workload.preds, [*map(convert, workload.targets)], cap=300, options=options)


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
