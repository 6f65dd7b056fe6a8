"""Finds a resumed run's checkpoints on disk, and which of them the callback may replace."""

import os
from typing import NamedTuple

from lightning_detmap.callbacks.checkpoints import storage
from lightning_detmap.callbacks.checkpoints.record import Record
from lightning_detmap.callbacks.checkpoints.state import State, read_state
from lightning_detmap.callbacks.failures import optional_work


class CheckpointFile(NamedTuple):
    path: str
    score: float | None  # None if it is not ranked
    record: Record | None
    is_ours: bool  # written by this run, under this name, in the current folder


def files_of_run(
    state: State, key: str, resumed_from: str, dirpath: str, template: str | None
) -> list[CheckpointFile]:
    """One file for each save, be it the original or the user's copy.

    `state` alone can be out of date: a better file may have replaced those that it lists, or the
    folder may have moved.
    """
    known = [resumed_from, state["last_model_path"], *state["best_k_models"]]
    moved = resumed_from.replace(os.sep, "/").removesuffix(state["own_name"] or "")
    roots = {dirpath, state["dirpath"], os.path.dirname(moved)}
    depth = (template or "").count("/")  # of the folders that it may make
    paths: set[str] = set()
    for folder in roots | {*map(os.path.dirname, filter(None, known))}:
        with optional_work(f"look for this run's best checkpoint in {folder}"):
            paths.update(storage.list_folder(folder, depth if folder in roots else 0))
    extensions = tuple({os.path.splitext(path)[1] for path in known if path})
    by_save: dict[tuple, CheckpointFile] = {}
    for path in sorted(path for path in paths if path.endswith(extensions)):
        own, record = _state_in(path, key, state, resumed_from)
        if own.get("run") != state["run"] or own["own_name"] is None:
            continue
        # Under another template it is another experiment's, which may have branched off this run.
        has_our_template = own.get("filename", template) == template or own["own_score"] is None
        if not has_our_template and own["own_score"] not in state["best_k_models"].values():
            continue
        is_ours = has_our_template and own["own_name"] == storage.name_within(dirpath, path)
        save = own["own_name"], own["own_score"]
        if is_ours or save not in by_save:
            by_save[save] = CheckpointFile(path, own["own_score"], record, is_ours)
    return list(by_save.values())


def _state_in(
    path: str, key: str, resumed: State, resumed_from: str
) -> tuple[State, Record | None]:
    try:
        checkpoint = storage.peek(path)
    except (OSError, ValueError):  # a plugin's own format: only the resumed state can vouch for it
        return _listed_state(path, resumed, resumed_from)
    try:
        return read_state(checkpoint, key) or {}, checkpoint.get(key)
    except ValueError:  # another run's, from a later release
        return {}, None


def _listed_state(path: str, resumed: State, resumed_from: str) -> tuple[State, Record | None]:
    for listed in filter(None, [*resumed["best_k_models"], resumed["last_model_path"]]):
        moved = os.path.join(os.path.dirname(resumed_from), os.path.basename(listed))
        if path in map(storage.full_path, (listed, moved)):
            own = {
                "run": resumed["run"],
                "own_name": storage.name_within(resumed["dirpath"], listed) or listed,
                "own_score": resumed["best_k_models"].get(listed),
            }
            return own, resumed["best_record"] if listed == resumed["best_model_path"] else None
    return {}, None
