"""Finding, gathering and counting rows. On the CPU a few use NumPy, which is faster there."""

import numpy as np
import torch
from torch import Tensor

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
    return sum_by(index, size, flags.long())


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


def sum_by(index: Tensor, size: int, values: Tensor | None = None) -> Tensor:
    """(size,): the sum of the integer `values` at each index, or else how often it occurs."""
    if values is None and index.is_cpu:  # elsewhere, it would wait twice
        return index.bincount(minlength=size)
    if values is None:
        values = index.new_ones(1, dtype=torch.int64).expand(index.shape)
    return values.new_zeros(size).scatter_add_(0, index.long(), values)
