"""Small values and failures that every rank must learn of. Every rank calls these together."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from pytorch_lightning import Trainer

T = TypeVar("T")


def share(trainer: Trainer, value: T) -> list[T]:
    """Each rank's value."""
    values: list[Any] = [value] * trainer.world_size
    if trainer.world_size > 1:
        with torch.inference_mode(False):  # gloo's own thread may not touch inference tensors
            dist.all_gather_object(values, value)
    return values


def together(trainer: Trainer, work: Callable[[], T]) -> list[T]:
    """Each rank's result. If one rank fails, all raise, so that none is left waiting."""
    try:
        result = work()
    except Exception as error:
        share(trainer, (None, f"On rank {trainer.global_rank}: {type(error).__name__}: {error}"))
        raise
    results = share(trainer, (result, ""))
    for _, failure in results:
        if failure:
            raise OSError(failure)
    return [result for result, _ in results]


def on_rank_zero(trainer: Trainer, work: Callable[[], T]) -> T:
    """Rank 0 works on the files, and every rank gets its result or failure."""
    results: list[Any] = together(trainer, work if trainer.is_global_zero else lambda: None)
    return results[0]
