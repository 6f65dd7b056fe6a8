"""A geometry from outside the package works through the callback."""

import ast
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import lightning_detmap
from lightning_detmap import MeanAP, MeanAPCallback, geometry, read_record
from lightning_detmap.geometry.base import Geometry, Shapes
from lightning_detmap.inputs.fields import Field
from tests.scenes import pred, target
from tests.training import Replay, events, loader, make_trainer, train_loader


@dataclass
class Points(Shapes):
    position: torch.Tensor


class PointGeometry(Geometry):
    """Similarity falls from 1 to 0 over ten pixels. A target at x < 0 is ignored."""

    iou_type = "points"

    def fields(self):
        return [Field("points", (2,))]

    def shapes(self, objects, side):
        position = objects.columns["points"].double()
        points = Points(torch.ones_like(position[:, 0]), position.isfinite().all(1), position)
        points.ignored = lambda: position[:, 0] < 0
        return points

    def similarity(self, pairs, rules):
        offset = pairs.detections.position[pairs.detection] - pairs.targets.position[pairs.target]
        return (1 - offset.norm(dim=1) / 10).clamp(min=0).to(rules.dtype)

    def protocol_defaults(self):
        return {"caps": (5,), "area_ranges": ()}


@pytest.fixture
def images():
    """Both boxes are right. One point is 2.8 pixels off, and the other is on an ignored target."""
    geometry.register(PointGeometry)
    boxes = [[0, 0, 9, 9], [20, 0, 29, 9]]
    found = pred(boxes, [0.8, 0.9]) | {"points": torch.tensor([[7.8, 5], [-9, 5]])}
    yield [found] * 2, [target(boxes, points=[[5, 5], [-9, 5]])] * 2
    geometry.GEOMETRIES.remove(PointGeometry)


def test_through_the_callback(images, tmp_path, recwarn):
    class Shows(Replay):
        def validation_step(self, batch, batch_idx):
            return {"preds": batch[0], "images": torch.rand(len(batch[0]), 3, 30, 30)}

    callback = MeanAPCallback(MeanAP(iou_type="points"))
    trainer = make_trainer(tmp_path, callback, max_epochs=1)
    trainer.fit(Shows(), train_loader(), loader(*images))
    scores = read_record(callback.best_model_path)["scores"]
    assert (scores["map"], scores["map_50"], scores["map_75"], scores["mar_5"]) == (0.5, 1, 0, 0.5)
    assert "val/images" in events(trainer.log_dir).Tags()["images"]
    assert not [w for w in recwarn if "/lightning_detmap/" in w.filename]


def test_each_iou_type_has_its_own_targets_and_caps(images):
    metric, twin = MeanAP(iou_type=("bbox", "points")), MeanAP(iou_type=("bbox", "points"))
    twin.update(*images)
    metric.merge_state(twin)
    result, reports = metric.compute(), metric.reports()
    assert (result["bbox_mar_100"], result["points_mar_5"]) == (1, 0.5)
    assert [report.instances.sum() for report in reports.values()] == [4, 2]


def test_no_code_outside_the_folder_names_an_iou_type():
    package = Path(lightning_detmap.__file__).parent
    outside = set(package.rglob("*.py")) - set(package.glob("geometry/*.py"))
    names = {kind.iou_type for kind in geometry.GEOMETRIES} - {"keypoints"}  # also a field
    for file in outside:
        nodes = ast.walk(ast.parse(file.read_text()))
        assert not names & {node.value for node in nodes if isinstance(node, ast.Constant)}, file
