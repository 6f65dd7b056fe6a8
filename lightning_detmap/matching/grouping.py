"""Detections in the order in which they choose targets. A group is one image and class."""

from functools import partial
from math import inf
from typing import NamedTuple

from torch import Tensor

from lightning_detmap.geometry.base import Geometry, ShapePairs, Shapes, Window
from lightning_detmap.matching.prepared import PreparedBatch
from lightning_detmap.ops.codes import pair_codes
from lightning_detmap.ops.indexing import nonzero, sum_by, take
from lightning_detmap.ops.runs import position_in_run
from lightning_detmap.ops.sorting import sort_order
from lightning_detmap.rules.protocols import EvalProtocol
from lightning_detmap.rules.settings import MatchMode


class Groups(NamedTuple):
    detections: Tensor  # (n,) each detection's group
    targets: Tensor  # (m,)
    sizes: Tensor  # (total,) targets in each
    total: int


class GroupedDetections(NamedTuple):
    """The detections that have a target in their group, by group and then by falling confidence."""

    rows: Tensor  # (n,) of the batch
    may_match: Tensor  # (n,) bool: eligible, and within the cap
    turn: Tensor | None  # (n,) 0 chooses first. None if no cap needs it.
    over_cap: Tensor  # rows of the batch that the detection cap drops
    groups: Groups
    shapes: Shapes  # of the whole batch
    target_shapes: Shapes
    crowds: Tensor | None  # (m,) bool, None if there are none
    geometry: Geometry
    rules: EvalProtocol

    def similarity(self, detection: Tensor, target: Tensor) -> Tensor:
        is_crowd = None if self.crowds is None else take(self.crowds, target)
        pairs = ShapePairs(
            self.shapes, self.target_shapes, take(self.rows, detection), target, is_crowd
        )
        return self.geometry.similarity(pairs, self.rules)

    def windows(self, axis: int, threshold: float) -> tuple[Window, Window] | None:
        """The detections' and the targets'. A crowd can match from any distance."""
        window = partial(self.geometry.window, axis=axis, threshold=threshold)
        ours = window(self.shapes) if threshold > 0 else None
        if not ours or not (theirs := window(self.target_shapes)):
            return None
        if self.crowds is not None:
            low, high = theirs
            theirs = Window(low.masked_fill(self.crowds, -inf), high.masked_fill(self.crowds, inf))
        return Window(*(take(end, self.rows) for end in ours)), theirs


def group_detections(
    batch: PreparedBatch, mode: MatchMode, rules: EvalProtocol, eligible: Tensor
) -> GroupedDetections:
    """Only `eligible` detections may match, but all count towards the cap."""
    groups = _groups(batch, mode.pooled)
    # Most detections have no target of their class in their image, and need no sorting.
    matters, cap = groups.sizes.bool(), rules.class_cap or batch.most_detections
    if is_capped := batch.most_detections > cap:
        matters |= sum_by(groups.detections, groups.total) > cap
    rows = take(matters, groups.detections)
    rows = nonzero(rows if rules.class_cap else rows & eligible)
    group, keys = take(groups.detections, rows), batch.confidence_keys(rows)
    if keys or not mode.pooled:
        order = sort_order(group, *keys)
        rows, group = take(rows, order), take(group, order)
    turn = position_in_run(group) if rules.class_cap else None
    if batch.image_turn is not None:
        turn = take(batch.image_turn, rows)
    may_match, over_cap = take(eligible, rows), rows[:0]
    if is_capped and turn is not None:
        beyond = turn >= cap
        if rules.uncap_dense:
            counted = sum_by(groups.targets, groups.total, batch.counted(mode.iou_type).long())
            beyond &= take(counted <= cap, group)
        may_match, over_cap = may_match & ~beyond, take(rows, nonzero(beyond))
    return GroupedDetections(
        rows,
        may_match,
        turn,
        over_cap,
        groups._replace(detections=group),
        batch.detections.shapes[mode.iou_type],
        batch.targets.shapes[mode.iou_type],
        batch.flagged if rules.flagged_are_crowds else None,
        batch.settings.geometries[mode.iou_type],
        rules,
    )


def _groups(batch: PreparedBatch, pooled: bool) -> Groups:
    sides = batch.detections, batch.targets
    codes, total = [one.image for one in sides], sides[0].counts.shape[0]
    if not pooled:
        lows, highs = zip(*(one.label_span for one in sides), strict=True)
        pairs = ((one.image, one.labels) for one in sides)
        codes, total = pair_codes(*pairs, indices=total, span=(min(lows), max(highs)))
    return Groups(codes[0], codes[1], sum_by(codes[1], total), total)
