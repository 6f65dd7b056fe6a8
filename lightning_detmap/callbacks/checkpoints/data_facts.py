"""Facts about the validation data, by which a resumed run can tell that it has other data."""

from typing import Any

from lightning_detmap.callbacks.checkpoints.record import Record

DataFacts = dict[str, Any]


def data_facts(record: Record) -> DataFacts:
    """Pixels and coordinates are left out, since any augmentation changes them."""
    report = next(iter(record["reports"].values()))
    rows = [row for row in report["classes"] if row["instances"]]
    return {
        "images": report["images"],
        "classes": [row["label"] for row in rows],
        "targets": [[row["images"], row["instances"]] for row in rows],
    }


def stable_facts(known: DataFacts | None, facts: DataFacts) -> DataFacts:
    """What varies within a run, as the targets do under random crops, is no sign of other data."""
    if known is None:
        return facts
    return {name: value for name, value in known.items() if facts[name] == value}
