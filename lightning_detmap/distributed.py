"""Brings every rank's bytes to every rank, in two collectives."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def gather_bytes(data: Tensor, group: Any = None) -> list[Tensor]:
    """Each rank's 1-D uint8 tensor, of any length and from any device."""
    device, ranks = _transport_device(data.device, group), dist.get_world_size(group)
    # gloo writes from its own thread, which may not touch inference tensors.
    with torch.inference_mode(False):
        size = torch.tensor([data.shape[0]], device=device)
        all_sizes = [torch.empty_like(size) for _ in range(ranks)]
        dist.all_gather(all_sizes, size, group=group)
        sizes = torch.cat(all_sizes).tolist()
        padded = torch.zeros(max(sizes), dtype=torch.uint8, device=device)
        padded[: data.shape[0]] = data
        gathered = [torch.empty_like(padded) for _ in range(ranks)]
        dist.all_gather(gathered, padded, group=group)
    return [part[:length] for part, length in zip(gathered, sizes, strict=True)]


def _transport_device(home: torch.device, group: Any) -> torch.device:
    """The backend decides, not the data: a rank that saw no data has to choose the same."""
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    kind = next((kind for kind, backend in backends.items() if backend != "gloo"), "cpu")
    return home if home.type == kind else torch.device(kind)
