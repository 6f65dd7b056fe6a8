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

_latest_work: deque[Any] = deque(maxlen=2)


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
    device, ranks = _transport_device(data.device, group), dist.get_world_size(group)
    # gloo writes from its own thread, which may not touch inference tensors.
    with torch.inference_mode(False):
        size = torch.tensor([data.shape[0]], device=device)
        all_sizes = [torch.empty_like(size) for _ in range(ranks)]
        _all_gather(all_sizes, size, group)
        sizes = torch.cat(all_sizes).tolist()
        padded = torch.zeros(max(sizes), dtype=torch.uint8, device=device)
        padded[: data.shape[0]] = data
        gathered = [torch.empty_like(padded) for _ in range(ranks)]
        _all_gather(gathered, padded, group)
    return [part[:length] for part, length in zip(gathered, sizes, strict=True)]


def _all_gather(parts: list[Tensor], own: Tensor, group: Any) -> None:
    work: Any = dist.all_gather(parts, own, group=group, async_op=True)
    work.wait()
    # Or gloo's thread frees the tensors a moment later, for which it takes Python's locks. A loader
    # worker that is forked in that moment could wait for them for ever.
    if own.is_cpu:
        _latest_work.append(work)


def _transport_device(home: torch.device, group: Any) -> torch.device:
    """The backend decides, not the data: a rank that saw no data has to choose the same."""
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    kind = next((kind for kind, backend in backends.items() if backend != "gloo"), "cpu")
    return home if home.type == kind else torch.device(kind)
