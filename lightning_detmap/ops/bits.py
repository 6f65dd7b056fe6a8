"""Flags packed into the bits of 64-bit words."""

import numpy as np
import torch
from torch import Tensor


def pack_bits(flags: Tensor) -> Tensor:
    """(n, length) bool -> (n, ceil(length / 64)) int64, first flag in the lowest bit."""
    if flags.is_cpu:
        packed = torch.from_numpy(np.packbits(flags.numpy(), axis=1, bitorder="little"))
    else:
        # A true byte may be 255, as from PIL. The product gathers eight bytes' lowest bits
        # in its top byte.
        words = _as_words(flags.view(torch.uint8) != 0).mul_(0x0102040810204080)
        packed = words.view(torch.uint8)[:, 7::8]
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
    if words.is_cpu and hasattr(np, "bitwise_count"):  # since NumPy 2
        return torch.from_numpy(np.bitwise_count(words.numpy().view(np.uint64)))
    sums = words - (words >> 1).bitwise_and_(0x5555555555555555)
    upper = (sums >> 2).bitwise_and_(0x3333333333333333)
    sums.bitwise_and_(0x3333333333333333).add_(upper)
    sums.add_(torch.bitwise_right_shift(sums, 4, out=upper)).bitwise_and_(0x0F0F0F0F0F0F0F0F)
    return sums.mul_(0x0101010101010101).bitwise_right_shift_(56)
