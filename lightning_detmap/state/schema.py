"""The stored form of the match records: what ranks exchange, and what `state_dict` holds.

It is one byte tensor. Eight bytes give the length of a JSON header, which has the version, the
settings, the records' `texts`, and the type and shape of each column that follows it.

A change to `SCHEMA` needs a new `STATE_VERSION`, and a step in `migrations`.
"""

import json
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_detmap.rules.settings import Settings
from lightning_detmap.state import records as tables
from lightning_detmap.state.migrations import MIGRATIONS, Columns
from lightning_detmap.state.records import MatchRecords

STATE_VERSION = 2
_ALIGNMENT = 8


class TableSchema(NamedTuple):
    kind: type[tables.Table]
    columns: tuple[str, ...]  # besides "counts"
    is_keyed: bool = False  # one per IoU type or mode, stored as "name/key"


SCHEMA = {
    "images": TableSchema(tables.ImageTable, ("ids", "has_id", "bad_detections", "bad_targets")),
    "detections": TableSchema(tables.DetectionTable, ("confidences", "labels", "ranges")),
    "targets": TableSchema(tables.TargetTable, ("labels", "ranges")),
    "matches": TableSchema(
        tables.MatchTable, ("position", "turn", "true_positives", "ignored"), True
    ),
    "confusions": TableSchema(tables.ConfusionTable, ("position", "is_paired", "actual"), True),
    "detection_errors": TableSchema(tables.DetectionErrorTable, ("types",), True),
    "target_errors": TableSchema(
        tables.TargetErrorTable, ("is_missed", "won_by", "doubted_by"), True
    ),
    "similarities": TableSchema(tables.SimilarityTable, ("values",), True),
}


def pack_records(records: MatchRecords, settings: Settings) -> Tensor:
    stored = _to_columns(records)
    layout = {
        name: {key: [str(c.dtype).removeprefix("torch."), c.shape] for key, c in columns.items()}
        for name, columns in stored.items()
    }
    header = {"version": STATE_VERSION, "settings": _described(settings), "tables": layout}
    text = json.dumps(header | {"texts": records.texts}).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    start = torch.frombuffer(bytearray(len(text).to_bytes(8, "little") + text), dtype=torch.uint8)
    pieces = [start.to(records.device)]
    for columns in stored.values():
        for column in filter(Tensor.numel, columns.values()):
            data = column.flatten().contiguous().view(torch.uint8)
            pieces += [data, data.new_zeros(-data.shape[0] % _ALIGNMENT)]
    return torch.cat(pieces)


def unpack_records(data: Tensor, settings: Settings) -> MatchRecords:
    """From any version so far. The columns may be views of `data`."""
    cursor = 8 + int.from_bytes(data[:8].cpu().numpy().tobytes(), "little")
    header = json.loads(data[8:cursor].cpu().numpy().tobytes())
    if header["version"] > STATE_VERSION:
        raise ValueError(
            f"This MeanAP state has format version {header['version']}, but this release reads up "
            f"to {STATE_VERSION}: upgrade lightning-detmap"
        )
    stored: Columns = {name: {} for name in header["tables"]}
    for name, columns in header["tables"].items():
        for key, (dtype_name, shape) in columns.items():
            dtype = getattr(torch, dtype_name)
            size = math.prod(shape) * dtype.itemsize
            stored[name][key] = data[cursor : cursor + size].view(dtype).view(shape)
            cursor += size + -size % _ALIGNMENT
    for version in range(header["version"], STATE_VERSION):
        MIGRATIONS[version](header, stored)
    current, saved = _described(settings), header["settings"]
    for name in current | saved:
        if saved.get(name) != current.get(name):
            raise ValueError(
                f"Can't use a MeanAP state with {name}={saved.get(name)} "
                f"where {name}={current.get(name)}"
            )
    return _from_columns(stored, header["texts"])


def _to_columns(records: MatchRecords) -> Columns:
    stored = {}
    for name, schema in SCHEMA.items():
        value = getattr(records, name)
        keyed = {f"{name}/{key}": value[key] for key in value} if schema.is_keyed else {name: value}
        for key, table in keyed.items():
            stored[key] = {column: getattr(table, column) for column in ("counts", *schema.columns)}
    return stored


def _from_columns(stored: Columns, texts: dict[str, list]) -> MatchRecords:
    fields: dict[str, Any] = {name: {} for name, schema in SCHEMA.items() if schema.is_keyed}
    for stored_name, columns in stored.items():
        name, _, key = stored_name.partition("/")
        (fields[name] if key else fields)[key or name] = SCHEMA[name].kind(**columns)
    return MatchRecords(**fields, texts=texts)


def _described(settings: Settings) -> dict[str, Any]:
    return settings.describe() | {
        "extended_summary": bool(settings.extended_summary),
        "confusion_matrix": bool(settings.confusion_matrix),
        "error_analysis": bool(settings.error_analysis),
    }
