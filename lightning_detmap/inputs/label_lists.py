"""Lists of labels that describe a whole image, such as the classes that it is known to lack."""

from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_detmap.inputs.fields import LABEL_LISTS, Annotations, as_tensor, has_fractions


class LabelLists(NamedTuple):
    counts: list[int]  # per image
    labels: Tensor  # end to end


def read_label_lists(images: Annotations) -> dict[str, list[LabelLists]]:
    """By key, as one part each. An image may lack one of the lists, which is then empty."""
    keys = [field.key for field in LABEL_LISTS]
    for index, image in enumerate(images):
        if all(image.get(key) is None for key in keys):
            raise ValueError(
                f"Expected target[{index}] to have {keys[0]!r}, since only the classes that an "
                "image has or is known to lack are scored in it. If there are none, give []."
            )
    return {key: [_joined([image.get(key) for image in images], key)] for key in keys}


def _joined(lists: list[Any], key: str) -> LabelLists:
    with suppress(TypeError, ValueError, RuntimeError):  # unless they are all tidy tensors
        if (labels := torch.cat(lists)).ndim == 1 and not labels.is_floating_point():
            return LabelLists([*map(Tensor.numel, lists)], labels.long())
    try:
        rows = [[] if one is None else _as_list(one) for one in lists]
        labels = as_tensor(list(chain.from_iterable(rows)))
        if labels.ndim != 1 or has_fractions(labels):
            raise ValueError("they are not whole numbers")
    except (TypeError, ValueError) as error:
        raise ValueError(f"Expected each target's {key!r} to list labels: {lists!r:.80}") from error
    return LabelLists([*map(len, rows)], labels.long())


def _as_list(labels: Any) -> list:
    return labels.flatten().tolist() if hasattr(labels, "flatten") else list(labels)
