"""Gathering, and runs of rows. On the CPU a few of these use NumPy, which is faster there."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

_BLOCK = 1024


def nonzero(flags: Tensor) -> Tensor:
    """Flat indices of the true elements."""
    if flags.is_cpu:
        return torch.from_numpy(flags.numpy().ravel().nonzero()[0])
    return flags.flatten().nonzero().squeeze(1)


def skip_zeros(values: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and elements, without the zeros if leaving them out needs no wait for a device."""
    if not values.is_cpu:
        return positions(values), values
    array = values.numpy()
    filled = np.flatnonzero(array != 0)
    return torch.from_numpy(filled), torch.from_numpy(array[filled])


def take(column: Tensor, index: Tensor) -> Tensor:
    """`column[index]` for a 1-D index."""
    if column.ndim > 1 and column.is_cpu:
        return torch.from_numpy(column.numpy().take(index.numpy(), axis=0))
    return column.index_select(0, index)


def lookup(table: Tensor, index: Tensor) -> Tensor:
    """`table[index]` for a 1-D table."""
    return table.index_select(0, index.flatten()).view(index.shape)


def positions(column: Tensor) -> Tensor:
    return torch.arange(column.shape[0], device=column.device)


def offsets(counts: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    """(n,) -> (n + 1,): the sum before each element, then the total."""
    sums = counts.new_empty(counts.shape[0] + 1, dtype=dtype)
    sums[:1] = 0
    sums[1:] = counts
    return sums.cumsum_(0)


def owners(counts: Tensor, total: int | None = None) -> Tensor:
    """[2, 0, 1] -> [0, 0, 2]. Knowing their `total` spares a wait for the device."""
    return torch.repeat_interleave(
        counts, output_size=int(counts.sum()) if total is None else total
    )


def sum_by(index: Tensor, size: int, values: Tensor | None = None) -> Tensor:
    """(size,): the sum of the integer `values` at each index, or else how often it occurs."""
    if values is None:
        values = index.new_ones(1, dtype=torch.int64).expand(index.shape)
    return values.new_zeros(size).scatter_add_(0, index.long(), values)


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


def expand_runs(first: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """For each element of the runs `first[i] : first[i] + counts[i]`: its run, and itself."""
    before = offsets(counts)
    # For short runs, counting the runs that have ended is three times as fast as `owners`.
    ends = before.new_zeros(int(before[-1]) + 1)
    run = ends.scatter_add_(0, before[1:], torch.ones_like(counts)).cumsum_(0)[:-1]
    return run, take(first - before[:-1], run).add_(positions(run))


def bounded_slices(counts: Tensor, budget: int) -> Iterator[slice]:
    """Consecutive slices whose counts sum to at most `budget` plus one count."""
    before = offsets(counts)
    total = int(before[-1])
    marks = torch.arange(0, total, budget, device=counts.device)
    edges = sorted({*torch.searchsorted(before, marks).tolist(), counts.shape[0]})
    return map(slice, edges, edges[1:])


def starts_run(values: Tensor) -> Tensor:
    """Whether each value differs from the one before it."""
    starts = torch.ones_like(values, dtype=torch.bool)
    torch.ne(values[1:], values[:-1], out=starts[1:])
    return starts


def position_in_run(values: Tensor) -> Tensor:
    """[7, 7, 3, 3, 3] -> [0, 1, 0, 1, 2]"""
    starts = starts_run(values)
    return positions(values).sub_(take(nonzero(starts), starts.cumsum(0).sub_(1)))


def extremes(values: Tensor) -> tuple[int, int]:
    if not values.numel():
        return 0, 0
    low, high = torch.stack(values.aminmax()).tolist()
    return low, high


def small_codes(*columns: Tensor) -> tuple[list[Tensor], Tensor]:
    """Codes small enough to index a table, in the values' order, and each code's value."""
    lengths = [column.shape[0] for column in columns]
    bounds = [bound for column in columns if column.numel() for bound in extremes(column)]
    low, high = min(bounds, default=0), max(bounds, default=0)
    if low >= 0 and high < 8 * sum(lengths) + 4096:
        return list(columns), torch.arange(high + 1, device=columns[0].device)
    values, codes = torch.cat(columns).unique(return_inverse=True)
    return list(codes.split(lengths)), values.long()


def pair_codes(*pairs: tuple[Tensor, Tensor]) -> tuple[list[Tensor], int]:
    """`small_codes` for pairs of an index and any integer, and how many codes there may be."""
    codes, values = small_codes(*(second for _, second in pairs))
    joined = (
        code.add(first, alpha=len(values)) for code, (first, _) in zip(codes, pairs, strict=True)
    )
    codes, values = small_codes(*joined)
    return codes, len(values)
