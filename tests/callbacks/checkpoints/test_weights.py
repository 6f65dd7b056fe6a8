"""The best file holds the weights that earned its score. `Peaked` is best at a weight of 4."""

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint

from lightning_detmap import MeanAPCallback, MeanAPMonitor, read_record
from tests.processes import on_ranks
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


class Halved:
    """Validates half the weight, and another buffer, as an EMA validates its averages."""

    def swap_in(self, model):
        self.kept = model.weight.item(), model.statistic.item()
        model.weight.data.fill_(self.kept[0] / 2)
        model.statistic.fill_(-self.kept[0])

    def swap_out(self, model):
        model.weight.data.fill_(self.kept[0])
        model.statistic.fill_(self.kept[1])


class Ema(Halved, pl.Callback):
    def on_validation_start(self, trainer, model):
        self.swap_in(model)

    def on_validation_end(self, trainer, model):
        self.swap_out(model)


class WithBuffer(Peaked):
    def __init__(self):
        super().__init__()
        self.register_buffer("statistic", torch.ones(()))


class OwnEma(Halved, WithBuffer):
    def on_validation_start(self):
        self.swap_in(self)

    def on_validation_end(self):
        self.swap_out(self)


def state_in(path):
    return {key: value.item() for key, value in torch.load(path)["state_dict"].items()}


def assert_no_record(path):
    with pytest.raises(ValueError, match="no mAP record"):
        read_record(path)


@pytest.mark.parametrize("interval", [1.0, 1])
@pytest.mark.parametrize("place", ["before", "after", "module"])
def test_a_hand_written_ema(place, interval, tmp_path):
    callback, lasts = ours(), []
    callbacks = {"before": [Ema(), callback], "after": [callback, Ema()], "module": [callback]}
    model = OwnEma() if place == "module" else WithBuffer()
    model.on_train_batch_start = lambda *args: lasts.append(
        weight_in(callback.last_model_path) if callback.last_model_path else 0
    )
    fit(tmp_path, *callbacks[place], model=model, max_epochs=6, val_check_interval=interval)
    best = state_in(callback.best_model_path)
    assert best == {"weight": 4, "statistic": -8} or (interval, best["weight"]) == (1, 3.5)
    assert read_record(callback.best_model_path)["scores"]["fitness"] == pytest.approx(1)
    assert state_in(callback.last_model_path) == {"weight": 12, "statistic": 1}
    assert lasts[-1] == (11 if isinstance(interval, int) else 10)
    assert_no_record(callback.last_model_path)


def test_a_resume_from_the_best_trains_on_from_the_training_weights(tmp_path):
    first = ours()
    fit(tmp_path, first, Ema(), model=WithBuffer())
    options = {"model": WithBuffer(), "ckpt_path": first.best_model_path, "max_epochs": 6}
    model = fit(tmp_path, ours(), Ema(), **options).lightning_module
    assert (model.weight, model.statistic) == (12, 1)


def test_an_ema_that_exchanges_with_a_copy_in_the_module(tmp_path):
    class Exchanges(Peaked):
        def __init__(self):
            super().__init__()
            self.register_buffer("average", torch.zeros(()))

        def on_train_batch_end(self, *args):
            self.average.copy_(self.weight.detach() / 2)

        def on_validation_start(self):
            self.weight.data, self.average = self.average, self.weight.data

        on_validation_end = on_validation_start

    callback = ours()
    trainer = fit(tmp_path, callback, model=Exchanges(), max_epochs=6)
    assert state_in(callback.best_model_path) == {"weight": 4, "average": 4}
    [scores] = trainer.validate(Exchanges(), train_loader(1), ckpt_path="best", verbose=False)
    assert scores["val/fitness"] == 1


