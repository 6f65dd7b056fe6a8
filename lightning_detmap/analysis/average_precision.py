"""AP and recall of each class, by each protocol's way to integrate a curve."""

from collections.abc import Callable
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from lightning_detmap.analysis.curves import Curves, TracedMatches
from lightning_detmap.analysis.ranking import RankedDetections
from lightning_detmap.ops.devices import at_once, constant
from lightning_detmap.ops.fixed_point import from_fixed, to_fixed
from lightning_detmap.ops.indexing import lookup, positions, take
from lightning_detmap.ops.runs import offsets, owners
from lightning_detmap.ops.threads import in_parallel, thread_count
from lightning_detmap.rules.protocols import EvalProtocol

_PLACES_AT_ONCE = 1 << 19


def class_quantities(
    ranking: RankedDetections, trace: Callable[[range], TracedMatches]
) -> dict[str, np.ndarray]:
    """What a `ScoreSpec` names: (ranges or caps, thresholds, classes), NaN without targets."""
    rules, ranges, classes = ranking.bits.rules, ranking.bits.ranges, ranking.classes.shape[0]

    def within(chunk: range) -> dict[str, Tensor]:
        traced = trace(chunk)
        tables = {"ap": average_precision(traced.curves, rules), "recall": traced.curves.recall()}
        for name, table in tables.items():
            tables[name] = table.unflatten(1, (len(chunk), classes)).transpose(0, 1)
        tables["capped_recall"] = tables["recall"][:0]
        if chunk.start == 0 and rules.caps:  # only over all areas
            by_cap = _recall_within_caps(traced, ranking.turn, rules)
            tables["capped_recall"] = by_cap[..., :classes]
        return tables

    work, device = ranking.order.shape[0], ranking.order.device
    chunks = [range(ranges)]
    if work > at_once(device, _PLACES_AT_ONCE):  # apart, they need less memory
        chunks = [range(i, i + 1) for i in range(ranges)]
    elif ranges > 1 and thread_count(device, work) > 1:
        chunks = [range(1), range(1, ranges)]  # which are about equal work
    parts = in_parallel(within, chunks, device, work)
    names = list(parts[0])
    joined = torch.cat([part[name] for name in names for part in parts])  # for one copy to the host
    return dict(zip(names, np.split(joined.cpu().numpy(), [ranges, 2 * ranges]), strict=True))


def precision_on_grid(curves: Curves, rules: EvalProtocol) -> Tensor:
    """(rows, columns, recall thresholds): the curve that the protocol integrates."""
    grid = constant(rules.recall_thresholds, curves.envelope.device)
    if rules.integration != "trapezoid":
        return curves.sample(curves.envelope, grid)
    body = curves.sample(curves.envelope, grid, beyond=True)
    reached = curves.recall()[..., None]
    width = 1 - reached if rules.tail_width is None else rules.tail_width
    fade = (1 - (grid - reached) / width).nan_to_num_(0).clamp_(0, 1)
    return torch.where(grid < reached, body, _last_precision(curves)[..., None] * fade)


def average_precision(curves: Curves, rules: EvalProtocol) -> Tensor:
    """(rows, columns), NaN without targets.

    It is a weighted sum over the points. Sampling each curve would need a table by class and recall
    threshold, which is far larger.
    """
    if rules.integration == "steps":
        return curves.all_point_ap().masked_fill_(curves.targets == 0, torch.nan)
    grid, is_trapezoid = tuple(sorted(rules.recall_thresholds)), rules.integration == "trapezoid"
    if is_trapezoid:  # the mean of the sums over the intervals' left ends and their right ends
        grid = tuple(sorted(grid[:-1] + grid[1:]))
    bits, sampled = len(grid).bit_length(), _times_sampled(curves, grid, beyond=is_trapezoid)
    total = from_fixed(curves.total(to_fixed(curves.envelope, bits).mul_(sampled)), bits)
    if is_trapezoid and rules.tail_width != 0:
        total += _tail(curves, grid, rules.tail_width)
    return total.div_(len(grid)).masked_fill_(curves.targets == 0, torch.nan)


def _times_sampled(curves: Curves, grid: tuple[float, ...], beyond: bool) -> Tensor:
    """(points,) how many of the rising `grid` each is the first to reach, or to go `beyond`."""
    most = curves.true_positives.amax(0) if curves.targets.numel() else curves.targets
    column, first = owners(most), offsets(most)
    number = positions(column).sub_(take(first - 1, column))
    recall = number.double().div_(take(curves.targets, column))
    reached = torch.bucketize(recall, constant(grid, most.device), right=not beyond)
    newly = reached - reached.roll(1) * (number > 1)
    return take(newly, curves.spread(curves.end + first[:-1] - 1).sub_(positions(curves.curve)))


def _tail(curves: Curves, grid: tuple[float, ...], width: float | None) -> Tensor:
    """(rows, columns): the sum over the `grid` of the precision that fades past the last recall."""
    reached, values = curves.recall().nan_to_num_(0), constant(grid, curves.end.device)
    span = 1 - reached if width is None else torch.full_like(reached, width)
    first, end = torch.bucketize(reached, values), torch.bucketize(reached + span, values)
    before = constant((0, *accumulate(grid)), values.device)
    count, past = end - first, lookup(before, end) - lookup(before, first)
    fade = (count - (past - count * reached) / span).nan_to_num_(0)
    return _last_precision(curves) * fade


def _last_precision(curves: Curves) -> Tensor:
    return curves.true_positives.double() / curves.counted.clamp(min=1)


def _recall_within_caps(traced: TracedMatches, turn: Tensor, rules: EvalProtocol) -> Tensor:
    """(caps, thresholds, columns), NaN without targets."""
    curves, turn = traced.curves, traced.at_points(turn)
    applied = None if rules.uncap_dense else rules.cap  # by the matching
    within = [
        curves.true_positives if cap == applied else curves.total(turn < cap) for cap in rules.caps
    ]
    return torch.stack(within).double() / curves.targets
