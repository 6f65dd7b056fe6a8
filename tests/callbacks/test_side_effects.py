"""Adding the callback changes nothing else, and nothing small ends a run."""

import copy
import io
import os
import pickle
import random
import threading

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from PIL import Image
from pytorch_lightning.loggers import CSVLogger, WandbLogger
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from torch.utils.data import DataLoader, SubsetRandomSampler

from benchmarks.workloads import generated
from lightning_detmap import MeanAPCallback, MeanAPMonitor, mean_ap
from tests.processes import on_ranks
from tests.scenes import random_images
from tests.training import (
    OUT_OF_ORDER,
    Replay,
    columns,
    events,
    fit,
    loader,
    make_trainer,
    train_loader,
)

IMAGES = random_images(0, images=21)


class Random(Replay):
    def __init__(self):
        super().__init__()
        self.seen = []

    def training_step(self, batch, batch_idx):
        return -self.weight * (torch.rand(()) + batch.sum() + np.random.rand() + random.random())

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.seen.append([len(image["labels"]) for image in batch[0]])
        return super().validation_step(batch, batch_idx)


WORKERS = {"num_workers": 1, "multiprocessing_context": "fork"}
SHUFFLED = {
    "shuffle": lambda shared: {"shuffle": True},
    "sampler": lambda shared: {"sampler": SubsetRandomSampler(range(21))},
    "shared generator": lambda shared: {"shuffle": True, "generator": shared},
    "used workers": lambda shared: {"generator": shared, "persistent_workers": True, **WORKERS},
    "workers": lambda shared: {"shuffle": True, **WORKERS},
    "persistent workers": lambda shared: {"shuffle": True, "persistent_workers": True, **WORKERS},
}


def with_and_without(folder, kind, **options):
    results = []
    for callbacks in ([], [MeanAPCallback(figures_every=0)]):
        pl.seed_everything(0, verbose=False)
        shared, model = torch.Generator().manual_seed(0), Random()
        train = DataLoader(torch.rand(8, 1), shuffle=True, generator=shared)
        loaders = [loader(*IMAGES, **SHUFFLED[kind](shared)) for _ in range(2)]
        if kind == "used workers":
            next(iter(loaders[0]))
        trainer = make_trainer(folder, *callbacks, max_epochs=3, limit_train_batches=2, **options)
        trainer.fit(model, train, loaders)
        results.append((model.weight.item(), model.seen, torch.rand(()).item()))
    return results


@pytest.mark.parametrize("kind", SHUFFLED)
def test_training_is_identical(kind, tmp_path):
    without, with_it = with_and_without(tmp_path, kind)
    assert with_it == without


def on_two_ranks(folder):
    return with_and_without(folder, "sampler", devices=2, strategy="ddp")


def test_training_is_identical_on_two_ranks(tmp_path):
    for without, with_it in on_ranks(2, tmp_path, on_two_ranks):
        assert with_it == without


def test_the_loader_is_left_as_it_was(tmp_path):
    data = loader(*IMAGES, **OUT_OF_ORDER)
    make_trainer(tmp_path).validate(Replay(), data, verbose=False)
    before = copy.copy(vars(data))
    make_trainer(tmp_path, MeanAPMonitor(figures_every=0)).validate(Replay(), data, verbose=False)
    assert vars(data) == before


def test_the_trainer_can_still_be_pickled(tmp_path):
    trainer = pickle.loads(pickle.dumps(fit(tmp_path, MeanAPCallback(figures_every=0))))
    [scores] = trainer.validate(dataloaders=train_loader(1), ckpt_path="best", verbose=False)
    assert scores["val/fitness"] == 1


def test_workers_that_are_spawned(tmp_path):
    callback = MeanAPMonitor(figures_every=0, confusion_matrix=False, error_analysis=False)
    data = loader(*IMAGES, shuffle=True, num_workers=1, multiprocessing_context="forkserver")
    make_trainer(tmp_path, callback).validate(Replay(), data, verbose=False)
    assert callback.report.to_dict() == mean_ap(*IMAGES).to_dict()


def test_no_thread_of_ours_runs_when_a_worker_is_forked(tmp_path, monkeypatch):
    def fork(original=os.fork):
        at_fork.append({thread.name for thread in threading.enumerate()} - before)
        return original()

    at_fork, before = [], {thread.name for thread in threading.enumerate()}
    monkeypatch.setattr(os, "fork", fork)
    logger = CSVLogger(tmp_path)
    trainer = make_trainer(tmp_path, MeanAPCallback(), logger=logger, max_epochs=3)
    trainer.fit(Replay(), DataLoader(torch.zeros(2, 1), **WORKERS), loader(*IMAGES))
    assert len(at_fork) == 3
    assert set().union(*at_fork) <= {"QueueFeederThread"}  # the loader's own
    assert len(os.listdir(f"{logger.log_dir}/figures/val/pr_curve")) == 3


