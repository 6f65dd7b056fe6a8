import json

import numpy as np
import pytest
import torch

from lightning_detmap import MeanAP, mean_ap
from tests.rules.test_recorded import assert_matches
from tests.scenes import (
    add_label_lists,
    add_masks,
    assert_close,
    convert,
    fed,
    pred,
    random_images,
    recorded,
    target,
)

LVIS = {"protocol": "lvis"}
LISTS = ["neg_category_ids", "not_exhaustive_category_ids"]
HERE, THERE = [0, 0, 10, 10], [50, 50, 60, 60]


def test_recorded_values(data, device):
    columns = np.load(data / "lvis/boxes.npz")
    frequency = dict(zip(columns["class_ids"], columns["class_frequency"], strict=True))
    report = fed(*recorded(data / "lvis"), 16, device, class_frequency=frequency, **LVIS).report()
    assert_matches(report, json.loads((data / "lvis/expected.json").read_text())["lvis"], 1e-12)


@pytest.mark.parametrize("iou_type", ["bbox", "segm"])
@pytest.mark.parametrize("seed", range(3))
def test_it_is_coco_on_the_detections_that_can_be_judged(iou_type, seed, device):
    preds, targets = map(add_masks, random_images(seed, most=5, flags=False))

    def filled(image):
        boxes = image["boxes"]
        areas = (
            image["masks"].sum((1, 2))
            if iou_type == "segm"
            else (boxes[:, 2:] - boxes[:, :2]).prod(1)
        )
        return areas > 0

    judged, counted = [], []
    for found, truth in zip(preds, targets, strict=True):
        counted.append({key: column[filled(truth)] for key, column in truth.items()})
        truth["neg_category_ids"] = torch.tensor([3])
        best = found["scores"].argsort(descending=True, stable=True).argsort() < 7
        kept = (
            best
            & filled(found)
            & torch.isin(found["labels"], torch.tensor([3, *counted[-1]["labels"]]))
        )
        judged.append({key: column[kept] for key, column in found.items()})
    options = {"iou_type": iou_type, "max_detection_thresholds": [7]}
    ours = fed(preds, targets, device=device, **options, **LVIS).report()
    assert_close([*ours.scores.values()], [*mean_ap(judged, counted, **options).scores.values()])


def test_an_incomplete_class_has_no_false_positives():
    found = [pred([THERE, HERE], [0.9, 0.5])]
    for lists, expected in [([[], []], 0.5), ([[], [0]], 1)]:
        truth = [target([HERE]) | dict(zip(LISTS, lists, strict=True))]
        report = mean_ap(found, truth, error_analysis=True, confusion_matrix=True, **LVIS)
        assert report.map == expected
        assert (
            report.errors.counts["background"]
            == report.confusion_matrix.dense()[1, 0]
            == (expected < 1)
        )


def test_an_ignored_target_absorbs_one_detection_and_a_crowd_counts():
    found = [pred([THERE, THERE, HERE], [0.9, 0.8, 0.5])]
    truth = [target([HERE, THERE], ignore=[0, 1], iscrowd=[1, 0], neg_category_ids=[])]
    assert mean_ap(found, truth, **LVIS).map == 0.5


def test_forms_of_the_lists():
    preds, targets = random_images(0)
    expected = mean_ap(preds, add_label_lists(targets), **LVIS).scores
    for form in (
        torch.Tensor.tolist,
        torch.Tensor.numpy,
        torch.Tensor.float,
        lambda x: set(x.tolist()),
    ):
        assert mean_ap(preds, convert(targets, form, LISTS), **LVIS).scores == expected
    with pytest.raises(ValueError, match="to list labels"):
        mean_ap(preds, convert(targets, lambda _: ["cat"], LISTS), **LVIS)
    with pytest.raises(ValueError, match=r"target\[0\] to have 'neg_category_ids'"):
        mean_ap(*random_images(0), **LVIS)


def test_frequency_groups():
    preds, targets = random_images(0)
    options = {"class_frequency": {0: "r", 3: "f", 7: "f"}, "fitness_weights": {"map_frequent": 1}}
    report = mean_ap(preds, add_label_lists(targets), **options, **LVIS)
    assert_close([report["map_rare"], report.fitness], [report.ap[0].mean(), report.ap[1:].mean()])
    assert np.isnan(report["map_common"])
    assert report.fitness_error > 0
    with pytest.raises(ValueError, match="'r', 'c' or 'f'"):
        MeanAP(class_frequency={1: "x"})


def test_coco_files(tmp_path):
    preds, targets = random_images(0)
    targets = [one | {"ignore": one["difficult"]} for one in add_label_lists(targets)]
    metric = fed(preds, targets, class_frequency={3: "c"}, **LVIS)
    metric.tm_to_coco(tmp_path / "a", preds, targets)
    read = metric.coco_to_tm(tmp_path / "a_preds.json", tmp_path / "a_target.json")
    assert_close(mean_ap(*read, box_format="xywh", **LVIS).ap, metric.report().ap)
    assert json.loads((tmp_path / "a_target.json").read_text())["categories"][1]["frequency"] == "c"


def test_a_list_that_may_be_padded_with_zeros_is_refused():
    batched = {key: column[None] for key, column in target([HERE]).items()}
    found = [pred([HERE], [0.9])]
    assert mean_ap(found, batched | {LISTS[0]: torch.tensor([[2, -1]])}, **LVIS).map == 1
    with pytest.raises(ValueError, match="pad with -1"):
        mean_ap(found, batched | {LISTS[0]: torch.tensor([[2, 0]])}, **LVIS)
