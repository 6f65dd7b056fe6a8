import math

import pytest

from lightning_detmap import MeanAP, mean_ap
from lightning_detmap.matching import pairs
from tests import oracles
from tests.scenes import assert_close, fed, pred, random_images, target

OTHERS = ["yolov5", "yolov5-4.0", "ultralytics", "voc07", "voc12"]


@pytest.mark.parametrize("protocol", OTHERS)
@pytest.mark.parametrize("seed", range(4))
def test_agrees_with_the_plain_reference(protocol, seed, device, monkeypatch):
    monkeypatch.setattr(pairs, "_PAIRS_AT_ONCE", 50)
    dense = {"images": 2, "labels": [1], "most": 40} if seed == 3 else {}
    preds, targets = random_images(seed, **dense)
    report = fed(preds, targets, device=device, protocol=protocol).report()
    at_50 = []
    for label, ap in zip(report.classes.tolist(), report.ap, strict=True):
        rows, count = oracles.outcomes(preds, targets, label, protocol)
        assert_close(ap, [oracles.average_precision(row, count, protocol) for row in rows])
        at_50.append((rows[0], count))
    expected = oracles.operating_point(at_50, protocol)
    assert_close([report.precision, report.recall, report.f1], expected)


@pytest.mark.parametrize("protocol", OTHERS)
def test_coco_only_figures_are_undefined(protocol):
    metric = fed(*random_images(0), protocol=protocol, class_metrics=True)
    result, report = metric.compute(), metric.report()
    assert result.keys() == fed(*random_images(0)).compute().keys()
    for name in ["map_small", "map_large", "mar_1", "mar_100", "mar_medium"]:
        assert result[name] == -1
        assert math.isnan(report[name])
    assert result["mar_100_per_class"].tolist() == [-1] * 3
    assert report.fitness == pytest.approx(0.1 * report.map_50 + 0.9 * report.map)


def test_fitness_weights():
    metric = fed(*random_images(0), fitness_weights={"recall": 0.5, "map_50": 0.5})
    report = metric.report()
    assert report.fitness == pytest.approx((report.recall + report.map_50) / 2)
    assert metric.compute()["fitness"] == pytest.approx(report.fitness)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fitness_weights": {"mAP": 1}}, "'mAP'.*'map_50'.*'f1'"),
        ({"fitness_weights": {"map": 0}}, "not zero"),
        ({"fitness_weights": {"map": math.nan}}, "a number"),
        ({"fitness_weights": [0, 0, 0.1, 0.9]}, "like"),
        ({"fitness_weights": {"map_small": 1}, "protocol": "voc07"}, "known scores"),
        ({"protocol": "yolo"}, "yolov5"),
        ({"protocol": "yolov5", "max_detection_thresholds": [1, 2, 3]}, "has no"),
        ({"iou_thresholds": [50]}, "from 0 to 1"),
        ({"iou_thresholds": "0.5"}, "a list"),
        ({"max_detection_thresholds": [0]}, "from 1"),
        ({"area_ranges": {"50": (0, 1)}}, "other result keys"),
        ({"area_ranges": {"tiny": (9, 1)}}, "low, high"),
        ({"box_format": "ltrb"}, "cxcywh"),
        ({"iou_type": ("bbox", "points")}, "segm"),
        ({"average": "weighted"}, "micro"),
        ({"backend": "other"}, "pycocotools"),
        ({"class_metrics": 1}, "True or False"),
    ],
)
def test_bad_arguments_fail_at_construction(options, message):
    with pytest.raises(ValueError, match=message):
        MeanAP(**options)


@pytest.mark.parametrize("average", ["macro", "micro"])
def test_the_cap_is_lifted_only_where_targets_exceed_it(average, device):
    boxes = [[20 * i, 0, 20 * i + 10, 10] for i in range(150)]
    late = pred([[0, 50, 9, 59]] * 100 + boxes[:1], [0.2] * 100 + [0.1])
    images = [pred(boxes, [0.9] * 150), late], [target(boxes), target(boxes[:1])]
    stock = fed(*images, device=device, average=average).report()
    lifted = fed(*images, device=device, average=average, uncap_dense=True).report()
    assert (stock.ar[0, 0], stock.beyond_cap.sum(), stock.uncapped) == (100 / 151, 50, 0)
    assert (lifted.ar[0, 0], lifted.beyond_cap.sum(), lifted.uncapped) == (150 / 151, 0, 1)
    assert lifted["mar_100"] == stock["mar_100"]
    assert_close(lifted.map, 100 / 101)


def test_recall_per_class_keeps_the_cap_in_its_name():
    boxes = [[20 * i, 0, 20 * i + 10, 10] for i in range(200)]
    metric = fed([pred(boxes, [0.9] * 200)], [target(boxes)], uncap_dense=True, class_metrics=True)
    result = metric.compute()
    assert (result["mar_100"], result["mar_100_per_class"].tolist()) == (0.5, [0.5])


def test_crowds_do_not_lift_the_cap():
    boxes = [[20 * i, 0, 20 * i + 10, 10] for i in range(3)]
    images = [pred(boxes, [0.7, 0.8, 0.9])], [target(boxes, iscrowd=[0, 0, 1])]
    report = mean_ap(*images, max_detection_thresholds=[2], uncap_dense=True)
    assert (report.ar[0, 0], report.uncapped) == (0.5, 0)
