"""One pass over the pairs of each image, whatever their classes.

It gives the confusion matrix its own matching, and each false positive its error type.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_detmap.matching.greedy import Assignment, assign
from lightning_detmap.matching.grouping import GroupedDetections, group_detections
from lightning_detmap.matching.pairs import Pairs, in_order_of_choice, similar_pairs
from lightning_detmap.matching.prepared import PreparedBatch
from lightning_detmap.matching.threshold_bits import in_all_areas, threshold_bits
from lightning_detmap.ops.indexing import nonzero, positions, take
from lightning_detmap.ops.sorting import sort_order
from lightning_detmap.rules.protocols import BACKGROUND_IOU, CONFUSION_IOU, confusion_rules
from lightning_detmap.rules.settings import MatchMode
from lightning_detmap.state.records import (
    ConfusionTable,
    DetectionErrorTable,
    ErrorType,
    TargetErrorTable,
)


class CrossClassTables(NamedTuple):
    """None for what the settings don't ask for."""

    confusions: ConfusionTable | None
    detection_errors: DetectionErrorTable | None
    target_errors: TargetErrorTable | None


def cross_class_tables(
    batch: PreparedBatch, by_class: GroupedDetections, assignment: Assignment, ranges: Tensor
) -> CrossClassTables:
    """From the protocol's own matching, and each detection's area `ranges` under it."""
    settings, rules, iou_type = batch.settings, by_class.rules, by_class.geometry.iou_type
    bits = threshold_bits(rules, ranges.device)
    has_target = bits.at_operating_iou((assignment.true_positives | assignment.ignored).T)
    is_matched = torch.zeros_like(ranges, dtype=torch.bool).scatter_(0, by_class.rows, has_target)
    is_counted = in_all_areas(ranges)
    eligible = batch.eligible[iou_type] & (is_counted | is_matched)
    lowest = BACKGROUND_IOU if settings.error_analysis else CONFUSION_IOU
    pooled_rules = replace(rules, iou_thresholds=(lowest,), caps=(), strict=False, next_best=True)
    grouped = group_detections(batch, MatchMode(iou_type, pooled=True), pooled_rules, eligible)

    slices, confusions = similar_pairs(grouped), None
    nearest = (
        _NearestTargets(batch, grouped, rules.operating_iou) if settings.error_analysis else None
    )
    if nearest:  # it takes note of each slice as it goes by, so that none has to be kept
        slices = map(nearest.note, slices)
    if settings.confusion_matrix:
        confusions = _confusion_table(batch, grouped, slices)
    for _ in slices:  # unless the confusion matrix has consumed them
        pass
    if not nearest:
        return CrossClassTables(confusions, None, None)
    is_open = batch.counted(iou_type) & ~bits.at_operating_iou(assignment.taken.T)
    return CrossClassTables(confusions, *nearest.error_tables(is_counted & ~is_matched, is_open))


def _confusion_table(
    batch: PreparedBatch, grouped: GroupedDetections, slices: Iterator[Pairs]
) -> ConfusionTable:
    rules, detections = confusion_rules(grouped.rules), batch.detections
    passing = (
        in_order_of_choice(pairs.select(nonzero(pairs.similarity > CONFUSION_IOU)), rules)
        for pairs in slices
    )
    counted = batch.counted(grouped.geometry.iou_type)
    bits = threshold_bits(rules, grouped.rows.device)
    paired, absorbed, _, partner = assign(
        passing, len(grouped.rows), counted, batch.absorbing, bits
    )
    assert partner is not None
    some = nonzero((paired[0] | absorbed[0]).bool())
    rows = take(grouped.rows, some)
    return ConfusionTable(
        detections.per_image(rows),
        detections.position(rows),
        take(paired[0], some).bool(),
        take(batch.targets.stored_labels, take(partner, some)),
    )


