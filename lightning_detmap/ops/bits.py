"""Flags packed into the bits of 64-bit words."""

import numpy as np
import torch
from torch import Tensor


def pack_bits(flags: Tensor) -> Tensor:
    """(n, length) bool -> (n, ceil(length / 64)) int64, first flag in the lowest bit."""
    if flags.is_cpu:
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
    if words.is_cpu and hasattr(np, "bitwise_count"):  # since NumPy 2
        return torch.from_numpy(np.bitwise_count(words.numpy().view(np.uint64)))
    words = words - (words >> 1 & 0x5555555555555555)
    words = (words & 0x3333333333333333) + (words >> 2 & 0x3333333333333333)
    return (words + (words >> 4) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101 >> 56
