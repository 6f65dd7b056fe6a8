"""Medians of interleaved runs, so that drift in the machine's speed hits every contestant."""

import contextlib
import gc
import io
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Timing(NamedTuple):
    ms: float
    result: Any


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def race(contestants: Mapping[str, Callable[[], Any]], repeats: int) -> dict[str, Timing]:
    """One untimed round, then `repeats` timed ones. With 0, that one round is timed."""
    times: dict[str, list[float]] = {name: [] for name in contestants}
    results = {}
    gc.freeze()  # or whoever triggers a collection pays for walking the whole workload
    for _ in range(repeats + 1):
        for name, run in contestants.items():
            gc.collect()
            with quiet():
                start = time.perf_counter()
                results[name] = run()
                if torch.cuda.is_initialized():
                    torch.cuda.synchronize()
                times[name].append(1e3 * (time.perf_counter() - start))
    gc.unfreeze()
    return {
        name: Timing(statistics.median(times[name][-repeats:]), results[name])
        for name in contestants
    }


def print_row(name: str, *cells: object) -> None:
    """At once, since a whole table takes minutes."""
    texts = [f"{cell:,.1f}" if isinstance(cell, float) else str(cell) for cell in cells]
    print(f"{name:<44}", *(f"{text:>15}" for text in texts), flush=True)
