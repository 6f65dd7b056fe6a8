"""Precision-recall curves. Precision only peaks at true positives, so only those are visited."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_detmap.analysis.ranking import RankedDetections
from lightning_detmap.ops.indexing import lookup, nonzero, offsets, owners, take


@dataclass
class Curves:
    """One area range's curves, one per threshold and class. A point is one true positive.

    The points are laid end to end and backwards, the direction in which the envelope rises.
    """

    targets: Tensor  # (classes,) counted targets
    end: Tensor  # (thresholds, classes) just past each curve's most confident point
    true_positives: Tensor  # (thresholds, classes) its points
    counted: Tensor  # (thresholds, classes) its true and false positives
    envelope: Tensor  # (points,) the best precision at this recall or beyond
    entry: Tensor  # (points,) its index in a (thresholds, len(matches)) table
    matches: Tensor  # the rows of the ranking's matches that matter in this range

    def recall(self) -> Tensor:
        """(thresholds, classes), NaN without targets."""
        return self.true_positives.double() / self.targets

    def at_points(self, column: Tensor) -> Tensor:
        """A (matches,) column of the ranking -> (points,)."""
        return take(take(column, self.matches).repeat(self.end.shape[0]), self.entry)

    def total(self, values: Tensor) -> Tensor:
        """(points,) integers -> (thresholds, classes): each curve's sum."""
        before = offsets(values)
        return lookup(before, self.end) - lookup(before, self.end - self.true_positives)

    def sample(self, values: Tensor, grid: Tensor, beyond: bool = False) -> Tensor:
        """(points,) -> (thresholds, classes, grid): the value where recall first reaches each.

        With `beyond`, where it first exceeds it. 0 if it never does.
        """
        needed = _true_positives_needed(self.targets, grid, beyond)
        start, reached = (self.end + 1).int()[..., None], self.true_positives.int()[..., None]
        index = (start - needed).masked_fill_(needed > reached, 0)
        return lookup(torch.cat([values.new_zeros(1), values]), index)


class _CumulativeCounts(NamedTuple):
    matches: Tensor  # as in `Curves`
    entry: Tensor  # (points,) as in `Curves`
    counted: Tensor  # (points,) counted detections up to each, over all curves
    points_before: Tensor  # (thresholds, classes + 1) over all curves, where each curve starts
    counted_before: Tensor  # (thresholds, classes + 1)


def trace_curves(ranking: RankedDetections, area_range: int) -> Curves:
    matches, entry, counted, points_before, counted_before = _count(ranking, area_range)
    points, end = points_before.diff(), entry.shape[0] - points_before[:, :-1]

    def backwards(per_curve: Tensor) -> Tensor:
        return per_curve.flatten().flip(0)

    curve = owners(backwards(points).int())
    counted -= take(backwards(counted_before[:, :-1]), curve)
    index = torch.arange(entry.shape[0], dtype=torch.float64, device=entry.device)
    precision = take(backwards(end).double(), curve).sub_(index).div_(counted)
    # Lifting each curve above the one before makes one running maximum start afresh in each.
    lifted = index.copy_(curve).mul_(2).add_(precision)
    envelope = take(precision, lifted.cummax(0).indices)
    targets = ranking.targets[area_range]
    return Curves(targets, end, points, counted_before.diff(), envelope, entry, matches)


def _count(ranking: RankedDetections, area_range: int) -> _CumulativeCounts:
    bits = ranking.bits
    inside = (ranking.ranges >> area_range).bitwise_and_(1)
    inside_before = offsets(inside, torch.int32)
    # A detection counts if it is inside the range, except that a true positive always does, and
    # one that took an ignored target never does. Only these exceptions differ between thresholds.
    match_inside = take(inside, ranking.matched).short()[:, None]
    true = bits.cells_of(ranking.true_positives, area_range)
    left_out = bits.cells_of(ranking.ignored, area_range) * match_inside
    matches = nonzero((true | left_out).bool().any(1))
    true, left_out, match_inside = (take(one, matches) for one in (true, left_out, match_inside))
    place = take(ranking.matched, matches)
    entry = nonzero(bits.unpack(true).bool())
    changes = bits.unpack(true * (1 - match_inside)).sub_(bits.unpack(left_out))
    shape, changes = changes.shape, offsets(changes.flatten(), torch.int32)

    row_starts = torch.arange(shape[0], device=place.device)[:, None] * shape[1]
    edges = row_starts + torch.searchsorted(place, ranking.starts)
    counted_before = lookup(changes, edges) + take(inside_before, ranking.starts)
    counted = changes[1:].view(shape).add_(take(inside_before[1:], place)).flatten()
    points_before, entry = torch.searchsorted(entry, edges), entry.flip(0)
    return _CumulativeCounts(matches, entry, take(counted, entry), points_before, counted_before)


def _true_positives_needed(targets: Tensor, grid: Tensor, beyond: bool) -> Tensor:
    """(classes, grid): the fewest, and at least one, whose recall reaches each value."""
    # The product can round either way, so the division that defines recall decides.
    total = targets.double().clamp(min=1)[:, None]
    guess = (grid * total).round_()
    too_few = guess / total <= grid if beyond else guess / total < grid
    return guess.add_(too_few).clamp_(min=1).int()
