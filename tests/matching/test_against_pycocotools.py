import math

import numpy as np
import pytest
import torch

from lightning_detmap.matching import greedy, pairs
from lightning_detmap.state import buffer
from tests import oracles
from tests.scenes import assert_close, convert, fed, pred, random_images, target

pytestmark = pytest.mark.filterwarnings("ignore:Mean of empty slice")


def assert_equals_pycocotools(preds, targets, device="cpu", box_format="xyxy", **options):
    metric = fed(preds, targets, device=device, box_format=box_format, **options)
    caps = sorted(options.get("max_detection_thresholds", [1, 10, 100]))
    sizes, params = ["small", "medium", "large"], {}
    if "area_ranges" in options:
        sizes = list(options["area_ranges"])
        params["areaRng"] = [(0, 1e10), *options["area_ranges"].values()]
    if "iou_thresholds" in options:
        params["iouThrs"] = np.array(options["iou_thresholds"])
    precision, recall = oracles.pycocotools(preds, targets, box_format, maxDets=caps, **params)
    expected = {"map": precision[..., 0, -1]}
    if "iou_thresholds" not in options:
        expected |= {"map_50": precision[0, ..., 0, -1], "map_75": precision[5, ..., 0, -1]}
    for i, cap in enumerate(caps):
        expected[f"mar_{cap}"] = recall[..., 0, i]
    for i, size in enumerate(sizes, start=1):
        expected |= {f"map_{size}": precision[..., i, -1], f"mar_{size}": recall[..., i, -1]}
    report, result = metric.report(), metric.compute()
    assert_close(report.ap, precision[..., 0, -1].mean(1).T)
    assert_close(report.pr_curves, precision[..., 0, -1].transpose(2, 0, 1))
    for name, values in expected.items():
        assert_close(report[name], np.nanmean(values))
        assert_close(result[name], np.nan_to_num(np.nanmean(values), nan=-1), 1e-7)


@pytest.mark.parametrize("seed", range(20))
def test_random_scenes(seed, device):
    caps = [[1, 10, 100], [1, 2, 3], [2, 5, 300], [4]][seed % 4]
    assert_equals_pycocotools(*random_images(seed), device, max_detection_thresholds=caps)


@pytest.mark.parametrize("thresholds", [None, [0.1, 0.3], [0.9, 0, 1], np.linspace(0.05, 1, 39)])
@pytest.mark.parametrize("canvas", [2, 30])
def test_dense_scenes_in_small_slices(thresholds, canvas, device, monkeypatch):
    monkeypatch.setattr(pairs, "_PAIRS_AT_ONCE", 500)
    monkeypatch.setattr(greedy, "_FEW_PAIRS", 8)
    monkeypatch.setattr(buffer, "MATCH_AT_COST", 200)
    images = random_images(canvas, images=5, labels=[5], most=45, canvas=canvas)
    options = {} if thresholds is None else {"iou_thresholds": thresholds}
    assert_equals_pycocotools(*images, device, **options)


@pytest.mark.parametrize("count", [0, 2, 11])
def test_named_area_ranges(count, device):
    ranges = {f"size{i}": (512 * i, 1024 * (i + 1)) for i in range(count)}
    assert_equals_pycocotools(*random_images(count), device, area_ranges=ranges)


@pytest.mark.parametrize("flushes_denormals", [False, True])
def test_area_ranges_include_both_ends_also_at_zero_and_infinity(flushes_denormals, device):
    preds, targets = random_images(1, images=20)
    for image in targets[::2]:
        image["area"] = image["area"].where(image["area"] != 500, math.inf)
    ranges = {"none": (0, 0), "any": (0, math.inf), "endless": (math.inf, math.inf)}
    torch.set_flush_denormal(flushes_denormals)
    try:
        assert_equals_pycocotools(preds, targets, device, area_ranges=ranges)
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("box_format", ["xyxy", "xywh"])
@pytest.mark.parametrize("seed", range(4))
def test_decimal_coordinates_round_as_in_pycocotools(box_format, seed):
    def shrink(boxes):
        boxes = boxes.double()
        if box_format == "xywh":
            boxes[:, 2:] -= boxes[:, :2]
        return boxes / 10

    preds, targets = (convert(side, shrink, ["boxes"]) for side in random_images(seed, images=20))
    assert_equals_pycocotools(preds, targets, box_format=box_format)


def test_scores_that_differ_beyond_float32(device):
    preds, targets = random_images(0)
    noise = torch.Generator().manual_seed(0)
    preds = convert(
        preds,
        lambda x: x.double() - 0.5 + 1e-13 * torch.randn(len(x), generator=noise).double(),
        ["scores"],
    )
    assert_equals_pycocotools(preds, targets, device)


def test_a_chain_in_which_each_match_depends_on_the_last(device):
    boxes = [[4 * i, 0, 4 * i + 40, 40] for i in range(91)]
    shifted = [[x + 3, 0, right + 3, 40] for x, _, right, _ in boxes]
    preds = [pred(shifted, np.linspace(0.1, 0.9, 91).tolist())]
    assert_equals_pycocotools(preds, [target(boxes)], device)
