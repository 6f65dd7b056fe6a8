"""Which sample became which image of a batch. A collate function may sort or drop samples.

An image is recognised by its marks: the objects and values that it still shares with its sample.
"""

import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

_ARRAYS = (Tensor, np.ndarray)
_SCALARS = (str, bytes, int, float, np.generic)
_DEPTH, _WIDTH = 4, 16  # of the search within one sample
_PATCH = 8  # pixels
_VALUES = 32  # read from one array


class Digest(NamedTuple):
    """Tells whether two ranks loaded the same sample."""

    everything: int
    labels: int  # only what augmentation leaves alone: text, and integers in at most one axis


class SampleMarks:
    """Made before collating, which may change the samples in place."""

    def __init__(self, samples: Sequence[Any]) -> None:
        self._parts = [list(_parts(sample)) for sample in samples]

    def origins(self, batch: Any) -> dict[int, list[int]]:
        """For each number of images that the batch may hold, the sample behind each."""
        count = len(self._parts)
        candidates: dict[int, list[set[int]]] = {}
        # Single numbers coincide easily, so they come last and can't overrule the rest.
        sequences = sorted(_sequences(batch, count), key=lambda rows: _is_number(rows[0]))
        for marks_of in (_object_marks, _value_marks):  # the first is far cheaper, and often enough
            owners = defaultdict(set)
            for position, parts in enumerate(self._parts):
                for mark in marks_of(parts):
                    owners[mark].add(position)
            for rows in sequences:
                found = _owners_of_rows(rows, marks_of, owners, count) or []
                earlier = candidates.get(len(found), found)
                common = [a & b for a, b in zip(found, earlier, strict=True)]
                if common and all(common):
                    candidates[len(common)] = common
                    if len(common) == count and all(len(one) == 1 for one in common):
                        return _assigned(candidates)
            if any(all(len(one) == 1 for one in found) for found in candidates.values()):
                break
        return _assigned(candidates)


def rows_behind(targets: Sequence[Any], batch: Any, rows: int) -> list[int] | None:
    """Which of a batch's rows each of the targets is, if only some were passed on."""
    sequences = [one for one in _sequences(batch, rows) if len(one) == rows and one is not batch]
    marks = SampleMarks([[sequence[row] for sequence in sequences] for row in range(rows)])
    return marks.origins({"targets": list(targets)}).get(len(targets)) if targets else []


def digest(sample: Any) -> Digest:
    everything = labels = 0
    for part in _parts(sample, width=None):
        if isinstance(part, _SCALARS):
            data, is_label = repr(part).encode(), not isinstance(part, float | np.floating)
        elif isinstance(part, (*_ARRAYS, Image.Image)):
            array = _numbers(part)
            data, is_label = array.tobytes(), array.ndim <= 1 and array.dtype.kind != "f"
        else:
            continue
        everything = zlib.crc32(data, everything)
        labels = zlib.crc32(data, labels) if is_label else labels
    return Digest(everything, labels)


def _children(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, (*_ARRAYS, *_SCALARS, Image.Image)):
        return ()
    return (value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).values()


def _parts(value: Any, depth: int = _DEPTH, width: int | None = _WIDTH) -> Iterator[Any]:
    yield value
    for child in islice(_children(value), width if depth else 0):
        yield from _parts(child, depth - 1, width)


def _sequences(batch: Any, longest: int, depth: int = _DEPTH) -> Iterator[Any]:
    """Every list or array in the batch that could have a row per image."""
    has_rows = isinstance(batch, list | tuple) or (isinstance(batch, _ARRAYS) and batch.ndim)
    if has_rows and 0 < len(batch) <= longest:
        yield batch
    for child in islice(_children(batch), _WIDTH if depth else 0):
        yield from _sequences(child, longest, depth - 1)


def _owners_of_rows(
    rows: Any, marks_of: Callable, owners: Mapping, samples: int
) -> list[set[int]] | None:
    """The samples that each row may come from. None if the rows are not one per sample."""
    found: list[set[int] | None] = []
    for row in rows:
        known = [owners[mark] for mark in marks_of(_parts(row)) if mark in owners]
        if not known and getattr(rows, "ndim", 0) < 2:  # else the row may be all padding
            return None
        found.append(set.intersection(*known) if known else None)
    marked = [one for one in found if one is not None]
    if not marked or not all(marked) or len(set().union(*marked)) < len(marked):
        return None
    return [one or set(range(samples)) for one in found]


def _assigned(candidates: Mapping[int, list[set[int]]]) -> dict[int, list[int]]:
    """The surest rows choose first. Samples that look alike stay in their order."""
    origins = {}
    for count, rows in candidates.items():
        row_of: dict[int, int] = {}
        for row, samples in sorted(enumerate(rows), key=lambda pair: len(pair[1])):
            if free := samples - row_of.keys():
                row_of[min(free)] = row
        if len(row_of) == count:
            origins[count] = sorted(row_of, key=row_of.__getitem__)
    return origins


def _object_marks(parts: Iterable[Any]) -> Iterator[Hashable]:
    # Python shares equal numbers and empty tuples between unrelated places.
    return (id(part) for part in parts if not isinstance(part, (*_SCALARS, tuple, type(None))))


def _value_marks(parts: Iterable[Any]) -> Iterator[Hashable]:
    for part in parts:
        if isinstance(part, _SCALARS):
            yield part
        elif isinstance(part, Image.Image):
            yield _picture_mark(np.atleast_3d(np.asarray(part.crop((0, 0, _PATCH, _PATCH)))))
        elif isinstance(part, _ARRAYS) and part.ndim == 0:
            yield part.item()
        elif isinstance(part, _ARRAYS) and 0 not in part.shape:
            flat = part.reshape(-1)
            yield (*part.shape, *flat[:: -(-len(flat) // _VALUES)].tolist())
            if part.ndim > 1:  # padding leaves the start of the first row as it is
                yield "start", *part[(0,) * (part.ndim - 1)][:4].tolist()
            if part.ndim == 3:
                yield _picture_mark(part)


def _picture_mark(picture: Any) -> Hashable:
    """Where the first channel rises and falls in one corner. Normalising and padding keep that."""
    channel = picture[..., 0] if picture.shape[-1] < picture.shape[0] else picture[0]
    corner = _numbers(channel[:_PATCH, :_PATCH]).astype(float).ravel()
    return "picture", np.sign(np.diff(corner)).astype(np.int8).tobytes()


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "ndim", None) == 0


def _numbers(value: Any) -> np.ndarray:
    if not isinstance(value, Tensor):
        return np.asarray(value)
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
