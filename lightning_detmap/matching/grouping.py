"""Detections in the order in which they choose targets. A group is one image and class."""

from functools import partial
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_detmap.geometry.base import Geometry, ShapePairs, Shapes, Window
from lightning_detmap.matching.prepared import PreparedBatch
from lightning_detmap.ops.indexing import nonzero, pair_codes, position_in_run, take
from lightning_detmap.ops.sorting import falling_keys, sort_order
from lightning_detmap.rules.protocols import EvalProtocol
from lightning_detmap.rules.settings import MatchMode


class Groups(NamedTuple):
    detections: Tensor  # (n,) each detection's group
    targets: Tensor  # (m,)
    total: int


class GroupedDetections(NamedTuple):
    """The detections that may match, by group and then by falling confidence."""

    rows: Tensor  # (n,) of the batch
    turn: Tensor  # (n,) within the cap's scope: 0 chooses first
    over_cap: Tensor  # rows of the batch that the detection cap drops
    groups: Groups
    shapes: Shapes  # (n)
    target_shapes: Shapes  # (m)
    crowds: Tensor | None  # (m,) bool, None if there are none
    geometry: Geometry
    rules: EvalProtocol

    def similarity(self, detection: Tensor, target: Tensor) -> Tensor:
        is_crowd = None if self.crowds is None else take(self.crowds, target)
        pairs = ShapePairs(self.shapes, self.target_shapes, detection, target, is_crowd)
        return self.geometry.similarity(pairs, self.rules)

    def windows(self, axis: int, threshold: float) -> tuple[Window, Window] | None:
        """The detections' and the targets'. A crowd can match from any distance."""
        window = partial(self.geometry.window, axis=axis, threshold=threshold)
        ours = window(self.shapes, "preds") if threshold > 0 else None
        if not ours or not (theirs := window(self.target_shapes, "target")):
            return None
        if self.crowds is not None:
            low, high = theirs
            theirs = Window(low.masked_fill(self.crowds, -inf), high.masked_fill(self.crowds, inf))
        return ours, theirs


def group_detections(
    batch: PreparedBatch, mode: MatchMode, rules: EvalProtocol, eligible: Tensor
) -> GroupedDetections:
    """Only `eligible` detections may match, but all count towards the cap."""
    groups = _groups(batch, mode.pooled)
    # Most detections have no target of their class in their image, and need no sorting.
    matters = torch.bincount(groups.targets, minlength=groups.total).bool()
    cap = rules.class_cap or batch.most_detections
    capped = batch.most_detections > cap
    if capped:
        matters |= torch.bincount(groups.detections, minlength=groups.total) > cap
    rows = take(matters, groups.detections)
    rows = nonzero(rows if rules.class_cap else rows & eligible)
    group = take(groups.detections, rows)
    order = sort_order(group, *falling_keys(take(batch.confidences, rows)))
    rows, group = take(rows, order), take(group, order)
    turn = position_in_run(group) if batch.image_turn is None else take(batch.image_turn, rows)
    keep, over_cap = take(eligible, rows), rows[:0]
    if capped:
        beyond = turn >= cap
        if rules.uncap_dense:
            counted = take(groups.targets, nonzero(batch.counted(mode.iou_type)))
            beyond &= take(torch.bincount(counted, minlength=groups.total) <= cap, group)
        keep, over_cap = keep & ~beyond, take(rows, nonzero(beyond))
    if (kept := nonzero(keep)).shape != keep.shape:
        rows, group, turn = (take(column, kept) for column in (rows, group, turn))
    return GroupedDetections(
        rows,
        turn,
        over_cap,
        groups._replace(detections=group),
        batch.detections.shapes[mode.iou_type].select(rows),
        batch.targets.shapes[mode.iou_type],
        batch.flagged if rules.flagged_are_crowds else None,
        batch.settings.geometries[mode.iou_type],
        rules,
    )


def _groups(batch: PreparedBatch, pooled: bool) -> Groups:
    sides = batch.detections, batch.targets
    if pooled:
        return Groups(sides[0].image, sides[1].image, sides[0].counts.shape[0])
    (detections, targets), total = pair_codes(*((one.image, one.labels) for one in sides))
    return Groups(detections, targets, total)
