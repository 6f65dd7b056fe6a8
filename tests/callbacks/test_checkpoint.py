"""The best checkpoint is always the best. `Peaked` is at its best when its weight is 4."""

import argparse
import os
import shutil
import signal
from collections import defaultdict, deque
from pathlib import Path

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint, StochasticWeightAveraging
from pytorch_lightning.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

from lightning_detmap import MeanAP, MeanAPCallback, MeanAPMonitor, read_record
from tests.processes import CONTEXT
from tests.training import (
    Peaked,
    WeightAveraging,
    fit,
    make_trainer,
    ours,
    since_lightning_2_6,
    train_loader,
    weight_in,
)


def names(callback):
    return sorted(os.listdir(callback.dirpath))


@pytest.mark.parametrize(
    ("options", "weight"),
    [
        ({"val_check_interval": 1}, 5),
        ({"val_check_interval": 0.25}, 5),
        ({"val_check_interval": 5, "check_val_every_n_epoch": None}, 5),
        ({"check_val_every_n_epoch": 2}, 8),
        ({"accumulate_grad_batches": 2, "val_check_interval": 1}, 5),
        ({"plugins": [AsyncCheckpointIO()]}, 4),
    ],
)
def test_it_holds_the_weights_that_earned_the_score(options, weight, tmp_path):
    callback = ours()
    trainer = fit(tmp_path, callback, model=Peaked(5), batches=4, **options)
    assert weight_in(callback.best_model_path) == weight
    assert weight_in(callback.last_model_path) == trainer.lightning_module.weight
    assert len(names(callback)) == 2
    [scores] = trainer.validate(dataloaders=train_loader(1), ckpt_path="best", verbose=False)
    assert scores["val/fitness"] == callback.best_model_score


def test_a_better_score_between_optimizer_steps_is_saved(tmp_path):
    class Drifts(Peaked):  # as batch norm's statistics do
        def on_train_batch_end(self, *args):
            self.weight.data += 1

    callback = ours()
    options = {"accumulate_grad_batches": 4, "val_check_interval": 1, "max_epochs": 1}
    fit(tmp_path, callback, model=Drifts(2), batches=4, **options)
    assert weight_in(callback.best_model_path) == 2


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("order", [1, -1])
@since_lightning_2_6
def test_weight_averaging(order, weights_only, tmp_path):
    callback = ours(save_weights_only=weights_only)
    fit(tmp_path, *[callback, WeightAveraging()][::order], batches=1, max_epochs=6, model=Peaked(2))
    assert weight_in(callback.best_model_path) == 1.5
    assert read_record(callback.best_model_path)["epoch"] == 1
    assert ("optimizer_states" in torch.load(callback.best_model_path)) != weights_only


@pytest.mark.parametrize("order", [1, -1])
def test_beside_the_users_own_checkpoint(order, tmp_path):
    callback, theirs = ours(), ModelCheckpoint()
    trainer = fit(tmp_path, *[callback, theirs][::order])
    assert weight_in(theirs.best_model_path) == 8
    trainer.test(dataloaders=train_loader(1), ckpt_path="best", verbose=False)
    assert trainer.lightning_module.weight == 4


@pytest.mark.parametrize("options", [{"every_n_train_steps": 1}, {"save_on_train_epoch_end": True}])
def test_other_triggers_never_save_under_a_stale_score(options, tmp_path):
    callback = ours(save_top_k=-1, **options)
    fit(tmp_path, callback, batches=4, val_check_interval=3, max_epochs=2)
    assert sorted(map(weight_in, callback.best_k_models)) == [3, 7]


@pytest.mark.parametrize(("every", "weights"), [(0, []), (2, [4, 8])])
def test_every_n_epochs(every, weights, tmp_path):
    callback = ours(save_top_k=-1, every_n_epochs=every)
    fit(tmp_path, callback)
    assert sorted(map(weight_in, callback.best_k_models)) == weights
    assert (callback.best_record["epoch"], weight_in(callback.last_model_path)) == (1, 8)


