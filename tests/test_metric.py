"""`MeanAP` in place of `MeanAveragePrecision`: its results, and the `Metric` contract."""

import io
import json
import pickle

import numpy as np
import pytest
import torch
from matplotlib import pyplot
from torchmetrics import MetricCollection, MetricTracker
from torchmetrics.detection import MeanAveragePrecision
from torchvision import tv_tensors
from torchvision.ops import box_convert

from lightning_detmap import MeanAP, mean_ap
from lightning_detmap.geometry import masks
from tests.scenes import add_masks, convert, fed, pred, random_images, target

BOTH = ("bbox", "segm")
GRIDS = {
    "iou_thresholds": np.linspace(0.5, 0.95, 10).tolist(),
    "rec_thresholds": np.linspace(0, 1, 101).tolist(),
}


def with_masks(seed):
    """torchmetrics loses the images that have no masks, so these all have some."""
    images = zip(*random_images(seed, images=6), strict=True)
    filled = [pair for pair in images if all(len(side["labels"]) for side in pair)]
    return [add_masks(list(side), seed) for side in zip(*filled, strict=True)]


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("iou_type", ["bbox", "segm", BOTH, BOTH[::-1]])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"class_metrics": True, "extended_summary": True},
        {"average": "micro", "class_metrics": True, "extended_summary": True},
        {"box_format": "xywh", "backend": "faster_coco_eval"},
        {"box_format": "cxcywh", "iou_thresholds": [0.75, 0.2]},
        {"iou_thresholds": np.linspace(0, 1, 21).tolist(), "extended_summary": True},
        {"rec_thresholds": [0.1, 0.35, 1.0], "extended_summary": True},
        {"max_detection_thresholds": [100, 2, 3], "extended_summary": True},
        {
            "max_detection_thresholds": [1, 2, 4],
            "extended_summary": True,
            "backend": "faster_coco_eval",
        },
    ],
    ids="-".join,
)
def test_equals_torchmetrics(iou_type, options, device):
    if options.get("average") and not isinstance(iou_type, str):
        # With class_metrics, torchmetrics forgets "micro" for the second type.
        options = options | {"class_metrics": False}
    box_format = options.get("box_format", "xyxy")
    images = with_masks(len(str(options)))
    images = [
        convert(side, lambda x: box_convert(x, "xyxy", box_format), ["boxes"]) for side in images
    ]
    reference = MeanAveragePrecision(iou_type=iou_type, **GRIDS | options)
    reference.warn_on_many_detections = False
    reference.update(*images)
    theirs = reference.compute()
    ours = fed(*images, device=device, iou_type=iou_type, **options).compute()
    assert {key for key in ours if not key.endswith("fitness")} == theirs.keys()
    for key, expected in theirs.items():
        if key.endswith("ious"):
            filled = {k: torch.atleast_2d(v) for k, v in expected.items() if torch.is_tensor(v)}
            assert ours[key].keys() >= expected.keys()
            torch.testing.assert_close({k: v for k, v in ours[key].items() if len(v)}, filled)
        else:
            tolerance = 1e-12 if expected.dtype == torch.float64 else 1e-7
            torch.testing.assert_close(ours[key], expected, rtol=0, atol=tolerance, msg=key)


def test_fitness_of_both_types_is_their_mean():
    result = fed(*with_masks(0), iou_type=BOTH).compute()
    assert result["bbox_fitness"] != result["segm_fitness"]
    assert result["fitness"] == pytest.approx((result["bbox_fitness"] + result["segm_fitness"]) / 2)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: (x * 0.4 + 0.5)[:, None],
        lambda x: x.half(),
        lambda x: (x.byte() * 255).view(torch.bool),
        lambda x: x.byte() * 255,
        lambda x: x.mT.contiguous().mT,
        lambda x: torch.cat([x[:1], x])[len(x[:1]) :],
        lambda x: x if len(x) else torch.tensor([]),
        torch.Tensor.numpy,
        tv_tensors.Mask,
    ],
)
def test_forms_of_masks(form, device, monkeypatch):
    images = [add_masks(side) for side in random_images(1)]
    expected = fed(*images, iou_type="segm").compute()
    monkeypatch.setattr(masks, "_PIXELS_AT_ONCE", 100_000)
    monkeypatch.setattr(masks, "_WORDS_AT_ONCE", 500)
    metric = MeanAP(iou_type="segm")
    metric.update(*(convert(side, form, ["masks"]) for side in images))
    assert_same(metric.compute(), expected)


