import math
from pathlib import Path

import pytest
import torch

from lightning_detmap import MeanAP, compare, mean_ap, read_record
from tests.scenes import add_masks, random_images
from tests.training import Replay, fit, loader, make_trainer, ours, train_loader

PREDS, TARGETS = random_images(0, images=30, flags=False)
PERFECT = [one | {"scores": torch.ones(len(one["labels"]))} for one in TARGETS]


def test_the_verdict():
    weak, strong = (mean_ap(one, TARGETS, class_names={3: "cat"}) for one in (PREDS, PERFECT))
    result = compare(weak, strong)
    assert result.difference == strong.fitness - weak.fitness
    assert result.interval[1] - result.difference == pytest.approx(1.96 * result.error, rel=1e-4)
    assert result.per_class["cat"] == pytest.approx(strong.ap[1].mean() - weak.ap[1].mean())
    assert str(result).startswith("B is better than A by more than noise")
    assert str(compare(strong, weak)).startswith("B is worse")
    assert str(compare(weak, mean_ap([PERFECT[0], *PREDS[1:]], TARGETS))).startswith("B is within")
    assert compare(weak, weak).error == 0


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: mean_ap(PREDS[1:], TARGETS[1:]), "different images"),
        (lambda: mean_ap(PREDS[::-1], TARGETS[::-1]), "different images"),
        (lambda: mean_ap(PREDS, TARGETS, sample_ids=range(1, 31)), "different images"),
        (lambda: mean_ap(PREDS, TARGETS, protocol="voc12"), "different rules: protocol"),
        (lambda: mean_ap(PREDS, TARGETS, fitness_weights={"map": 1}), "fitness_weights"),
        (lambda: 0.5, "Expected a Report"),
    ],
)
def test_what_cannot_be_compared_is_refused(other, message):
    with pytest.raises(ValueError, match=message):
        compare(mean_ap(PREDS, TARGETS), other())


class Worsens(Replay):
    def validation_step(self, batch, batch_idx):
        perfect = [one | {"scores": torch.ones(len(one["labels"]))} for one in batch[1]]
        return batch[0] if self.current_epoch else perfect, batch[1]


def test_checkpoints_hold_what_it_needs(tmp_path, capsys):
    callback = ours()
    trainer = make_trainer(tmp_path, callback, max_epochs=2)
    trainer.fit(Worsens(), train_loader(), loader(PREDS, TARGETS))
    expected = compare(mean_ap(PREDS, TARGETS), callback.best_report)
    assert compare(callback.last_model_path, Path(callback.best_model_path)) == expected
    assert expected.verdict("the last", "The best epoch (0)") in capsys.readouterr().out
    assert trainer.callback_metrics["val/fitness_error"] == pytest.approx(
        callback.report.fitness_error
    )


def test_the_error_of_two_iou_types_is_that_of_their_mean(tmp_path, capsys):
    callback = ours(metric=MeanAP(iou_type=("bbox", "segm")))
    data = loader(*map(add_masks, random_images(0, images=12)))
    make_trainer(tmp_path, callback, max_epochs=1).fit(Replay(), train_loader(), data)
    boxes, masks = callback.reports[0].values()
    mean = (boxes.influence + masks.influence) / 2
    error = read_record(callback.best_model_path)["scores"]["fitness_error"]
    assert error == pytest.approx(mean.std() * 12**0.5)
    assert f"fitness {masks.fitness:.3f} ± {masks.fitness_error:.3f}" in capsys.readouterr().out


def test_a_version_1_record_has_no_error_bar(tmp_path):
    callback = ours()
    fit(tmp_path, callback)
    result = compare(Path(__file__).parent / "stored/checkpoint-1.ckpt", callback.last_model_path)
    assert result.difference == pytest.approx(-0.396, abs=0.001)
    assert math.isnan(result.error)
    assert "no error bar, since a record of format version 1" in str(result)
