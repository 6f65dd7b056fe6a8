"""`compare`: whether one model beats another by more than the choice of images explains."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np

from lightning_detmap.analysis.influence import standard_error
from lightning_detmap.report import Report, mean_fitness, mean_influence, plain_number

_Z_95 = 1.959964
_RULE = (
    *("protocol", "iou_types", "iou_thresholds", "rec_thresholds", "max_detection_thresholds"),
    *("area_ranges", "average", "fitness_weights"),
)
_FEW_CHANGES = 3


@dataclass(frozen=True, repr=False)
class Comparison:
    """Model B against model A. `print` gives the verdict.

    Attributes:
        difference: B's fitness minus A's.
        error: Its standard error over images. NaN if there is none.
        per_class: By name, the change in AP of each class that has targets.
    """

    difference: float
    error: float
    per_class: dict[str, float]
    why_no_error: str = ""

    @property
    def interval(self) -> tuple[float, float]:
        """At 95%."""
        return self.difference - _Z_95 * self.error, self.difference + _Z_95 * self.error

    @property
    def is_beyond_noise(self) -> bool:
        return abs(self.difference) > _Z_95 * self.error

    def __repr__(self) -> str:
        changes = sorted(self.per_class.items(), key=lambda pair: -abs(pair[1]))[:_FEW_CHANGES]
        listed = ", ".join(f"{name!r} {change:+.3f}" for name, change in changes if change)
        return self.verdict("A", "B") + (f"\nLargest changes in AP: {listed}" if listed else "")

    def verdict(self, a: str, b: str) -> str:
        """One sentence about models of these names."""
        if math.isnan(self.error):
            return (
                f"{b} differs from {a} by {self.difference:+.4f} in fitness. There is no error "
                f"bar, since {self.why_no_error}."
            )
        figures = "fitness {:+.4f} ± {:.4f}, 95% interval {:+.4f} to {:+.4f}"
        figures = figures.format(self.difference, self.error, *self.interval)
        if not self.is_beyond_noise:
            return f"{b} is within noise of {a}: {figures}."
        word = "better" if self.difference > 0 else "worse"
        return f"{b} is {word} than {a} by more than noise: {figures}."


def compare(a: Report | str | PathLike[str], b: Report | str | PathLike[str]) -> Comparison:
    """Compare two models on the same images, without running either.

    Args:
        a: A `Report`, or the path of a checkpoint that has a record.
        b: The same for the other model.

    Returns:
        The difference B - A, with its paired error.

    Raises:
        ValueError: If they were scored on different images or by different rules, or one has no
            fitness.
    """
    return compare_records(*(_record_of(one) for one in (a, b)))


def compare_records(a: Mapping[str, Any], b: Mapping[str, Any]) -> Comparison:
    """From two checkpoint records, of any version."""
    of_a, of_b = a.get("comparison"), b.get("comparison")
    rules = [
        {key: one[key] for key in _RULE} | one.get("comparison", {}).get("rule", {})
        for one in (a, b)
    ]
    keys = rules[0] | rules[1] if of_a and of_b else _RULE  # version 1 lacks the others
    for key in keys:
        if rules[0].get(key) != rules[1].get(key):
            raise ValueError(
                f"Can't compare scores by different rules: {key} is "
                f"{rules[0].get(key)!r:.80} for A, and {rules[1].get(key)!r:.80} for B"
            )
    if _counts(a) != _counts(b) or (of_a and of_b and of_a["images"] != of_b["images"]):
        raise ValueError(
            f"Can't compare scores on different images: A has {_counts(a)[0]} and B has "
            f"{_counts(b)[0]}, and their sample ids or their targets differ. If only the order "
            "does, give `sample_ids`."
        )
    fitnesses = [one["scores"]["fitness"] for one in (a, b)]
    if None in fitnesses:
        raise ValueError(f"Can't compare, since {'AB'[fitnesses.index(None)]} has no fitness")
    error, why = math.nan, "a record of format version 1 has no values per image"
    if of_a and of_b:
        why = "that needs three images with targets, and a fitness that weighs only AP"
        if of_a["influence"] is not None and of_b["influence"] is not None:
            error, why = standard_error(np.subtract(of_b["influence"], of_a["influence"])), ""
    before, after = _class_aps(a), _class_aps(b)
    changes = {name: ap - before[label][1] for label, (name, ap) in after.items()}
    return Comparison(fitnesses[1] - fitnesses[0], error, changes, why)


def scored_record(reports: Mapping[str, Report]) -> dict[str, Any]:
    """The part of a checkpoint record that these reports, by IoU type, alone decide."""
    first = next(iter(reports.values()))
    influence = mean_influence(reports.values())
    rule = first.scoring_rule(list(reports))
    # Whether the cap may be lifted makes no difference unless it is.
    in_effect = rule | {"uncap_dense": any(report.uncapped for report in reports.values())}
    return rule | {
        "scores": {"fitness": plain_number(mean_fitness(reports.values()))},
        "reports": {iou_type: report.summary() for iou_type, report in reports.items()},
        "comparison": {
            "rule": {key: value for key, value in in_effect.items() if key not in _RULE},
            "images": first.images_checksum,
            "influence": None if np.isnan(influence).any() else influence.tolist(),
        },
    }


def _record_of(model: Report | str | PathLike[str]) -> Mapping[str, Any]:
    if isinstance(model, Report):
        return scored_record({model.iou_type: model})
    if not isinstance(model, str | PathLike):
        raise ValueError(f"Expected a Report or a checkpoint's path, but got {model!r:.80}")
    from lightning_detmap.callbacks.checkpoints.record import read_record  # needs Lightning

    return read_record(model)


def _counts(record: Mapping[str, Any]) -> tuple[int, list[tuple[int, int]]]:
    summary = next(iter(record["reports"].values()))
    rows = [(row["label"], row["instances"]) for row in summary["classes"] if row["instances"]]
    return summary["images"], rows


def _class_aps(record: Mapping[str, Any]) -> dict[int, tuple[str, float]]:
    """By label: its name, and its mean AP over the IoU types that define one."""
    by_label: dict[int, list[Mapping[str, Any]]] = {}
    for summary in record["reports"].values():
        for row in filter(lambda row: row["instances"], summary["classes"]):
            by_label.setdefault(row["label"], []).append(row)
    return {
        label: (rows[0]["name"], sum(row["map"] for row in rows) / len(rows))
        for label, rows in by_label.items()
    }
