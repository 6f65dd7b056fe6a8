"""Integers of any size, such as labels, as codes that can index a table."""

import torch
from torch import Tensor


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
