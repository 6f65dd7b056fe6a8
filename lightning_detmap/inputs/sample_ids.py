"""Sample ids, which make an image count once and order tied confidences."""

import operator
import os
from collections.abc import Iterable
from typing import Any

SampleId = int | str
SampleIds = Iterable[Any]  # an integer, a string or a path per image


def read_ids(ids: Any, images: int) -> list[SampleId | None]:
    if ids is None:
        return [None] * images
    try:
        values = ids.tolist() if hasattr(ids, "tolist") else ids
        is_single = not isinstance(values, Iterable) or isinstance(values, str)
        read = [
            one if type(one) is int else _read_id(one)
            for one in ([values] if is_single else values)
        ]
    except (TypeError, ValueError):
        raise ValueError(
            f"Expected `sample_ids` to be integers or strings, but got {ids!r:.80}"
        ) from None
    if len(read) != images:
        raise ValueError(f"Expected {images} `sample_ids`, one per image, but got {len(read)}")
    if any(isinstance(one, int) and not -(2**63) <= one < 2**63 for one in read):
        raise ValueError(f"Expected `sample_ids` to fit in 64 bits, but got {ids!r:.80}")
    return read


def _read_id(value: Any) -> SampleId | None:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        [value] = value
    if value is None or isinstance(value, str | os.PathLike):
        return None if value is None else str(os.fspath(value))
    return int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
