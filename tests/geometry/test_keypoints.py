import json

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.models.detection import keypointrcnn_resnet50_fpn

from lightning_detmap import MeanAP, compare, from_yolo, mean_ap
from lightning_detmap.geometry.keypoints import COCO_SIGMAS
from tests import oracles
from tests.rules.test_recorded import assert_matches
from tests.scenes import add_keypoints, assert_close, convert, fed, random_images, recorded

KEYPOINTS = {"iou_type": "keypoints"}


def without(images, key):
    return [{name: value for name, value in image.items() if name != key} for image in images]


@pytest.mark.parametrize("name", ["coco", "coco-with-boxes", "ultralytics"])
def test_recorded_values(data, name, device):
    preds, targets = recorded(data / "coco-keypoints")
    preds = without(preds, "boxes") if name == "coco" else preds
    report = fed(preds, targets, 64, device, protocol=name.partition("-")[0], **KEYPOINTS).report()
    assert_matches(
        report, json.loads((data / "coco-keypoints/expected.json").read_text())[name], 1e-9
    )


@pytest.mark.parametrize(("protocol", "name"), [("coco", "oks"), ("ultralytics", "ultralytics")])
def test_recorded_pairs(data, protocol, name):
    columns = dict(np.load(data / "coco-keypoints/boxes.npz"))
    pairs = json.loads((data / "coco-keypoints/expected.json").read_text())["pairs"]

    def side(prefix):
        keys = [key for key in columns if key.startswith(f"{prefix}_")]
        return [
            {key.partition("_")[2]: columns[key][[one[prefix]]] for key in keys} for one in pairs
        ]

    metric = MeanAP(protocol=protocol, extended_summary=True, **KEYPOINTS)
    ious = metric(side("pred"), side("target"))["ious"]
    assert_close([one.item() for one in ious.values()], [one[name] for one in pairs], 1e-6)


@pytest.mark.parametrize("seed", range(6))
def test_agrees_with_pycocotools(seed, device):
    points = 17 if seed % 2 else 4
    sigmas = COCO_SIGMAS if seed % 2 else [0.05, 0.1, 0.2, 0.1]
    preds, targets = (
        add_keypoints(side, points) for side in random_images(seed, most=4 + 9 * seed)
    )
    for image in targets:
        image["area"] += 300 * (image["area"] == 0)
    precision, recall = oracles.pycocotools(
        preds, targets, kpt_oks_sigmas=np.array(sigmas), **KEYPOINTS
    )
    options = {"keypoint_sigmas": sigmas, "extended_summary": True}
    result = fed(preds, targets, device=device, **options, **KEYPOINTS).compute()
    assert_close(result["precision"], np.nan_to_num(precision, nan=-1))
    assert_close(result["recall"], np.nan_to_num(recall, nan=-1))
    assert result["map"] > 0


def poses(seed=0, points=17):
    return [add_keypoints(side, points) for side in random_images(seed, flags=False)]


def test_beside_boxes_each_type_keeps_its_own_figures():
    both = fed(*poses(), iou_type=("bbox", "keypoints"), error_analysis=True).reports()
    for kind, report in both.items():
        assert report.to_dict() == mean_ap(*poses(), iou_type=kind, error_analysis=True).to_dict()


def test_other_forms_of_the_same_points():
    preds, targets = poses()
    targets = convert(targets, lambda one: one + torch.tensor([0, 0, 1]), ["keypoints"])
    expected = mean_ap(preds, targets, **KEYPOINTS).scores
    for form in [
        lambda one: one[..., :2],
        lambda one: one.flatten(1),
        lambda one: one[..., :2].tolist(),
    ]:
        sides = (convert(side, form, ["keypoints"]) for side in (preds, targets))
        np.testing.assert_equal(mean_ap(*sides, **KEYPOINTS).scores, expected)


def test_without_an_area_a_share_of_the_box_is_used():
    preds, targets = poses()
    sides = [one["boxes"][:, 2:].double() - one["boxes"][:, :2] for one in targets]
    stated = [one | {"area": size.prod(1) * 0.53} for one, size in zip(targets, sides, strict=True)]
    assert mean_ap(preds, targets, **KEYPOINTS).map == mean_ap(preds, stated, **KEYPOINTS).map > 0


