"""Runs: groups of rows that follow one another in a flat column."""

from itertools import pairwise

import torch
from torch import Tensor

from lightning_detmap.ops.indexing import positions, sum_by, take

_BLOCK = 1024


def offsets(counts: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    """(n,) -> (n + 1,): the sum before each element, then the total."""
    sums = counts.new_zeros(counts.shape[0] + 1, dtype=dtype)
    torch.cumsum(counts, 0, dtype=dtype, out=sums[1:])
    return sums


def owners(counts: Tensor, total: int | None = None) -> Tensor:
    """[2, 0, 1] -> [0, 0, 2]. Knowing their `total` spares a wait for the device."""
    return torch.repeat_interleave(
        counts, output_size=int(counts.sum()) if total is None else total
    )


def expand_runs(first: Tensor, counts: Tensor, total: int | None = None) -> tuple[Tensor, Tensor]:
    """For each element of the runs `first[i] : first[i] + counts[i]`: its run, and itself."""
    before = offsets(counts)
    # For short runs, counting the runs that have ended is three times as fast as `owners`.
    run = sum_by(before[1:], (int(before[-1]) if total is None else total) + 1).cumsum_(0)[:-1]
    return run, take(first - before[:-1], run).add_(positions(run))


def bounded_slices(
    counts: Tensor, budget: int, total: int | None = None
) -> list[tuple[slice, int]]:
    """Consecutive slices whose counts sum to at most `budget` plus one count, and those sums."""
    total = int(counts.sum()) if total is None else total
    if total <= budget:
        return [(slice(0, counts.shape[0]), total)] if total else []
    before, marks = offsets(counts), torch.arange(0, total, budget, device=counts.device)
    starts = torch.searchsorted(before, marks)
    edges = dict(torch.stack([starts, take(before, starts)], 1).tolist()) | {len(counts): total}
    return [(slice(a, b), edges[b] - edges[a]) for a, b in pairwise(edges)]


def starts_run(values: Tensor) -> Tensor:
    """Whether each value differs from the one before it."""
    starts = torch.ones_like(values, dtype=torch.bool)
    torch.ne(values[1:], values[:-1], out=starts[1:])
    return starts


def position_in_run(values: Tensor) -> Tensor:
    """[7, 7, 3, 3, 3] -> [0, 1, 0, 1, 2]"""
    return positions(values).sub_(running_argmax(starts_run(values).view(torch.uint8)))


def running_argmax(values: Tensor) -> Tensor:
    """For each element, the index of the last maximum up to it."""
    count = values.shape[0]
    if values.is_cpu or count <= _BLOCK:
        return values.cummax(0).indices
    # CUDA scans each row in a single block, so one long row would leave the device idle.
    blocks = torch.nn.functional.pad(values, (0, -count % _BLOCK)).view(-1, _BLOCK)
    best, index = blocks.cummax(1)
    index += positions(blocks)[:, None] * _BLOCK
    block = running_argmax(best[:-1, -1])
    earlier_best, earlier = (take(one[:, -1], block)[:, None] for one in (best, index))
    index[1:] = index[1:].where(best[1:] >= earlier_best, earlier)
    return index.flatten()[:count]
