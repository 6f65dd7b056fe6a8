"""One side of a batch, in whatever container it came, as a list with a dict per image."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_detmap.inputs.fields import LABELS, Annotations, Field, Side, as_tensor

_ARRAYS = (Tensor, np.ndarray)


def is_batched(value: Any) -> bool:
    """Whether it is one dict whose labels have a row, or a list entry, per image."""
    labels = value.get(LABELS.key) if isinstance(value, Mapping) else None
    if isinstance(labels, list | tuple):
        return all(isinstance(row, list | tuple) or getattr(row, "ndim", 0) > 0 for row in labels)
    return getattr(labels, "ndim", 0) >= 2 and is_padded_batch(value)


def is_padded_batch(value: Mapping[str, Any]) -> bool:
    """Labels of shape (n, 1) may be one image's, so some field must have another axis too."""
    leading = value[LABELS.key].shape[:2]
    return any(getattr(one, "ndim", 0) > 2 and one.shape[:2] == leading for one in value.values())


def per_image(value: Any, side: Side, fields: Sequence[Field]) -> Annotations:
    if isinstance(value, list | tuple):
        return value
    if is_batched(value):
        _check_padding_of_lists(value, fields)
        return _split(_with_padding_marked(value, fields))
    is_array = isinstance(value, _ARRAYS) and value.dtype != object
    if isinstance(value, Iterable) and not isinstance(value, Mapping | str | set) and not is_array:
        return list(value)
    raise ValueError(
        f"Expected `{side}` to be a list with one dict per image, or one dict of batched tensors, "
        f"but got {describe(value)}"
    )


def describe(value: Any, depth: int = 2) -> str:
    """For an error message."""
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)}"
    if isinstance(value, _ARRAYS):
        return f"a {type(value).__name__} of shape {tuple(value.shape)}"
    if isinstance(value, list | tuple) and value and depth:
        return f"a {type(value).__name__} that starts with {describe(value[0], depth - 1)}"
    return "None" if value is None else f"a {type(value).__name__}"


def _with_padding_marked(batch: Mapping[str, Any], fields: Sequence[Field]) -> Mapping[str, Any]:
    """In a padded tensor, a row that is zero in every field is padding too."""
    required = [batch.get(field.key) for field in fields if not field.optional]
    if not all(isinstance(one, _ARRAYS) for one in [batch[LABELS.key], *required]):
        return batch
    labels, columns = as_tensor(batch[LABELS.key]), [as_tensor(one) for one in required]
    if any(column.shape[:2] != labels.shape[:2] for column in columns):
        return batch
    optional = [batch.get(field.key) for field in fields if field.optional and not field.per_image]
    columns += [
        as_tensor(one) > 0
        for one in optional
        if isinstance(one, _ARRAYS) and one.shape[:2] == labels.shape[:2]
    ]
    filled = [column[..., None].flatten(2).any(2).to(labels.device) for column in columns]
    is_filled = torch.stack(filled).any(0).bool().view(*labels.shape[:2], *[1] * (labels.ndim - 2))
    signed = labels if labels.is_floating_point() else labels.long()
    return {**batch, LABELS.key: signed.where(is_filled, -1)}


def _check_padding_of_lists(batch: Mapping[str, Any], fields: Sequence[Field]) -> None:
    for key in (field.key for field in fields if field.per_image):
        lists = batch.get(key)
        if isinstance(lists, _ARRAYS) and lists.ndim == 2 and (lists[:, 1:] == 0).any():
            raise ValueError(
                f"Can't tell whether a 0 in {key!r} is padding or a label: pad with -1, and put "
                "the label 0 first"
            )


def _split(batch: Mapping[str, Any]) -> list[dict[str, Any]]:
    images = len(batch[LABELS.key])
    rows = {
        key: value
        for key, value in batch.items()
        if (isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0)
        and len(value) == images
    }
    return [{key: value[i] for key, value in rows.items()} for i in range(images)]
