"""Where and how the engine runs: its device, torch's modes, and CPU threads."""

import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 4  # more would queue for the interpreter
_WORTH_A_THREAD = 1 << 15  # boxes, or work that takes as long
_users = threading.local()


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


@contextmanager
def engine_mode(device: torch.device) -> Iterator[None]:
    """No autograd, autocast or torch thread pool. The user's settings are put back after."""
    # That pool waits for its slowest thread at every operation, and training keeps cores busy.
    threads, outer = torch.get_num_threads(), getattr(_users, "threads", None)
    _users.threads = outer or threads
    torch.set_num_threads(1)
    try:
        with torch.inference_mode(), torch.autocast(device.type, enabled=False):
            yield
    finally:
        torch.set_num_threads(threads)
        _users.threads = outer


def thread_count(device: torch.device, work: int) -> int:
    """No more than the user lets torch have."""
    allowed = getattr(_users, "threads", None) or torch.get_num_threads()
    return (
        max(1, min(allowed, _MOST_THREADS, work // _WORTH_A_THREAD)) if device.type == "cpu" else 1
    )


@cache
def _helpers(process: int) -> ThreadPoolExecutor:
    """By process, since threads don't survive a fork."""
    return ThreadPoolExecutor(_MOST_THREADS - 1, "lightning-detmap")


def in_parallel(
    function: Callable[[T], R], items: Sequence[T], device: torch.device, work: int
) -> list[R]:
    """Whole tasks side by side, whose threads meet only at the end. `work` is their sum."""
    threads = min(thread_count(device, work), len(items))
    if threads <= 1:
        return [function(item) for item in items]
    results: dict[int, R] = {}
    turns = itertools.count()

    def take_turns() -> None:
        with torch.inference_mode():
            while (index := next(turns)) < len(items):
                results[index] = function(items[index])

    # A new thread takes torch's thread count as it is now. This one works too: if it slept, the
    # helpers would start on its core.
    with engine_mode(device):
        helpers = [_helpers(os.getpid()).submit(take_turns) for _ in range(threads - 1)]
        take_turns()
        for helper in helpers:
            helper.result()
    return [results[index] for index in range(len(items))]