def test_the_last_figures_arrive_before_the_user_closes_wandb(tmp_path, offline_wandb):
    class Closes(pl.Callback):
        def on_fit_end(self, trainer, model):
            logger.experiment.finish()

    logger = WandbLogger(save_dir=tmp_path, offline=True)
    folder = logger.experiment.dir
    fit(tmp_path, Closes(), MeanAPCallback(), logger=logger, max_epochs=1)
    assert len(os.listdir(f"{folder}/media/images/val")) == 5


def test_a_name_that_the_system_cannot_encode(tmp_path, monkeypatch):
    console, logger = io.TextIOWrapper(io.BytesIO(), "cp1252"), CSVLogger(tmp_path)
    monkeypatch.setattr("sys.stdout", console)
    monkeypatch.setattr("locale.getpreferredencoding", lambda *args: "cp1252")
    fit(tmp_path, MeanAPCallback(class_names=["猫é"], figures_every=0), logger=logger)
    assert console.buffer.getvalue().decode("cp1252").splitlines()[-1].startswith("\\u732bé")
    assert "val_ap/\\u732bé" in logger.experiment.metrics_keys


@pytest.mark.parametrize("extract", [None, lambda outputs, batch: outputs["preds"]])
@pytest.mark.parametrize("skipped", [0, 2])
def test_a_batch_whose_step_returns_none_is_skipped(skipped, extract, tmp_path, recwarn):
    model, callback = Replay(), MeanAPCallback(extract=extract, figures_every=0)
    model.validation_step = lambda batch, batch_idx: (
        None if batch_idx == skipped else {"preds": batch[0]}
    )
    trainer = make_trainer(tmp_path, callback, max_epochs=2, num_sanity_val_steps=1)
    trainer.fit(model, train_loader(), loader(*IMAGES))
    kept = [pair for i, pair in enumerate(zip(*IMAGES, strict=True)) if i // 3 != skipped]
    assert callback.best_record["scores"]["map"] == mean_ap(*columns(kept)).map
    [sentence] = [str(w.message) for w in recwarn if "/lightning_detmap/" in w.filename]
    assert "for 1 of 7 batches" in sentence


def test_a_step_that_never_returns_anything_fails_in_the_sanity_check(tmp_path):
    model = Replay()
    model.validation_step = lambda batch, batch_idx: None
    with pytest.raises(ValueError, match="Can't find the predictions in None"):
        make_trainer(tmp_path, MeanAPMonitor()).fit(model, train_loader(), loader(*IMAGES))
    assert model.weight == 0


def test_an_epoch_adds_under_half_a_megabyte_of_events(data, tmp_path):
    class Shows(Replay):
        def validation_step(self, batch, batch_idx):
            return {"preds": batch[0], "images": photographs[: len(batch[0])]}

    paths = sorted((data / "coco-val2017-50").rglob("*.jpg"))[:8]
    photographs = [np.asarray(Image.open(path).convert("RGB").resize((640, 480))) for path in paths]
    work = generated(1000, 80, 100, seed=0)
    names = [f"class number {i}" for i in range(80)]
    trainer = make_trainer(tmp_path, MeanAPCallback(class_names=names), max_epochs=2)
    trainer.fit(Shows(), train_loader(), loader(work.preds, work.targets, 8))
    assert len(events(trainer.log_dir).Tags()["images"]) == 7
    [file] = tmp_path.rglob("events.*")
    sizes = [
        len(one) for one in RawEventFileLoader(str(file)).Load() if Event.FromString(one).step > 1
    ]
    assert 200_000 < sum(sizes) < 500_000


def collectives_of_validations(folder):
    counts = []
    for classes in (1, 40):
        trainer = make_trainer(folder, MeanAPMonitor(figures_every=0), devices=2, strategy="ddp")
        data, group = (
            loader(*random_images(0, labels=range(classes))),
            torch.distributed.group.WORLD,
        )
        for callbacks in (trainer.callbacks, []):
            trainer.callbacks, before = callbacks, group._get_sequence_number_for_group()
            trainer.validate(Replay(), data, verbose=False)
            counts.append(group._get_sequence_number_for_group() - before)
    return counts


def test_logging_needs_no_collective_per_key(tmp_path):
    [few, bare, many, _], _ = on_ranks(2, tmp_path, collectives_of_validations)
    assert few == many
    assert 0 < few - bare <= 10  # two for the records, and two each time the ranks agree on a value