def test_last_is_written_without_validation(tmp_path):
    callback = ours()
    fit(tmp_path, callback, limit_val_batches=0)
    assert names(callback) == ["last.ckpt"]
    assert weight_in(callback.last_model_path) == 8
    with pytest.raises(ValueError, match="no mAP record"):
        read_record(callback.last_model_path)


def test_model_checkpoint_options(tmp_path):
    callback = ours(
        dirpath=tmp_path / "x", filename="{val/map_50:.1f}", save_top_k=2, save_last=False
    )
    fit(tmp_path, callback, max_epochs=3, model=Peaked(6))
    assert names(callback) == ["0.8.ckpt", "1.0.ckpt"]


def test_another_monitor_keeps_lightnings_direction(tmp_path):
    class Loses(Peaked):
        def on_validation_epoch_end(self):
            self.log("val/loss", abs(self.weight - 6))

    callback = ours(monitor="val/loss")
    fit(tmp_path, callback, model=Loses())
    assert weight_in(callback.best_model_path) == 6


def test_a_trial_run_saves_nothing(tmp_path):
    fit(tmp_path, MeanAPCallback(), fast_dev_run=True)
    assert not list(tmp_path.rglob("*.*"))


@pytest.mark.parametrize("place", ["new version", "same folder", "moved folder"])
def test_a_resume_keeps_the_earlier_best(place, tmp_path):
    first = ours()
    fit(tmp_path / "a", first, max_epochs=3)
    last = first.last_model_path
    if place == "moved folder":
        last = shutil.move(first.dirpath, tmp_path / "moved") / "last.ckpt"
    second = ours(dirpath=first.dirpath if place == "same folder" else None)
    fit(tmp_path / "a", second, ckpt_path=last, max_epochs=5)
    assert weight_in(second.best_model_path) == 4
    assert second.best_record["epoch"] == 1
    assert Path(second.last_model_path).name == "last.ckpt"
    assert weight_in(second.last_model_path) == 10


def test_a_resume_without_the_best_file_starts_afresh(tmp_path):
    first, second = ours(), ours()
    fit(tmp_path, first, max_epochs=3)
    os.remove(first.best_model_path)
    fit(tmp_path, second, ckpt_path=first.last_model_path, max_epochs=5)
    assert weight_in(second.best_model_path) == 8


@pytest.mark.parametrize("filename", ["best", "best-{epoch}"])
def test_an_older_checkpoint_does_not_displace_a_later_best(filename, tmp_path):
    options = {"dirpath": tmp_path / "best", "filename": filename}
    first, second = ours(**options), ours(**options)
    trainer = fit(tmp_path, first, ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1))
    best, older = first.best_model_path, tmp_path / "epoch=0.ckpt"
    trainer.validate(dataloaders=train_loader(1), ckpt_path=older, verbose=False)
    assert first.best_model_path == best
    fit(tmp_path, second, ckpt_path=older, model=Peaked(5), max_epochs=3)
    assert second.best_model_path == best
    assert read_record(best)["scores"]["fitness"] == pytest.approx(1)


def test_another_runs_files_are_left_alone(tmp_path):
    other, first, second = (ours(dirpath=tmp_path) for _ in range(3))
    fit(tmp_path, other)
    fit(tmp_path, first, model=Peaked(9), max_epochs=1)
    fit(tmp_path, second, model=Peaked(9), ckpt_path=first.last_model_path)
    assert (weight_in(other.best_model_path), weight_in(second.best_model_path)) == (4, 8)


@pytest.mark.parametrize("change", [{"protocol": "voc12"}, {"fitness_weights": {"map": 0.1}}])
def test_a_changed_rule_starts_afresh(change, tmp_path):
    first, second = ours(dirpath=tmp_path), ours(dirpath=tmp_path, metric=MeanAP(**change))
    fit(tmp_path, first, max_epochs=3)
    with pytest.warns(UserWarning, match=f"rule has changed.*{next(iter(change))}"):
        fit(tmp_path, second, ckpt_path=first.last_model_path)
    assert (weight_in(first.best_model_path), weight_in(second.best_model_path)) == (4, 8)


