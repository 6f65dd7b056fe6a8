"""Class names: read as users have them, and made distinct."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lightning_detmap.ops.text import made_unique

ClassNames = Sequence[Any] | Mapping[Any, Any]


def read_class_names(class_names: ClassNames | None) -> dict[int, str]:
    """From a list, or a dict either way round. Files give keys such as "3" and names such as 7."""
    if class_names is None:
        return {}
    problem = f"Expected `class_names` as a list, or a dict of labels, but got {class_names!r:.80}"
    if isinstance(class_names, str | bytes | set | frozenset):
        raise ValueError(problem)
    try:
        items = class_names.items() if isinstance(class_names, Mapping) else enumerate(class_names)
        pairs = list(items)
        if not all(
            str(key).removeprefix("-").isdecimal() or not isinstance(key, str) for key, _ in pairs
        ):
            pairs = [(label, name) for name, label in reversed(pairs)]  # the first name wins
        return {int(label): str(name) for label, name in pairs}
    except (TypeError, ValueError):
        raise ValueError(problem) from None


def display_names(labels: Iterable[int], known: Mapping[int, str]) -> list[str]:
    """A distinct name for each label, which does not depend on the classes that an epoch saw."""
    labels = list(labels)
    names = {label: str(label) for label in labels}
    names |= {label: name for label, name in known.items() if name.strip()}
    distinct = dict(zip(names, made_unique(list(names.values()), list(names)), strict=True))
    return [distinct[label] for label in labels]
