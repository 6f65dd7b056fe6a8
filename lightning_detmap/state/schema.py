"""Records as one byte tensor: what ranks exchange, and what `state_dict` holds.

Eight bytes give the length of a JSON header, which lists the columns that follow it.
"""

import json
import math
from typing import Any

import torch
from torch import Tensor

from lightning_detmap.rules.settings import Settings
from lightning_detmap.state.records import Records

STATE_VERSION = 2
_ALIGNMENT = 8


def pack_records(records: Records, settings: Settings) -> Tensor:
    tables = {name: vars(table) for name, table in records.tables().items()}
    layout = {
        name: {key: [str(c.dtype).removeprefix("torch."), c.shape] for key, c in columns.items()}
        for name, columns in tables.items()
    }
    header = {"version": STATE_VERSION, "settings": _described(settings), "tables": layout}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    start = torch.frombuffer(bytearray(len(text).to_bytes(8, "little") + text), dtype=torch.uint8)
    pieces = [start.to(records.device)]
    for columns in tables.values():
        for column in filter(Tensor.numel, columns.values()):
            data = column.flatten().contiguous().view(torch.uint8)
            pieces += [data, data.new_zeros(-data.shape[0] % _ALIGNMENT)]
    return torch.cat(pieces)


def unpack_records(data: Tensor, settings: Settings) -> Records:
    """The columns are views of `data`."""
    cursor = 8 + int.from_bytes(data[:8].cpu().numpy().tobytes(), "little")
    header = json.loads(data[8:cursor].cpu().numpy().tobytes())
    if header["version"] > STATE_VERSION:
        raise ValueError(
            f"This MeanAP state has format version {header['version']}, but this release reads up "
            f"to {STATE_VERSION}: upgrade lightning-detmap"
        )
    if header["version"] == 1:
        header["settings"]["uncap_dense"] = False
    for name, ours in _described(settings).items():
        if (theirs := header["settings"][name]) != ours:
            raise ValueError(f"Can't use a MeanAP state with {name}={theirs} where {name}={ours}")
    tables: dict[str, dict[str, Tensor]] = {name: {} for name in header["tables"]}
    for name, columns in header["tables"].items():
        for key, (dtype_name, shape) in columns.items():
            dtype = getattr(torch, dtype_name)
            size = math.prod(shape) * dtype.itemsize
            tables[name][key] = data[cursor : cursor + size].view(dtype).view(shape)
            cursor += size + -size % _ALIGNMENT
    return Records.build(list(tables), tables.__getitem__)


def _described(settings: Settings) -> dict[str, Any]:
    return settings.describe() | {
        "extended_summary": settings.extended_summary,
        "confusion_matrix": settings.confusion_matrix,
    }
