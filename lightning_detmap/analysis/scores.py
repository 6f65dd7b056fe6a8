"""The scalar scores, and the per-class values behind them."""

import math

import numpy as np
import torch

from lightning_detmap.analysis.average_precision import precision_on_grid
from lightning_detmap.analysis.matches import EpochMatches
from lightning_detmap.analysis.thresholds import operating_point
from lightning_detmap.ops.devices import to_numpy
from lightning_detmap.rules.scores import (
    OPERATING_SCORES,
    ScoreSpec,
    defined_mean,
    fitness,
    score_table,
)


def scalar_scores(matches: EpochMatches, with_operating_point: bool = True) -> dict[str, float]:
    """By name, with fitness first. NaN for undefined."""
    weights, table = matches.fitness_weights, score_table(matches.rules)
    scores = {name: _mean(matches, spec) if spec else math.nan for name, spec in table.items()}
    if with_operating_point or not weights.keys().isdisjoint(OPERATING_SCORES):
        point = operating_point(matches, of=matches.headline)
        scores |= {name: getattr(point, name) for name in OPERATING_SCORES}
    return {"fitness": fitness(scores, weights)} | scores


def _mean(matches: EpochMatches, spec: ScoreSpec) -> float:
    mode = matches.headline if spec.labels is None else matches.by_class
    values = mode.quantities[spec.quantity][spec.row, spec.thresholds]
    return defined_mean(values if spec.labels is None else values[:, spec.is_among(mode.labels)])


def ap_per_class(matches: EpochMatches) -> np.ndarray:
    """(classes, thresholds)"""
    return matches.by_class.quantities["ap"][0].T.copy()


def recall_per_class(matches: EpochMatches) -> np.ndarray:
    """(classes, thresholds), with every detection kept."""
    return matches.by_class.quantities["recall"][0].T.copy()


def pr_curves(matches: EpochMatches) -> np.ndarray:
    """(classes, thresholds, recall thresholds) precision."""
    curves = matches.by_class.traced(range(1)).curves
    precision = precision_on_grid(curves, matches.rules)
    return to_numpy(precision.masked_fill_(curves.targets[:, None] == 0, torch.nan).transpose(0, 1))
