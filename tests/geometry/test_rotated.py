import json
import math
from pathlib import Path

import numpy as np
import pytest
import shapely
import torch
from torchvision import tv_tensors
from torchvision.ops import box_convert

from lightning_detmap import MeanAP, from_yolo, mean_ap
from lightning_detmap.geometry.base import ShapePairs
from lightning_detmap.inputs.reader import read_side
from tests.ops.test_cost import Tab
from tests.rules.test_recorded import assert_matches
from tests.scenes import assert_close, convert, fed, random_images, recorded
from tests.training import Replay, loader, make_trainer, ours

FOLDER = Path(__file__).parent / "rotated"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
needs_rotated_tensors = pytest.mark.skipif(
    "CXCYWHR" not in tv_tensors.BoundingBoxFormat.__members__, reason="needs a newer torchvision"
)


def scenes(column):
    return [[image | {"boxes": image[column]} for image in side] for side in recorded(FOLDER)]


def image(boxes):
    boxes = torch.as_tensor(np.array(boxes), dtype=torch.float64)
    return {"boxes": boxes, "labels": [0] * len(boxes), "scores": torch.ones(len(boxes))}


def similarities(ours, theirs, box_format, device="cpu", **options):
    """Of each pair of rows, before `ious` would round them to float32."""
    settings = MeanAP(box_format=box_format, **options).settings
    geometry, rows = settings.geometries["bbox"], torch.arange(len(ours), device=device)
    sides = [[one | {"boxes": one["boxes"].to(device)}] for one in (image(ours), image(theirs))]
    shapes = [geometry.shapes(read_side(one, "target", settings), "target") for one in sides]
    assert all(one.valid.all() for one in shapes)
    return geometry.similarity(ShapePairs(*shapes, rows, rows, None), settings.protocol).cpu()


@pytest.mark.parametrize(
    ("name", "protocol", "box_format"),
    [
        ("dota", "dota", "xyxyxyxy"),
        ("dota-all-points", "dota-all-points", "xyxyxyxy"),
        ("dota-rectangles", "dota", "cxcywhr"),
        ("coco", "coco", "cxcywhr"),
        ("ultralytics", "ultralytics", "cxcywhr"),
    ],
)
def test_recorded_values(name, protocol, box_format, device):
    images = scenes("corners" if box_format == "xyxyxyxy" else box_format)
    options = {"iou_thresholds": [0.5]} if "dota" in name else {}
    report = fed(
        *images, device=device, protocol=protocol, box_format=box_format, **options
    ).report()
    assert_matches(report, EXPECTED[name], 1e-9)


@pytest.mark.parametrize(
    ("name", "column", "options", "tolerance"),
    [
        ("corners", "corners", {"box_format": "xyxyxyxy"}, 1e-9),
        ("rectangles", "cxcywhr", {"box_format": "cxcywhr"}, 1e-9),
        ("probiou", "cxcywhr", {"box_format": "cxcywhr", "protocol": "ultralytics"}, 1e-5),
    ],
)
def test_recorded_pairs(name, column, options, tolerance):
    columns, pairs = np.load(FOLDER / "boxes.npz"), EXPECTED["pairs"]
    sides = [
        columns[f"{side}_{column}"][[one[side] for one in pairs]] for side in ("pred", "target")
    ]
    assert_close(similarities(*sides, **options), [one[name] for one in pairs], tolerance)


@pytest.mark.parametrize("seed", range(3))
def test_any_simple_quadrilaterals_agree_with_shapely(seed, device):
    """On a coarse grid many share corners and edges, and many are concave."""
    rng = np.random.default_rng(seed)
    corners = rng.integers(0, 5, (3000, 4, 2)) * [1, 1, 0.1][seed] + [0, 1e5, 1e3][seed]
    polygons = shapely.polygons(corners)
    valid = shapely.is_valid(polygons) & (shapely.area(polygons) > 1e-6)
    corners, polygons = corners[valid].reshape(-1, 8), polygons[valid]
    others = np.roll(polygons, 1)
    shared = shapely.area(shapely.intersection(polygons, others))
    expected = shared / (shapely.area(polygons) + shapely.area(others) - shared)
    assert_close(similarities(corners, np.roll(corners, 1, 0), "xyxyxyxy", device), expected, 1e-9)
    backwards = np.roll(corners.reshape(-1, 4, 2)[:, ::-1], seed, 1).reshape(-1, 8)
    assert_close(similarities(corners, backwards, "xyxyxyxy", device), 1, 1e-9)


def test_every_spelling_of_a_rectangle_coincides(device):
    degrees = np.r_[np.arange(-720, 720, 15), np.random.default_rng(0).uniform(-400, 400, 100)]
    boxes = [[100, 50, 30, 10, one] for one in degrees]
    for other in (
        [[100, 50, 30, 10, one + 180] for one in degrees],
        [[100, 50, 10, 30, one + 90] for one in degrees],
    ):
        assert_close(similarities(boxes, other, "cxcywhr", device), 1)


@pytest.mark.parametrize(
    ("box_format", "corners"),
    [
        ("cxcywhr", [78, 54, 110, 30, 122, 46, 90, 70]),
        ("xywhr", [100, 50, 132, 26, 144, 42, 112, 66]),
    ],
)
def test_torchvisions_conventions(box_format, corners):
    box = [100, 50, 40, 20, math.degrees(math.atan2(3, 4))]
    options = {"box_format": box_format, "target_box_format": "xyxyxyxy", "iou_thresholds": [1]}
    assert mean_ap([image([box])], [image([corners])], **options).map == 1