class _NearestTargets:
    """Each detection's most similar target of its own class, and of any other.

    Detections are numbered as in `grouped`: within an image, by falling confidence.
    """

    def __init__(self, batch: PreparedBatch, grouped: GroupedDetections, threshold: float) -> None:
        self._batch, self._rows, self._threshold = batch, grouped.rows, threshold
        self._labels, targets = take(batch.detections.labels, grouped.rows), batch.targets.labels
        self._valid = grouped.shapes.valid
        self._count = count = grouped.rows.shape[0]
        # Among equally similar targets: the lowest label, then a counted one, then the first.
        by_label = targets.argsort(stable=True)
        ignored = ~batch.counted(grouped.geometry.iou_type)
        label_order = torch.searchsorted(take(targets, by_label), targets)
        self._preferred = sort_order(label_order, ignored.long())
        self._preference = torch.empty_like(targets).scatter_(
            0, self._preferred, positions(targets)
        )
        # Own class, then other classes
        self._similarity = targets.new_zeros(2 * count, dtype=grouped.rules.dtype)
        self._nearest = targets.new_zeros(2 * count)
        self._first_fit = torch.full_like(targets, count)  # each target's, of its own class

    def note(self, pairs: Pairs) -> Pairs:
        """A detection's pairs must all be in one slice."""
        detection, target, similarity = pairs
        is_other = take(self._labels, detection) != take(self._batch.targets.labels, target)
        if self._batch.flagged is not None:  # they only count for their own class
            similarity = similarity.masked_fill(is_other & take(self._batch.flagged, target), 0)
        slot = detection.add(is_other, alpha=self._count)
        self._similarity.scatter_reduce_(0, slot, similarity, "amax")
        preference = take(self._preference, target)
        preference.masked_fill_(similarity < take(self._similarity, slot), len(self._preference))
        self._nearest.scatter_reduce_(0, slot, preference, "amin", include_self=False)
        fit = detection.masked_fill(is_other | (similarity < self._threshold), self._count)
        self._first_fit.scatter_reduce_(0, target, fit, "amin")
        return pairs

    def error_tables(
        self, is_false: Tensor, is_open: Tensor
    ) -> tuple[DetectionErrorTable, TargetErrorTable]:
        """`is_false` (n,) marks the batch's false positives, and `is_open` (m,) its misses."""
        (own, other), threshold = self._similarity.view(2, self._count), self._threshold
        types = torch.full_like(own, ErrorType.BOTH, dtype=torch.uint8)
        for applies, error_type in [  # each overrides those before it
            (torch.maximum(own, other) <= BACKGROUND_IOU, ErrorType.BACKGROUND),
            (own >= threshold, ErrorType.DUPLICATE),
            (other >= threshold, ErrorType.CLASSIFICATION),
            ((own >= BACKGROUND_IOU) & (own <= threshold), ErrorType.LOCALIZATION),
        ]:
            types.masked_fill_(applies, error_type)
        types *= take(is_false, self._rows)

        loose, misnamed = types == ErrorType.LOCALIZATION, types == ErrorType.CLASSIFICATION
        aimed_at = self._first_at_each_target(torch.cat([loose, misnamed]))
        doubts = (other >= threshold) & (own < threshold) & types.bool()
        doubted = self._first_at_each_target(torch.cat([torch.zeros_like(doubts), doubts]))
        is_aimed_at, detections = aimed_at < self._count, self._batch.detections
        position = torch.cat([detections.position(self._rows), types.new_zeros(1).int()])
        of_batch = torch.full_like(is_false, ErrorType.BACKGROUND, dtype=torch.uint8)
        of_batch.masked_fill_(~self._valid, ErrorType.INVALID).mul_(is_false).scatter_(
            0, self._rows, types
        )
        return DetectionErrorTable(detections.counts, of_batch), TargetErrorTable(
            self._batch.targets.counts,
            is_open & ~is_aimed_at,
            take(position, aimed_at).where(is_open & is_aimed_at, -1),
            take(position, doubted).where(doubted < self._first_fit, -1),
        )

    def _first_at_each_target(self, chosen: Tensor) -> Tensor:
        """(m,) of the `chosen` slots that it is nearest in, the first detection. Else the count."""
        slots = nonzero(chosen)
        target = take(self._preferred, take(self._nearest, slots))
        first = torch.full_like(self._first_fit, self._count)
        return first.scatter_reduce_(0, target, slots % max(self._count, 1), "amin")
