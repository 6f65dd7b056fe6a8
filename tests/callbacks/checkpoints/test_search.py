"""After a resume, only scores that can be compared are."""

import warnings

import pytest
import torch
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_detmap import MeanAPMonitor
from tests.scenes import pred, target
from tests.training import BOXES, Peaked, fit, make_trainer, ours, train_loader, weight_in


class EasyStart(Peaked):
    """Perfect on the first three of six batches. On the others it is best at a weight of 4."""

    def validation_step(self, batch, batch_idx):
        if self.current_epoch == 2 and batch_idx == 3 and not self.trainer.ckpt_path:
            self.trainer.save_checkpoint(f"{self.trainer.default_root_dir}/during.ckpt")
        preds, targets = super().validation_step(batch, batch_idx)
        if batch_idx < 3:
            return [pred(BOXES, [0.9] * 10)], targets
        return [{key: value[1:] for key, value in preds[0].items()}], targets


def test_an_incomplete_pass_is_never_ranked(tmp_path):
    def run(*callbacks, **options):
        trainer = make_trainer(tmp_path, *callbacks, max_epochs=4)
        trainer.fit(EasyStart(), train_loader(), train_loader(6), **options)

    first, second = ours(dirpath=tmp_path / "a"), ours(dirpath=tmp_path / "a")
    theirs = ModelCheckpoint(tmp_path / "b", monitor="val/fitness", mode="max")
    run(first)
    stopper = EarlyStopping("val/fitness", mode="max")
    with pytest.warns(UserWarning, match="neither logged nor ranked"):
        run(second, theirs, stopper, ckpt_path=tmp_path / "during.ckpt")
    assert second.best_model_path == first.best_model_path
    assert weight_in(second.best_model_path) == 4
    assert theirs.best_model_score < second.best_model_score < 1


class OnData(Peaked):
    """Each sample gives the number of targets, of which it finds ten at most."""

    def __init__(self, augment=None):
        super().__init__()
        self.augment = augment

    def validation_step(self, batch, batch_idx):
        [found], _ = super().validation_step(batch, batch_idx)
        truth = target([[20 * i, 0, 20 * i + 10, 10] for i in range(batch.item())])
        if self.augment == "shift":
            shift = torch.randint(1000, ())
            found["boxes"], truth["boxes"] = found["boxes"] + shift, truth["boxes"] + shift
        if self.augment == "crop":
            truth = {key: value[: 20 - self.current_epoch] for key, value in truth.items()}
        return [found], [truth]


def resumed(folder, before, after, augment=None, epochs=3, make=ours):
    callbacks, last = (make(), make()), ModelCheckpoint(folder / "theirs")
    make_trainer(folder, callbacks[0], last, max_epochs=epochs).fit(
        OnData(augment), train_loader(), DataLoader(before)
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        make_trainer(folder, callbacks[1], max_epochs=5).fit(
            OnData(augment), train_loader(), DataLoader(after), ckpt_path=last.best_model_path
        )
    return *callbacks, sum("validation data has changed" in str(w.message) for w in caught)


@pytest.mark.parametrize("harder", [[20, 20], [10, 10, 20]])
def test_other_data_starts_the_search_afresh(harder, tmp_path):
    options = {"make": lambda: ours(dirpath=tmp_path, filename="best")}
    first, second, warned = resumed(tmp_path, [10, 10], harder, **options)
    assert (weight_in(first.best_model_path), weight_in(second.best_model_path)) == (4, 8)
    assert warned == 1


def test_the_monitor_starts_afresh_too(tmp_path):
    _, second, warned = resumed(tmp_path, [10], [20], make=lambda: MeanAPMonitor(figures_every=0))
    assert (second.best_record["epoch"], warned) == (3, 1)


@pytest.mark.parametrize(("augment", "epochs"), [("shift", 1), ("shift", 3), ("crop", 3)])
def test_random_augmentation_is_no_change(augment, epochs, tmp_path):
    _, second, warned = resumed(tmp_path, [20, 20], [20, 20], augment, epochs)
    assert (weight_in(second.best_model_path), warned) == (4, 0)


def test_a_resume_after_the_change_keeps_the_new_best(tmp_path):
    _, second, _ = resumed(tmp_path, [10], [20])
    third = ours()
    make_trainer(tmp_path, third, max_epochs=6).fit(
        OnData(), train_loader(), DataLoader([20]), ckpt_path=second.last_model_path
    )
    assert third.best_model_path == second.best_model_path


def test_a_steady_number_of_images_still_tells_under_crops(tmp_path):
    assert resumed(tmp_path, [20, 20], [20, 20, 20], "crop")[2] == 1


def test_a_resume_from_the_end_of_a_validation_is_complete(tmp_path, recwarn):
    first, second = ours(), ours()
    fit(tmp_path, first, batches=4, val_check_interval=1, max_steps=2)
    fit(tmp_path, second, batches=4, val_check_interval=1, ckpt_path=first.best_model_path)
    assert weight_in(second.best_model_path) == 4
    assert not [w for w in recwarn if "/lightning_detmap/" in w.filename]


def test_a_second_fit_with_other_data_starts_afresh(tmp_path):
    callback, model = ours(), OnData()
    trainer = make_trainer(tmp_path, callback, max_epochs=2)
    trainer.fit(model, train_loader(), DataLoader([10]))
    trainer.fit_loop.max_epochs = 4
    with pytest.warns(UserWarning, match="validation data has changed"):
        trainer.fit(model, train_loader(), DataLoader([20]))
    assert weight_in(callback.best_model_path) == 6