def test_another_number_of_points():
    with pytest.raises(ValueError, match=r"\(\d+, 17, 3\).*`keypoint_sigmas`"):
        mean_ap(*poses(points=5), **KEYPOINTS)
    metric = fed(*poses(points=5), protocol="ultralytics", **KEYPOINTS)
    with pytest.raises(ValueError, match="one shape"):
        metric.update(*poses(points=6))
    given = mean_ap(
        *poses(points=5), protocol="ultralytics", keypoint_sigmas=[0.2] * 5, **KEYPOINTS
    )
    assert metric.report().map == given.map > 0


def test_keypoint_rcnn_works_as_it_is():
    torch.manual_seed(0)
    options = {"min_size": 64, "max_size": 64, "box_detections_per_img": 2}
    model = keypointrcnn_resnet50_fpn(weights_backbone=None, rpn_post_nms_top_n_test=20, **options)
    preds = model.eval()([torch.rand(3, 64, 64)])
    targets = [{key: preds[0][key] for key in ("boxes", "labels", "keypoints")}]
    assert mean_ap(preds, targets, **KEYPOINTS).map == 1


@pytest.mark.parametrize("has_boxes", [True, False])
def test_coco_files(has_boxes, tmp_path):
    preds, targets = poses()
    preds, metric = preds if has_boxes else without(preds, "boxes"), MeanAP(**KEYPOINTS)
    metric.tm_to_coco(tmp_path / "a", preds, targets)
    paths = [str(tmp_path / f"a_{side}.json") for side in ("preds", "target")]
    dataset = COCO(paths[1])
    evaluation = COCOeval(dataset, dataset.loadRes(paths[0]), "keypoints")
    for step in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
        step()
    names = "map map_50 map_75 map_medium map_large "
    names += "mar_20 mar_20_iou50 mar_20_iou75 mar_medium mar_large"
    read = mean_ap(*metric.coco_to_tm(*paths, "keypoints"), box_format="xywh", **KEYPOINTS)
    for report in (read, mean_ap(preds, targets, **KEYPOINTS)):
        assert_close(
            np.nan_to_num([report[name] for name in names.split()], nan=-1), evaluation.stats
        )


def test_from_yolo():
    points = torch.tensor([[[0.25, 0.5, 2], [0.75, 0.25, 1]]])
    found = torch.tensor([[0, 0, 200, 100, 0.9, 1, 50, 50, 0.8, 150, 25, 0.7]])
    labels = torch.tensor([[0, 1, 0.5, 0.5, 1, 1]])
    whole = torch.cat([labels, points.flatten(1)], 1)
    with pytest.raises(ValueError, match="kpt_shape"):
        from_yolo([found], whole, (100, 200))
    for images in (
        from_yolo([found], labels, (100, 200), keypoints=points),
        from_yolo([found], whole, (100, 200), kpt_shape=(2, 3)),
    ):
        assert mean_ap(*images, keypoint_sigmas=[0.001] * 2, **KEYPOINTS).map == 1
    assert whole[0, 6] == 0.25


def test_each_type_has_its_own_rule():
    metric = fed(*poses(), iou_type=("bbox", "keypoints"))
    assert compare(metric.report(iou_type="keypoints"), mean_ap(*poses(), **KEYPOINTS)).error == 0
    other = fed(*poses(), iou_type=("bbox", "keypoints"), max_detection_thresholds=[1, 10, 100])
    with pytest.raises(ValueError, match="keypoints_max_detection_thresholds"):
        metric.merge_state(other)


def test_a_person_without_labelled_points_is_no_padding():
    preds, targets = ([side[0]] for side in poses(seed=1))
    targets[0]["keypoints"][0] = 0
    batched = {key: column[None] for key, column in targets[0].items()}
    assert (
        mean_ap(preds, batched, **KEYPOINTS).to_dict()
        == mean_ap(preds, targets, **KEYPOINTS).to_dict()
    )


def test_from_yolo_with_no_poses_or_scaled_ones():
    images = from_yolo([None], torch.zeros(0, 6), 100, kpt_shape=(17, 3))
    assert mean_ap(*images, **KEYPOINTS).images == 1
    with pytest.raises(ValueError, match="from 0 to 1, but they reach 50"):
        from_yolo([None], [[0, 0, 0.5, 0.5, 1, 1]], 100, keypoints=torch.full((1, 17, 2), 50.0))
