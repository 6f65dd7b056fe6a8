"""Stable sorting by several keys, among them falling floats."""

import torch
from torch import Tensor

from lightning_detmap.ops.indexing import extremes, positions, take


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
    if values.is_cpu:
        values.numpy().sort()
        return values
    return values.sort().values
