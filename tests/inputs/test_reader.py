"""Input as users have it gives the clean result. Bad input gets a clear error and loses nothing."""

import collections
import math
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves
from torchvision import tv_tensors
from torchvision.ops import box_convert

from lightning_detmap import MeanAP, mean_ap
from lightning_detmap.ops.devices import working_device
from tests.scenes import add_masks, assert_close, convert, fed, pred, random_images, target

BOX = [0, 0, 10, 10]


def everything(preds, targets, **options):
    metric = MeanAP(confusion_matrix=True, error_analysis=True, **options)
    for start in range(0, len(preds), 3):
        metric.update(preds[start : start + 3], targets[start : start + 3])
    return metric.report().to_dict()


def tv_boxes(box_format):
    def wrap(boxes):
        boxes = box_convert(boxes, "xyxy", box_format)
        return tv_tensors.BoundingBoxes(boxes, format=box_format.upper(), canvas_size=(300, 300))

    return wrap


def by_turns(*dtypes):
    return lambda x: x.to(dtypes[len(x) % len(dtypes)])


FORMS = {
    "float16": (torch.Tensor.half, ["boxes", "scores", "area"]),
    "bfloat16": (torch.Tensor.bfloat16, ["boxes", "scores"]),
    "float64": (torch.Tensor.double, ["boxes", "scores", "area"]),
    "integer boxes": (torch.Tensor.short, ["boxes"]),
    "mixed boxes": (by_turns(torch.half, torch.long, torch.bfloat16, torch.double), ["boxes"]),
    "mixed scores": (by_turns(torch.half, torch.bfloat16, torch.double), ["scores"]),
    "float labels": (torch.Tensor.float, ["labels", "iscrowd"]),
    "mixed labels": (by_turns(torch.uint8, torch.half, torch.int32), ["labels"]),
    "flat empties": (lambda x: x if len(x) else torch.tensor([]), None),
    "numpy": (torch.Tensor.numpy, None),
    "reversed numpy views": (lambda x: x.flip(0).numpy()[::-1], None),
    "lists": (torch.Tensor.tolist, None),
    "strided": (lambda x: torch.stack([x, x], -1)[..., 0], None),
    "gradients": (lambda x: x.clone().requires_grad_() * 1, ["boxes", "scores"]),
    "tv xyxy": (tv_boxes("xyxy"), ["boxes"]),
    "tv xywh": (tv_boxes("xywh"), ["boxes"]),
    "tv cxcywh": (tv_boxes("cxcywh"), ["boxes"]),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_input(form):
    images = random_images(1, images=20)
    assert everything(*(convert(side, *FORMS[form]) for side in images)) == everything(*images)


@pytest.mark.parametrize("protocol", ["coco", "yolov5", "voc12"])
@pytest.mark.parametrize("box_format", ["xywh", "cxcywh"])
def test_box_formats(box_format, protocol):
    images = random_images(2)
    other = (
        convert(side, lambda x: box_convert(x, "xyxy", box_format), ["boxes"]) for side in images
    )
    expected = everything(*images, protocol=protocol)
    assert everything(*other, box_format=box_format, protocol=protocol) == expected


def test_huge_labels_survive_empty_float_tensors():
    images = random_images(1, images=20)
    huge = (
        convert(side, lambda x: x + 2**60 if len(x) else torch.tensor([]), ["labels"])
        for side in images
    )
    metric = fed(*huge)
    assert metric.compute()["classes"].tolist() == [2**60, 2**60 + 3, 2**60 + 7]
    assert_close(metric.report().ap, fed(*images).report().ap, 0)


@pytest.mark.parametrize("change", [torch.logit, lambda x: x - 2, lambda x: (x * 16).long()])
def test_only_the_order_of_scores_matters(change):
    preds, targets = random_images(3)
    report = mean_ap(convert(preds, change, ["scores"]), targets)
    assert report.scores == mean_ap(preds, targets).scores


@pytest.mark.parametrize("batch_size", [1, 3, 20])
@pytest.mark.parametrize("form", [torch.as_tensor, np.asarray])
def test_large_integers_are_not_rounded_beside_floats(form, batch_size):
    """Both readers join images, and batches are joined later."""
    preds, targets = random_images(1, images=20)
    preds[4] = pred([], [])
    large = convert(preds, lambda x: form((x * 16).long() + 2**30 if len(x) else x), ["scores"])
    large[7]["scores"] = form(torch.full_like(preds[7]["scores"], 2**30))
    preds[7]["scores"] = torch.zeros_like(preds[7]["scores"])
    assert_close(fed(large, targets, batch_size).report().ap, fed(preds, targets).report().ap, 0)


@pytest.mark.parametrize("batch_size", [1, 2])
def test_large_integer_boxes_are_not_rounded_beside_floats(batch_size):
    near, nothing = target([[0, 0, 9, 9]]), pred([], [])
    far = {"boxes": torch.tensor([[1, 0, 10, 9]]) + 2**26, "labels": torch.tensor([0])}
    preds, targets = (
        [far | {"scores": torch.ones(1)}, nothing],
        [far | {"boxes": far["boxes"].double()}, near],
    )
    assert fed(preds, targets, batch_size).report().map == pytest.approx(51 / 101)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float64])
