"""Precision-recall curves. Precision only peaks at true positives, so only those are visited."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_detmap.analysis.ranking import RankedDetections
from lightning_detmap.ops.fixed_point import from_fixed, to_fixed
from lightning_detmap.ops.indexing import lookup, nonzero, positions, take
from lightning_detmap.ops.runs import offsets, owners, running_argmax


@dataclass
class Curves:
    """A table of curves, with a row per IoU threshold and a column per class.

    For several area ranges, the classes repeat. A point is one true positive. The points are laid
    end to end and backwards, the direction in which the envelope rises.
    """

    targets: Tensor  # (columns,) counted targets
    end: Tensor  # (rows, columns) just past each curve's most confident point
    true_positives: Tensor  # (rows, columns) its points
    counted: Tensor  # (rows, columns) its true and false positives
    curve: Tensor  # (points,) for `spread`
    counted_so_far: Tensor  # (points,) its curve's counted detections, up to and with this one
    envelope: Tensor  # (points,) the best precision at this recall or beyond
    peak: Tensor  # (points,) the point that has that precision

    @classmethod
    def through(
        cls, counted: Tensor, points_before: Tensor, counted_before: Tensor, targets: Tensor
    ) -> "Curves":
        """From running counts over all curves.

        Args:
            counted: (points,) backwards: the counted detections up to each.
            points_before: (rows, columns + 1) where each curve starts.
            counted_before: (rows, columns + 1)
            targets: (columns,)
        """
        points, end = points_before.diff(), counted.shape[0] - points_before[:, :-1]
        curve = owners(_backwards(points).int(), counted.shape[0])
        counted = counted - take(_backwards(counted_before[:, :-1]), curve)
        index = torch.arange(counted.shape[0], dtype=torch.float64, device=counted.device)
        precision = take(_backwards(end).double(), curve).sub_(index).div_(counted)
        # Lifting each curve above the one before makes one running maximum start afresh in each.
        peak = running_argmax(index.copy_(curve).mul_(2).add_(precision))
        envelope = take(precision, peak)
        return cls(targets, end, points, counted_before.diff(), curve, counted, envelope, peak)

    def recall(self) -> Tensor:
        """(rows, columns), NaN without targets."""
        return self.true_positives.double() / self.targets

    def spread(self, values: Tensor) -> Tensor:
        """(rows, columns) -> (points,): each curve's value at each of its points."""
        return take(_backwards(values), self.curve)

    def total(self, values: Tensor) -> Tensor:
        """(points,) integers -> (rows, columns): each curve's sum."""
        before = offsets(values)
        return lookup(before, self.end) - lookup(before, self.end - self.true_positives)

    def all_point_ap(self) -> Tensor:
        """(rows, columns): the area under the envelope, 0 without targets."""
        bits = self.envelope.shape[0].bit_length()
        return from_fixed(self.total(to_fixed(self.envelope, bits)), bits) / self.targets.clamp(
            min=1
        )

    def sample(self, values: Tensor, grid: Tensor, beyond: bool = False) -> Tensor:
        """(points,) -> (rows, columns, grid): the value where recall first reaches each.

        With `beyond`, where it first exceeds it. 0 if it never does.
        """
        needed = _true_positives_needed(self.targets, grid, beyond)
        start, reached = (self.end + 1).int()[..., None], self.true_positives.int()[..., None]
        index = (start - needed).masked_fill_(needed > reached, 0)
        return lookup(torch.cat([values.new_zeros(1), values]), index)


class TracedMatches(NamedTuple):
    """Curves, and the table (thresholds, entries) that they were traced from.

    An entry is a matched detection in an area range where its match makes a difference.
    """

    curves: Curves
    match: Tensor  # (entries,) its row among the ranking's matches
    cell: Tensor  # (points,) each point's flat index in the table
    changes: Tensor  # (thresholds, entries) 1 where it counts only by its match, -1 where not

    def at_points(self, column: Tensor) -> Tensor:
        """A (matches,) column of the ranking -> (points,)."""
        return take(take(column, self.match).repeat(self.changes.shape[0]), self.cell)


def trace_curves(ranking: RankedDetections, ranges: range) -> TracedMatches:
    """For these area ranges. Their rankings are laid end to end, and traced as one."""
    bits, places, matches = ranking.bits, ranking.order.shape[0], ranking.matched.shape[0]
    inside = bits.are_inside(ranking.ranges, ranges).flatten()
    inside_before = offsets(inside, torch.int32)
    first_place = torch.arange(len(ranges), device=inside.device)[:, None] * places
    place = (first_place + ranking.matched).flatten()
    starts = torch.cat([(first_place + ranking.starts[:-1]).flatten(), first_place[-1] + places])

    # A detection counts if it is inside the range, except that a true positive always does, and
    # one that took an ignored target never does. Only these exceptions differ between thresholds.
    match_inside = take(inside, place).short()[:, None]
    true = bits.cells_of(ranking.true_positives, ranges)
    left_out = bits.cells_of(ranking.ignored, ranges) * match_inside
    entries = nonzero((true | left_out).bool().any(1))
    true, left_out, match_inside, place = (
        take(one, entries) for one in (true, left_out, match_inside, place)
    )
    cell = nonzero(bits.unpack(true).bool())
    changes = bits.unpack(true * (1 - match_inside)).sub_(bits.unpack(left_out))
    changes_before = offsets(changes.flatten(), torch.int32)

    edges = torch.searchsorted(place, starts) + positions(changes)[:, None] * entries.shape[0]
    counted_before = lookup(changes_before, edges) + take(inside_before, starts)
    counted = changes_before[1:].view(changes.shape).add_(take(inside_before[1:], place)).flatten()
    points_before, cell = torch.searchsorted(cell, edges), cell.flip(0)
    targets = ranking.targets[ranges.start : ranges.stop].flatten()
    curves = Curves.through(take(counted, cell), points_before, counted_before, targets)
    match = entries if len(ranges) == 1 else entries % max(matches, 1)
    return TracedMatches(curves, match, cell, changes)


def _backwards(per_curve: Tensor) -> Tensor:
    return per_curve.flatten().flip(0)


def _true_positives_needed(targets: Tensor, grid: Tensor, beyond: bool) -> Tensor:
    """(columns, grid): the fewest, and at least one, whose recall reaches each value."""
    # The product can round either way, so the division that defines recall decides.
    total = targets.double().clamp(min=1)[:, None]
    guess = (grid * total).round_()
    too_few = guess / total <= grid if beyond else guess / total < grid
    return guess.add_(too_few).clamp_(min=1).int()
