"""A batch made ready for matching: measured, grouped, and its detections put in line."""

from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_detmap.geometry.base import Overlap, Shapes, measure
from lightning_detmap.inputs.batch import Batch, Objects
from lightning_detmap.matching.greedy import Matching, match
from lightning_detmap.matching.pairs import Groups, passing_pairs
from lightning_detmap.matching.threshold_bits import area_ranges, lanes_for
from lightning_detmap.ops.indexing import (
    extremes,
    falling_keys,
    nonzero,
    owners,
    position_in_run,
    small_codes,
    sort_order,
    take,
)
from lightning_detmap.rules.protocols import Protocol
from lightning_detmap.rules.settings import Settings, View


@dataclass
class Side:
    """The detections or the targets."""

    counts: Tensor  # (images,)
    image: Tensor  # (n,)
    labels: Tensor  # (n,)
    shapes: dict[str, Shapes]  # by IoU type
    valid: dict[str, Tensor]  # by IoU type, (n,) bool
    rows: Tensor | None = None  # (n,) of the batch, if it had padding

    @classmethod
    def of(cls, objects: Objects, settings: Settings) -> "Side":
        counts = torch.tensor(objects.counts, dtype=torch.int64, device=objects.labels.device)
        side = cls(counts, owners(counts), objects.labels, {}, {})
        for kind in settings.iou_types:
            measured = measure(objects, kind, settings.box_format, settings.protocol)
            side.shapes[kind], side.valid[kind] = measured
        return side._without_padding() if extremes(side.labels)[0] < 0 else side

    def select(self, column: Tensor) -> Tensor:
        """A column of the batch -> (n,)."""
        return column if self.rows is None else take(column, self.rows)

    def _without_padding(self) -> "Side":
        """Rows with a negative label and no extent only fill a tensor to a fixed length."""
        extents = [shapes.has_extent() for shapes in self.shapes.values()]
        rows = nonzero(reduce(torch.logical_or, extents, self.labels >= 0))
        image = take(self.image, rows)
        return Side(
            torch.bincount(image, minlength=self.counts.shape[0]),
            image,
            take(self.labels, rows),
            {kind: shapes.select(rows) for kind, shapes in self.shapes.items()},
            {kind: take(valid, rows) for kind, valid in self.valid.items()},
            rows,
        )


class Lineup(NamedTuple):
    """The detections that may match, by group and then by falling score."""

    detections: Tensor  # (n,) rows of the batch
    rank: Tensor  # (n,) within the group
    over_cap: Tensor  # rows of the batch that the detection cap drops
    groups: Groups
    overlap: Overlap


class Scene:
    def __init__(self, batch: Batch, settings: Settings) -> None:
        """`batch` comes from `join_batches`."""
        preds, targets, self.rules = batch.preds, batch.targets, settings.protocol
        assert preds.scores is not None and targets.area is not None
        assert targets.flagged is not None
        self.preds, self.targets = Side.of(preds, settings), Side.of(targets, settings)
        self.most_detections = max(preds.counts, default=0)
        flagged = self.targets.select(targets.flagged).bool()
        self.flagged = flagged if flagged.count_nonzero() else None

        scores = self.preds.select(preds.scores)
        scores = scores.double() if scores.dtype == torch.int64 else scores
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        finite = (scores * 0) == 0
        self.preds.valid = {kind: valid & finite for kind, valid in self.preds.valid.items()}
        # NaN ranks last, as in pycocotools. Adding zero makes -0.0 tie with 0.0.
        self.scores = scores.nan_to_num(-torch.inf, torch.inf, -torch.inf).add_(0)

        # As in COCO's files, an object that has a mask has that mask's area, for boxes too.
        own_area = self.targets.shapes.get("segm", self.targets.shapes.get("bbox"))
        assert own_area is not None
        given_area = self.targets.select(targets.area).double()
        area = torch.where(given_area > 0, given_area, own_area.area)
        self.target_ranges = area_ranges(area, self.rules) * ~flagged

    def line_up(self, view: View, rules: Protocol, eligible: Tensor) -> Lineup:
        """Only `eligible` detections may match, but all count towards the cap."""
        groups = self._groups(view.pooled)
        # Most detections have no target of their class in their image, and need no sorting.
        matters = torch.bincount(groups.targets, minlength=groups.total).bool()
        cap = rules.cap or self.most_detections
        capped = self.most_detections > cap
        if capped:
            matters |= torch.bincount(groups.detections, minlength=groups.total) > cap
        rows = take(matters, groups.detections)
        rows = nonzero(rows if rules.cap else rows & eligible)
        group = take(groups.detections, rows)
        order = sort_order(group, *falling_keys(take(self.scores, rows)))
        rows, group = take(rows, order), take(group, order)
        rank = position_in_run(group)
        keep, over_cap = take(eligible, rows), rows[:0]
        if capped:
            beyond = rank >= cap
            if rules.uncap_dense:
                counted = take(groups.targets, nonzero((self.target_ranges & 1).bool()))
                beyond &= take(torch.bincount(counted, minlength=groups.total) <= cap, group)
            keep, over_cap = keep & ~beyond, take(rows, nonzero(beyond))
        if (kept := nonzero(keep)).shape != keep.shape:
            rows, group, rank = (take(column, kept) for column in (rows, group, rank))
        overlap = Overlap(
            self.preds.shapes[view.iou_type].select(rows),
            self.targets.shapes[view.iou_type],
            self.flagged if rules.flagged_are_crowds else None,
            rules,
        )
        return Lineup(rows, rank, over_cap, groups._replace(detections=group), overlap)

    def match(self, lineup: Lineup) -> Matching:
        lanes = lanes_for(lineup.overlap.rules, self.scores.device)
        pairs = passing_pairs(lineup.groups, lineup.overlap)
        counted = lanes.of_ranges(self.target_ranges)
        return match(pairs, lineup.detections.shape[0], counted, self.flagged, lanes)

    def _groups(self, pooled: bool) -> Groups:
        groups = [self.preds.image, self.targets.image]
        if not pooled:
            codes, labels = small_codes(self.preds.labels, self.targets.labels)
            groups = [
                code.add(image, alpha=labels.shape[0])
                for code, image in zip(codes, groups, strict=True)
            ]
        (detections, targets), used = small_codes(*groups)
        return Groups(detections, targets, used.shape[0])
