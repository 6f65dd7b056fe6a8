"""Precision, recall and F1 at the operating point, and at any other confidence threshold."""

import math

import numpy as np
import torch

from lightning_detmap.analysis.matches import EpochMatches, ModeMatches
from lightning_detmap.analysis.sweep import ConfidenceSweep, Rates, protocol_rates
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
    return _point(confidence, protocol_rates(mode.sweep, matches.rules, at), mode.sweep)


def filtered_at(mode: ModeMatches, confidence: float) -> OperatingPoint:
    """It compares in the confidences' own type, as torch does: float32(0.7) is below 0.7."""
    sweep = mode.sweep
    return _point(confidence, sweep.rates(sweep.confidences.new_tensor([confidence])), sweep)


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


def threshold_for(
    sweep: ConfidenceSweep, precision: float | None, recall: float | None, index: int | None
) -> float:
    """For the class with this `index`, or else for all pooled."""
    places = slice(None) if index is None else slice(*sweep.starts[index : index + 2].tolist())
    targets = int(sweep.targets.sum() if index is None else sweep.targets[index])
    confidences, kept, true = map(to_numpy, sweep.pooled_curve(places))
    usable = confidences > -np.inf  # that stands for NaN
    confidences, reached = confidences[usable], {"precision": (true / kept)[usable]}
    reached["recall"] = true[usable] / max(targets, 1)
    meets = (reached["precision"] >= (precision or 0)) & (reached["recall"] >= (recall or 0))
    if meets.any():
        # Among those that meet the goal: the most recall, or without a precision the most of that.
        best = np.where(meets, reached["precision" if precision is None else "recall"], -1)
        return float(confidences[best.argmax()])
    goals = {
        name: one for name, one in [("precision", precision), ("recall", recall)] if one is not None
    }
    wanted = " and ".join(f"{name} {value:g}" for name, value in goals.items())
    most = " and ".join(f"{name} {reached[name].max(initial=0):.3f}" for name in goals)
    raise ValueError(f"No confidence threshold gives {wanted}. The most that any gives is {most}.")


def _point(confidence: float, rates: Rates, sweep: ConfidenceSweep) -> OperatingPoint:
    per_class = to_numpy(torch.stack(rates)[..., 0])
    precision, recall, f1 = map(defined_mean, per_class)
    is_kept = sweep.confidences >= confidence
    counts = is_kept.count_nonzero(), (is_kept & sweep.is_true).count_nonzero(), sweep.targets.sum()
    kept, true, targets = torch.stack(counts).tolist()
    pooled = (true / total if total else math.nan for total in (kept, targets))
    return OperatingPoint(confidence, precision, recall, f1, *per_class, *pooled)
