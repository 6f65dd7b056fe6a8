"""The scalar results: their names, how each averages the per-class figures, and fitness."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import NamedTuple

import numpy as np

from lightning_detmap.rules.protocols import COCO, Protocol

DEFAULT_FITNESS = {"map_50": 0.1, "map": 0.9}
OPERATING_SCORES = ("precision", "recall", "f1")


class Source(NamedTuple):
    """A score is the mean of `figure[row, thresholds]` over the classes where it is defined."""

    figure: str
    row: int = 0
    thresholds: slice = slice(None)


def score_sources(rules: Protocol) -> dict[str, Source | None]:
    """torchmetrics' result keys, in its order. None where these rules don't define the score."""

    def at(threshold: float) -> Source | None:
        found = np.flatnonzero(np.isclose(rules.iou_thresholds, threshold, rtol=0, atol=1e-6))
        return Source("ap", 0, slice(found[0], found[0] + 1)) if len(found) else None

    named = rules if rules.caps else COCO
    sizes = list(enumerate((name for name, _, _ in named.area_ranges), start=1))
    coco_only = {
        **{f"map_{name}": Source("ap", row) for row, name in sizes},
        **{f"mar_{cap}": Source("capped_recall", row) for row, cap in enumerate(named.caps)},
        **{f"mar_{name}": Source("recall", row) for row, name in sizes},
    }
    everywhere = {"map": Source("ap"), "map_50": at(0.5), "map_75": at(0.75)}
    return everywhere | (coco_only if rules.caps else dict.fromkeys(coco_only))


def defined_scores(rules: Protocol) -> list[str]:
    return [*(name for name, source in score_sources(rules).items() if source), *OPERATING_SCORES]


def check_fitness_weights(weights: Mapping[str, float], rules: Protocol) -> dict[str, float]:
    """The weights that are not zero."""
    known = defined_scores(rules)
    if not isinstance(weights, Mapping):
        raise ValueError(f"Expected `fitness_weights` like {DEFAULT_FITNESS}, but got {weights!r}")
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
    return float(defined.mean()) if defined.size else math.nan
