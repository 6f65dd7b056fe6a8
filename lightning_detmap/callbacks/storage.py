"""Checkpoint files: writing one without risking another, and finding a run's best again."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import fsspec
from pytorch_lightning import Trainer

from lightning_detmap.callbacks.compat import is_a
from lightning_detmap.callbacks.record import Record, peek


class Ranked(NamedTuple):
    """A file among the best."""

    score: float
    best_record: Record | None  # the best up to when it was saved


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


def surviving_best(
    state: dict[str, Any], state_key: str, resumed_from: str, extension: str
) -> dict[str, Ranked]:
    """The ranked files of the run that `state` is from, as they are on disk now.

    The state alone can be out of date: a better file may have replaced those that it lists, or the
    folder may have moved.
    """
    listed = state["best_k_models"]
    folders = {state["dirpath"], *map(os.path.dirname, [resumed_from, *listed])}
    found = {}
    for path in sorted({path for folder in folders for path in _files(folder, extension)}):
        try:
            own = peek(path).get("callbacks", {}).get(state_key, {})
        except (OSError, ValueError):  # sharded, or in a plugin's own format
            if path in listed:
                found[path] = Ranked(listed[path], state["best_record"])
            continue
        if own.get("run") == state["run"] and own["own_score"] is not None:
            found[path] = Ranked(own["own_score"], own["best_record"])
    return found


def _files(folder: str, extension: str) -> Iterator[str]:
    files, name = fsspec.url_to_fs(folder or ".")
    for path in files.ls(name, detail=False) if files.isdir(name) else ():
        if path.endswith(extension):
            yield (
                os.path.realpath(path) if "file" in files.protocol else files.unstrip_protocol(path)
            )