@pytest.mark.parametrize("protocol", ["coco", "dota"])
def test_upright_boxes_score_as_they_do_unrotated(protocol, device):
    def filled(one):
        return {
            key: column[(one["boxes"][:, 2:] > one["boxes"][:, :2]).all(1)]
            for key, column in one.items()
        }

    def turned(boxes):
        return torch.cat(
            [box_convert(boxes, "xyxy", "cxcywh")[:, [0, 1, 3, 2]], boxes[:, :1] * 0 + 90], 1
        )

    preds, targets = ([*map(filled, side)] for side in random_images(0, most=30))
    options = {"protocol": protocol, "confusion_matrix": True, "error_analysis": True}
    formats = {"box_format": "cxcywhr", "target_box_format": "xyxy"}
    rotated = fed(convert(preds, turned, ["boxes"]), targets, device=device, **formats, **options)
    assert (
        rotated.report().to_dict()
        == fed(preds, targets, device=device, **options).report().to_dict()
    )


@needs_rotated_tensors
@pytest.mark.parametrize("box_format", ["xyxy", "xywhr"])
def test_rotated_tensors_are_read_by_their_own_format(box_format):
    def stating(images, name):
        options = {"format": name, "canvas_size": (999, 999)}
        return convert(images, lambda boxes: tv_tensors.BoundingBoxes(boxes, **options), ["boxes"])

    preds, targets = scenes("cxcywhr")[0], scenes("corners")[1]
    expected = mean_ap(preds, targets, box_format="cxcywhr", target_box_format="xyxyxyxy")
    metric = fed(stating(preds, "CXCYWHR"), stating(targets, "XYXYXYXY"), box_format=box_format)
    assert metric.report().scores == expected.scores
    metric.reset()
    assert metric.settings == MeanAP(box_format=box_format).settings


@needs_rotated_tensors
def test_the_callback_names_the_fault_of_a_rotated_tensor(tmp_path):
    flat = tv_tensors.BoundingBoxes([[5.0, 5, 0, 4, 30]], format="CXCYWHR", canvas_size=(9, 9))
    image = {"boxes": flat, "labels": torch.tensor([0]), "scores": torch.ones(1)}
    with pytest.raises(ValueError, match="rotated 'boxes' have no area"):
        make_trainer(tmp_path, ours()).validate(Replay(), loader([image], [image]))


@pytest.mark.parametrize(
    ("box_format", "good", "bad"),
    [
        ("xyxyxyxy", [0, 0, 9, 0, 9, 9, 0, 9], [0, 0, 9, 0, 0, 9, 8, 9]),
        ("xyxyxyxy", [0, 0, 9, 0, 9, 9, 0, 9], [0, 0, 3, 3, 6, 6, 9, 9]),
        ("cxcywhr", [5, 5, 9, 9, 30], [5, 5, 9, 0, 30]),
        ("cxcywhr", [5, 5, 9, 9, 30], [5, 5, -9, -9, 30]),
        ("cxcywhr", [5, 5, 9, 9, 30], [5, 5, 9, 9, math.nan]),
    ],
)
def test_a_box_without_area_or_with_crossed_sides(box_format, good, bad):
    with pytest.warns(UserWarning, match="1 detections"):
        assert mean_ap([image([bad, good])], [image([good])], box_format=box_format).map == 0.5
    with pytest.raises(ValueError, match="no area, have crossed sides"):
        mean_ap([image([good])], [image([bad])], box_format=box_format)


def test_five_columns_ask_for_a_format():
    with pytest.raises(ValueError, match="box_format='cxcywhr'"):
        mean_ap([image([[5, 5, 9, 9, 30]])], [image([[5, 5, 9, 9, 30]])])


@pytest.mark.parametrize("columns", [[0, 1, 2, 3, 4, 5, 6], [0, 1, 2, 3, 6, 4, 5]])
def test_from_yolo(columns):
    radians = math.atan2(3, 4)
    found = torch.tensor([[100, 50, 40, 20, 0.9, 2, radians]])[:, columns]
    preds, targets = from_yolo(
        [found], torch.tensor([[0, 2, 0.5, 0.5, 0.2, 0.2, radians]]), (100, 200)
    )
    corners = [image([[110, 70, 122, 54, 90, 30, 78, 46]]) | {"labels": [2]}]
    assert mean_ap(preds, corners, box_format="cxcywhr", target_box_format="xyxyxyxy").map == 1
    assert mean_ap(preds, targets, box_format="cxcywhr").map == 1


@pytest.mark.parametrize("protocol", ["dota", "ultralytics"])
def test_a_packed_image_needs_no_huge_tensor(protocol):
    centres = torch.cartesian_prod(torch.arange(100.0) * 12, torch.arange(50.0) * 32)
    packed = [image(torch.cat([centres, torch.tensor([10, 30, 15]).expand(5000, 3)], 1))]
    with Tab() as tab:
        report = mean_ap(
            packed, packed, box_format="cxcywhr", protocol=protocol, error_analysis=True
        )
        assert report.recall == 1
    assert tab.largest < 1_000_000