@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize("method", ["update", "forward"])
def test_an_empty_tensor_does_not_change_the_type_of_the_confidences(dtype, batch_size, method):
    """In float64, float32(0.7) would be below 0.7."""
    preds = [pred([BOX], [0.7]), pred([], []) | {"scores": torch.zeros(0, dtype=dtype)}]
    targets, metric = [target([BOX]), target([])], MeanAP()
    for i in range(0, 2, batch_size):
        getattr(metric, method)(preds[i : i + batch_size], targets[i : i + batch_size])
    assert metric.report().at(0.7).recall == 1


def test_zero_and_negative_zero_tie():
    assert mean_ap([pred([BOX, [50, 50, 60, 60]], [-0.0, 0.0])], [target([BOX])]).map == 1


def test_extra_and_partly_given_keys():
    preds, targets = random_images(4)
    expected = everything(preds, targets)
    for image in targets:
        image.update(image_id=7, path="a.jpg")
        if not image["iscrowd"].any():
            del image["iscrowd"]
    assert everything(preds, targets) == expected


@pytest.mark.parametrize("batch_size", [1, 8])
def test_the_caller_may_overwrite_its_tensors(batch_size):
    preds, targets = map(add_masks, random_images(5))
    expected = fed(preds, targets, iou_type=("bbox", "segm")).compute()
    metric = fed(preds, targets, batch_size, iou_type=("bbox", "segm"))
    convert(preds + targets, torch.Tensor.zero_)
    torch.testing.assert_close(metric.compute(), expected, rtol=0, atol=0)


def test_torch_modes_and_settings(device):
    preds, targets = (convert(s, torch.Tensor.half, ["boxes"]) for s in random_images(6))
    expected, threads = fed(preds, targets, protocol="voc12").report(), torch.get_num_threads()
    torch.use_deterministic_algorithms(True)
    try:
        with torch.inference_mode(), torch.autocast(device, torch.bfloat16):
            metric = fed(preds, targets, device=device, protocol="voc12")
            inside = metric.report()
    finally:
        torch.use_deterministic_algorithms(False)
    assert inside.to_dict() == metric.report().to_dict()
    assert_close(inside.ap, expected.ap)
    assert metric.compute()["map"].add_(1) > 1
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize("protocol", ["coco", "yolov5", "voc12"])
def test_every_tensor_is_made_on_the_inputs_device(protocol, device):
    """A tensor made on the default device would be a meta tensor here, and fail."""
    images = [add_masks(side) for side in random_images(0, images=3, labels=[1], most=40)]
    options = {"iou_type": ("bbox", "segm"), "extended_summary": True, "confusion_matrix": True}
    expected = fed(*images, protocol=protocol, **options).report()
    metric = fed(*images, device=device, protocol=protocol, **options)
    with torch.device("meta"):
        metric.merge_state(metric.clone())
        assert metric.compute()["bbox_map"] > 0
        assert_close(metric.report().ar, expected.ar)


