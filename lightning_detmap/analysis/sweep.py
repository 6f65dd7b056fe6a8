"""Precision, recall and F1 as the confidence threshold falls, and where to set it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_detmap.analysis.ranking import RankedDetections
from lightning_detmap.matching.threshold_bits import in_all_areas
from lightning_detmap.ops.fixed_point import to_fixed
from lightning_detmap.ops.indexing import count_reached, lookup, nonzero, positions, sum_by, take
from lightning_detmap.ops.runs import offsets, owners, starts_run
from lightning_detmap.ops.sorting import falling_keys, sort_order
from lightning_detmap.rules.protocols import EvalProtocol

_YOLO_GRID = np.linspace(0, 1, 1000)
_YOLO_SMOOTHING = 101


class Rates(NamedTuple):
    """(classes, thresholds) each, NaN for a class without targets."""

    precision: Tensor
    recall: Tensor
    f1: Tensor


@dataclass
class ConfidenceSweep:
    """The counted detections at one IoU threshold, by class and then falling confidence."""

    confidences: Tensor  # (n,)
    is_true: Tensor  # (n,) bool: a true positive
    rows: Tensor  # (n,) of `DetectionTable`
    starts: Tensor  # (classes + 1,)
    targets: Tensor  # (classes,)

    @cached_property
    def class_at(self) -> Tensor:
        """(n,) each one's index among the classes."""
        return owners(self.starts.diff(), self.rows.shape[0])

    @cached_property
    def _true_before(self) -> Tensor:
        return offsets(self.is_true, torch.int32)

    def counts(self, thresholds: Tensor) -> tuple[Tensor, Tensor]:
        """(classes, thresholds): detections that reach it, and the true positives among them."""
        kept = self._kept(thresholds)
        return kept, self._true_among(kept)

    def rates(self, thresholds: Tensor) -> Rates:
        """What a user gets who filters at each threshold. No detections have no precision."""
        kept = self._kept(thresholds)
        rates = self._with_f1(*self._precision_and_recall(kept))
        rates.precision.masked_fill_(kept == 0, torch.nan)
        return rates

    def interpolated_rates(self, thresholds: Tensor, hold_top: bool) -> Rates:
        """YOLO's: linear between detections. Above them all P is 1 and R is 0, unless held."""
        kept, sizes = self._kept(thresholds), self.starts.diff()[:, None]
        above, below = kept.clamp(min=1).minimum(sizes), (kept + 1).minimum(sizes)
        confidences = torch.cat(
            [self.confidences.new_zeros(1), self.confidences.nan_to_num()]
        ).double()
        high, low = (
            lookup(confidences, self.starts[:-1, None] + count) for count in (above, below)
        )
        fraction = ((high - thresholds) / (high - low)).nan_to_num_(0, 0, 0)
        ends = zip(*map(self._precision_and_recall, (above, below)), strict=True)
        precision, recall = (start.lerp_(end, fraction) for start, end in ends)
        if not hold_top:
            precision.masked_fill_((kept == 0) & (sizes > 0), 1)
            recall.masked_fill_(kept == 0, 0)
        return self._with_f1(precision, recall)

    def best_threshold(self) -> float:
        """The highest confidence at which the mean F1 peaks. NaN without a true positive."""
        if not self.is_true.any():
            return math.nan
        f1 = to_fixed(self._running_f1(), self.targets.shape[0].bit_length())
        gain = f1.sub_(f1.roll(1).masked_fill_(starts_run(self.class_at), 0))
        order = sort_order(*falling_keys(self.confidences))
        confidences = take(self.confidences, order)
        total = take(gain, order).cumsum_(0).mul_(starts_run(confidences).roll(-1))
        return float(confidences[total.argmax()])

    def pooled_curve(self, places: slice = slice(None)) -> tuple[Tensor, Tensor, Tensor]:
        """For each distinct confidence, falling: itself, and the kept and true detections."""
        order = sort_order(*falling_keys(self.confidences[places]))
        confidences = take(self.confidences[places], order)
        last = nonzero(starts_run(confidences).roll(-1))
        true = take(self.is_true[places], order).cumsum(0)
        return take(confidences, last), last + 1, take(true, last)

    def best_class_thresholds(self) -> tuple[Tensor, Tensor]:
        """(classes,): the highest confidence at which each class's F1 peaks, and that F1."""
        classes = self.class_at
        f1 = self._running_f1().mul_((starts_run(self.confidences) | starts_run(classes)).roll(-1))
        best = f1.new_zeros(self.targets.shape).scatter_reduce_(0, classes, f1, "amax")
        peaks = nonzero((f1 == take(best, classes)) & (f1 > 0))
        thresholds = torch.full_like(best, -torch.inf)
        at_peaks = take(self.confidences, peaks).double()
        thresholds.scatter_reduce_(0, take(classes, peaks), at_peaks, "amax")
        thresholds.masked_fill_(best == 0, torch.nan)
        return thresholds, best.where(self.targets > 0, torch.nan)

    def _running_f1(self) -> Tensor:
        """(n,) the F1 of each one's class, if it is the last that is kept."""
        classes, first = self.class_at, self.starts[:-1]
        true = self._true_before[1:] - take(take(self._true_before, first), classes)
        kept_and_targets = take(self.targets + 1 - first, classes).add_(positions(true))
        return true.double().mul_(2).div_(kept_and_targets)

    def _kept(self, thresholds: Tensor) -> Tensor:
        """`thresholds` rise."""
        levels = thresholds.shape[0] + 1
        level = count_reached(self.confidences.to(thresholds.dtype), thresholds)
        cells = level.add(self.class_at, alpha=levels)
        below = sum_by(cells, self.targets.shape[0] * levels).view(-1, levels)
        return self.starts.diff()[:, None] - below.cumsum(1)[:, :-1]

    def _true_among(self, kept: Tensor) -> Tensor:
        first = self.starts[:-1, None]
        return (lookup(self._true_before, first + kept) - lookup(self._true_before, first)).long()

    def _precision_and_recall(self, kept: Tensor) -> tuple[Tensor, Tensor]:
        true = self._true_among(kept).double()
        return true / kept.clamp(min=1), true / self.targets[:, None]

    def _with_f1(self, precision: Tensor, recall: Tensor) -> Rates:
        f1 = (2 * precision * recall / (precision + recall)).nan_to_num_(0)
        undefined = self.targets[:, None] == 0
        return Rates(*(rate.masked_fill_(undefined, torch.nan) for rate in (precision, recall, f1)))


