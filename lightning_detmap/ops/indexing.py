"""Tensor operations that know nothing of detection. A few use NumPy on the CPU, for speed."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor


def numpy_can_read(tensor: Tensor) -> bool:
    return tensor.is_cpu


def nonzero(flags: Tensor) -> Tensor:
    """Flat indices of the true elements."""
    if numpy_can_read(flags):
        return torch.from_numpy(flags.numpy().ravel().nonzero()[0])
    return flags.flatten().nonzero().squeeze(1)


def skip_zeros(values: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and elements, without the zeros if leaving them out needs no wait for a device."""
    if not numpy_can_read(values):
        return positions(values), values
    array = values.numpy()
    filled = np.flatnonzero(array != 0)
    return torch.from_numpy(filled), torch.from_numpy(array[filled])


def exceeds(left: Tensor, right: Tensor | float) -> Tensor:
    """`left > right`"""
    if numpy_can_read(left):
        return torch.from_numpy(
            left.numpy() > (right.numpy() if isinstance(right, Tensor) else right)
        )
    return left > right


def take(column: Tensor, index: Tensor) -> Tensor:
    """`column[index]` for a 1-D index."""
    if column.ndim > 1 and numpy_can_read(column):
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


def owners(counts: Tensor) -> Tensor:
    """[2, 0, 1] -> [0, 0, 2]"""
    return torch.repeat_interleave(counts)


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


def falling_keys(values: Tensor) -> list[Tensor]:
    """Keys for `sort_order` that put the largest float first. No NaN or -0.0."""
    width = 8 * values.element_size()
    bits = values.view(torch.int32 if width == 32 else torch.int64)
    key = (bits >> (width - 1)).bitwise_and_(2 ** (width - 1) - 1).bitwise_xor_(bits).bitwise_not_()
    return [key] if width == 32 else [key >> 32, key & (2**32 - 1)]


def sort_order(*keys: Tensor) -> Tensor:
    """The stable order by the first integer key, then the second... Each may span 32 bits.

    The keys and the row number are packed into one integer, which sorts several times as fast as
    an argsort. Keys that don't fit take another pass.
    """
    index_bits = keys[0].shape[0].bit_length()
    spans = [(key, low, (high - low).bit_length()) for key in keys for low, high in [extremes(key)]]
    order = None
    while spans:
        fitting = [spans.pop()]
        while spans and index_bits + sum(bits for *_, bits in [spans[-1], *fitting]) <= 63:
            fitting.insert(0, spans.pop())
        (key, low, _), *rest = fitting
        packed = key.to(torch.int64, copy=True).sub_(low)
        for key, low, bits in rest:
            packed.bitwise_left_shift_(bits).add_(key).sub_(low)
        if order is not None:
            packed = take(packed, order)
        packed = positions(packed).add_(packed, alpha=1 << index_bits)
        step = _sorted(packed).bitwise_and_((1 << index_bits) - 1)
        order = step if order is None else take(order, step)
    assert order is not None
    return order


def _sorted(values: Tensor) -> Tensor:
    if numpy_can_read(values):
        values.numpy().sort()
        return values
    return values.sort().values


def pack_bits(flags: Tensor) -> Tensor:
    """(n, length) bool -> (n, ceil(length / 64)) int64, first flag in the lowest bit."""
    if numpy_can_read(flags):
        packed = torch.from_numpy(np.packbits(flags.numpy(), axis=1, bitorder="little"))
    else:
        # A true byte may be 255, as from PIL. The product gathers eight bytes' lowest bits.
        packed = (_as_words(flags.view(torch.uint8) != 0) * 0x0102040810204080 >> 56).to(
            torch.uint8
        )
    return _as_words(packed)


def _as_words(rows: Tensor) -> Tensor:
    count, length = rows.shape
    if not rows.numel():
        return rows.new_zeros((count, -(-length // 8)), dtype=torch.int64)
    if length % 8 or rows.storage_offset() % 8:
        rows = torch.nn.functional.pad(rows, (0, -length % 8))
    return rows.contiguous().view(-1).view(torch.int64).view(count, -1)


def count_bits(words: Tensor) -> Tensor:
    """The number of set bits in each int64."""
    if numpy_can_read(words):
        return torch.from_numpy(np.bitwise_count(words.numpy().view(np.uint64)))
    words = words - (words >> 1 & 0x5555555555555555)
    words = (words & 0x3333333333333333) + (words >> 2 & 0x3333333333333333)
    return (words + (words >> 4) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101 >> 56