def test_a_device_without_float64_hands_over_to_the_cpu(simulation):
    """As Apple's MPS does, the device refuses any float64 result."""

    class RefusesFloat64(list):
        def append(self, call):
            if any(
                getattr(one, "dtype", None) == torch.float64 for one in tree_leaves(call.result)
            ):
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype")

    images = random_images(0, flags=False)
    working_device.cache_clear()
    with simulation.recording(RefusesFloat64()):
        metric = fed(*images, device="sim")
        assert metric.report().to_dict() == mean_ap(*images).to_dict()
    working_device.cache_clear()


@pytest.mark.parametrize("compute_on_cpu", [False, True])
def test_targets_on_another_device(compute_on_cpu, device):
    preds, targets = random_images(7)
    metric = MeanAP(compute_on_cpu=compute_on_cpu)
    metric.update(convert(preds, lambda x: x.to(device)), targets)
    assert metric.metric_state["records"].device.type == ("cpu" if compute_on_cpu else device)
    assert_close(metric.report().ap, mean_ap(preds, targets).ap)


def test_zero_size_targets_count():
    report = mean_ap([pred([BOX, [5, 5, 5, 5]], [0.9, 0.8])], [target([BOX, [5, 5, 5, 5]])])
    assert (report.instances.tolist(), report.recall) == ([2], 0.5)


@pytest.mark.parametrize("protocol", ["coco", "yolov5", "voc12"])
@pytest.mark.parametrize(
    ("box", "score"),
    [
        ([math.nan, 0, 10, 10], 0.9),
        ([0, 0, math.inf, 10], 0.9),
        ([-math.inf, 0, 10, 10], 0.9),
        ([10, 10, 0, 0], 0.9),
        ([0, 10, 10, 9.5], 0.9),
        (BOX, math.inf),
        (BOX, -math.inf),
        (BOX, math.nan),
    ],
)
def test_a_broken_detection_is_a_false_positive(box, score, protocol):
    stand_in = 0.9 if score > 0 else 0.1
    twin = mean_ap(
        [pred([[50, 50, 60, 60], BOX], [stand_in, 0.5])], [target([BOX])], protocol=protocol
    )
    metric = fed([pred([box, BOX], [score, 0.5])], [target([BOX])], protocol=protocol)
    with pytest.warns(UserWarning, match="^1 detections have a NaN"):
        report = metric.report()
    assert (report.map, report.bad_detections) == (twin.map, 1)
    assert math.isfinite(report.confidence)
    assert np.isfinite(report.confidence_curves.f1).all()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert metric([pred([box], [score])], [target([BOX])])["map"] == 0


