import json
import math

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchmetrics.detection import MeanAveragePrecision

from lightning_detmap import MeanAP, mean_ap
from lightning_detmap.geometry.coco_entries import encode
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
        ({"bbox": [1, 2]}, "4 finite numbers"),
        ({"category_id": "cat"}, "no integer"),
        ({"score": None}, r"p.json: in annotation 0 \(image_id 1\), 'score'"),
    ],
)
def test_bad_coco_files(change, message, tmp_path):
    row = {"image_id": 1, "category_id": 1, "bbox": [0, 0, 5, 5], "score": 0.5}
    dataset = {"images": [{"id": 1}], "annotations": [row]}
    (tmp_path / "t.json").write_text(json.dumps(dataset), encoding="utf-8-sig")
    (tmp_path / "p.json").write_text(json.dumps([row | change]))
    with pytest.raises(ValueError, match=message):
        MeanAP.coco_to_tm(tmp_path / "p.json", tmp_path / "t.json")


def annotation(box, image=1, category=1, **more):
    return {"image_id": image, "category_id": category, "bbox": box, "iscrowd": 0} | more


def mask(pixels):
    return encode(np.asarray(pixels, dtype=np.uint8))


SQUARE, CORNER = [0, 0, 10, 10], np.pad(np.ones((10, 10)), (0, 90))
FILES = {
    "an image listed twice": (
        [1, 1, 2],
        [annotation(SQUARE), annotation(SQUARE, 2)],
        [annotation(SQUARE)],
    ),
    "decimals": ([1], [annotation([0, 0, 10.6, 10])], [annotation([0, 0, 7.95, 10])]),
    "an unlisted category": (
        [1],
        [annotation(SQUARE), annotation(SQUARE, category=9)],
        [annotation(SQUARE)],
    ),
    "an unlisted image": ([1], [annotation(SQUARE), annotation(SQUARE, 9)], [annotation(SQUARE)]),
    "an area of 0": ([1], [annotation([0, 0, 99, 99], area=0)], [annotation([0, 0, 99, 99])]),
    "text ids": (
        ["b", "a"],
        [annotation(SQUARE, "b")],
        [annotation(SQUARE, "b"), annotation(SQUARE, "a")],
    ),
    "only masks": (
        [1],
        [annotation(SQUARE, segmentation=mask(CORNER))],
        [
            {"image_id": 1, "category_id": 1, "segmentation": mask(one)}
            for one in (np.eye(100), CORNER)
        ],
    ),
    "masks with boxes": (
        [1],
        [annotation(SQUARE, segmentation=mask(CORNER))],
        [
            annotation([0, 0, 100, 100], segmentation=mask(np.eye(100))),
            annotation(SQUARE, segmentation=mask(CORNER)),
        ],
    ),
}


def written(folder, images, targets, results):
    dataset = {
        "info": {},
        "images": [{"id": one, "height": 100, "width": 100} for one in images],
        "annotations": [{"id": i + 1, "area": 100} | one for i, one in enumerate(targets)],
        "categories": [{"id": 1}],
    }
    (folder / "t.json").write_text(json.dumps(dataset))
    (folder / "p.json").write_text(json.dumps([{"score": 0.5} | one for one in results]))
    return str(folder / "p.json"), str(folder / "t.json")


@pytest.mark.parametrize("case", FILES)
def test_files_score_as_in_pycocotools(case, tmp_path, recwarn):
    files = written(tmp_path, *FILES[case])
    for iou_type in BOTH[: 1 + ("masks" in case)]:
        truth = COCO(files[1])
        evaluation = COCOeval(truth, truth.loadRes(files[0]), iou_type)
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
        result = fed(
            *MeanAP.coco_to_tm(*files, iou_type), iou_type=iou_type, box_format="xywh"
        ).compute()
        np.testing.assert_allclose([*result.values()][:12], evaluation.stats, atol=1e-7)
    assert sum("left out" in str(w.message) for w in recwarn) == ("unlisted" in case)


def test_a_stated_area_of_zero_is_within_a_range_that_ends_there(tmp_path):
    images = MeanAP.coco_to_tm(*written(tmp_path, *FILES["an area of 0"]))
    assert fed(*images, box_format="xywh", area_ranges={"none": (0, 0)}).compute()["map_none"] == 1


