"""Values that each protocol's original evaluator gave."""

import json
from pathlib import Path

import pytest

from lightning_detmap import MeanAP
from tests.scenes import assert_close, fed, pred, recorded, target

SCENES = json.loads((Path(__file__).parents[1] / "scenes.json").read_text())


def assert_matches(report, expected, tolerance):
    for name, value in expected.items():
        if name == "ap":
            ours = dict(zip(report.classes.tolist(), report.ap, strict=True))
            for label, ap in value.items():
                assert_close(ours[int(label)], ap, tolerance)
        else:
            assert report[name] == pytest.approx(value, rel=0, abs=tolerance), name


@pytest.mark.parametrize("scene", SCENES, ids=[scene["name"] for scene in SCENES])
def test_scenes(scene, device):
    images = [pred(**scene["pred"])], [target(**scene["target"])]
    for original, values in scene["expected"].items():
        for protocol in {original, "yolov9" if original == "yolov5" else original}:
            assert_matches(fed(*images, device=device, protocol=protocol).report(), values, 1e-12)


@pytest.mark.parametrize("name", ["voc2007-yolov2", "coco-val2014-100"])
def test_recorded_boxes(data, name, device):
    preds, targets = recorded(data / name, device)
    expected = json.loads((data / name / "expected.json").read_text())
    for protocol in expected.keys() - {"coco-segm"}:
        report = fed(preds, targets, 64, protocol=protocol).report()
        assert_matches(report, expected[protocol], 1e-12 if protocol == "coco" else 1e-9)


def test_recorded_masks(data, device):
    folder = data / "coco-val2014-100"
    images = MeanAP.coco_to_tm(folder / "mask_results.json", folder / "instances.json", "segm")
    expected = json.loads((folder / "expected.json").read_text())["coco-segm"]
    assert_matches(fed(*images, device=device, iou_type="segm").report(), expected, 1e-12)
