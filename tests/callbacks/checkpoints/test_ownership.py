"""It deletes only files that it wrote, under the names that it gave them, in its current folder."""

import os
import shutil
from pathlib import Path

import fsspec
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.io import TorchCheckpointIO

from lightning_detmap import read_record
from tests.processes import on_ranks
from tests.training import Peaked, fit, ours, weight_in

MEMORY = fsspec.filesystem("memory")


def names(folder):
    files, path = fsspec.url_to_fs(str(folder))
    return sorted(os.path.basename(one) for one in files.ls(path, detail=False))


@pytest.mark.parametrize("top_k", [1, 2])
@pytest.mark.parametrize("keep", [shutil.copy, os.rename, os.link])
def test_the_users_copy_of_the_best_stays(keep, top_k, tmp_path):
    first, second = (ours(dirpath=tmp_path, save_top_k=top_k) for _ in range(2))
    fit(tmp_path, first, model=Peaked(8), max_epochs=2, logger=False)
    keep(first.best_model_path, tmp_path / "approved.ckpt")
    fit(tmp_path, second, model=Peaked(8), ckpt_path=first.last_model_path, logger=False)
    assert weight_in(tmp_path / "approved.ckpt") == 4
    best = ["best-epoch=2-step=6.ckpt", "best-epoch=3-step=8.ckpt"][-top_k:]
    assert names(tmp_path) == ["approved.ckpt", *best, "last.ckpt"]


def test_a_renamed_best_is_still_the_best(tmp_path):
    first, second = ours(dirpath=tmp_path), ours(dirpath=tmp_path)
    fit(tmp_path, first, max_epochs=3)
    os.rename(first.best_model_path, tmp_path / "approved.ckpt")
    fit(tmp_path, second, ckpt_path=first.last_model_path)
    assert Path(second.best_model_path) == tmp_path / "approved.ckpt"


def test_a_copy_under_the_next_name_is_not_overwritten(tmp_path):
    first, second = (ours(dirpath=tmp_path, filename="{epoch}") for _ in range(2))
    fit(tmp_path, first, max_epochs=1)
    os.rename(first.best_model_path, tmp_path / "epoch=1.ckpt")
    fit(tmp_path, second, ckpt_path=first.last_model_path)
    assert (weight_in(tmp_path / "epoch=1.ckpt"), weight_in(second.best_model_path)) == (2, 4)


@pytest.mark.parametrize("new", ["memory://{}/new", "memory://{}", "memory://{}/old/in", "{}/new"])
def test_a_remote_resume_into_another_folder(new, tmp_path):
    first, second = ours(dirpath=f"memory://{tmp_path}/old"), ours(dirpath=new.format(tmp_path))
    fit(tmp_path, first, model=Peaked(8), max_epochs=2)
    fit(tmp_path, second, model=Peaked(8), ckpt_path=first.last_model_path)
    assert MEMORY.exists(first.best_model_path)
    assert read_record(first.last_model_path)["epoch"] == 1
    assert read_record(second.best_model_path)["epoch"] == 3


@pytest.mark.parametrize("protocol", ["memory://", ""])
def test_brackets_in_the_folders_name(protocol, tmp_path):
    neighbour = ours(dirpath=f"{protocol}{tmp_path}/lr=1")
    first, second = (ours(dirpath=f"{protocol}{tmp_path}/lr=[1,2]") for _ in range(2))
    fit(tmp_path, neighbour, model=Peaked(2))
    fit(tmp_path, first, max_epochs=1)
    fit(tmp_path, second, ckpt_path=first.last_model_path)
    assert names(second.dirpath) == ["best-epoch=1-step=4.ckpt", "last.ckpt"]
    assert names(neighbour.dirpath) == ["best-epoch=0-step=2.ckpt", "last.ckpt"]


def test_a_failed_rename_on_windows_keeps_the_old_file(tmp_path, monkeypatch):
    """There `os.rename` refuses to overwrite, and an open file makes `os.replace` fail."""

    def refusing(original, error):
        def rename(source, target):
            if Path(target) == tmp_path / "best.ckpt" and os.path.exists(target):
                raise error
            original(source, target)

        return rename

    monkeypatch.setattr(os, "rename", refusing(os.rename, FileExistsError))
    monkeypatch.setattr(os, "replace", refusing(os.replace, PermissionError))
    callback = ours(dirpath=tmp_path, filename="best")
    with pytest.raises(PermissionError):
        fit(tmp_path, callback, logger=False)
    assert weight_in(callback.best_model_path) == 2
    assert names(tmp_path) == ["best.ckpt", "last.ckpt"]


def test_a_tool_that_watches_saves_sees_the_final_name(tmp_path, monkeypatch):
    def watched(trainer, path, *args, original=pl.Trainer.save_checkpoint, **kwargs):
        original(trainer, path, *args, **kwargs)
        seen.append((os.path.relpath(path, tmp_path), weight_in(path)))

    seen = []
    monkeypatch.setattr(pl.Trainer, "save_checkpoint", watched)
    fit(tmp_path, ours(dirpath=tmp_path, filename="best"), max_epochs=2)
    assert seen == [("best.ckpt", 2), ("last.ckpt", 2), ("best.ckpt", 4), ("last.ckpt", 4)]


