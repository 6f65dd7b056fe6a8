"""Work whose failure must end nothing."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def optional_work(what: str) -> Iterator[None]:
    """No picture is worth a training run."""
    try:
        yield
    except Exception as error:
        warnings.warn(f"Could not {what}: {type(error).__name__}: {error}", stacklevel=3)
