"""How the arithmetic runs: torch's modes, and CPU threads."""

import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, TypeVar

import torch
from threadpoolctl import ThreadpoolController

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 4  # more would queue for the interpreter
_WORTH_A_THREAD = 1 << 15  # boxes, or work that takes as long
_caller = threading.local()


@contextmanager
def engine_mode(device: torch.device) -> Iterator[None]:
    """No autograd, autocast or torch thread pool, for the calling thread alone."""
    if getattr(_caller, "threads", None):  # already within
        yield
        return
    # That pool waits for its slowest thread at every operation, and training keeps cores busy.
    # `torch.set_num_threads` would also limit every thread that first uses torch meanwhile.
    _caller.threads = torch.get_num_threads()
    limits = [(runtime, runtime.get_num_threads()) for runtime in _openmp_runtimes()]
    try:
        for runtime, _ in limits:
            runtime.set_num_threads(1)
        is_autocast = torch.is_autocast_enabled(device.type)
        with (
            torch.inference_mode(),
            torch.autocast(device.type, enabled=False) if is_autocast else nullcontext(),
        ):
            yield
    finally:
        for runtime, threads in limits:
            runtime.set_num_threads(threads)
        _caller.threads = None


@cache
def _openmp_runtimes() -> list[Any]:
    return ThreadpoolController().select(user_api="openmp").lib_controllers


def thread_count(device: torch.device, work: int) -> int:
    """No more than the user lets torch have."""
    allowed = getattr(_caller, "threads", None) or torch.get_num_threads()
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
    indices = itertools.count()

    def work_on() -> None:
        with engine_mode(device):
            while (index := next(indices)) < len(items):
                results[index] = function(items[index])

    # This thread works too: if it slept, the helpers would start on its core.
    helpers = [_helpers(os.getpid()).submit(work_on) for _ in range(threads - 1)]
    try:
        work_on()
    finally:
        wait(helpers)  # so that none is at work when the caller goes on to fork
    for helper in helpers:
        helper.result()
    return [results[index] for index in range(len(items))]
