"""Precision-recall curves and their AP. Precision only peaks at hits, so only hits are visited."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_detmap.engine.lanes import Lanes
from lightning_detmap.engine.primitives import lookup, nonzero, offsets, owners, positions, take
from lightning_detmap.engine.ranking import Ranking
from lightning_detmap.protocols import Protocol


@dataclass
class Curves:
    """One size range's curves, one per threshold and class, laid end to end."""

    targets: Tensor  # (classes,) counted targets
    first: Tensor  # (thresholds, classes) each curve's first hit
    found: Tensor  # (thresholds, classes) its hits
    counted: Tensor  # (thresholds, classes) its hits and false positives
    curve: Tensor  # (hits,) the curve of each hit
    envelope: Tensor  # (hits,) the best precision from this hit on
    cell: Tensor  # (hits,) its index in a (thresholds, len(matches)) table
    matches: Tensor  # the rows of the ranking's matches that matter in this range

    def recall(self) -> Tensor:
        """(thresholds, classes), NaN without targets."""
        return self.found.double() / self.targets

    def at_hits(self, column: Tensor) -> Tensor:
        """A (matches,) column of the ranking -> (hits,)."""
        return take(take(column, self.matches).repeat(self.first.shape[0]), self.cell)

    def sample(self, values: Tensor, grid: Tensor, beyond: bool = False) -> Tensor:
        """(hits,) -> (thresholds, classes, grid): the value where recall first reaches each point.

        With `beyond`, where it first exceeds it. 0 if it never does.
        """
        needed = _hits_needed(self.targets, grid, beyond)
        index = (self.first[..., None] + needed).mul_(needed <= self.found[..., None])
        return lookup(torch.cat([values.new_zeros(1), values]), index)


def trace_curves(ranking: Ranking, lanes: Lanes, size_range: int) -> Curves:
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
    change = lanes.unpack(hit * (1 - match_inside)).sub_(lanes.unpack(left_out))
    change_before = offsets(change.flatten(), torch.int32)

    row_starts = positions(change)[:, None] * place.shape[0]
    edges = row_starts + torch.searchsorted(place, ranking.starts)  # (thresholds, classes + 1)
    counted_before = lookup(change_before, edges) + take(inside_before, ranking.starts)
    counted = change_before[1:].view(change.shape).add_(take(inside_before[1:], place))

    cell = nonzero(lanes.unpack(hit).bool())
    hits_before = torch.searchsorted(cell, edges)
    first, found = hits_before[:, :-1], hits_before.diff()
    curve = owners(found.flatten())
    hits_so_far = positions(cell).sub_(take((first - 1).flatten(), curve))
    so_far = take(counted.flatten(), cell).sub_(take(counted_before[:, :-1].flatten(), curve))
    envelope = _best_from_here_on(hits_so_far.double().div_(so_far), curve, found.numel())
    targets = ranking.targets[size_range]
    return Curves(targets, first, found, counted_before.diff(), curve, envelope, cell, matches)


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
        targets = take(curves.targets.repeat(curves.found.shape[0]), curves.curve)
        steps = (curves.envelope / targets * 2.0**60).long()
        sums = curves.found.new_zeros(curves.found.numel()).scatter_add_(0, curves.curve, steps)
        area = sums.view_as(curves.found).double() / 2.0**60
    elif rules.integration == "trapezoid":
        precision = precision_on_grid(curves, rules)
        ends = precision[..., 0] + precision[..., -1]
        area = (precision.sum(-1) - ends / 2) / (precision.shape[-1] - 1)
    else:
        area = precision_on_grid(curves, rules).mean(-1)
    return area.masked_fill_(curves.targets == 0, torch.nan)


def recall_within_caps(curves: Curves, rank: Tensor, caps: tuple[int, ...]) -> Tensor:
    """(caps, thresholds, classes), NaN without targets."""
    hit_rank, last = curves.at_hits(rank), curves.first + curves.found
    found = []
    for cap in caps[:-1]:
        before = offsets(hit_rank < cap, torch.int32)
        found.append(lookup(before, last) - lookup(before, curves.first))
    return torch.stack([*found, curves.found]).double() / curves.targets


def _hits_needed(targets: Tensor, grid: Tensor, beyond: bool) -> Tensor:
    """(classes, grid): the fewest hits, at least one, whose recall reaches each point."""
    # The product can round either way, so the division that defines recall has the last word.
    total = targets.double().clamp(min=1)[:, None]
    guess = (grid * total).round_()
    too_few = guess / total <= grid if beyond else guess / total < grid
    return guess.add_(too_few).clamp_(min=1).long()


def _best_from_here_on(precision: Tensor, curve: Tensor, curves: int) -> Tensor:
    """A reverse running maximum that starts afresh in each curve."""
    # Fixed-point precision, with earlier curves on higher levels, needs only one pass.
    bits = 62 - curves.bit_length()
    backwards = precision.flip(0)
    key = (backwards * 2.0 ** (bits - 1)).long().sub_(curve.flip(0), alpha=1 << bits)
    return take(backwards, key.cummax(0).indices).flip(0)
