"""Failures that must end every rank, and those that must end nothing."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist


@contextmanager
def optional_work(what: str) -> Iterator[None]:
    """No picture is worth a training run."""
    try:
        yield
    except Exception as error:
        warnings.warn(f"Could not {what}: {type(error).__name__}: {error}", stacklevel=3)


def raise_on_all_ranks(failure: str | None, ranks: int) -> None:
    """Every rank calls this, and all raise the first rank's failure if there is one."""
    if ranks > 1:
        failures: list[str | None] = [None] * ranks
        with torch.inference_mode(False):
            dist.all_gather_object(failures, failure)
        if first := next(filter(None, failures), None):
            raise ValueError(first)
