"""The names of the subsets that each image belongs to."""

from collections.abc import Iterable, Mapping
from typing import Any

Subsets = Iterable[Any]  # per image a name, several names, or None


def read_subsets(subsets: Any, images: int) -> list[list[str] | None]:
    """One name alone is every image's, and a single image's names need no list of their own."""
    if subsets is None:
        return [None] * images
    given = _plain(subsets)
    entries = list(given) if _is_several(given) else [given] * images
    if images == 1 and len(entries) != 1:
        entries = [entries]
    if len(entries) != images:
        raise ValueError(
            f"Expected `subsets` to have a name or names for each of {images} images, "
            f"but got {len(entries)} entries"
        )
    return [_names(_plain(entry)) or None for entry in entries]


def _names(entry: Any) -> list[str]:
    names = [_plain(name) for name in (entry if _is_several(entry) else [entry])]
    if not all(isinstance(name, str | int | None) for name in names):
        raise ValueError(f"Expected `subsets` to hold strings or integers, but got {entry!r:.80}")
    return sorted({str(name) for name in names if name not in (None, "")})


def _is_several(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
