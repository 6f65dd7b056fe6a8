"""Checkpoints as files or sharded folders, local or remote: writing, removing and reading one.

fsspec's `mv`, `copy` and `rm` read brackets in a path as a pattern, so none of them is used.
"""

import os
import pickle
import shutil
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from os import PathLike
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem
from pytorch_lightning import Trainer

from lightning_detmap.callbacks.internals import is_a, replaced
from lightning_detmap.callbacks.ranks import on_rank_zero, together

_SHARDED_METADATA = "meta.pt"  # where Lightning puts all but the weights of a sharded checkpoint


def full_path(path: str | PathLike[str]) -> str:
    """One spelling for each place. A link keeps its own name."""
    files, name = fsspec.url_to_fs(str(path))
    if not isinstance(files, LocalFileSystem):
        return files.unstrip_protocol(name)
    return os.path.join(os.path.realpath(os.path.dirname(name)), os.path.basename(name))


def name_within(folder: str, path: str) -> str | None:
    """With forward slashes. None if the path is outside the folder."""
    inside = full_path(f"{folder}/_").removesuffix("_").replace(os.sep, "/")
    full = full_path(path).replace(os.sep, "/")
    return full.removeprefix(inside) if full.startswith(inside) else None


def exists(path: str) -> bool:
    files, name = fsspec.url_to_fs(path)
    return files.exists(name)


def list_folder(folder: str, depth: int) -> list[str]:
    """Its files and folders, and those up to `depth` folders further down."""
    files, name = fsspec.url_to_fs(folder or ".")
    paths = files.find(name, maxdepth=depth + 1, withdirs=True) if files.isdir(name) else ()
    return [full_path(files.unstrip_protocol(path)) for path in paths]


def save_atomically(trainer: Trainer, path: str, run: str) -> None:
    """Write into a folder of this run's own, then move into place.

    Lightning may copy over the old file, and swallows a `PermissionError`. The detour starts
    below `Trainer.save_checkpoint`, so a tool that watches that sees the final name.
    """
    folder, name = os.path.split(path)
    staging, strategy = f"{folder}/.{run}.partial", trainer.strategy
    save = strategy.save_checkpoint

    def write(checkpoint: dict[str, Any], options: dict[str, Any]) -> None:
        plugin: Any = strategy.checkpoint_io
        # The file must be whole before it is moved, so it is written in this thread.
        direct = plugin.checkpoint_io if is_a(plugin, "AsyncCheckpointIO") else plugin
        with replaced(plugin, save_checkpoint=direct.save_checkpoint):
            save(checkpoint, f"{staging}/{name}", **options)

    def save_then_move(checkpoint: dict[str, Any], filepath: str, **options: Any) -> None:
        try:
            on_rank_zero(trainer, partial(_make_empty, staging))
            together(trainer, partial(write, checkpoint, options))
            on_rank_zero(trainer, partial(_move_into_place, staging, path))
        finally:
            if trainer.is_global_zero:
                with suppress(OSError):
                    _remove(staging)

    with replaced(strategy, save_checkpoint=save_then_move):
        trainer.save_checkpoint(path, weights_only=False)


def remove_checkpoint(trainer: Trainer, path: str) -> None:
    if isinstance(fsspec.url_to_fs(path)[0], LocalFileSystem):
        trainer.strategy.remove_checkpoint(path)  # a plugin may have written more beside it
    elif trainer.is_global_zero:
        _remove(path)


def _make_empty(folder: str) -> None:
    _remove(folder)  # left by a killed save
    files, name = fsspec.url_to_fs(folder)
    files.makedirs(name, exist_ok=True)


def _move_into_place(staging: str, path: str) -> None:
    files, final = fsspec.url_to_fs(path)
    folder, name = os.path.split(final)
    source = fsspec.url_to_fs(staging)[1]
    if not files.exists(f"{source}/{name}"):
        raise OSError(
            f"Could not write {path}: check the folder's permissions. No checkpoint was removed."
        )
    for written in files.ls(source, detail=False):
        target = f"{folder}/{os.path.basename(written)}"
        if not files.exists(target) or not (files.isdir(target) or files.isdir(written)):
            _move(files, written, target)
            continue
        # A folder can't be replaced in one step, so the old one stays whole until the new one is.
        aside = f"{source.removesuffix('partial')}previous"
        _remove(files.unstrip_protocol(aside))
        _move(files, target, aside)
        try:
            _move(files, written, target)
        except BaseException:
            _remove(files.unstrip_protocol(target))
            _move(files, aside, target)
            raise
        _remove(files.unstrip_protocol(aside))


def _move(files: Any, source: str, target: str) -> None:
    if isinstance(files, LocalFileSystem):
        os.replace(source, target)  # `shutil.move` would copy over the old file on Windows
        return
    for file in files.find(source):
        destination = target + file.removeprefix(source)
        files.makedirs(os.path.dirname(destination), exist_ok=True)
        files.cp_file(file, destination)
    _remove(files.unstrip_protocol(source))


def _remove(path: str) -> None:
    files, name = fsspec.url_to_fs(path)
    if not files.exists(name):
        return
    if isinstance(files, LocalFileSystem):
        (shutil.rmtree if os.path.isdir(name) else os.remove)(name)
        return
    for file in files.find(name):
        files.rm_file(file)
    for folder in sorted({name, *files.find(name, withdirs=True)}, reverse=True):
        with suppress(OSError):  # an object store has no folders
            files.rmdir(folder)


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
    if files.isfile(f"{name}/{_SHARDED_METADATA}"):
        name = f"{name}/{_SHARDED_METADATA}"
    try:
        with files.open(name, "rb") as file, zipfile.ZipFile(file) as archive:
            [data] = (entry for entry in archive.namelist() if entry.endswith("/data.pkl"))
            checkpoint = _PlainData(archive.open(data)).load()
    except (zipfile.BadZipFile, pickle.UnpicklingError, IsADirectoryError, ValueError) as error:
        raise ValueError(f"Can't read {str(path)!r} as a checkpoint file: {error}") from error
    return checkpoint if isinstance(checkpoint, Mapping) else {}
