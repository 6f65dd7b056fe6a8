"""Users' text, made fit to show."""

from collections import Counter
from collections.abc import Sequence


def made_unique(names: list[str], labels: Sequence[int], form: str = "{} ({})") -> list[str]:
    """Add the label to names that are equal."""
    while len(set(names)) < len(names):
        uses = Counter(names)
        names = [
            form.format(name, label) if uses[name] > 1 else name
            for name, label in zip(names, labels, strict=True)
        ]
    return names


def printable(name: str) -> str:
    """With line breaks and terminal codes spelled out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in name)


def encodable(text: str, encoding: str) -> str:
    """With the characters that the encoding lacks spelled out."""
    return text.encode(encoding, "backslashreplace").decode(encoding)


def as_file_name(text: str) -> str:
    """With "_" for what a file system or a template would read as more than text."""
    return "".join(char if char.isalnum() or char in "_-" else "_" for char in text)
