"""What the callback reads and logs, with a real Trainer and real event files."""

import csv
import math
import pickle
from pathlib import Path

import lightning.pytorch
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint, TQDMProgressBar
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger
from torch.utils.data import SubsetRandomSampler

from lightning_detmap import MeanAP, MeanAPCallback, MeanAPMonitor, mean_ap, read_record
from tests.scenes import add_masks, random_images
from tests.training import (
    Peaked,
    Peaks,
    Replay,
    events,
    fit,
    loader,
    make_trainer,
    train_loader,
    weight_in,
)

IMAGES = random_images(0, images=22)
EXPECTED = mean_ap(*IMAGES, error_analysis=True)


def monitor(**options):
    return MeanAPMonitor(figures_every=0, **options)


def returning(function):
    model = Replay()
    model.validation_step = lambda batch, batch_idx: function(*batch)
    return model


@pytest.mark.parametrize("package", [pl, lightning.pytorch])
def test_the_whole_job_under_either_package(package, tmp_path):
    class Model(Peaks, package.LightningModule):
        pass

    callback = pickle.loads(pickle.dumps(MeanAPCallback(class_names=["cat"], figures_every=2)))
    trainer = fit(tmp_path, callback, model=Model(), package=package, accumulate_grad_batches=1)
    assert trainer.checkpoint_callbacks == [callback]
    assert "val/fitness" in trainer.progress_bar_metrics
    [scores] = trainer.test(dataloaders=train_loader(1), ckpt_path="best", verbose=False)
    assert scores["test/fitness"] == 1

    logged = events(trainer.log_dir)
    fitness = logged.Scalars("val/fitness")
    assert [round(event.value, 1) for event in fitness] == [0.8, 1, 0.8, 0.6]
    steps = [event.step for event in fitness]
    assert [event.step for event in logged.Scalars("val_ap/cat")] == steps
    for figure in ("pr_curve", "f1_curve", "confusion_matrix", "ap_per_class"):
        assert [event.step for event in logged.Images(f"val/{figure}")] == steps[1::2]
        assert len(logged.Images(f"test/{figure}")) == 1
    tags = logged.Tags()["scalars"]
    assert {"val/map", "val/precision", "val/recall", "val/f1", "test_ap/cat"} <= {*tags}
    assert "val/map_large" not in tags
    assert all(event.value >= 0 for tag in tags for event in logged.Scalars(tag))
    assert logged.Scalars("best/fitness")[-1].value == 1


@pytest.mark.parametrize(
    ("step", "extract"),
    [
        (lambda p, t: {"preds": p, "targets": t, "loss": 0}, None),
        (lambda p, t: {"preds": p}, None),
        (lambda p, t: (p, t), None),
        (lambda p, t: list(p), None),
        (lambda p, t: {"out": p}, lambda outputs, batch: (outputs["out"], batch[1])),
    ],
)
def test_forms_of_output(step, extract, tmp_path):
    callback = monitor(extract=extract)
    make_trainer(tmp_path, callback).validate(returning(step), loader(*IMAGES, 2), verbose=False)
    assert callback.report.scores == EXPECTED.scores


@pytest.mark.parametrize(
    "output",
    [
        torch.zeros(()),
        {"loss": 1},
        [torch.zeros(1, 6)],
        {"preds": IMAGES[0], "gt": IMAGES[1]},
        ({}, IMAGES[1]),
    ],
)
def test_an_unreadable_output_fails_on_the_first_batch(output, tmp_path):
    calls = []
    model = returning(lambda *batch: calls.append(batch) or output)
    with pytest.raises(ValueError, match=r'(?s)validation_step.*return \{"preds".*extract='):
        make_trainer(tmp_path, monitor()).fit(model, train_loader(), loader(*IMAGES))
    assert len(calls) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 1},
        {"batch_size": 22},
        {"shuffle": True},
        {"shuffle": True, "num_workers": 1, "persistent_workers": True},
        {"sampler": SubsetRandomSampler(range(22))},
        {"sampler": list(range(21, -1, -1))},
    ],
    ids=lambda options: "-".join(options),
)
def test_ties_follow_the_dataset_whatever_the_loader(options, tmp_path):
    callback, data = monitor(confusion_matrix=False), loader(*IMAGES, **options)
    sampler = data.batch_sampler.sampler
    make_trainer(tmp_path, callback, max_epochs=2).fit(Replay(), train_loader(), data)
    assert callback.report.to_dict() == EXPECTED.to_dict()
    assert data.batch_sampler.sampler is sampler


def test_deliberate_repeats_and_image_ids_drop_nothing(tmp_path):
    callback, targets = monitor(), [image | {"image_id": 1} for image in IMAGES[1]]
    data = loader(IMAGES[0], targets, sampler=[0, 0, 1])
    make_trainer(tmp_path, callback).validate(Replay(), data, verbose=False)
    assert callback.report.images == 3


