"""Which detections and targets of one group (an image and class) overlap enough to match."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_detmap.geometry.base import Overlap
from lightning_detmap.ops.indexing import (
    bounded_slices,
    exceeds,
    expand_runs,
    falling_keys,
    nonzero,
    offsets,
    sort_order,
    starts_run,
    take,
)
from lightning_detmap.rules.protocols import Protocol

_PAIRS_AT_ONCE = 1 << 17
_PARTS_AT_ONCE = 16  # many small survivors between large temporaries fragment the heap
_DENSE = 8  # targets per detection, from which strips pay
_SLACK = 0.999  # windows are a little too wide, so that rounding can't lose a pair


class Groups(NamedTuple):
    detections: Tensor  # (n,) each detection's group
    targets: Tensor  # (m,)
    total: int


class Pairs(NamedTuple):
    detection: Tensor  # (pairs,) rising
    target: Tensor
    iou: Tensor

    def select(self, index: Tensor) -> "Pairs":
        return Pairs(*(take(column, index) for column in self))


class _Runs(NamedTuple):
    """Each detection's possible targets, as one or two runs of a sorted list."""

    targets: Tensor  # (m,) the list
    first: Tensor  # (n * per_detection,)
    counts: Tensor
    per_detection: int = 1


def passing_pairs(groups: Groups, overlap: Overlap) -> Iterator[Pairs]:
    """The pairs that pass the lowest threshold, in slices of bounded size.

    They come by detection, and each detection's best target first.
    """
    rules = overlap.rules
    lowest = min(*rules.iou_thresholds, rules.highest_threshold)
    found: list[Pairs] = []
    for detection, target in nearby_pairs(groups, overlap, lowest * _SLACK):
        iou = overlap.iou(detection, target)
        passing = iou > lowest if rules.strict else iou >= lowest
        if not rules.next_best:  # only the best can match, so the others need no sorting
            best = torch.empty_like(groups.detections, dtype=iou.dtype)
            best.scatter_reduce_(0, detection, iou, "amax", include_self=False)
            passing &= iou == take(best, detection)
        found.append(Pairs(detection, target, iou).select(nonzero(passing)))
        # Few pairs pass, and matching has a high cost per call.
        if len(found) == _PARTS_AT_ONCE or sum(len(part.iou) for part in found) >= _PAIRS_AT_ONCE:
            yield _in_order_of_choice(found, rules)
            found = []
    if found:
        yield _in_order_of_choice(found, rules)


def nearby_pairs(groups: Groups, overlap: Overlap, iou: float) -> Iterator[tuple[Tensor, Tensor]]:
    """Detection and target of the pairs that might reach `iou`. At 0, all pairs, in order."""
    runs = _whole_groups(groups)
    if iou > 0:
        if runs.counts.sum() > _DENSE * runs.counts.shape[0]:
            runs = _strips(groups, overlap, iou)
        position, reach = overlap.detections.position(1), overlap.detections.reach(1, iou)
        listed = overlap.targets.position(1)
        if overlap.crowds is not None:
            listed = listed.masked_fill(overlap.crowds, torch.nan)  # never too far
        listed = take(listed, runs.targets)
    width = runs.per_detection
    per_detection = runs.counts if width == 1 else runs.counts.view(-1, width).sum(1)
    for part in bounded_slices(per_detection, _PAIRS_AT_ONCE):
        rows = slice(part.start * width, part.stop * width)
        run, entry = expand_runs(runs.first[rows], runs.counts[rows])
        detection = run if width == 1 else run // width
        if iou > 0:
            distance = take(listed, entry).sub_(take(position[part], detection)).abs_()
            near = nonzero(exceeds(distance, take(reach[part], detection)).logical_not_())
            detection, entry = take(detection, near), take(entry, near)
        yield detection.add_(part.start), take(runs.targets, entry)


def _whole_groups(groups: Groups) -> _Runs:
    sizes = torch.bincount(groups.targets, minlength=groups.total)
    first, counts = take(offsets(sizes), groups.detections), take(sizes, groups.detections)
    return _Runs(sort_order(groups.targets), first, counts)


def _strips(groups: Groups, overlap: Overlap, iou: float) -> _Runs:
    """Cut each group into strips along axis 0, and take those within a detection's reach."""
    strips = max(1, 4 * groups.targets.shape[0] // groups.total)
    listed = overlap.targets.position(0)
    low, high = listed.nan_to_num(0, 0, 0).aminmax()
    scale = strips / (high - low)

    def strip(position: Tensor) -> Tensor:
        return (position - low).mul_(scale).nan_to_num_(0).clamp_(0, strips - 1).long()

    # A crowd can match from any distance, so each group's crowds have a strip of their own.
    target_strip = strip(listed)
    if overlap.crowds is not None:
        target_strip.masked_fill_(overlap.crowds, strips)
    cells = groups.targets * (strips + 1) + target_strip
    before = offsets(torch.bincount(cells, minlength=groups.total * (strips + 1)))
    position, reach = overlap.detections.position(0), overlap.detections.reach(0, iou)
    base = groups.detections * (strips + 1)
    begin, end = base + strip(position - reach), base + strip(position + reach).add_(1)
    if overlap.crowds is not None:
        begin = torch.stack([begin, base + strips], dim=1).flatten()
        end = torch.stack([end, base + strips + 1], dim=1).flatten()
    first = take(before, begin)
    per_detection = 1 if overlap.crowds is None else 2
    return _Runs(sort_order(cells), first, take(before, end) - first, per_detection)


def _in_order_of_choice(parts: list[Pairs], rules: Protocol) -> Pairs:
    pairs = Pairs(*map(torch.cat, zip(*parts, strict=True)))
    # Most detections have one pair, so only the others are sorted.
    starts = starts_run(pairs.detection)
    several = nonzero(~(starts & starts.roll(-1)))
    detection, target, iou = pairs.select(several)
    tie_break = -target if rules.last_target_wins_ties else target
    order = sort_order(detection, *falling_keys(iou), tie_break)
    pairs.target.scatter_(0, several, take(target, order))
    pairs.iou.scatter_(0, several, take(iou, order))
    return pairs if rules.next_best else pairs.select(nonzero(starts))
