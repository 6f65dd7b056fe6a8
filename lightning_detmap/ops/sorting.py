"""Stable sorting by several keys, among them falling floats."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lightning_detmap.ops.codes import extremes
from lightning_detmap.ops.indexing import positions, take


def falling_keys(values: Tensor) -> list[Tensor]:
    """Keys for `sort_order` that put the largest float first. No NaN or -0.0."""
    width = 8 * values.element_size()
    bits = values.view(torch.int32 if width == 32 else torch.int64)
    key = (bits >> (width - 1)).bitwise_and_(2 ** (width - 1) - 1).bitwise_xor_(bits).bitwise_not_()
    return [key] if width == 32 else [key >> 32, (key & (2**32 - 1)).sub_(2**31)]


def sort_order(*keys: Tensor) -> Tensor:
    """The stable order by the first integer key, then the second... Each must fit in an int32."""
    order = None
    for packed in (_packed_for_cpu if keys[0].is_cpu else _packed_in_pairs)(keys):
        step = _stable_order(packed if order is None else take(packed, order))
        order = step if order is None else take(order, step)
    assert order is not None
    return order


def _packed_in_pairs(keys: Sequence[Tensor]) -> Iterator[Tensor]:
    """The last keys first. Finding out whether more would fit needs a wait for the device."""
    for end in range(len(keys), 0, -2):
        last = keys[end - 1]
        yield last if end == 1 else (last.long() + 2**31).add_(keys[end - 2], alpha=2**32)


def _packed_for_cpu(keys: Sequence[Tensor]) -> Iterator[Tensor]:
    """The last keys first, as many in one integer as leave room for a row number."""
    room = 63 - keys[0].shape[0].bit_length()
    spans = [
        (key, low, (high - low).bit_length())
        for key, (low, high) in zip(keys, extremes(*keys), strict=True)
    ]
    while spans:
        fitting = [spans.pop()]
        while spans and sum(bits for *_, bits in [spans[-1], *fitting]) <= room:
            fitting.insert(0, spans.pop())
        (key, low, _), *rest = fitting
        packed = key.to(torch.int64, copy=True).sub_(low)
        for key, low, bits in rest:
            packed.bitwise_left_shift_(bits).add_(key).sub_(low)
        yield packed


def _stable_order(packed: Tensor) -> Tensor:
    """On the CPU it overwrites `packed`."""
    if not packed.is_cpu:
        return packed.sort(stable=True).indices
    # Sorting the row number along within the key is several times as fast as an argsort.
    rows = 1 << packed.shape[0].bit_length()
    packed.mul_(rows).add_(positions(packed))
    packed.numpy().sort()
    return packed.bitwise_and_(rows - 1)
