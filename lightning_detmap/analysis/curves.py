"""Precision-recall curves and their AP. Precision only peaks at hits, so only hits are visited."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_detmap.analysis.ranking import Ranking
from lightning_detmap.matching.threshold_bits import Lanes
from lightning_detmap.ops.indexing import lookup, nonzero, offsets, owners, take
from lightning_detmap.rules.protocols import Protocol


@dataclass
class Curves:
    """One size range's curves, one per threshold and class.

    Their hits are laid end to end and backwards, the direction in which the envelope rises.
    """

    targets: Tensor  # (classes,) counted targets
    end: Tensor  # (thresholds, classes) just past each curve's top-scored hit
    found: Tensor  # (thresholds, classes) its hits
    counted: Tensor  # (thresholds, classes) its hits and false positives
    envelope: Tensor  # (hits,) the best precision from this hit on
    cell: Tensor  # (hits,) its index in a (thresholds, len(matches)) table
    matches: Tensor  # the rows of the ranking's matches that matter in this range

    def recall(self) -> Tensor:
        """(thresholds, classes), NaN without targets."""
        return self.found.double() / self.targets

    def at_hits(self, column: Tensor) -> Tensor:
        """A (matches,) column of the ranking -> (hits,)."""
        return take(take(column, self.matches).repeat(self.end.shape[0]), self.cell)

    def total(self, values: Tensor) -> Tensor:
        """(hits,) integers -> (thresholds, classes): each curve's sum."""
        before = offsets(values)
        return lookup(before, self.end) - lookup(before, self.end - self.found)

    def sample(self, values: Tensor, grid: Tensor, beyond: bool = False) -> Tensor:
        """(hits,) -> (thresholds, classes, grid): the value where recall first reaches each point.

        With `beyond`, where it first exceeds it. 0 if it never does.
        """
        needed = _hits_needed(self.targets, grid, beyond)
        start, found = (self.end + 1).int()[..., None], self.found.int()[..., None]
        # The sign of needed - found - 1, shifted into every bit, is a mask for "reached".
        index = (needed - found).sub_(1).bitwise_right_shift_(31).bitwise_and_(start - needed)
        return lookup(torch.cat([values.new_zeros(1), values]), index)


class _Tallies(NamedTuple):
    matches: Tensor  # as in `Curves`
    cell: Tensor  # (hits,) as in `Curves`
    counted: Tensor  # (hits,) counted detections up to each, over all curves
    hits_before: Tensor  # (thresholds, classes + 1) over all curves, where each curve starts
    counted_before: Tensor  # (thresholds, classes + 1)


def trace_curves(ranking: Ranking, lanes: Lanes, size_range: int) -> Curves:
    matches, cell, counted, hits_before, counted_before = _count(ranking, lanes, size_range)
    found, end = hits_before.diff(), cell.shape[0] - hits_before[:, :-1]

    def backwards(per_curve: Tensor) -> Tensor:
        return per_curve.flatten().flip(0)

    curve = owners(backwards(found).int())
    counted -= take(backwards(counted_before[:, :-1]), curve)
    index = torch.arange(cell.shape[0], dtype=torch.float64, device=cell.device)
    precision = take(backwards(end).double(), curve).sub_(index).div_(counted)
    # Lifting each curve above the one before makes one running maximum start afresh in each.
    lifted = index.copy_(curve).mul_(2).add_(precision)
    envelope = take(precision, lifted.cummax(0).indices)
    targets = ranking.targets[size_range]
    return Curves(targets, end, found, counted_before.diff(), envelope, cell, matches)


def _count(ranking: Ranking, lanes: Lanes, size_range: int) -> _Tallies:
    inside = (ranking.ranges >> size_range).bitwise_and_(1)
    inside_before = offsets(inside, torch.int32)
    # A detection counts if it is inside the range, except that a hit always does, and one that
    # took an uncounted target never does. Only these exceptions differ between thresholds.
    match_inside = take(inside, ranking.matched).short()[:, None]
    hit = lanes.cells_of(ranking.hits, size_range)
    left_out = lanes.cells_of(ranking.ignored, size_range) * match_inside
    matches = nonzero((hit | left_out).bool().any(1))
    hit, left_out, match_inside = (take(cells, matches) for cells in (hit, left_out, match_inside))
    place = take(ranking.matched, matches)
    cell = nonzero(lanes.unpack(hit).bool())
    changes = lanes.unpack(hit * (1 - match_inside)).sub_(lanes.unpack(left_out))
    shape, changes = changes.shape, offsets(changes.flatten(), torch.int32)

    row_starts = torch.arange(shape[0], device=place.device)[:, None] * shape[1]
    edges = row_starts + torch.searchsorted(place, ranking.starts)
    counted_before = lookup(changes, edges) + take(inside_before, ranking.starts)
    counted = changes[1:].view(shape).add_(take(inside_before[1:], place)).flatten()
    hits_before, cell = torch.searchsorted(cell, edges), cell.flip(0)
    return _Tallies(matches, cell, take(counted, cell), hits_before, counted_before)


def precision_on_grid(curves: Curves, rules: Protocol) -> Tensor:
    """(thresholds, classes, recall thresholds): the curve that the protocol integrates."""
    grid = curves.envelope.new_tensor(rules.recall_thresholds)
    if rules.integration != "trapezoid":
        return curves.sample(curves.envelope, grid)
    reached = curves.recall()[..., None]
    last = (curves.found.double() / curves.counted.clamp(min=1))[..., None]
    width = 1 - reached if rules.tail_width is None else rules.tail_width
    fade = (1 - (grid - reached) / width).nan_to_num_(0).clamp_(0, 1)
    return torch.where(
        grid < reached, curves.sample(curves.envelope, grid, beyond=True), last * fade
    )


def average_precision(curves: Curves, rules: Protocol) -> Tensor:
    """(thresholds, classes), NaN without targets."""
    if rules.integration == "steps":
        # Summed as integers, since the order in which a GPU adds floats varies from run to run.
        unit = 2.0 ** (62 - curves.envelope.shape[0].bit_length())
        area = (
            curves.total((curves.envelope * unit).round_().long()).double() / unit / curves.targets
        )
    elif rules.integration == "trapezoid":
        precision = precision_on_grid(curves, rules)
        ends = precision[..., 0] + precision[..., -1]
        area = (precision.sum(-1) - ends / 2) / (precision.shape[-1] - 1)
    else:
        area = precision_on_grid(curves, rules).mean(-1)
    return area.masked_fill_(curves.targets == 0, torch.nan)


def recall_within_caps(curves: Curves, rank: Tensor, rules: Protocol) -> Tensor:
    """(caps, thresholds, classes), NaN without targets."""
    hit_rank = curves.at_hits(rank)
    applied = None if rules.uncap_dense else rules.cap  # by the matching
    found = [curves.found if cap == applied else curves.total(hit_rank < cap) for cap in rules.caps]
    return torch.stack(found).double() / curves.targets


def _hits_needed(targets: Tensor, grid: Tensor, beyond: bool) -> Tensor:
    """(classes, grid): the fewest hits, at least one, whose recall reaches each point."""
    # The product can round either way, so the division that defines recall has the last word.
    total = targets.double().clamp(min=1)[:, None]
    guess = (grid * total).round_()
    too_few = guess / total <= grid if beyond else guess / total < grid
    return guess.add_(too_few).clamp_(min=1).int()
