import warnings

import pytest
import torch

from benchmarks.workloads import generated
from lightning_detmap import MeanAP, MeanAPMonitor
from tests.scenes import convert, pred, random_images, target
from tests.training import Replay, loader, make_trainer, train_loader

BOXES = [[100 * i, 0, 100 * i + 50, 50] for i in range(150)]


def perfect(labels=(0, 1, 2)):
    boxes = BOXES[: len(labels)]
    return [pred(boxes, [0.9] * len(labels), labels)] * 4, [target(boxes, labels)] * 4


def changed(side, key, function, **options):
    images = list(perfect(**options))
    images[side] = convert(images[side], function, [key])
    return images


def said(folder, images, precision=32, **options):
    """Over two epochs."""
    callback = MeanAPMonitor(figures_every=0, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = make_trainer(folder, callback, max_epochs=2, precision=precision, logger=False)
        trainer.fit(Replay(), train_loader(), loader(*images))
    return [str(w.message) for w in caught if "/lightning_detmap/" in w.filename]


@pytest.mark.parametrize(
    ("images", "options", "words"),
    [
        (changed(0, "labels", lambda x: x + 1), {}, "subtract 1"),
        (changed(0, "labels", lambda x: x + 1), {"confusion_matrix": False}, "subtract 1"),
        (changed(1, "labels", lambda x: x + 1, labels=[0]), {}, "add 1"),
        (changed(0, "labels", lambda x: x + 50), {}, "don't overlap"),
        (changed(0, "boxes", lambda x: x / 250), {}, "multiply the predicted"),
        (changed(1, "boxes", lambda x: x / 250), {}, "multiply the target"),
        (perfect(), {"class_names": ["a", "b"]}, "no name for label 2"),
        (perfect([0] * 150), {}, "AP has no cap there"),
        (perfect([0] * 150), {"metric": MeanAP(uncap_dense=False)}, "200 targets out of reach"),
        (perfect(), {"precision": "16-true"}, "use '16-mixed'"),
        (perfect(), {"precision": "bf16-true"}, "bf16-mixed"),
    ],
)
def test_a_cause_is_named_once(images, options, words, tmp_path):
    [sentence] = said(tmp_path, images, **options)
    assert words in sentence


def untrained(labels):
    noise = torch.Generator().manual_seed(0)
    corner = torch.rand(300, 2, generator=noise) * 250
    boxes = torch.cat([corner, corner + 50], 1).tolist() + BOXES[:3]
    guesses = [labels[i % len(labels)] for i in range(303)]
    return [pred(boxes, [0.5] * 303, guesses)] * 4, perfect([1, 2, 3])[1]


@pytest.mark.parametrize(
    ("images", "options"),
    [
        (perfect(), {"class_names": ["a", "b", "c"]}),
        (random_images(0), {}),
        ([convert(side, lambda x: x / 250, ["boxes"]) for side in perfect()], {}),
        (perfect([0] * 150), {"metric": MeanAP(max_detection_thresholds=[1, 10, 150])}),
        (
            [convert(side, torch.Tensor.long, ["boxes"]) for side in perfect()],
            {"precision": "bf16-true"},
        ),
        (changed(0, "labels", lambda x: x * 0 + 2, labels=[1] * 9 + [2]), {}),
        (untrained([0]), {"class_names": {1: "a", 2: "b", 3: "c"}}),
        (untrained([0, 1, 2, 3]), {"class_names": {1: "a", 2: "b", 3: "c"}}),
        (untrained([4, 9]), {}),
        (([pred([], [])] * 4, perfect()[1]), {}),
    ],
)
def test_a_healthy_run_says_nothing(images, options, tmp_path):
    assert said(tmp_path, images, **options) == []


@pytest.mark.parametrize(("caps", "expected"), [(None, 1), ([1, 10, 100], 67 / 101)])
def test_a_dense_image_is_capped_only_on_request(caps, expected, tmp_path):
    metric = MeanAP(max_detection_thresholds=caps, warn_on_many_detections=False)
    trainer = make_trainer(tmp_path, MeanAPMonitor(metric, figures_every=0))
    [scores] = trainer.validate(Replay(), loader(*perfect([0] * 150)), verbose=False)
    assert scores["val/map"] == pytest.approx(expected)
    assert metric(*perfect([0] * 150))["map"] == pytest.approx(67 / 101)


def trained(change=lambda index, image: image, noise_only=False):
    """Detections like a real model's."""
    work = generated(40, 3, 30, seed=1)
    preds = generated(40, 3, 30, seed=2).preds if noise_only else work.preds
    return [change(index, image) for index, image in enumerate(preds)], work.targets


def with_boxes(function):
    return lambda index, image: image | {"boxes": function(index, image["boxes"])}


def above(lowest):
    return lambda index, image: {key: one[image["scores"] > lowest] for key, one in image.items()}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            with_boxes(lambda index, boxes: boxes * 1.67),
            "different scales, by a factor of about 0.6",
        ),
        (
            with_boxes(lambda index, boxes: boxes * torch.tensor([1.5 + index / 20, 2] * 2)),
            "different scales",
        ),
        (with_boxes(lambda index, boxes: boxes[:, [1, 0, 3, 2]]), "x and y are swapped"),
        (above(0.5), "No detection scores below 0.50"),
    ],
)
def test_a_mistake_in_the_set_up_of_a_trained_model(change, words, tmp_path):
    [sentence] = said(tmp_path, trained(change))
    assert words in sentence


@pytest.mark.parametrize(
    "images",
    [
        trained(),
        trained(above(0.05)),
        trained(noise_only=True),
        trained(above(0.5), noise_only=True),
        trained(lambda index, image: image | {"scores": 0.4 + image["scores"] / 2}),
    ],
)
def test_a_trained_or_untrained_model_gets_no_hint(images, tmp_path):
    assert said(tmp_path, images) == []