def test_masks_of_unlike_size_are_refused():
    preds, targets = with_masks(0)
    targets[1]["masks"] = targets[1]["masks"][:, 1:]
    with pytest.raises(ValueError, match=r"preds\[1\]\['masks'\].*one size"):
        mean_ap(preds, targets, iou_type="segm")


def test_masks_are_dropped_once_matched():
    size = {kind: len(fed(*with_masks(0), iou_type=kind).metric_state["records"]) for kind in BOTH}
    assert size["segm"] < 1.1 * size["bbox"]


def test_one_class_stays_a_vector():
    result = fed(*random_images(0, labels=[4]), class_metrics=True).compute()
    assert result["map_per_class"].shape == result["mar_100_per_class"].shape == (1,)
    assert result["classes"].tolist() == [4]


def test_warn_on_many_detections(recwarn):
    images = [pred([[0, 0, 1, 1]] * 101, [0.5] * 101)], [target([])]
    silent = MeanAP()
    silent.warn_on_many_detections = False
    silent.update(*images)
    assert not recwarn
    with pytest.warns(UserWarning, match="more than 100 detections"):
        MeanAP().update(*images)


def test_forward_gives_the_batch_and_keeps_the_epoch():
    preds, targets = random_images(0)
    metric = MeanAP()
    metric.update(preds[:2], targets[:2])
    assert_same(metric(preds[2:5], targets[2:5]), fed(preds[2:5], targets[2:5]).compute())
    metric.compute()["map"].zero_()
    assert metric.compute()["map"] > 0
    metric.update(preds[5:], targets[5:])
    assert_same(metric.compute(), fed(preds, targets).compute())
    assert metric.update_count == 3
    metric.reset()
    assert metric.compute()["map"] == -1
    assert not metric.update_called


def through_state_dict(metric):
    metric.persistent(True)
    file = io.BytesIO()
    torch.save(torch.nn.ModuleDict({"metric": metric}).state_dict(), file)
    file.seek(0)
    fresh = torch.nn.ModuleDict({"metric": fed(*random_images(9))})
    fresh["metric"].compute()
    fresh.load_state_dict(torch.load(file, weights_only=True))
    return fresh["metric"]


@pytest.mark.parametrize("computed", [False, True])
@pytest.mark.parametrize(
    "copy",
    [
        MeanAP.clone,
        lambda metric: pickle.loads(pickle.dumps(metric)),
        through_state_dict,
        lambda metric: torch.nn.Sequential(metric.clone()).to(torch.bfloat16).half().cpu()[0],
    ],
)
def test_a_copy_carries_on_alone(copy, computed):
    preds, targets = random_images(1)
    preds = convert(preds, lambda x: 0.9 + x / 1000, ["scores"])
    original = fed(preds[:5], targets[:5])
    if computed:
        original.compute()
    twin = copy(original)
    assert_same(twin.compute(), fed(preds[:5], targets[:5]).compute())
    twin.update(preds[5:], targets[5:])
    assert_same(twin.compute(), fed(preds, targets).compute())
    assert original.report().images == 5


def test_state_is_not_saved_by_default():
    assert not fed(*random_images(0)).state_dict()


@pytest.mark.parametrize("form", [lambda metric: metric, lambda metric: metric.metric_state])
def test_merge_state(form):
    preds, targets = random_images(2)
    metric = fed(preds[:3], targets[:3])
    metric.compute()
    metric.merge_state(form(fed(preds[3:], targets[3:])))
    assert_same(metric.compute(), fed(preds, targets).compute())
    with pytest.raises(ValueError, match="protocol=voc12 where protocol=coco"):
        metric.merge_state(form(MeanAP(protocol="voc12")))


def test_a_collection_keeps_unlike_instances_apart():
    preds, targets = random_images(3)
    both = MetricCollection({name: MeanAP(protocol=name) for name in ("coco", "yolov5")})
    both.update(preds[:2], targets[:2])
    both(preds[2:4], targets[2:4])
    both.update(preds[4:], targets[4:], sample_ids=None)
    for name in both:
        assert both.compute()[f"{name}_map"] == fed(preds, targets, protocol=name).compute()["map"]


def test_tracker():
    tracker = MetricTracker(MeanAP(), maximize=True)
    for seed in range(3):
        tracker.increment()
        tracker.update(*random_images(seed))
    expected = torch.stack([fed(*random_images(seed)).compute()["map"] for seed in range(3)])
    assert_same(tracker.compute_all()["map"], expected)


def test_plot():
    metric = fed(*random_images(0), class_metrics=True, extended_summary=True)
    for values in (None, [metric.compute()] * 2):
        figure, axes = metric.plot(values)
        assert "fitness" in axes.get_legend_handles_labels()[1]
        pyplot.close(figure)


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