class Fails(TorchCheckpointIO):
    """When it comes to save the second best."""

    def __init__(self, how):
        self.how = how

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        if checkpoint["global_step"] < 4:
            super().save_checkpoint(checkpoint, path)
        elif self.how != "silently":
            Path(path).write_bytes(b"half a file")
            if self.how == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError("No space left")


@pytest.mark.parametrize("filename", ["best", "best-{epoch}"])
@pytest.mark.parametrize("how", ["loudly", "silently"])
def test_a_failed_save_keeps_the_previous_best(how, filename, tmp_path):
    callback = ours(filename=filename)
    with pytest.raises(OSError, match=r"No space|Could not write"):
        fit(tmp_path, callback, plugins=[Fails(how)])
    assert weight_in(callback.best_model_path) == 2
    assert callback.best_record["epoch"] == 0


def fit_until_killed(folder):
    fit(folder, ours(dirpath=folder, filename="best"), plugins=[Fails("killed")])


def test_a_kill_during_a_save_keeps_the_previous_best(tmp_path):
    process = CONTEXT.Process(target=fit_until_killed, args=[tmp_path])
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert weight_in(tmp_path / "best.ckpt") == 2
    fit(tmp_path, ours(dirpath=tmp_path, filename="best"), ckpt_path=tmp_path / "last.ckpt")
    assert weight_in(tmp_path / "best.ckpt") == 4
    assert not list(tmp_path.glob("*.partial"))


def test_the_record(tmp_path):
    class Odd(Peaked):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["mine"] = argparse.Namespace(
                folder=tmp_path, seen=deque([1]), n=defaultdict(int, a=1)
            )

    callback = ours(class_names=["cat"])
    fit(tmp_path, callback, model=Odd())
    record = read_record(callback.best_model_path)
    assert (record["version"], record["protocol"], record["epoch"]) == (2, "coco", 1)
    assert record["fitness_weights"] == {"map_50": 0.1, "map": 0.9}
    assert record["scores"]["map"] == 1
    report = record["reports"]["bbox"]
    [cat] = report["classes"]
    assert (cat["name"], cat["ap"]) == ("cat", [1] * 10)
    assert report["confidence"] == cat["best_confidence"] == pytest.approx(0.9)


def test_the_monitor_puts_the_record_in_the_users_checkpoints(tmp_path):
    theirs, resumed = (
        ModelCheckpoint(monitor="val/fitness", mode="max"),
        MeanAPMonitor(figures_every=0),
    )
    fit(tmp_path, theirs, MeanAPMonitor(figures_every=0))
    assert read_record(theirs.best_model_path)["epoch"] == 1
    fit(tmp_path, resumed, ckpt_path=theirs.best_model_path)
    assert resumed.best_record["scores"]["map"] == 1


def test_unreadable_and_newer_files_are_refused(tmp_path):
    (tmp_path / "text").write_text("hello")
    torch.save({"lightning_detmap": {"version": 99}}, tmp_path / "newer")
    for name, message in [("text", "Can't read"), ("newer", "upgrade")]:
        with pytest.raises(ValueError, match=message):
            read_record(tmp_path / name)


def test_two_of_our_callbacks_are_refused(tmp_path):
    with pytest.raises(RuntimeError, match="more than one"):
        make_trainer(tmp_path, MeanAPMonitor(), ours())


def test_a_remote_folder(tmp_path):
    first, second = (ours(dirpath=f"memory://{tmp_path.name}") for _ in range(2))
    fit(tmp_path, first, max_epochs=3)
    fit(tmp_path, second, ckpt_path=first.last_model_path, model=Peaked(9))
    assert read_record(second.best_model_path)["epoch"] == 1