def test_the_sanity_check_leaves_no_trace(tmp_path):
    callback = MeanAPCallback()
    trainer = fit(tmp_path, callback, check_val_every_n_epoch=2, max_epochs=1)
    logged = events(trainer.log_dir).Tags()
    assert not logged["images"] + logged["scalars"] + logged["tensors"]
    assert not trainer.callback_metrics
    assert (callback.report, callback.best_model_path) == (None, "")


class WithPlateau(Peaked):
    mode = "max"

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, self.mode, 0.5, patience=0)
        return [optimizer], [{"scheduler": plateau, "monitor": "val/fitness"}]


def test_early_stopping_and_plateau_can_watch_fitness(tmp_path):
    stopper = EarlyStopping("val/fitness", mode="max", patience=2)
    trainer = fit(
        tmp_path, stopper, MeanAPCallback(figures_every=0), model=WithPlateau(), max_epochs=9
    )
    assert stopper.stopped_epoch == 3
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.25


@pytest.mark.parametrize("empty", [(0,), (1,), (0, 1, 2)])
def test_a_validation_without_targets_has_no_fitness(empty, tmp_path):
    ours, theirs = MeanAPCallback(), ModelCheckpoint(monitor="val/fitness", mode="max")
    watchers = ours, theirs, EarlyStopping("val/fitness", mode="max")
    with pytest.warns(UserWarning, match="no val/fitness.*no targets"):
        trainer = fit(tmp_path, *watchers, model=WithPlateau(6, empty), max_epochs=3, logger=False)
    assert trainer.current_epoch == 3
    if len(empty) == 3:
        assert ours.best_model_path == theirs.best_model_path == ""
    else:
        assert weight_in(ours.best_model_path) == weight_in(theirs.best_model_path) == 6


def test_an_earlier_score_is_not_reused(tmp_path):
    callback = MeanAPCallback(figures_every=0, save_top_k=-1)
    trainer = fit(tmp_path, callback, model=Peaked(no_targets_at=[1]), max_epochs=2)
    assert not trainer.callback_metrics
    assert len(callback.best_k_models) == len(events(trainer.log_dir).Scalars("val/fitness")) == 1


@pytest.mark.parametrize(("key", "weight"), [("val/fitness", 4), ("val_1/fitness", 6)])
def test_several_loaders_are_scored_apart(key, weight, tmp_path):
    callback = MeanAPCallback(monitor=key, figures_every=0)
    trainer = make_trainer(tmp_path, callback)
    trainer.fit(Peaked(), train_loader(), [train_loader(1), train_loader(1)])
    assert weight_in(callback.best_model_path) == weight
    assert read_record(callback.best_model_path)["scores"]["fitness"] == pytest.approx(1)
    assert trainer.callback_metrics["val_ap/0"] < trainer.callback_metrics["val_1_ap/0"]


def test_boxes_and_masks_are_both_logged_and_drawn(tmp_path):
    images = [add_masks(side) for side in random_images(1)]
    metric = MeanAP(iou_type=("bbox", "segm"))
    trainer = make_trainer(tmp_path, MeanAPCallback(metric))
    [scores] = trainer.validate(Replay(), loader(*images), verbose=False)
    assert not metric.update_called
    for name, value in metric(*images).items():
        if name.endswith(("map", "fitness")):
            assert scores[f"val/{name}"] == value
    tags = events(trainer.log_dir).Tags()
    assert {"val/bbox_pr_curve", "val/segm_pr_curve"} <= {*tags["images"]}
    assert {"val_bbox_ap/3", "val_segm_ap/3"} <= {*tags["scalars"]}


def test_csv_and_several_loggers_at_the_users_own_step(tmp_path):
    class OwnStep(Peaked):
        def on_validation_epoch_end(self):
            self.log("step", 100.0 + self.current_epoch)

    loggers = [CSVLogger(tmp_path, "csv"), TensorBoardLogger(tmp_path, "tb")]
    fit(tmp_path, MeanAPCallback(), model=OwnStep(), logger=loggers, max_epochs=1)
    with open(Path(loggers[0].log_dir) / "metrics.csv") as file:
        rows = list(csv.DictReader(file))
    for key in ("val/fitness", "val_ap/0"):
        assert [float(row["step"]) for row in rows if row[key]] == [100]
    assert (Path(loggers[0].log_dir) / "figures/val/pr_curve/step_00000100.png").exists()
    assert events(loggers[1].log_dir).Images("val/pr_curve")[0].step == 100


def test_the_monitor_needs_no_checkpointing_or_logger(tmp_path):
    callback = MeanAPMonitor()
    fit(tmp_path, callback, enable_checkpointing=False, logger=False)
    assert callback.best_record["epoch"] == 1
    assert not list(tmp_path.iterdir())


