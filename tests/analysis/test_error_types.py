import json

import numpy as np
import pytest

from lightning_detmap import mean_ap
from tests.scenes import add_masks, assert_close, fed, pred, random_images, recorded, target

TIDE = {
    "classification": "Cls",
    "localization": "Loc",
    "both": "Both",
    "duplicate": "Dupe",
    "background": "Bkg",
    "missed": "Miss",
}


def box(left, width=10):
    return [left, 0, left + width, 10]


@pytest.mark.parametrize("name", ["voc2007-yolov2", "coco-val2014-100"])
def test_equals_hotcoco(data, name, device):
    expected = json.loads((data / "tide.json").read_text())[name]
    report = fed(*recorded(data / name), 512, device, error_analysis=True).report()
    for ours, theirs in TIDE.items():
        assert report.errors.counts[ours] == expected["hotcoco"]["counts"][theirs]
        assert_close(report.errors.gains[ours], expected["hotcoco"]["dap"][theirs])
    calibration, bins = expected["hotcoco-calibration"], report.calibration.bins
    assert_close(report.calibration[:2], [calibration["ece"], calibration["mce"]])
    assert [one.detections for one in bins] == [one["count"] for one in calibration["bins"]]
    assert_close(bins[3].precision, calibration["bins"][3]["avg_accuracy"])


@pytest.mark.parametrize("protocol", ["coco", "voc12", "ultralytics"])
def test_one_error_of_each_type(protocol, device):
    boxes = [box(0), box(0), box(20), box(40, 3), box(60, 3), box(200)]
    found = pred(boxes, [0.5, 0.4, 0.6, 0.7, 0.8, 0.9], [0, 0, 1, 0, 1, 0])
    truth = target([box(0), box(20), box(40), box(60)])
    options = {"protocol": protocol, "error_analysis": True}
    report = fed([found], [truth], device=device, **options).report()
    assert report.errors.counts == dict.fromkeys(TIDE, 1)
    assert report.errors.counts_per_class["classification"].tolist() == [0, 1]
    assert report.suspect_labels == [(0, 0, 1, pytest.approx(0.6), 1)]
    assert report.missing_labels == [(0, 0, pytest.approx(0.9), 5)]

    fixes = {
        "classification": ("labels", 2, 0),
        "localization": ("boxes", 3, truth["boxes"][2]),
        "background": ("labels", 5, 9),
    }
    for name, (key, row, value) in fixes.items():
        fixed = found | {key: found[key].clone()}
        fixed[key][row] = value
        gain = mean_ap([fixed], [truth], protocol=protocol).map_50 - report.map_50
        assert_close([report.errors.gains[name], report.errors.gains_per_class[name][0]], gain)
        assert gain > 0


def test_a_crowd_counts_for_its_own_class_only():
    found = pred([box(7), box(0)], [0.9, 0.8], [0, 1])
    report = mean_ap([found], [target([box(0)], iscrowd=[1])], error_analysis=True)
    assert {k for k, n in report.errors.counts.items() if n} == {"localization", "background"}


@pytest.mark.parametrize("iou_type", ["bbox", "segm"])
def test_every_false_positive_has_one_type(iou_type, device):
    images = map(add_masks, random_images(3))
    report = fed(*images, device=device, iou_type=iou_type, error_analysis=True).report()
    by_class = report.errors.counts_per_class
    false = sum(counts for name, counts in by_class.items() if name != "missed")
    assert false.tolist() == report.counts(np.zeros(1))[1][:, 0].tolist()


def test_planted_wrong_labels_are_suspected(data):
    preds, targets = (side[:1000] for side in recorded(data / "voc2007-yolov2"))
    rng, classes = np.random.default_rng(0), np.unique(np.hstack([t["labels"] for t in targets]))
    planted = rng.choice(1000, 20, replace=False).tolist()
    for image in planted:
        labels = targets[image]["labels"]
        labels[0] = rng.choice(classes[classes != labels[0].item()])
    suspects = mean_ap(preds, targets, error_analysis=True).suspect_labels[:20]
    assert sum(one.sample_id in planted and one.target == 0 for one in suspects) >= 8
    assert sorted(suspects, key=lambda one: -one.score) == suspects


def test_it_is_off_by_default_and_takes_empty_input():
    report = mean_ap(*random_images(0))
    assert report.errors is report.suspect_labels is report.missing_labels is None
    for images in [
        ([], []),
        ([pred([], [])], [target([box(0)])]),
        ([pred([box(0)], [1.0])], [target([])]),
    ]:
        data = mean_ap(*images, error_analysis=True, confusion_matrix=True).to_dict()
        assert sum(data["errors"]["counts"].values()) == len(images[0])


def test_an_invalid_detection_is_on_the_background_but_no_missing_label():
    found = pred([[9, 9, 0, 0], box(50)], [0.9, 0.5])
    with pytest.warns(UserWarning, match="1 detections"):
        report = mean_ap([found], [target([box(0)])], error_analysis=True)
    assert report.errors.counts["background"] == 2
    assert [one.detection for one in report.missing_labels] == [1]