def test_scoring_a_baseline_does_not_adopt_its_run(tmp_path):
    old, new = ours(dirpath=tmp_path), ours(dirpath=tmp_path, filename="new")
    fit(tmp_path, old, model=Peaked(9), max_epochs=2)
    trainer = make_trainer(tmp_path, new)
    trainer.validate(Peaked(), train_loader(1), ckpt_path=old.last_model_path, verbose=False)
    assert new.best_model_path == old.best_model_path
    trainer.fit(Peaked(6), train_loader(), train_loader(1))
    assert (weight_in(old.best_model_path), weight_in(new.best_model_path)) == (4, 6)


def test_a_callback_that_is_used_again_starts_afresh(tmp_path):
    callback = ours()
    fit(tmp_path, callback)
    first = callback.best_model_path
    fit(tmp_path, callback, model=Peaked(9))
    assert (weight_in(first), weight_in(callback.best_model_path)) == (4, 8)
    assert "version_1" in callback.best_model_path


def test_a_resume_leaves_another_runs_last_alone(tmp_path):
    other, first, second = (ours(dirpath=tmp_path) for _ in range(3))
    fit(tmp_path, other)
    fit(tmp_path, first, max_epochs=1)
    fit(tmp_path, second, ckpt_path=first.best_model_path, max_epochs=3)
    assert second.last_model_path == first.last_model_path
    assert (weight_in(other.last_model_path), weight_in(second.last_model_path)) == (8, 6)


def test_a_resume_needs_no_access_to_the_old_folder(tmp_path):
    first, second = ours(), ours()
    fit(tmp_path, first, max_epochs=2)
    checkpoint = torch.load(first.best_model_path)
    checkpoint["callbacks"][first.state_key]["dirpath"] = "unknown-store://bucket"
    torch.save(checkpoint, first.best_model_path)
    with pytest.warns(UserWarning, match="Could not look"):
        fit(tmp_path, second, ckpt_path=first.best_model_path)
    assert weight_in(second.best_model_path) == 4


@since_lightning_2_6
def test_saving_on_an_exception_spares_the_best(tmp_path):
    class Crashes(Peaked):
        def on_train_batch_end(self, *args):
            if self.weight == 7:
                raise RuntimeError("out of memory")

    callback = ours(filename="best", save_on_exception=True)
    with pytest.raises(RuntimeError, match="out of memory"):
        fit(tmp_path, callback, model=Crashes())
    assert names(callback) == ["best.ckpt", "exception-epoch=3-step=7.ckpt", "last.ckpt"]
    assert weight_in(callback.best_model_path) == 4


def test_only_validated_weights_get_a_record(tmp_path):
    averaging = StochasticWeightAveraging(1.0, swa_epoch_start=1, annealing_epochs=1, device=None)
    trainer, path = fit(tmp_path, ours(), averaging), tmp_path / "mine.ckpt"
    trainer.save_checkpoint(path)
    with pytest.raises(ValueError, match="not just validated"):
        read_record(path)
    [scores] = trainer.validate(trainer.lightning_module, train_loader(1), verbose=False)
    trainer.save_checkpoint(path)
    assert read_record(path)["scores"]["fitness"] == pytest.approx(scores["val/fitness"])


@pytest.mark.parametrize("key", ["val/mar_300", "val_1/fitness"])
def test_a_monitor_that_can_never_exist_fails_early(key, tmp_path):
    with pytest.raises(Exception, match="could not find the monitored key"):
        fit(tmp_path, ours(monitor=key), max_epochs=1)


def test_a_resume_into_a_relative_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = ours(), ours()
    fit("runs", first, max_epochs=1, logger=False)
    fit("runs", second, ckpt_path="last", logger=False)
    assert names(second) == ["best-epoch=1-step=4.ckpt", "last.ckpt"]


def test_from_configure_callbacks(tmp_path):
    callback, model = ours(), Peaked()
    model.configure_callbacks = lambda: callback
    trainer = fit(tmp_path, model=model)
    assert trainer.checkpoint_callbacks == [callback]
    assert (weight_in(callback.best_model_path), weight_in(callback.last_model_path)) == (4, 8)
