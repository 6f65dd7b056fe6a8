import json
import pickle

import numpy as np
import pytest

from lightning_detmap import mean_ap
from tests.scenes import fed, pred, random_images, target

HERE, THERE = [0, 0, 10, 10], [50, 50, 60, 60]


@pytest.fixture
def report():
    preds = [pred([HERE], [0.9]), pred([THERE, THERE, HERE], [0.95, 0.1, 0.5], [0, 2, 0])]
    targets = [target([HERE]), target([HERE, HERE, THERE], [0, 1, 1])]
    return mean_ap(preds, targets, sample_ids=[40, 41], class_names=["007", "new\nline", "ghost"])


def test_table(report):
    assert [line.split() for line in str(report).splitlines()] == [
        ["Class", "Images", "Instances", "P", "R", "mAP50", "mAP50-95"],
        ["all", "2", "4", "0.667", "0.500", "0.333", "0.333"],
        ["007", "2", "2", "0.667", "1.000", "0.667", "0.667"],
        ["new\\nline", "1", "2", "-", "0.000", "0.000", "0.000"],
    ]


def test_plain_data(report):
    data = report.to_dict()
    assert json.loads(json.dumps(data, allow_nan=False)) == data
    assert data["version"] == 2
    assert data["confidence"] == 0.5
    assert data["worst_images"] == [{"sample_id": 41, "false_positives": 1, "misses": 2, "cost": 0}]
    assert [row["map"] for row in report.to_rows()] == [pytest.approx(2 / 3), 0, None]


def test_which_scores_it_has(report):
    assert [name in report for name in ("map", "fitness_error", "map_90")] == [True, True, False]


def test_counts(report):
    hits, false = report.counts(np.array([0, 0.6, 1]))
    assert (hits[0].tolist(), false[0].tolist()) == ([2, 1, 0], [1, 1, 0])


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (None, ["0", "3", "7"]),
        ({"cat": 0, "dog": 3, "puppy": 3}, ["cat", "dog", "7"]),
        ({"0": "a", 3: 15, 7: ""}, ["a", "15", "7"]),
        ({0: "x", 3: "x", 7: "x (0)"}, ["x (0) (0)", "x (3)", "x (0) (7)"]),
        (["7", "a", "b", "b"], ["7 (0)", "b (3)", "7 (7)"]),
    ],
)
def test_class_names(given, expected):
    assert mean_ap(*random_images(0), class_names=given).names == expected


@pytest.mark.parametrize("given", ["cat", {"cat": "a"}, {"cat", "dog"}, 3])
def test_ambiguous_class_names_are_refused(given):
    with pytest.raises(ValueError, match="class_names"):
        mean_ap([], [], class_names=given)


@pytest.mark.parametrize(("protocol", "own"), [("coco", 1), ("voc12", 1), ("yolov5-4.0", 0.5)])
def test_a_class_without_detections_has_no_precision(protocol, own):
    report = mean_ap([pred([HERE], [0.9])], [target([HERE, THERE], [0, 1])], protocol=protocol)
    point = report.at(0.5)
    assert (point.precision, point.recall, point.f1) == (1, 0.5, 0.5)
    assert np.isnan(point.precision_per_class[1])
    assert np.isnan(report.at(0.95).precision)
    assert report.precision == own


def test_an_analysis_runs_when_it_is_read(report):
    assert report.map > 0
    assert "worst_images" not in vars(report)
    assert report.worst_images is report.worst_images


def test_a_report_outlives_its_device_and_its_metric(device):
    metric = fed(*random_images(0), device=device)
    report, expected = metric.report(), mean_ap(*random_images(0))
    metric.update(*random_images(1))
    assert pickle.loads(pickle.dumps(report)).worst_images == expected.worst_images
