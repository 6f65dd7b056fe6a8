"""Collate functions in the styles of common code bases, with and without a change of order."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence

from lightning_detmap.callbacks.loaders.collation import SampleMarks, digest


def samples(seed):
    rng = torch.Generator().manual_seed(seed)
    counts = torch.randint(3, (4,), generator=rng).tolist()
    return [
        (
            torch.rand(3, 8 + i, 8, generator=rng),
            {
                "boxes": torch.rand(count, 4, generator=rng),
                "labels": torch.randint(2, (count,), generator=rng),
                "iscrowd": torch.zeros(count),
                "image_id": i,
            },
        )
        for i, count in enumerate(counts)
    ]


def padded_images(batch):
    return pad_sequence([image.transpose(0, 1) for image, _ in batch], True).transpose(1, 2)


STYLES = {
    "torchvision": lambda batch: tuple(zip(*batch, strict=True)),
    "yolo": lambda batch: (padded_images(batch), torch.cat([t["boxes"] for _, t in batch])),
    "ultralytics": lambda batch: {
        "img": padded_images(batch),
        "cls": torch.cat([truth["labels"] for _, truth in batch]),
    },
    "detr": lambda batch: (
        SimpleNamespace(tensors=padded_images(batch)),
        [{"boxes": truth["boxes"] * 2} for _, truth in batch],
    ),
    "normalising": lambda batch: (
        (padded_images(batch) - 0.4) / 0.2,
        torch.cat([truth["boxes"] for _, truth in batch]),
    ),
    "processor": lambda batch: {
        "pixel_values": padded_images(batch) - 0.5,
        "labels": [{"image_id": torch.tensor(truth["image_id"])} for _, truth in batch],
    },
}


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [2, 0, 3, 1], [3, 1]])
@pytest.mark.parametrize("style", STYLES)
def test_each_image_is_traced_to_its_sample(style, order):
    for seed in range(20):
        given = samples(seed)
        batch = STYLES[style]([given[i] for i in order])
        assert SampleMarks(given).origins(batch)[len(order)] == order


def test_values_that_only_coincide_claim_no_other_order():
    for seed in range(100):
        given = samples(seed)
        batch = {key: torch.cat([truth[key] for _, truth in given]) for key in ("boxes", "labels")}
        assert SampleMarks(given).origins(batch).get(4, [0, 1, 2, 3]) == [0, 1, 2, 3]


def test_a_digest_reads_pictures_and_keeps_labels_apart():
    dark, light = (digest((Image.new("L", (4, 4), value), np.arange(3))) for value in (0, 9))
    assert dark.everything != light.everything
    assert dark.labels == light.labels != digest(np.arange(4)).labels
