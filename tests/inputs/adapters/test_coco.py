import json

import pytest
from torchmetrics.detection import MeanAveragePrecision

from lightning_detmap import MeanAP
from tests.scenes import add_masks, assert_same, fed, random_images

BOTH = ("bbox", "segm")


@pytest.mark.parametrize("iou_type", ["bbox", "segm", BOTH])
def test_coco_files_there_and_back(iou_type, tmp_path):
    images = [add_masks(side) for side in random_images(1)]
    metric = fed(*images, iou_type=iou_type)
    metric.tm_to_coco(tmp_path / "x", *images)
    files = str(tmp_path / "x_preds.json"), str(tmp_path / "x_target.json")
    back = fed(*metric.coco_to_tm(*files, iou_type), iou_type=iou_type, box_format="xywh")
    assert_same(back.compute(), metric.compute())
    _, their_targets = MeanAveragePrecision().coco_to_tm(*files, iou_type)
    assert sum(len(image["labels"]) for image in their_targets) == sum(
        len(i["labels"]) for i in images[1]
    )
    with pytest.raises(ValueError, match="keeps no boxes"):
        metric.tm_to_coco(tmp_path / "x")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_id": 9}, "9 is not among"),
        ({"bbox": [1, 2]}, "four numbers"),
        ({"category_id": "cat"}, "no integers"),
        ({"score": None}, "'score' of image 1"),
    ],
)
def test_bad_coco_files(change, message, tmp_path):
    row = {"image_id": 1, "category_id": 1, "bbox": [0, 0, 5, 5], "score": 0.5}
    dataset = {"images": [{"id": 1}], "annotations": [row]}
    (tmp_path / "t.json").write_text(json.dumps(dataset), encoding="utf-8-sig")
    (tmp_path / "p.json").write_text(json.dumps([row | change]))
    with pytest.raises(ValueError, match=message):
        MeanAP.coco_to_tm(tmp_path / "p.json", tmp_path / "t.json")
