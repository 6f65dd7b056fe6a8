"""Several of our callbacks, and the user's own keys. `Peaked` is best at a weight of 4."""

from pathlib import Path

import pytest
import pytorch_lightning as pl

from lightning_detmap import MeanAP, read_record
from tests.training import Peaked, events, fit, make_trainer, ours, said, train_loader, weight_in


class TwoModels(Peaked):
    def validation_step(self, batch, batch_idx):
        return {
            name: super(TwoModels, self).validation_step(batch, 0, i)
            for i, name in enumerate(["raw", "ema"])
        }


def both():
    return [
        ours(extract=lambda outputs, batch: outputs["raw"]),
        ours(
            extract=lambda outputs, batch: outputs["ema"],
            prefix="ema_",
            metric=MeanAP(protocol="voc12"),
        ),
    ]


def test_several_instances_keep_their_own_best(tmp_path):
    first, _ = callbacks = both()
    trainer = fit(tmp_path, *callbacks, model=TwoModels())
    assert {"val/fitness", "ema_val/fitness", "ema_val_ap/0", "ema_best/fitness"} <= {
        *events(trainer.log_dir).Tags()["scalars"]
    }
    raw, ema = both()
    fit(tmp_path, raw, ema, model=TwoModels(), ckpt_path=first.last_model_path, max_epochs=5)
    assert (weight_in(raw.best_model_path), weight_in(ema.best_model_path)) == (4, 6)
    assert Path(ema.best_model_path).name == "ema_best-epoch=2-step=6.ckpt"
    assert read_record(ema.best_model_path)["protocol"] == "voc12"
    assert read_record(ema.best_model_path, prefix="")["protocol"] == "coco"


def test_a_prefix_stays_text_in_a_files_name(tmp_path):
    callback = ours(prefix="../{x}/", dirpath=tmp_path / "kept")
    fit(tmp_path, callback)
    assert Path(callback.best_model_path).parent == tmp_path / "kept"


@pytest.mark.parametrize("key", ["val/fitness", "val/precision", "val_ap/0"])
@pytest.mark.parametrize("place", ["step", "module", "callback"])
def test_a_key_that_the_user_logs_too(place, key, tmp_path, recwarn):
    class Logs(Peaked):
        def validation_step(self, batch, batch_idx):
            self.log_in("step")
            return super().validation_step(batch, batch_idx)

        def on_validation_epoch_end(self):
            self.log_in("module")

        def log_in(self, here):
            if here == place:
                self.log(key, 10.0 + self.current_epoch, batch_size=1)

    callback, other = ours(monitor=key if key != "val/precision" else None), pl.Callback()
    other.on_validation_epoch_end = lambda trainer, model: model.log_in("callback")
    trainer = fit(tmp_path, other, callback, model=Logs())
    assert weight_in(callback.best_model_path) == 4
    assert [event.value for event in events(trainer.log_dir).Scalars(key)] == [10, 11, 12, 13]
    [sentence] = said(recwarn)
    assert f"also logs {key}" in sentence and "`prefix`" in sentence


def test_the_best_report_without_a_table(tmp_path, capsys):
    callback = ours(print_table=False)
    fit(tmp_path, callback).validate(Peaked(), train_loader(1), verbose=False)
    assert (callback.best_report.map, callback.best_report.at(0.5).recall) == (1, 1)
    assert callback.report.map < 1
    assert not capsys.readouterr().out


def test_the_tables_name_and_show_every_loader(tmp_path, capsys):
    trainer, loaders = (
        make_trainer(tmp_path, ours()),
        {"day": train_loader(1), "night": train_loader(1)},
    )
    trainer.fit(Peaked(), train_loader(), loaders)
    trainer.test(Peaked(), loaders, verbose=False)
    titles = [
        line.partition(":")[0] for line in capsys.readouterr().out.splitlines() if ":" in line
    ]
    best = "Best epoch 1, step 4, "
    assert titles == [f"{best}val (day)", f"{best}val_1 (night)", "test (day)", "test_1 (night)"]
