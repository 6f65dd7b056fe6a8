"""Files that releases wrote. Never regenerate them: add new ones beside them."""

import json
from dataclasses import fields
from itertools import chain
from pathlib import Path

import pytest
import torch

from lightning_detmap import MeanAP, MeanAPCallback, compare, mean_ap, read_record
from lightning_detmap.state import schema
from lightning_detmap.state.migrations import MIGRATIONS
from lightning_detmap.state.records import MatchRecords
from tests.scenes import add_masks, fed, random_images
from tests.training import Peaked, Replay, fit, loader, make_trainer, ours, train_loader, weight_in

STORED = Path(__file__).parents[1] / "stored"
OPTIONS = {"iou_type": ("bbox", "segm"), "confusion_matrix": True, "extended_summary": True}


def test_metric_state_version_1():
    metric = MeanAP(**OPTIONS)
    metric.load_state_dict(torch.load(STORED / "state-1.pt", weights_only=True))
    fresh = fed(*map(add_masks, random_images(0, images=4)), **OPTIONS)
    torch.testing.assert_close(metric.compute(), fresh.compute(), rtol=0, atol=0)
    stored, expected = metric.report(), fresh.report()
    unlike = {"confusion_matrix": None}
    assert stored.to_dict() | unlike == expected.to_dict() | unlike
    assert stored.confusion_matrix.confidence == 0.25  # as that version cut it
    assert (stored.confusion_matrix.dense() == expected.confusion_at(0.251).dense()).all()


def test_metric_state_and_exported_report_version_2():
    metric = MeanAP(**OPTIONS, error_analysis=True)
    metric.load_state_dict(torch.load(STORED / "state-2.pt", weights_only=True))
    exported, now = json.loads((STORED / "report-2.json").read_text()), metric.report().to_dict()
    assert [*flattened(now)] == pytest.approx([*flattened(exported)], abs=1e-12)
    assert now["subsets"]["day"]["images"] == 3
    assert {one["sample_id"] for one in now["missing_labels"]} <= {f"{x}.jpg" for x in "abcd"}


def flattened(data):
    if not isinstance(data, dict | list):
        yield data
        return
    for part in chain(*data.items()) if isinstance(data, dict) else data:
        yield from flattened(part)


def test_checkpoint_version_2(tmp_path):
    path, callback, images = STORED / "checkpoint-2.ckpt", ours(), random_images(0)
    result = compare(path, mean_ap(*images))
    assert (result.difference, result.error) == pytest.approx((0, 0), abs=1e-12)
    trainer = make_trainer(tmp_path, callback, max_epochs=2)
    trainer.fit(Replay(), train_loader(), loader(*images), ckpt_path=path)
    assert callback.best_record == read_record(path)


def test_a_newer_metric_state_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(schema, "STATE_VERSION", 99)
        state = MeanAP().metric_state
    with pytest.raises(ValueError, match="upgrade"):
        MeanAP().load_state_dict(state)


def test_checkpoint_version_1(tmp_path):
    path, callback = STORED / "checkpoint-1.ckpt", MeanAPCallback(figures_every=0)
    assert read_record(path)["reports"]["bbox"]["classes"][0]["ap"] == [1] * 10
    fit(tmp_path, callback, ckpt_path=path)
    assert Path(callback.best_model_path) == path.resolve()
    assert callback.best_record == read_record(path)


def test_a_version_1_run_notices_other_data(tmp_path):
    callback, model = MeanAPCallback(figures_every=0), Peaked()
    trainer = make_trainer(tmp_path, callback)
    with pytest.warns(UserWarning, match="validation data has changed"):
        trainer.fit(model, train_loader(), train_loader(2), ckpt_path=STORED / "checkpoint-1.ckpt")
    assert weight_in(callback.best_model_path) == 6


def test_the_schema_lists_every_column():
    assert [*schema.SCHEMA, "texts"] == [field.name for field in fields(MatchRecords)]
    for table in schema.SCHEMA.values():
        assert ("counts", *table.columns) == tuple(field.name for field in fields(table.kind))
    assert list(MIGRATIONS) == list(range(1, schema.STATE_VERSION))