@pytest.mark.parametrize(
    ("side", "key", "value", "message"),
    [
        (0, "boxes", torch.zeros(1, 5), r"preds\[1\]\['boxes'\].*\(1, 4\).*\(1, 5\)"),
        (0, "scores", torch.zeros(2), r"preds\[1\]\['scores'\].*\(1,\).*\(2,\)"),
        (0, "scores", ..., r"preds\[1\] to have 'scores'"),
        (0, "labels", torch.zeros(2, 2), r"preds\[1\]\['labels'\].*\(n,\)"),
        (0, "labels", torch.tensor([0.5]), r"preds\[1\]\['labels'\].*whole"),
        (0, "labels", torch.tensor([math.nan]), r"preds\[1\]\['labels'\].*whole"),
        (1, "labels", ["cat"], r"target\[1\]\['labels'\].*numbers"),
        (1, "boxes", None, r"target\[1\]\['boxes'\].*numbers"),
        (1, "boxes", torch.zeros(0, 4), r"target\[1\]\['boxes'\]"),
        (1, "iscrowd", torch.zeros(3), r"target\[1\]\['iscrowd'\].*SanitizeBoundingBoxes"),
        (1, "area", torch.zeros(0), r"target\[1\]\['area'\]"),
    ],
)
@pytest.mark.parametrize("method", ["update", "forward"])
def test_a_wrong_field_is_named_and_changes_nothing(side, key, value, message, method):
    metric = fed(*random_images(0))
    before = metric.clone()
    sides = [pred([BOX], [0.5]) for _ in range(2)], [target([BOX]) for _ in range(2)]
    sides[side][1][key] = value
    if value is ...:
        del sides[side][1][key]
    with pytest.raises(ValueError, match=message):
        getattr(metric, method)(*sides)
    assert metric.report().to_dict() == before.report().to_dict()
    assert metric.update_count == before.update_count


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((pred([BOX], [0.5]), target([BOX])), "list with one dict per image"),
        (([torch.zeros(1, 6)], [target([BOX])]), r"preds\[0\] to be a dict"),
        (([], [target([BOX])]), "0 and 1"),
        (([pred([], [])], [target([])], [1, 2]), "one per image"),
        (([pred([], [])], [target([])], [0.5]), "integers or strings"),
        (([pred([], [])], [target([])], [2**70]), "64 bits"),
    ],
)
def test_wrong_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        MeanAP().update(*arguments)


@pytest.mark.parametrize("box", [[20, 20, 10, 10], [0, 0, math.nan, 5], [0, 0, 5, math.inf]])
def test_a_broken_target_raises(box):
    metric = fed([pred([], [])] * 2, [target([BOX]), target([box])])
    with pytest.raises(ValueError, match=r"image 1.*box_format"):
        metric.compute()


@pytest.mark.parametrize("protocol", ["coco", "yolov5", "voc07", "voc12"])
@pytest.mark.parametrize("iou_type", ["bbox", "segm"])
def test_nothing_to_score(protocol, iou_type, device):
    options = {"protocol": protocol, "iou_type": iou_type, "device": device}
    options |= {"confusion_matrix": True, "extended_summary": True, "class_metrics": True}
    nothing, found, truth = add_masks([pred([], []), pred([BOX], [0.9]), target([BOX])])
    for images in [([], []), ([nothing], [nothing]), ([found], [nothing])]:
        metric = fed(*images, **options)
        assert metric.compute()["fitness"] == -1
        assert metric.report().to_dict()["scores"]["fitness"] is None
        assert "all" in str(metric.report())
    metric = fed([nothing], [truth], **options)
    assert metric.compute()["fitness"] == metric.report().f1 == metric.report().at(0.5).recall == 0


def test_repeated_ids_count_once_and_order_ties():
    preds, targets = random_images(8, images=12)
    expected, metric = (
        everything(preds, targets),
        MeanAP(confusion_matrix=True, error_analysis=True),
    )
    for ids, form in [
        ([7, 3, 11, 3], list),
        ([0, 1, 2, 7], np.array),
        (range(11, 3, -1), torch.tensor),
    ]:
        metric.update([preds[i] for i in ids], [targets[i] for i in ids], sample_ids=form(ids))
    assert metric.report().to_dict() == expected
    assert everything(preds[::-1], targets[::-1])["scores"] != expected["scores"]


def padded(images, fill):
    def pad(key, column):
        value = {"labels": -1, "masks": 0}.get(key, fill)
        rows = torch.full((2, *column.shape[1:]), value).to(column.dtype)
        return torch.cat([rows, column, rows])

    return [{key: pad(key, column) for key, column in image.items()} for image in images]


