"""Sums of floats as integers, since the order in which a GPU adds floats varies from run to run.

A running sum may wrap around. The difference of two is still right if it is in range itself.
"""

from torch import Tensor


def to_fixed(values: Tensor, bits: int) -> Tensor:
    """float64 -> int64, for sums that stay below `2 ** bits` in size."""
    return (values * 2.0 ** (62 - bits)).round_().long()


def from_fixed(sums: Tensor, bits: int) -> Tensor:
    return sums.double().mul_(2.0 ** (bits - 62))