def test_a_flat_polygon_is_one_polygon(tmp_path):
    polygon = [0, 0, 9, 0, 9, 9]
    files = written(
        tmp_path,
        [1],
        [annotation(SQUARE, segmentation=polygon)],
        [annotation(SQUARE, segmentation=[polygon])],
    )
    assert mean_ap(*MeanAP.coco_to_tm(*files, "segm"), iou_type="segm").map == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"segmentation": None}, "no polygon"),
        ({"segmentation": [[0, 0, 9, 0, 9, math.nan]]}, "finite numbers"),
        ({"segmentation": mask(np.ones((5, 5)))}, "not its image's height"),
        ({"segmentation": {"size": [100, 100], "counts": [5, 5]}}, "don't add up"),
        *(
            ({"segmentation": {"size": [100, 100], "counts": counts}}, "don't add up")
            for counts in ("", "5", mask(CORNER)["counts"] + "5", [10_005, -5])
        ),
        ({"segmentation": mask(CORNER) | {"counts": mask(CORNER)["counts"][:-1]}}, "compressed"),
        ({"bbox": [0, 0, -5, 5]}, "negative width"),
        ({"bbox": ["0", "0", "5", "5"]}, "4 finite numbers"),
        ({"area": math.nan}, "'area' is not a finite number"),
        ({"image_id": "1"}, "'1' is not among"),
        ({"category_id": 2**63}, "no integer of 64 bits"),
    ],
)
def test_an_untidy_annotation_is_named(change, message, tmp_path):
    good = annotation(SQUARE, segmentation=mask(CORNER))
    with pytest.raises(ValueError, match=rf"t.json: in annotation 1 \(id 2.*{message}"):
        MeanAP.coco_to_tm(*written(tmp_path, [1], [good, good | change], [good]), BOTH)


def test_an_annotation_with_fewer_keypoints_is_named(tmp_path):
    poses = [annotation(SQUARE, keypoints=[1, 1, 2] * count) for count in (17, 16)]
    with pytest.raises(ValueError, match=r"annotation 1 .*'keypoints'.*\(16, 3\).*\(17, 3\)"):
        MeanAP.coco_to_tm(*written(tmp_path, [1], poses, poses[:1]), "keypoints")


def test_results_alone_keep_their_image_ids(tmp_path):
    files = written(tmp_path, [6818], [annotation(SQUARE, 6818)], [annotation(SQUARE, 6818)])
    preds, _ = MeanAP.coco_to_tm(*files)
    MeanAP("xywh").tm_to_coco(tmp_path / "again", preds)
    assert COCO(files[1]).loadRes(str(tmp_path / "again_preds.json")).getAnnIds(6818) == [1]
    assert not (tmp_path / "again_target.json").exists()


def test_crowds_are_written_under_any_protocol(tmp_path):
    truth = {"boxes": [[0, 0, 9, 9]], "labels": [1], "iscrowd": [True]}
    MeanAP(protocol="yolov5").tm_to_coco(tmp_path / "a", [truth | {"scores": [1]}], [truth])
    assert json.loads((tmp_path / "a_target.json").read_text())["annotations"][0]["iscrowd"] == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": [[0, 0, math.nan, 9]]}, r"1 target 'boxes'.*the first in target\[1\]"),
        ({"boxes": [[9, 9, 0, 0]]}, r"1 target 'boxes'.*the first in target\[1\]"),
        ({"area": [math.inf]}, r"target\[1\]\['area'\] to be finite"),
    ],
)
def test_targets_that_could_not_be_read_back_are_not_written(change, message, tmp_path):
    good = {"boxes": [[0, 0, 9, 9]], "labels": [1]}
    with pytest.raises(ValueError, match=message):
        MeanAP().tm_to_coco(tmp_path / "a", [good | {"scores": [1]}] * 2, [good, good | change])
    assert not [*tmp_path.iterdir()]


def test_only_detections_that_are_not_finite_are_left_out(tmp_path):
    found = {"boxes": [[0, 0, 9, 9]] * 3, "labels": [1] * 3, "scores": [1e300, math.nan, math.inf]}
    MeanAP().tm_to_coco(tmp_path / "a", [found])
    assert [one["score"] for one in json.loads((tmp_path / "a_preds.json").read_text())] == [1e300]


def there_and_back(folder, preds, targets, iou_type="bbox", **options):
    MeanAP(iou_type=iou_type, **options).tm_to_coco(folder / "a", preds, targets)
    back = MeanAP.coco_to_tm(folder / "a_preds.json", folder / "a_target.json", iou_type)
    return mean_ap(*back, iou_type=iou_type, box_format="xywh", **options)


def test_difficult_targets_stay_difficult(tmp_path):
    images, options = random_images(2), {"protocol": "voc12"}
    assert there_and_back(tmp_path, *images, **options).map == mean_ap(*images, **options).map


def test_masks_without_pixels_are_written(tmp_path):
    image = {"masks": np.zeros((1, 0, 5), bool), "labels": [1], "scores": [1]}
    assert there_and_back(tmp_path, [image], [image], "segm").map == 0


def test_pycocotools_reads_poses_of_which_only_some_have_boxes(tmp_path):
    pose = {"keypoints": np.arange(51.0).reshape(1, 17, 3), "labels": [1], "scores": [1]}
    preds = [pose | {"boxes": [[0, 0, 50, 50]]}, pose]
    assert there_and_back(tmp_path, preds, [pose, pose], "keypoints").map == 1
    results = COCO(tmp_path / "a_target.json").loadRes(str(tmp_path / "a_preds.json"))
    assert [one["area"] for one in results.anns.values()] == [50 * 50, 48 * 48]
