"""Gathering, and runs of rows. On the CPU a few of these use NumPy, which is faster there."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

_BLOCK = 1024
_FEW_EDGES = 32


def nonzero(flags: Tensor) -> Tensor:
    """Flat indices of the true elements."""
    if flags.is_cpu:
        return torch.from_numpy(flags.numpy().ravel().nonzero()[0])
    return flags.flatten().nonzero().squeeze(1)


def without_zeros(values: Tensor) -> tuple[Tensor, Tensor]:
    """The indices of the elements that are not zero, and those elements."""
    filled = nonzero(torch.from_numpy(values.numpy() != 0) if values.is_cpu else values)
    return filled, take(values, filled)


def count_by(index: Tensor, size: int, flags: Tensor) -> Tensor:
    """(size,): how many of the few true `flags` each index has."""
    if flags.is_cpu:
        return sum_by(take(index, nonzero(flags)), size)
    return sum_by(index, size, flags.long())  # leaving out the others would need a wait


def is_finite(values: Tensor) -> Tensor:
    return torch.from_numpy(np.isfinite(values.numpy())) if values.is_cpu else values.abs() < np.inf


def count_reached(values: Tensor, edges: Tensor) -> Tensor:
    """How many of the rising `edges` each value reaches. NaN reaches none."""
    if values.is_cpu and edges.shape[0] <= _FEW_EDGES:  # a binary search mispredicts its branches
        reached = values.numpy() >= edges.numpy()[:, None]
        return torch.from_numpy(reached.view(np.uint8).sum(0, np.uint8).astype(np.int32))
    return torch.bucketize(values.nan_to_num(-np.inf, np.inf, -np.inf), edges, right=True)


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
    sums = counts.new_zeros(counts.shape[0] + 1, dtype=dtype)
    torch.cumsum(counts, 0, dtype=dtype, out=sums[1:])
    return sums


def owners(counts: Tensor, total: int | None = None) -> Tensor:
    """[2, 0, 1] -> [0, 0, 2]. Knowing their `total` spares a wait for the device."""
    return torch.repeat_interleave(
        counts, output_size=int(counts.sum()) if total is None else total
    )


def sum_by(index: Tensor, size: int, values: Tensor | None = None) -> Tensor:
    """(size,): the sum of the integer `values` at each index, or else how often it occurs."""
    if values is None and index.is_cpu:  # elsewhere, it would wait twice
        return index.bincount(minlength=size)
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


def extremes(*columns: Tensor) -> list[tuple[int, int]]:
    """Each one's lowest and highest, in one read. An empty one gives zeros."""
    ends = [end for column in columns if column.numel() for end in column.aminmax()]
    values = iter(torch.stack(ends).tolist() if ends else ())
    return [(next(values), next(values)) if column.numel() else (0, 0) for column in columns]


def small_codes(
    *columns: Tensor, span: tuple[int, int] | None = None
) -> tuple[list[Tensor], Tensor | int]:
    """Codes small enough to index a table, in the values' order.

    Args:
        columns: Of integers.
        span: Bounds on them, if they are known.

    Returns:
        The codes, and each code's value. If the values serve as codes, only their number.
    """
    lengths = [column.shape[0] for column in columns]
    lows, highs = zip(*([span] if span else extremes(*columns)), strict=True)
    if min(lows) >= 0 and max(highs) < 8 * sum(lengths) + 4096:
        return list(columns), max(highs) + 1
    values, codes = torch.cat(columns).unique(return_inverse=True)
    return list(codes.split(lengths)), values.long()


def pair_codes(
    *pairs: tuple[Tensor, Tensor], indices: int, span: tuple[int, int] | None = None
) -> tuple[list[Tensor], int]:
    """`small_codes` for pairs of one of so many `indices` and any integer, and their number."""
    codes, values = small_codes(*(second for _, second in pairs), span=span)
    size = code_count(values)
    joined = (code.add(first, alpha=size) for code, (first, _) in zip(codes, pairs, strict=True))
    codes, values = small_codes(*joined, span=(0, max(indices * size - 1, 0)))
    return codes, code_count(values)


def code_count(values: Tensor | int) -> int:
    return values if isinstance(values, int) else values.shape[0]
