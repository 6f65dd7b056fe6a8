import math

import numpy as np
import pytest
import torch

from lightning_detmap import MeanAP, mean_ap
from tests.scenes import fed, pred, random_images, target

BOXES = [[20 * i, 0, 20 * i + 10, 10] for i in range(6)]
SCORES = [0.875, 0.75, 0.625, 0.625, 0.5, 0.25]


@pytest.fixture
def report(device):
    """True, true, true, false, false and true. The second and the fourth are of class 1."""
    truth = target([BOXES[i] for i in (0, 1, 2, 5, 5)], [0, 1, 0, 0, 0])
    return fed([pred(BOXES, SCORES, [0, 1, 0, 1, 0, 0])], [truth], device=device).report(["a", "b"])


def test_threshold_for(report):
    assert report.threshold_for(precision=0.95) == 0.75  # the tie can't be split
    assert report.threshold_for(precision=0.65) == 0.25
    assert report.threshold_for(recall=0.5) == 0.625
    assert report.threshold_for(precision=1, label=0) == report.threshold_for(1, label="a") == 0.625
    point = report.at(0.625)
    assert (point.pooled_precision, point.pooled_recall) == (0.75, 0.6)


@pytest.mark.parametrize(
    ("goal", "message"),
    [
        ({"recall": 0.9}, "No confidence threshold gives recall 0.9. The most .* recall 0.800"),
        ({"precision": 0.9, "recall": 0.5}, "gives precision 0.9 and recall 0.5"),
        ({"precision": 95}, "from 0 to 1"),
        ({}, "`precision` or a `recall`"),
        ({"recall": 0.1, "label": 4}, "no class 4"),
    ],
)
def test_a_goal_that_cannot_be_met(report, goal, message):
    with pytest.raises(ValueError, match=message):
        report.threshold_for(**goal)


def test_calibration(report):
    assert report.calibration.bins[6] == (0.6, 0.7, 2, 0.625, 0.5)
    assert report.calibration.ece == pytest.approx((0.125 + 0.25 + 2 * 0.125 + 0.5 + 0.75) / 6)
    assert math.isnan(mean_ap([pred(BOXES[:1], [1.5])], [target(BOXES)]).calibration.ece)


def test_a_subset_is_scored_as_if_alone(device):
    preds, targets = random_images(0, images=12)
    options = {"confusion_matrix": True, "error_analysis": True}
    names = [["night", "a/b"], "night", None, torch.tensor(3)] * 3
    metric = MeanAP(**options).to(device)
    metric.update(preds[:5], targets[:5], subsets=names[:5])
    metric.update(preds[5:], targets[5:], subsets=names[5:])
    subsets = metric.report().subsets
    assert list(subsets) == ["3", "a/b", "night"]
    rows = [0, 1, 4, 5, 8, 9]
    alone = mean_ap(
        [preds[i] for i in rows], [targets[i] for i in rows], sample_ids=rows, **options
    )
    assert subsets["night"].to_dict() == alone.to_dict()


@pytest.mark.parametrize(
    ("images", "given", "sizes"),
    [(3, "a", {"a": 3}), (1, ["a", "b"], {"a": 1, "b": 1}), (2, np.array(["a", ""]), {"a": 1})],
)
def test_forms_of_subsets(images, given, sizes):
    subsets = mean_ap(*random_images(0, images=images), subsets=given).subsets
    assert {name: report.images for name, report in subsets.items()} == sizes


@pytest.mark.parametrize("given", [["a"], [0.5, 1.5], {"night": [0]}])
def test_unclear_subsets_are_refused(given):
    with pytest.raises(ValueError, match="subsets"):
        mean_ap(*random_images(0, images=2), subsets=given)
