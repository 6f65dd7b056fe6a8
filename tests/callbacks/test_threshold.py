"""A test's precision, recall and F1 are those of the threshold that would be deployed."""

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_detmap import MeanAP
from tests.scenes import pred, target
from tests.training import BOXES, Peaked, fit, make_trainer, ours


class Shifted(Peaked):
    """In validation it scores 0.9 at its best weight, and else 0.7. A test sample is its score."""

    def validation_step(self, batch, batch_idx):
        [found], targets = super().validation_step(batch, batch_idx)
        return [found | {"scores": found["scores"] - 0.2 * (self.weight != 4)}], targets

    def test_step(self, batch, batch_idx):
        return [pred(BOXES, [batch.item()] * 10)], [target(BOXES)]


def f1_of(trainer, model, score, **options):
    [scores] = trainer.test(model, DataLoader([score]), verbose=False, **options)
    assert scores["test/f1"] == scores["test/recall"]
    return scores["test/f1"]


@pytest.mark.parametrize("protocol", ["coco", "voc12", "ultralytics"])
def test_it_is_that_of_the_weights_under_test(protocol, tmp_path, capsys):
    callback, model = ours(metric=MeanAP(protocol=protocol)), Shifted()
    trainer = fit(tmp_path, callback, model=model)
    if protocol != "ultralytics":  # whose smoothed peak is far below the scores
        assert (f1_of(trainer, model, 0.8), f1_of(trainer, model, 0.6)) == (1, 0)
        assert f1_of(trainer, model, 0.8, ckpt_path="best") == 0
    assert f1_of(trainer, model, 0.95, ckpt_path="best") == 1
    assert callback.report.confidence == callback.best_record["reports"]["bbox"]["confidence"]
    assert "(chosen on the validation data)" in capsys.readouterr().out


def test_it_comes_with_the_file_or_with_the_weights(tmp_path):
    callback, model = ours(), Shifted()
    trainer = fit(tmp_path, callback, model=Shifted())
    fresh = make_trainer(tmp_path, ours(), precision="64-true")
    assert f1_of(fresh, Shifted(), 0.8, ckpt_path=callback.best_model_path) == 0
    model.load_state_dict(torch.load(callback.best_model_path)["state_dict"])
    assert f1_of(trainer, model, 0.8) == 0


def test_without_one_the_table_says_so(tmp_path, capsys):
    trainer, model = fit(tmp_path, ours(), model=Shifted()), Shifted()
    assert f1_of(trainer, model, 0.3) == 1
    assert "confidence 0.3 (chosen on this test data" in capsys.readouterr().out