@pytest.mark.parametrize("make", [MeanAPMonitor, MeanAPCallback])
@since_lightning_2_6
def test_the_users_files_get_a_record_only_if_it_is_true(make, tmp_path):
    raw = ModelCheckpoint(tmp_path / "raw")
    fit(tmp_path, make(figures_every=0), Ema(), raw, model=WithBuffer())
    assert_no_record(raw.best_model_path)

    averaged = ModelCheckpoint(tmp_path / "averaged")
    fit(tmp_path, make(figures_every=0), WeightAveraging(), averaged)
    assert read_record(averaged.best_model_path)["epoch"] == 3

    # Lightning's weights-only save skips the averaging.
    bare = ModelCheckpoint(tmp_path / "bare", save_weights_only=True)
    fit(tmp_path, make(figures_every=0), WeightAveraging(), bare)
    assert_no_record(bare.best_model_path)


@pytest.mark.parametrize(
    ("change", "is_true"),
    [
        (lambda state: {"weight": state["weight"]}, True),
        (lambda state: {key: value.half() for key, value in state.items()}, True),
        (lambda state: state | {"weight": state["weight"] + 1}, False),
    ],
)
def test_a_module_that_changes_what_is_saved(change, is_true, tmp_path):
    callback, model = ours(), WithBuffer()
    model.on_save_checkpoint = lambda saved: saved.update(state_dict=change(saved["state_dict"]))
    fit(tmp_path, callback, Ema(), model=model, max_epochs=5)
    assert weight_in(callback.best_model_path) == (4 if is_true else 5)
    assert ("lightning_detmap" in torch.load(callback.best_model_path)) == is_true


@since_lightning_2_6
def test_a_failed_validation_saves_the_training_weights(tmp_path):
    class Crashes(WithBuffer):
        def on_validation_epoch_end(self):
            if self.current_epoch == 2:
                raise RuntimeError("out of memory")

    callback = ours(dirpath=tmp_path, save_on_exception=True)
    with pytest.raises(RuntimeError, match="out of memory"):
        fit(tmp_path, callback, Ema(), model=Crashes())
    for name in ("last.ckpt", "exception-epoch=2-step=6.ckpt"):
        assert state_in(tmp_path / name) == {"weight": 6, "statistic": 1}


def test_a_swap_around_each_batch_and_a_callback_that_renames(tmp_path):
    class Swaps(Halved, WithBuffer):
        def on_validation_batch_start(self, batch, batch_idx):
            self.swap_in(self)

        def on_validation_batch_end(self, outputs, batch, batch_idx):
            self.swap_out(self)

    class Renames(pl.Callback):
        def on_save_checkpoint(self, trainer, model, saved):
            saved["state_dict"] = {key.upper(): one for key, one in saved["state_dict"].items()}

    callback = ours()
    fit(tmp_path, callback, Renames(), model=Swaps(), max_epochs=5)
    assert state_in(callback.best_model_path) == {"WEIGHT": 4, "STATISTIC": -8}


@since_lightning_2_6
def test_weight_averaging_resumes_from_the_best(tmp_path):
    first = ours()
    fit(tmp_path, first, WeightAveraging(), max_epochs=6)
    trainer = make_trainer(tmp_path, WeightAveraging(), max_epochs=6)
    trainer.fit(Peaked(), train_loader(), train_loader(1), ckpt_path=first.best_model_path)
    assert trainer.lightning_module.weight == 6.5  # the mean of 1 to 12


def with_an_ema(folder):
    callback = ours()
    fit(folder, callback, Ema(), model=WithBuffer(), batches=4, max_epochs=6, **TWO_RANKS)
    return weight_in(callback.best_model_path), weight_in(callback.last_model_path)


TWO_RANKS = {"devices": 2, "strategy": "ddp"}


def test_on_two_ranks(tmp_path):
    assert on_ranks(2, tmp_path, with_an_ema) == [(4, 12)] * 2


def test_the_tuner_can_take_the_callbacks_away(tmp_path):
    callback, model = ours(), Peaked()
    model.lr = 1
    trainer = make_trainer(tmp_path, callback)
    pl.tuner.Tuner(trainer).lr_find(model, train_loader(), train_loader(1), update_attr=False)
    trainer.fit(model, train_loader(), train_loader(1))
    assert weight_in(callback.best_model_path) == 4
