"""Where the arithmetic runs, and how its results reach the host."""

from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor


@cache
def working_device(device: torch.device) -> torch.device:
    """`device`, or the CPU if it has no float64."""
    if device.type in ("cpu", "cuda"):  # a probe could fail for lack of memory
        return device
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return torch.device("cpu")
    return device


@lru_cache(maxsize=64)
def constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """In float64, and sent to the device only once. Don't change it."""
    return torch.tensor(values, dtype=torch.float64, device=device)


def integers(values: list[int], device: torch.device) -> Tensor:
    """NumPy reads a list five times as fast as `torch.tensor` does."""
    return torch.from_numpy(np.array(values, dtype=np.int64)).to(device)


def at_once(device: torch.device, on_cpu: int) -> int:
    """The size of a slice. A CPU wants it to fit its cache, and any other device few launches."""
    return on_cpu if device.type == "cpu" else 16 * on_cpu


def to_numpy(tensor: Tensor) -> np.ndarray:
    """A copy that the caller may change."""
    return tensor.to("cpu", copy=True).numpy()
