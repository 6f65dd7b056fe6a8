import math
from itertools import starmap

import numpy as np
import pytest
import torch

from benchmarks.workloads import federated, generated, rotated
from lightning_detmap import compare, mean_ap
from tests.scenes import assert_close, fed, random_images, recorded


def without(images, index):
    return [side[:index] + side[index + 1 :] for side in images]


@pytest.mark.parametrize("weights", [None, {"map_small": 50, "map_75": 20}])
@pytest.mark.parametrize("average", ["macro", "micro"])
def test_it_is_about_what_leaving_an_image_out_loses(weights, average, device):
    images = random_images(1, images=60)
    options = {"fitness_weights": weights, "average": average}
    options["rec_thresholds"] = np.linspace(0, 1, 2001)
    report = fed(*images, device=device, **options).report()
    lost = [report.fitness - mean_ap(*without(images, i), **options).fitness for i in range(60)]
    assert np.abs(report.influence - lost).sum() < 0.2 * np.abs(lost).sum()
    assert lost[report.worst_images[0].sample_id] < 0.8 * min(lost)


def test_a_class_in_one_image_leaves_with_it():
    preds, targets = random_images(1, images=20, flags=False)
    lone = {"boxes": torch.tensor([[0, 0, 9, 9]]), "labels": torch.tensor([50])}
    report = mean_ap([*preds, lone | {"scores": [1]}], [*targets, lone], protocol="voc12")
    assert_close(
        report.influence[-1], report.fitness - mean_ap(preds, targets, protocol="voc12").fitness
    )


@pytest.mark.parametrize(
    "protocol", ["coco", "yolov5", "yolov5-4.0", "ultralytics", "voc07", "voc12"]
)
@pytest.mark.parametrize("size", [200, 1000])
def test_the_errors_are_the_true_spread(data, protocol, size):
    preds, targets = recorded(data / "voc2007-yolov2")
    rng, subsets = np.random.default_rng(1), [[] for _ in preds]
    for draw in range(150):
        for image in rng.choice(len(preds), size, replace=False):
            subsets[image].append(draw)
    reports = mean_ap(preds, targets, subsets=subsets, protocol=protocol).subsets.values()
    # Draws from a finite set overlap, and so vary less than fresh images would.
    spread = np.std([one.fitness for one in reports], ddof=1) / math.sqrt(1 - size / len(preds))
    assert np.mean([one.fitness_error for one in reports]) == pytest.approx(spread, rel=0.25)


@pytest.mark.parametrize("protocol", ["coco", "ultralytics", "voc12", "lvis", "dota"])
def test_both_errors_are_the_true_spread_over_fresh_images(protocol):
    def reports(seed):
        work = generated(150, 3, 30, seed)
        work = {"lvis": federated(work, 3, seed), "dota": rotated(work)}.get(protocol, work)
        noise = torch.Generator().manual_seed(seed)
        shift = torch.tensor([1, 1, 0, 0, 0] if protocol == "dota" else [1, 1, 1, 1])
        moved = [
            p | {"boxes": p["boxes"] + shift * torch.randn(30, 1, generator=noise)}
            for p in work.preds
        ]
        options = work.options | {"protocol": protocol}
        return [mean_ap(preds, work.targets, **options) for preds in (work.preds, moved)]

    pairs = [reports(seed) for seed in range(60)]
    alone = [(report.fitness, report.fitness_error) for report, _ in pairs]
    paired = [(one.difference, one.error) for one in starmap(compare, pairs)]
    for values, errors in (np.transpose(alone), np.transpose(paired)):
        assert errors.mean() == pytest.approx(values.std(ddof=1), rel=0.25)


@pytest.mark.parametrize("weights", [{"f1": 1}, {"map": 1, "mar_100": 1}])
def test_it_is_undefined_where_the_method_does_not_hold(weights):
    report = mean_ap(*random_images(0), fitness_weights=weights)
    assert math.isnan(report.fitness_error)
    assert report.worst_images[0].cost > 0
    assert math.isnan(mean_ap(*random_images(0, images=2)).fitness_error)