@pytest.mark.parametrize("fill", [0.0, -1.0, math.nan])
@pytest.mark.parametrize(
    "options",
    [{}, {"protocol": "voc12"}, {"box_format": "xywh"}, {"iou_type": ("segm", "bbox")}],
    ids=str,
)
def test_padding_rows_are_no_objects(options, fill, device):
    images = [add_masks(side) for side in random_images(2)]
    options = options | {"device": device, "confusion_matrix": True}
    expected = fed(*images, **options).report().to_dict()
    assert fed(*(padded(side, fill) for side in images), **options).report().to_dict() == expected


def test_a_negative_label_with_a_real_box_is_an_object():
    report = mean_ap([pred([BOX], [0.9], [-1])], [target([BOX, [0, 0, 0, 0]], [-1, -1])])
    assert (report.classes.tolist(), report.instances.tolist(), report.map) == ([-1], [1], 1)


CONTAINERS = {
    "tuple": tuple,
    "generator": iter,
    "deque": collections.deque,
    "object array": lambda images: np.array(images, dtype=object),
    "other mappings": lambda images: [collections.UserDict(image) for image in images],
    "dict of lists": lambda images: {key: [image[key] for image in images] for key in images[0]},
    "columns": lambda images: convert(images, lambda x: x[:, None]),
    "leading axis": lambda images: convert(images, lambda x: x[None]),
    "squeezed": lambda images: convert(images, torch.Tensor.squeeze),
    "lists of tensors": lambda images: convert(images, list),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_containers_and_shapes_with_one_reading(container):
    images = [add_masks(side) for side in random_images(1, images=20)]
    expected = mean_ap(*images, iou_type=("segm", "bbox")).to_dict()
    assert (
        mean_ap(*map(CONTAINERS[container], images), iou_type=("segm", "bbox")).to_dict()
        == expected
    )


@pytest.mark.parametrize(
    ("given", "tidy"),
    [
        ({"iou_thresholds": 0.5}, {"iou_thresholds": [0.5]}),
        ({"iou_thresholds": torch.tensor([0.55, 0.7])}, {"iou_thresholds": [0.55, 0.7]}),
        ({"iou_thresholds": {0.75, 0.5}}, {"iou_thresholds": [0.5, 0.75]}),
        ({"max_detection_thresholds": np.array(3)}, {"max_detection_thresholds": [3]}),
        ({"iou_type": {"segm"}}, {"iou_type": "segm"}),
        ({"box_format": tv_tensors.BoundingBoxFormat.XYWH}, {"box_format": "xywh"}),
        (
            {"protocol": "VOC12", "confusion_matrix": np.True_},
            {"protocol": "voc12", "confusion_matrix": True},
        ),
    ],
)
def test_options_with_one_reading(given, tidy):
    assert MeanAP(**given).settings == MeanAP(**tidy).settings


@pytest.mark.parametrize(
    ("of_preds", "of_targets"), [("yxyx", "xyxy"), ("xyxy", "cxcywh"), ("xywh", "yxyx")]
)
def test_each_side_may_have_its_own_format(of_preds, of_targets):
    def written(images, box_format):
        if box_format == "yxyx":
            return convert(images, lambda x: x[:, [1, 0, 3, 2]], ["boxes"])
        return convert(images, lambda x: box_convert(x, "xyxy", box_format), ["boxes"])

    preds, targets = random_images(2)
    images = written(preds, of_preds), written(targets, of_targets)
    assert everything(*images, box_format=of_preds, target_box_format=of_targets) == everything(
        preds, targets
    )


def test_file_names_as_ids():
    preds, targets = random_images(8, images=12)
    metric, other, names = MeanAP(), MeanAP(), [f"{i:02d}.jpg" for i in range(12)]
    metric.update(preds[5:], targets[5:], sample_ids=np.array(names[5:]))
    other.update(preds[:7], targets[:7], sample_ids=map(Path, names[:7]))
    metric.merge_state(other)
    report, expected = metric.report(), mean_ap(preds, targets)
    assert (report.images, report.scores) == (12, expected.scores)
    assert report.worst_images[0].sample_id == names[expected.worst_images[0].sample_id]
