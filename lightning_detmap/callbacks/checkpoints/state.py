"""The callbacks' state in a checkpoint, and how that of an earlier release is read.

Both callbacks store:
    version
    rule             what decides the scores, and which of them decides the best
    data             what has stayed the same of the validation data; None before the first
    best_record

`MeanAPCallback` adds:
    run              tells this run's files from others in the same folder
    dirpath, filename, best_k_models, best_model_path, last_model_path
    own_name         of this file within `dirpath`, if the callback wrote it
    own_score        of this file, if it is ranked
    training_weights those that the validated weights replaced in this file, for a resume
"""

from collections.abc import Mapping
from typing import Any

from lightning_detmap.callbacks.checkpoints.data_facts import data_facts, stable_facts
from lightning_detmap.callbacks.checkpoints.record import RECORD_KEY, check_version

State = dict[str, Any]


def read_state(checkpoint: Mapping[str, Any], key: str) -> State | None:
    """In today's format. None if the checkpoint has none."""
    state = checkpoint.get("callbacks", {}).get(key)
    if not state:
        return None
    check_version(state)
    return _from_version_1(state, checkpoint) if state["version"] == 1 else state


def _from_version_1(old: State, checkpoint: Mapping[str, Any]) -> State:
    state = old | {"data": None}
    for record in filter(None, [old["best_record"], checkpoint.get(RECORD_KEY)]):
        state["data"] = stable_facts(state["data"], data_facts(record))
    if "run" in old:
        ranked = [path for path, score in old["best_k_models"].items() if score == old["own_score"]]
        path = ranked[-1] if ranked else old["last_model_path"]
        state["own_name"] = path.removeprefix(old["dirpath"]).lstrip("/\\").replace("\\", "/")
    return state
