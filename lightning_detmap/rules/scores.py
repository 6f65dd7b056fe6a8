"""The table of scalar scores, and fitness. For every one of them, higher is better."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Literal, NamedTuple

import numpy as np

from lightning_detmap.rules.protocols import COCO, EvalProtocol

DEFAULT_FITNESS = {"map_50": 0.1, "map": 0.9}
OPERATING_SCORES = ("precision", "recall", "f1")


class ScoreSpec(NamedTuple):
    """A score is the mean of `quantity[row, thresholds]` over the classes that define it."""

    quantity: Literal["ap", "recall", "capped_recall"]
    row: int = 0  # the area range, or the cap
    thresholds: slice = slice(None)
    labels: frozenset[int] | None = None  # only these classes

    def is_among(self, classes: np.ndarray) -> np.ndarray:
        """(classes,) bool, for their labels."""
        return (
            np.ones_like(classes, bool) if self.labels is None else np.isin(classes, [*self.labels])
        )


def score_table(rules: EvalProtocol) -> dict[str, ScoreSpec | None]:
    """torchmetrics' result keys, in its order. None where these rules don't define the score."""

    def at(threshold: float, spec: ScoreSpec) -> ScoreSpec | None:
        near = [i for i, one in enumerate(rules.iou_thresholds) if abs(one - threshold) <= 1e-6]
        return spec._replace(thresholds=slice(near[0], near[0] + 1)) if near else None

    ap, recall = ScoreSpec("ap"), ScoreSpec("capped_recall", len(rules.caps) - 1)
    return {
        **{"map": ap, "map_50": at(0.5, ap), "map_75": at(0.75, ap)},
        # `compute()` has torchmetrics' keys also under a protocol without caps or area ranges.
        **(_by_area_and_cap(rules) or dict.fromkeys(_by_area_and_cap(COCO))),
        **{f"mar_{rules.cap}_iou{100 * one:.0f}": at(one, recall) for one in rules.recall_at_ious},
        **{f"map_{name}": ap._replace(labels=labels) for name, labels in rules.class_groups},
    }


def _by_area_and_cap(rules: EvalProtocol) -> dict[str, ScoreSpec]:
    ranges = list(enumerate((name for name, _, _ in rules.area_ranges), start=1))
    return {
        **{f"map_{name}": ScoreSpec("ap", row) for row, name in ranges},
        **{f"mar_{cap}": ScoreSpec("capped_recall", row) for row, cap in enumerate(rules.caps)},
        **{f"mar_{name}": ScoreSpec("recall", row) for row, name in ranges},
    }


def defined_scores(every_rules: Iterable[EvalProtocol]) -> list[str]:
    """The names that all of these rules define."""
    first, *others = map(score_table, every_rules)
    shared = [name for name, spec in first.items() if spec and all(t.get(name) for t in others)]
    return [*shared, *OPERATING_SCORES]


def check_fitness_weights(weights: Mapping[str, float], known: list[str]) -> dict[str, float]:
    """The weights that are not zero."""
    if not isinstance(weights, Mapping):
        raise ValueError(f"Expected `fitness_weights` like {DEFAULT_FITNESS}, but got {weights!r}")
    weights = {name: one.item() if hasattr(one, "item") else one for name, one in weights.items()}
    for name, weight in weights.items():
        if name not in known:
            raise ValueError(
                f"`fitness_weights` names {name!r}, but with this protocol and these thresholds "
                f"the known scores are {known}"
            )
        if not isinstance(weight, Real) or not math.isfinite(weight):
            raise ValueError(f"Expected `fitness_weights[{name!r}]` to be a number, not {weight!r}")
    if not any(weights.values()):
        raise ValueError("`fitness_weights` needs at least one weight that is not zero")
    return {name: float(weight) for name, weight in weights.items() if weight}


def fitness(scores: Mapping[str, float], weights: Mapping[str, float]) -> float:
    return math.fsum(weight * scores[name] for name, weight in weights.items())


def defined_mean(values: np.ndarray) -> float:
    """The mean of the values that are not NaN; NaN if there are none."""
    defined = values[~np.isnan(values)]
    return float(defined.sum()) / defined.size if defined.size else math.nan
