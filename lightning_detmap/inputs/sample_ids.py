"""Sample ids, which make an image count once and order tied confidences."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

SampleIds = Sequence[int | None] | Tensor | np.ndarray


def read_ids(ids: Any, images: int) -> list[int | None]:
    if ids is None:
        return [None] * images
    try:
        values = ids.tolist() if hasattr(ids, "tolist") else ids
        numbers = [None if value is None else operator.index(value) for value in values]
    except TypeError:
        raise ValueError(f"Expected `sample_ids` to be integers, but got {ids!r:.80}") from None
    if len(numbers) != images:
        raise ValueError(f"Expected {images} `sample_ids`, one per image, but got {len(numbers)}")
    if any(number and not -(2**63) <= number < 2**63 for number in numbers):
        raise ValueError(f"Expected `sample_ids` to fit in 64 bits, but got {ids!r:.80}")
    return numbers