def test_tables_come_after_the_progress_bar(tmp_path, capsys):
    callbacks = monitor(class_names=["cat"]), TQDMProgressBar()
    trainer = fit(tmp_path, *callbacks, enable_progress_bar=True)
    title, _, everything, cat = capsys.readouterr().out.splitlines()[-4:]
    assert title.startswith("Best epoch 1")
    assert everything.split() == ["all", "1", "10", *["1.000"] * 4]
    assert cat.startswith("cat")
    for stage in (trainer.validate, trainer.test):
        stage(trainer.lightning_module, train_loader(1))
        assert capsys.readouterr().out.splitlines()[-1].split()[:5] == [
            "cat",
            "1",
            "10",
            "1.000",
            "0.600",
        ]


def test_a_diverged_model_is_reported_once_and_never_best(tmp_path, recwarn):
    class Diverges(Peaked):
        def validation_step(self, *args):
            preds, targets = super().validation_step(*args)
            preds[0]["boxes"] *= math.nan if self.current_epoch else 1
            return preds, targets

    callback = MeanAPCallback(figures_every=0)
    assert fit(tmp_path, callback, model=Diverges()).callback_metrics["val/fitness"] == 0
    assert weight_in(callback.best_model_path) == 2
    assert [str(w.message)[:13] for w in recwarn if "NaN" in str(w.message)] == ["10 detections"]


def test_as_an_attribute_of_a_module(tmp_path):
    class Model(Replay):
        def __init__(self):
            super().__init__()
            self.metric = MeanAP()

        def validation_step(self, batch, batch_idx):
            self.metric.update(*batch)

        def on_validation_epoch_end(self):
            self.log("map", self.metric.compute()["map"])
            self.metric.reset()

    trainer = make_trainer(tmp_path, max_epochs=2, precision="64-true")
    trainer.fit(Model(), train_loader(), loader(*IMAGES))
    assert trainer.callback_metrics["map"] == pytest.approx(EXPECTED.map)


@pytest.mark.parametrize("package", ["pytorch_lightning", "lightning.pytorch"])
@pytest.mark.parametrize(
    ("name", "more"), [("MeanAPMonitor", ""), ("MeanAPCallback", "save_top_k: 2")]
)
def test_from_a_lightning_cli_file(package, name, more, tmp_path, monkeypatch):
    cli = pytest.importorskip(f"{package}.cli")

    class Model(Peaks, cli.LightningModule):
        pass

    config = tmp_path / "config.yaml"
    config.write_text(f"""
trainer:
  accelerator: cpu
  max_epochs: 3
  default_root_dir: {tmp_path}
  callbacks:
    - class_path: lightning_detmap.{name}
      init_args:
        class_names: {{0: cat}}
        figures_every: 0
        {more}
        metric:
          class_path: lightning_detmap.MeanAP
          init_args:
            protocol: yolov5
            iou_type: bbox
            fitness_weights: {{recall: 1}}
""")
    monkeypatch.setattr("sys.argv", ["train.py"])
    made = cli.LightningCLI(Model, args=["--config", str(config)], run=False)
    made.trainer.fit(made.model, train_loader(), train_loader(1))
    assert made.trainer.callback_metrics["val/fitness"] == pytest.approx(0.8)
    assert "val_ap/cat" in made.trainer.callback_metrics
    assert len(made.trainer.checkpoint_callback.best_k_models) == (2 if more else 0)


def test_a_metric_without_fitness_is_refused_at_once():
    with pytest.raises(ValueError, match="fitness_weights"):
        MeanAPCallback(MeanAP(iou_thresholds=[0.75]))


def test_a_metrics_option_is_pointed_to_the_metric():
    with pytest.raises(TypeError, match=r"MeanAP\(box_format="):
        MeanAPCallback(box_format="xywh")


def test_ids_that_repeat_a_lot_are_pointed_out(tmp_path):
    model = returning(lambda preds, _: {"preds": preds, "sample_ids": [0, 1]})
    with pytest.warns(UserWarning, match="Only 2 of 22 images"):
        make_trainer(tmp_path, monitor()).validate(model, loader(*IMAGES, 2), verbose=False)


def test_minimising_fitness_is_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match="EarlyStopping looks for the lowest val/fitness"):
        fit(tmp_path, monitor(), EarlyStopping("val/fitness"), max_epochs=1)


def test_a_plateau_scheduler_that_minimises_fitness_is_pointed_out(tmp_path):
    model = WithPlateau()
    model.mode = "min"
    with pytest.warns(UserWarning, match="ReduceLROnPlateau looks for the lowest val/fitness"):
        fit(tmp_path, monitor(), model=model, max_epochs=1)


@pytest.mark.parametrize(
    ("key", "mode"),
    [("val_2_ap/a_b", "max"), ("val/mar_10", "max"), ("val/map_loss", "min"), ("val_loss", "min")],
)
def test_only_our_own_keys_are_maximised(key, mode):
    assert MeanAPCallback(monitor=key).mode == mode