class Sharded(TorchCheckpointIO):
    """A folder for each checkpoint. FSDP's has `meta.pt`, and another strategy's need not."""

    def __init__(self, metadata="meta.pt", fails_at=None):
        self.metadata, self.fails_at = metadata, fails_at

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        step = checkpoint["global_step"]
        super().save_checkpoint(checkpoint.pop("state_dict"), f"{path}/shards/{step}.distcp")
        if step == self.fails_at:
            raise OSError("No space left")
        super().save_checkpoint(checkpoint, f"{path}/{self.metadata}")

    def load_checkpoint(self, path, *args, **kwargs):
        [shard] = names(f"{path}/shards")
        weights = super().load_checkpoint(f"{path}/shards/{shard}")
        return super().load_checkpoint(f"{path}/{self.metadata}") | {"state_dict": weights}

    def weight_in(self, path):
        return self.load_checkpoint(path)["state_dict"]["weight"]


@pytest.mark.parametrize("protocol", ["memory://", ""])
@pytest.mark.parametrize("filename", ["best", "best-{epoch}"])
@pytest.mark.parametrize("metadata", ["meta.pt", "other.pt"])
def test_sharded_folders(metadata, filename, protocol, tmp_path):
    io, folder = Sharded(metadata), f"{protocol}{tmp_path}/kept"
    first, second = (ours(dirpath=folder, filename=filename) for _ in range(2))
    with pytest.raises(OSError, match="No space"):
        fit(tmp_path, first, plugins=[Sharded(metadata, fails_at=4)])
    assert io.weight_in(first.best_model_path) == io.weight_in(first.last_model_path) == 2
    files, path = fsspec.url_to_fs(first.best_model_path)
    files.copy(path, f"{os.path.dirname(path)}/approved.ckpt", recursive=True)
    fit(tmp_path, second, plugins=[io], ckpt_path=first.last_model_path)
    assert [io.weight_in(f"{folder}/{name}") for name in names(folder)] == [2, 4, 8]


def test_a_sharded_folder_that_cannot_be_replaced_stays_whole(tmp_path, monkeypatch):
    def replace(source, target, original=os.replace):
        if os.path.exists(f"{source}/shards/4.distcp"):
            raise PermissionError
        original(source, target)

    monkeypatch.setattr(os, "replace", replace)
    callback = ours(filename="best")
    with pytest.raises(PermissionError):
        fit(tmp_path, callback, plugins=[Sharded()])
    assert Sharded().weight_in(callback.best_model_path) == 2
    assert read_record(callback.best_model_path)["epoch"] == 0


def test_another_runs_unreadable_file_of_the_same_name_stays(tmp_path):
    io, folders = Sharded("other.pt"), [tmp_path / "other", tmp_path / "own", tmp_path / "other"]
    other, first, second = (ours(dirpath=folder) for folder in folders)
    fit(tmp_path, other, plugins=[io], max_epochs=1)
    fit(tmp_path, first, plugins=[io], max_epochs=1)
    fit(tmp_path, second, plugins=[io], ckpt_path=first.last_model_path)
    assert io.weight_in(other.best_model_path) == io.weight_in(other.last_model_path) == 2


class Full(TorchCheckpointIO):
    def save_checkpoint(self, *args, **kwargs):
        raise OSError("No space left")


def on_a_full_disk(folder):
    fit(folder, ours(), plugins=[Full()], devices=2, strategy="ddp")


def test_a_failed_save_ends_every_rank(tmp_path):
    assert all("No space left" in str(error) for error in on_ranks(2, tmp_path, on_a_full_disk))


def test_a_version_1_copy_stays(tmp_path):
    approved = shutil.copy(Path(__file__).parents[2] / "stored/checkpoint-1.ckpt", tmp_path)
    start = torch.load(approved)
    start["callbacks"]["lightning_detmap"]["own_score"] = 0.5
    start["callbacks"]["lightning_detmap"]["best_k_models"] = {"gone/best.ckpt": 0.5}
    torch.save(start, approved)
    resumed, callback = shutil.copy(approved, tmp_path / "resumed.ckpt"), ours(dirpath=tmp_path)
    fit(tmp_path, callback, model=Peaked(8), ckpt_path=resumed)
    assert (weight_in(approved), weight_in(callback.best_model_path)) == (4, 8)


def test_another_experiment_from_the_same_checkpoint_keeps_its_best(tmp_path):
    fit(tmp_path, ours(dirpath=tmp_path), model=Peaked(8), max_epochs=1).save_checkpoint(
        tmp_path / "base.ckpt"
    )
    first, second = (ours(dirpath=tmp_path, filename=name + "-{epoch}") for name in "ab")
    fit(tmp_path, first, model=Peaked(8), ckpt_path=tmp_path / "base.ckpt")
    fit(tmp_path, second, model=Peaked(7), ckpt_path=tmp_path / "base.ckpt")
    assert (weight_in(first.best_model_path), weight_in(second.best_model_path)) == (8, 6)


@pytest.mark.parametrize("filename", ["best/{epoch}", "{epoch}/model"])
def test_a_template_with_folders_keeps_its_best_after_a_move(filename, tmp_path):
    fit(tmp_path, ours(dirpath=tmp_path / "a", filename=filename), max_epochs=3)
    moved = shutil.move(tmp_path / "a", tmp_path / "b")
    callback = ours(dirpath=moved, filename=filename)
    fit(tmp_path, callback, ckpt_path=moved / "last.ckpt")
    assert weight_in(callback.best_model_path) == 4
