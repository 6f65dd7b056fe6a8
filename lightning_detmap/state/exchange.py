"""Brings every rank's match records to every rank, in two collectives."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_detmap.ops.indexing import positions
from lightning_detmap.ops.threads import engine_mode
from lightning_detmap.rules.settings import Settings
from lightning_detmap.state.records import MatchRecords, join_records
from lightning_detmap.state.schema import pack_records, unpack_records

_latest_work: deque[Any] = deque(maxlen=64)


def gather_records(
    records: MatchRecords,
    settings: Settings,
    gather: Callable | None = None,
    group: Any = None,
    stay: bool = False,
) -> MatchRecords:
    """Each rank's first image, then each one's second: the order in which a sampler dealt them.

    Unless they are to `stay` on their device, they end on that of the backend.
    """
    parts = (gather or gather_bytes)(pack_records(records, settings), group=group)
    device = records.device if stay or parts[0].is_cpu else parts[0].device
    with engine_mode(device):
        by_rank = [unpack_records(part, settings) for part in parts]
        arrival = torch.cat([positions(one.images.ids).to(device) for one in by_rank])
        return join_records(by_rank, device).select_images(arrival.argsort(stable=True))


def gather_bytes(data: Tensor, group: Any = None) -> list[Tensor]:
    """Each rank's 1-D uint8 tensor, of any length and from any device."""
    device = _transport_device(data.device, group)
    # gloo writes from its own thread, which may not touch inference tensors.
    with torch.inference_mode(False):
        sizes = torch.cat(_all_gather(torch.tensor([len(data)], device=device), group)).tolist()
        padded = torch.zeros(max(sizes), dtype=torch.uint8, device=device)
        padded[: len(data)] = data
        gathered = _all_gather(padded, group)
    return [part[:length] for part, length in zip(gathered, sizes, strict=True)]


def _all_gather(own: Tensor, group: Any) -> list[Tensor]:
    """`own` is not to be used afterwards."""
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    work: Any = dist.all_gather(parts, own, group=group, async_op=True)
    work.wait()
    gathered = [part.detach() for part in parts]
    # If gloo's thread were the last to hold these tensors, it would take Python's locks to free
    # them, and a loader worker forked in that moment would wait for those locks for ever. So they
    # are kept a while, without their memory.
    if own.is_cpu:
        _latest_work.append(work)
        for tensor in (own, *parts):
            tensor.data = tensor.new_empty(0)
    return gathered


def _transport_device(home: torch.device, group: Any) -> torch.device:
    """The backend decides, not the data: a rank that saw no data has to choose the same."""
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    kind = next((kind for kind, backend in backends.items() if backend != "gloo"), "cpu")
    return home if home.type == kind else torch.device(kind)
