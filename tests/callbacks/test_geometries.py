"""Keypoints, rotated boxes and LVIS through the whole callback."""

import pytest
import torch

from lightning_detmap import MeanAP, MeanAPCallback, compare, mean_ap
from tests.geometry.test_rotated import scenes
from tests.processes import on_ranks
from tests.scenes import add_keypoints, add_label_lists, random_images
from tests.training import Replay, events, loader, make_trainer, train_loader


def case(name):
    preds, targets = random_images(0, images=9)
    if name == "rotated":
        return [side[:7] for side in scenes("corners")], {
            "protocol": "dota",
            "box_format": "xyxyxyxy",
        }
    if name == "keypoints":
        return [add_keypoints(preds), add_keypoints(targets)], {"iou_type": "keypoints"}
    return [preds, add_label_lists(targets)], {"protocol": "lvis", "class_frequency": {3: "r"}}


class Shows(Replay):
    def validation_step(self, batch, batch_idx):
        return {"preds": batch[0], "images": torch.zeros(len(batch[0]), 3, 256, 256)}


def fit_on_two_ranks(folder, name):
    images, options = case(name)
    callback = MeanAPCallback(MeanAP(**options))
    trainer = make_trainer(folder, callback, max_epochs=2, devices=2, strategy="ddp")
    trainer.fit(Shows(), train_loader(), loader(*images))
    return callback.report.to_dict(), callback.best_model_path, trainer.log_dir


@pytest.mark.parametrize("name", ["keypoints", "rotated", "lvis"])
def test_ranks_checkpoints_and_figures(name, tmp_path):
    images, options = case(name)
    expected = mean_ap(*images, confusion_matrix=True, error_analysis=True, **options)
    (data, best, folder), (other, *_) = on_ranks(2, tmp_path, fit_on_two_ranks, name)
    assert data == other == expected.to_dict()
    assert expected.fitness_error > 0 == compare(expected, best).difference
    assert len(events(folder).Tags()["images"]) == 7


def test_predictions_that_cannot_be_saved_are_refused_before_training():
    MeanAPCallback(MeanAP(iou_type=("bbox", "segm", "keypoints")), save_predictions=True)
    with pytest.raises(ValueError, match="can't hold rotated boxes"):
        MeanAPCallback(MeanAP(box_format="cxcywhr"), save_predictions=True)
