"""Small values and failures that every rank must learn of. Every rank calls these together."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from pytorch_lightning import Trainer

from lightning_detmap.state.exchange import gather_bytes

T = TypeVar("T")


def all_gather(trainer: Trainer, value: T) -> list[T]:
    """Each rank's value."""
    if trainer.world_size == 1:
        return [value]
    data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
    return [pickle.loads(part.cpu().numpy().tobytes()) for part in gather_bytes(data)]


def together(trainer: Trainer, work: Callable[[], T]) -> list[T]:
    """Each rank's result. If one rank fails, all raise, so that none is left waiting."""
    try:
        result = work()
    except Exception as error:
        failure = f"On rank {trainer.global_rank}: {type(error).__name__}: {error}"
        all_gather(trainer, (None, failure))
        raise
    results = all_gather(trainer, (result, ""))
    for _, failure in results:
        if failure:
            raise OSError(failure)
    return [result for result, _ in results]


def on_rank_zero(trainer: Trainer, work: Callable[[], T]) -> T:
    """Rank 0 works on the files, and every rank gets its result or failure."""
    results: list[Any] = together(trainer, work if trainer.is_global_zero else lambda: None)
    return results[0]
