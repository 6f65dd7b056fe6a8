"""Which detections and targets of one group are similar enough to match."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_detmap.geometry.base import Window
from lightning_detmap.matching.grouping import GroupedDetections, Groups
from lightning_detmap.ops.devices import at_once
from lightning_detmap.ops.indexing import nonzero, sum_by, take
from lightning_detmap.ops.runs import bounded_slices, expand_runs, offsets, starts_run
from lightning_detmap.ops.sorting import falling_keys, sort_order
from lightning_detmap.rules.protocols import EvalProtocol

_PAIRS_AT_ONCE = 1 << 17
_PARTS_AT_ONCE = 16  # many small results between large temporaries fragment the heap
_DENSE = 8  # targets per detection, from which strips pay
_LONG = 4  # times the mean length of a window
_SLACK = 0.999  # windows are a little too wide, so that rounding can't lose a pair


class Pairs(NamedTuple):
    detection: Tensor  # (pairs,) rising
    target: Tensor
    similarity: Tensor

    def select(self, index: Tensor) -> "Pairs":
        return Pairs(*(take(column, index) for column in self))


class _Candidates(NamedTuple):
    """Each detection's possible targets, as one or two runs of a sorted list."""

    targets: Tensor  # (m,) the list
    first: Tensor  # (n * per_detection,)
    counts: Tensor
    per_detection: int = 1


def passing_pairs(grouped: GroupedDetections) -> Iterator[Pairs]:
    """The `similar_pairs`, with each detection's best target first."""
    return (in_order_of_choice(pairs, grouped.rules) for pairs in similar_pairs(grouped))


def similar_pairs(grouped: GroupedDetections) -> Iterator[Pairs]:
    """Those that pass the lowest threshold, by detection, in slices of bounded size."""
    rules = grouped.rules
    lowest = min(*rules.iou_thresholds, rules.highest_threshold)
    parts: list[Pairs] = []
    for detection, target in candidate_pairs(grouped, lowest):
        similarity = grouped.similarity(detection, target)
        passing = similarity > lowest if rules.strict else similarity >= lowest
        if not rules.next_best:  # only the best can match, so the others need no sorting
            best = torch.empty_like(grouped.rows, dtype=similarity.dtype)
            best.scatter_reduce_(0, detection, similarity, "amax", include_self=False)
            passing &= similarity == take(best, detection)
        parts.append(Pairs(detection, target, similarity).select(nonzero(passing)))
        # Few pairs pass, and matching has a high cost per call.
        if len(parts) == _PARTS_AT_ONCE or sum(len(one.target) for one in parts) >= at_once(
            target.device, _PAIRS_AT_ONCE
        ):
            yield _joined(parts)
            parts = []
    if parts:
        yield _joined(parts)


def candidate_pairs(
    grouped: GroupedDetections, threshold: float
) -> Iterator[tuple[Tensor, Tensor]]:
    """Detection and target of the pairs that might reach `threshold`. At 0, all, in order."""
    runs = _whole_groups(grouped.groups)
    total: int | None = int(runs.counts.mul_(grouped.may_match).sum())
    if windows := grouped.windows(1, threshold * _SLACK):
        is_dense = (total or 0) > _DENSE * runs.counts.shape[0]
        if is_dense and (across := grouped.windows(0, threshold * _SLACK)):
            runs, total = _strips(grouped.groups, *across), None
            runs.counts.view(-1, runs.per_detection).mul_(grouped.may_match[:, None])
        (low, high), (floor, ceiling) = windows[0], (take(end, runs.targets) for end in windows[1])
    width = runs.per_detection
    per_detection = runs.counts if width == 1 else runs.counts.view(-1, width).sum(1)
    for part, count in bounded_slices(
        per_detection, at_once(per_detection.device, _PAIRS_AT_ONCE), total
    ):
        rows = slice(part.start * width, part.stop * width)
        run, entry = expand_runs(runs.first[rows], runs.counts[rows], count)
        detection = run if width == 1 else run // width
        if windows:
            is_near = take(low[part], detection) <= take(ceiling, entry)
            near = nonzero(is_near.bitwise_and_(take(high[part], detection) >= take(floor, entry)))
            detection, entry = take(detection, near), take(entry, near)
        yield detection.add_(part.start) if part.start else detection, take(runs.targets, entry)


def _whole_groups(groups: Groups) -> _Candidates:
    sizes = groups.sizes
    first, counts = take(offsets(sizes), groups.detections), take(sizes, groups.detections)
    return _Candidates(sort_order(groups.targets), first, counts)


def _strips(groups: Groups, ours: Window, theirs: Window) -> _Candidates:
    """Cut each group into strips along one axis, and take those that a detection's window meets."""
    strips = max(1, 4 * groups.targets.shape[0] // groups.total)
    length = theirs.high - theirs.low
    # A target is filed by its low end. Long ones would widen every search, so have their own strip.
    is_long = (length <= _LONG * length.nan_to_num(0, 0, 0).mean()).logical_not_()
    low, high = theirs.low.nan_to_num(0, 0, 0).aminmax()
    scale = strips / (high - low)

    def strip(position: Tensor) -> Tensor:
        return (position - low).mul_(scale).nan_to_num_(0).clamp_(0, strips - 1).long()

    keys = groups.targets * (strips + 1) + strip(theirs.low).masked_fill_(is_long, strips)
    before = offsets(sum_by(keys, groups.total * (strips + 1)))
    base, longest = groups.detections * (strips + 1), length.masked_fill_(is_long, 0).max()
    begin, end = base + strip(ours.low - longest), base + strip(ours.high).add_(1)
    if has_long := bool(is_long.any()):
        begin = torch.stack([begin, base + strips], dim=1).flatten()
        end = torch.stack([end, base + strips + 1], dim=1).flatten()
    first = take(before, begin)
    return _Candidates(sort_order(keys), first, take(before, end) - first, 1 + has_long)


def _joined(parts: list[Pairs]) -> Pairs:
    return parts[0] if len(parts) == 1 else Pairs(*map(torch.cat, zip(*parts, strict=True)))


def in_order_of_choice(pairs: Pairs, rules: EvalProtocol) -> Pairs:
    """It reorders each detection's `pairs` in place."""
    # Most detections have one pair, so only the others are sorted.
    starts = starts_run(pairs.detection)
    several = nonzero(~(starts & starts.roll(-1)))
    detection, target, similarity = pairs.select(several)
    tie_break = -target if rules.last_target_wins_ties else target
    order = sort_order(detection, *falling_keys(similarity), tie_break)
    pairs.target.scatter_(0, several, take(target, order))
    pairs.similarity.scatter_(0, several, take(similarity, order))
    return pairs if rules.next_best else pairs.select(nonzero(starts))
