"""Seeded random inputs, full of ties, and ways to feed and compare them."""

import numpy as np
import torch

from lightning_detmap import MeanAP


def pred(boxes, scores, labels=None):
    return target(boxes, labels, scores=scores)


def target(boxes, labels=None, **extra):
    return {
        "boxes": torch.tensor(boxes, dtype=torch.float32).view(-1, 4),
        "labels": torch.tensor([0] * len(boxes) if labels is None else labels, dtype=torch.int64),
        **{key: torch.tensor(value) for key, value in extra.items()},
    }


def random_images(seed, images=8, labels=(0, 3, 7), most=8, canvas=10, flags=True):
    """Boxes on a coarse grid and few distinct scores, so IoUs, scores and areas all tie."""
    rng = np.random.default_rng(seed)
    preds, targets = [], []

    def random_boxes(count):
        corner = rng.integers(0, canvas, (count, 2))
        return 16 * np.hstack([corner, corner + rng.choice([0, 1, 2, 2, 4, 6, 6, 8], (count, 2))])

    for _ in range(images):
        count, found = rng.integers(most + 1), rng.integers(3 * most + 1) * (rng.random() < 0.9)
        boxes, classes = random_boxes(count), rng.choice(labels, count)
        twins = rng.random(count) < 0.3
        boxes[twins] = np.roll(boxes, 1, axis=0)[twins] + rng.choice([0, 8], (twins.sum(), 1))
        guesses, guessed = random_boxes(found), rng.choice(labels, found)
        if count:
            source, near = rng.integers(count, size=found), rng.random(found) < 0.8
            shifted = boxes[source] + rng.choice([-8, -4, 0, 0, 0, 4, 8], (found, 4))
            shifted[:, 2:] = np.maximum(shifted[:, 2:], shifted[:, :2])
            guesses[near] = shifted[near]
            guessed = np.where(rng.random(found) < 0.8, classes[source], guessed)
        scores = (rng.integers(1, 16, found) / 16).tolist()
        preds.append(pred(guesses.tolist(), scores, guessed.tolist()))
        targets.append(target(boxes.tolist(), classes.tolist()))
        if flags:
            targets[-1]["iscrowd"] = torch.tensor(rng.random(count) < 0.15).long()
            targets[-1]["difficult"] = torch.tensor(rng.random(count) < 0.15)
            targets[-1]["area"] = torch.tensor(rng.choice([0, 0, 500.0, 1024, 9216, 20000], count))
    return preds, targets


def add_masks(images, seed=0):
    """A ragged mask inside each box. An image's size depends on its position only."""
    rng = np.random.default_rng(seed)
    for index, image in enumerate(images):
        y, x = np.ogrid[: 150 + 7 * index, : 180 - 3 * index]
        left, top, right, bottom = image["boxes"].numpy().T[..., None, None]
        inside = (x >= left) & (x < right) & (y >= top) & (y < bottom)
        image["masks"] = torch.from_numpy(inside & (rng.random(inside.shape) < 0.95))
    return images


def convert(images, function, keys=None):
    return [
        {k: function(v) if keys is None or k in keys else v for k, v in image.items()}
        for image in images
    ]


def fed(preds, targets, batch_size=3, device=None, **options):
    metric = MeanAP(warn_on_many_detections=False, **options)
    preds, targets = (
        convert(side, lambda x: x.to(device) if device else x) for side in (preds, targets)
    )
    for start in range(0, len(preds), batch_size):
        metric.update(preds[start : start + batch_size], targets[start : start + batch_size])
    return metric


def assert_close(actual, expected, tolerance=1e-12):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def with_masks(seed):
    """torchmetrics loses the images that have no masks, so these all have some."""
    images = zip(*random_images(seed, images=6), strict=True)
    filled = [pair for pair in images if all(len(side["labels"]) for side in pair)]
    return [add_masks(list(side), seed) for side in zip(*filled, strict=True)]


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def recorded(folder, device="cpu"):
    """The predictions and targets in a recorded set's `boxes.npz`."""
    columns = dict(np.load(folder / "boxes.npz"))

    def side(prefix):
        counts = np.bincount(columns[f"{prefix}image"], minlength=len(columns["image_ids"]))
        keys = [key for key in columns if key.startswith(prefix)]
        parts = [torch.from_numpy(columns[key]).to(device).split(counts.tolist()) for key in keys]
        keys = [key.removeprefix(prefix) for key in keys]
        return [dict(zip(keys, image, strict=True)) for image in zip(*parts, strict=True)]

    preds, targets = side("pred_"), side("target_")
    for name in ("neg", "not_exhaustive") if "neg_image" in columns else ():
        for image, listed in zip(targets, side(f"{name}_"), strict=True):
            image[f"{name}_category_ids"] = listed["labels"]
    return preds, targets


def add_keypoints(images, count=17):
    """At fixed places in each box. Some targets have few labelled points, or none."""
    rng = np.random.default_rng(count)
    shares = torch.from_numpy(rng.random((count, 2))).float()
    for image in images:
        low, high = image["boxes"][:, None, :2], image["boxes"][:, None, 2:]
        labelled = rng.random((len(low), count, 1)) < rng.choice([0, 0.5, 1], (len(low), 1, 1))
        image["keypoints"] = torch.cat([low.lerp(high, shares), 2.0 * torch.tensor(labelled)], 2)
    return images


def add_label_lists(targets):
    for index, image in enumerate(targets):
        image["neg_category_ids"] = torch.tensor([0, 7][: index % 3]).long()
        image["not_exhaustive_category_ids"] = torch.tensor([3][: index % 2]).long()
    return targets