def sweep_detections(ranking: RankedDetections, confidences: Tensor) -> ConfidenceSweep:
    """Over all areas. `confidences` follow `DetectionTable`."""
    true_places, ignored_places = (
        take(ranking.matched, nonzero(ranking.bits.at_operating_iou(words)))
        for words in (ranking.true_positives, ranking.ignored)
    )
    counted = in_all_areas(ranking.ranges).index_fill_(0, ignored_places, False)
    is_true = torch.zeros_like(counted).index_fill_(0, true_places, True)
    places = nonzero(counted | is_true)
    rows = take(ranking.order, places)
    starts = torch.searchsorted(places, ranking.starts)
    return ConfidenceSweep(
        take(confidences, rows), take(is_true, places), rows, starts, ranking.targets[0]
    )


def protocol_rates(sweep: ConfidenceSweep, rules: EvalProtocol, thresholds: np.ndarray) -> Rates:
    """The rates at rising thresholds, as the protocol reads them."""
    grid = torch.from_numpy(thresholds).to(sweep.confidences.device)
    if rules.operating_point == "best":
        return sweep.rates(grid)
    return sweep.interpolated_rates(grid, hold_top=rules.operating_point == "fixed")


def operating_confidence(sweep: ConfidenceSweep, rules: EvalProtocol) -> float:
    if rules.operating_point == "fixed":
        return rules.fixed_confidence
    if rules.operating_point == "best":
        return sweep.best_threshold()
    if not sweep.targets.any():
        return math.nan
    mean_f1 = protocol_rates(sweep, rules, _YOLO_GRID).f1.nanmean(0).cpu().numpy()
    padded = np.pad(mean_f1, _YOLO_SMOOTHING // 2, mode="edge")
    smooth = np.convolve(padded, np.full(_YOLO_SMOOTHING, 1 / _YOLO_SMOOTHING), mode="valid")
    return float(_YOLO_GRID[smooth.argmax()])
