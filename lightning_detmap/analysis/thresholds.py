"""Precision, recall and F1 at the operating point, and at any other confidence threshold."""

import math

import numpy as np
import torch

from lightning_detmap.analysis.matches import EpochMatches, ModeMatches
from lightning_detmap.analysis.sweep import Rates, protocol_rates
from lightning_detmap.ops.devices import to_numpy
from lightning_detmap.results import ConfidenceCurves, OperatingPoint
from lightning_detmap.rules.scores import defined_mean

_CURVE_POINTS = 201


def operating_point(matches: EpochMatches, of: ModeMatches | None = None) -> OperatingPoint:
    """By class, unless it is to be `of` another mode."""
    mode, confidence = of or matches.by_class, matches.confidence
    if matches.given_confidence is not None:
        return filtered_at(mode, confidence)
    at = np.array([math.inf if math.isnan(confidence) else confidence])  # NaN keeps nothing
    return _point(confidence, protocol_rates(mode.sweep, matches.rules, at))


def filtered_at(mode: ModeMatches, confidence: float) -> OperatingPoint:
    """It compares in the confidences' own type, as torch does: float32(0.7) is below 0.7."""
    return _point(confidence, mode.sweep.rates(mode.sweep.confidences.new_tensor([confidence])))


def counts_at(mode: ModeMatches, confidences: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    kept, true = mode.sweep.counts(mode.sweep.confidences.new_tensor(confidences))
    return to_numpy(true), to_numpy(kept - true)


def best_per_class(matches: EpochMatches) -> np.ndarray:
    """(2, classes): the confidence at which each class's own F1 peaks, and that F1."""
    return to_numpy(torch.stack(matches.by_class.sweep.best_class_thresholds()))


def confidence_curves(matches: EpochMatches) -> ConfidenceCurves:
    """From 0 to 1, and wider for confidences such as logits."""
    sweep = matches.by_class.sweep
    ends = sweep.confidences.new_tensor([0, 1])
    low, high = torch.cat([sweep.confidences.nan_to_num(0, 0, 0), ends]).aminmax()
    grid = np.linspace(float(low), float(high), _CURVE_POINTS)
    return ConfidenceCurves(grid, *map(to_numpy, protocol_rates(sweep, matches.rules, grid)))


def _point(confidence: float, rates: Rates) -> OperatingPoint:
    per_class = to_numpy(torch.stack(rates)[..., 0])
    precision, recall, f1 = map(defined_mean, per_class)
    return OperatingPoint(confidence, precision, recall, f1, *per_class)
