"""Checkpoint files: writing one without risking another, reading one, and finding a run's own."""

import os
import pickle
import zipfile
from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any

import fsspec
from pytorch_lightning import Trainer

from lightning_detmap.callbacks.failures import optional_work
from lightning_detmap.callbacks.internals import is_a


def save_atomically(trainer: Trainer, path: str) -> None:
    """Lightning may copy over the old file in place, and swallows a `PermissionError`."""
    partial = f"{path}.partial"
    files, final = fsspec.url_to_fs(path)
    if trainer.is_global_zero and files.exists(partial):
        files.rm(partial, recursive=True)
    trainer.strategy.barrier()
    trainer.save_checkpoint(partial, weights_only=False)
    if is_a(trainer.strategy.checkpoint_io, "AsyncCheckpointIO"):
        trainer.strategy.checkpoint_io.teardown()  # waits for the write
    written = trainer.is_global_zero and files.exists(partial)
    if written:
        if files.isdir(final):  # a sharded checkpoint, which can't be replaced in one step
            files.rm(final, recursive=True)
        files.mv(partial, final, recursive=files.isdir(partial))
    if not trainer.strategy.broadcast(written):
        raise OSError(
            f"Could not write {path}: check the folder's permissions. No checkpoint was removed."
        )


class _Unread:
    """Stands in for every object that is not plain data."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    __call__ = __setstate__ = __setitem__ = append = extend = __init__


class _PlainData(pickle.Unpickler):
    """`weights_only=True` would refuse a file with a `Path` among its hyperparameters."""

    def find_class(self, module: str, name: str) -> Any:
        return _Unread

    def persistent_load(self, storage: Any) -> None:
        return None


def peek(path: str | PathLike[str]) -> Mapping[str, Any]:
    """A checkpoint's plain data. It runs none of the file's code, and reads no tensor."""
    files, name = fsspec.url_to_fs(str(path))
    try:
        with files.open(name, "rb") as file, zipfile.ZipFile(file) as archive:
            [data] = (entry for entry in archive.namelist() if entry.endswith("/data.pkl"))
            checkpoint = _PlainData(archive.open(data)).load()
    except (zipfile.BadZipFile, pickle.UnpicklingError, IsADirectoryError, ValueError) as error:
        raise ValueError(f"Can't read {str(path)!r} as a checkpoint file: {error}") from error
    return checkpoint if isinstance(checkpoint, Mapping) else {}


def states_of_run(
    state: Mapping[str, Any], state_key: str, resumed_from: str, extension: str
) -> dict[str, Mapping[str, Any]]:
    """The callback's state in each file on disk that is from the same run as `state`.

    `state` alone can be out of date: a better file may have replaced those that it lists, or the
    folder may have moved.
    """
    folders = {state["dirpath"], *map(os.path.dirname, [resumed_from, *state["best_k_models"]])}
    listed = {os.path.basename(path): score for path, score in state["best_k_models"].items()}
    found = {}
    for path in _files_in(folders, extension):
        try:
            own = peek(path).get("callbacks", {}).get(state_key, {})
        except (OSError, ValueError):  # sharded, or in a plugin's own format
            score = listed.get(os.path.basename(path))
            own = {} if score is None else {**state, "own_score": score}
        if own.get("run") == state["run"]:
            found[path] = own
    return found


def _files_in(folders: Iterable[str], extension: str) -> list[str]:
    found: set[str] = set()
    for folder in folders:
        with optional_work(f"look for this run's best checkpoint in {folder}"):
            files, name = fsspec.url_to_fs(folder or ".")
            in_full = os.path.realpath if "file" in files.protocol else files.unstrip_protocol
            paths = files.ls(name, detail=False) if files.isdir(name) else ()
            found.update(in_full(path) for path in paths if path.endswith(extension))
    return sorted(found)
