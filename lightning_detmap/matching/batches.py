"""Matches waiting batches, and keeps their match records."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from lightning_detmap.inputs.batch import Batch, join_batches
from lightning_detmap.inputs.fields import RESULT_AREA
from lightning_detmap.inputs.sample_ids import SampleId
from lightning_detmap.matching.cross_class import CrossClassTables, cross_class_tables
from lightning_detmap.matching.greedy import Assignment, assign
from lightning_detmap.matching.grouping import GroupedDetections, group_detections
from lightning_detmap.matching.pairs import candidate_pairs, passing_pairs
from lightning_detmap.matching.prepared import PreparedBatch, PreparedObjects
from lightning_detmap.matching.threshold_bits import area_ranges, threshold_bits
from lightning_detmap.ops.devices import integers
from lightning_detmap.ops.indexing import count_by, nonzero, take
from lightning_detmap.ops.threads import engine_mode
from lightning_detmap.rules.settings import MatchMode, Settings
from lightning_detmap.state.records import (
    SUBSETS,
    TEXT_IDS,
    DetectionTable,
    ImageTable,
    MatchRecords,
    MatchTable,
    SimilarityTable,
    TargetTable,
)


def match_batches(
    batches: Sequence[Batch], settings: Settings, device: torch.device
) -> MatchRecords:
    """Never raises for bad values: they are counted, so that every rank can learn of them."""
    with engine_mode(device):
        joined = join_batches(batches, settings.fields, device)
        batch = PreparedBatch(joined, settings)
        detections, targets = batch.detections, batch.targets
        matches, similarities, ranges, crossed = {}, {}, [], {}
        for mode in settings.modes:
            rules, eligible = settings.rules[mode.iou_type], batch.eligible[mode.iou_type]
            grouped = group_detections(batch, mode, rules, eligible)
            assignment = match_groups(batch, grouped)
            matches[str(mode)] = _match_table(batch, grouped, assignment)
            ranges.append(_detection_ranges(batch, mode, grouped))
            if not mode.pooled and (settings.confusion_matrix or settings.error_analysis):
                crossed[mode.iou_type] = cross_class_tables(batch, grouped, assignment, ranges[-1])
            if settings.extended_summary and mode == settings.headline(mode.iou_type):
                similarities[str(mode)] = _similarity_table(batch, mode)
        target_ranges = torch.stack([*batch.target_ranges.values()], 1)
        texts: dict[str, list] = {
            TEXT_IDS: [one if isinstance(one, str) else None for one in joined.ids or ()],
            SUBSETS: joined.subsets or [],
        }
        return MatchRecords(
            _image_table(batch, joined.ids or []),
            DetectionTable(
                detections.counts,
                batch.confidences,
                detections.stored_labels,
                torch.stack(ranges, 1),
            ),
            TargetTable(targets.counts, targets.stored_labels, target_ranges),
            matches,
            **{
                name: {
                    kind: getattr(one, name) for kind, one in crossed.items() if getattr(one, name)
                }
                for name in CrossClassTables._fields
            },
            similarities=similarities,
            texts={name: one for name, one in texts.items() if one.count(None) < len(one)},
        )


def match_groups(batch: PreparedBatch, grouped: GroupedDetections) -> Assignment:
    bits = threshold_bits(grouped.rules, batch.confidences.device)
    ranges = batch.target_ranges[grouped.geometry.iou_type]
    return assign(passing_pairs(grouped), grouped.rows.shape[0], ranges, batch.absorbing, bits)


def _image_table(batch: PreparedBatch, ids: list[SampleId | None]) -> ImageTable:
    def invalid(objects: PreparedObjects) -> Tensor:
        return count_by(objects.image, len(objects.counts), ~objects.valid()).int()

    ones = torch.ones_like(batch.detections.counts)
    if ids.count(None) == len(ids):
        numbers, has_id = torch.zeros_like(ones), torch.zeros_like(ones, dtype=torch.bool)
    else:
        listed = [one if isinstance(one, int) else 0 for one in ids]
        both = integers(listed + [isinstance(one, int) for one in ids], ones.device).view(2, -1)
        numbers, has_id = both[0], both[1].bool()
    return ImageTable(ones, numbers, has_id, invalid(batch.detections), invalid(batch.targets))


def _match_table(
    batch: PreparedBatch, grouped: GroupedDetections, assignment: Assignment
) -> MatchTable:
    true_positives, ignored, _, _ = assignment
    matched = nonzero(reduce(torch.bitwise_or, [*true_positives, *ignored]).bool())
    rows, detections = take(grouped.rows, matched), batch.detections
    return MatchTable(
        detections.per_image(rows),
        detections.position(rows),
        (torch.zeros_like(rows) if grouped.turn is None else take(grouped.turn, matched)).int(),
        take(true_positives.T, matched),
        take(ignored.T, matched),
    )


def _detection_ranges(batch: PreparedBatch, mode: MatchMode, grouped: GroupedDetections) -> Tensor:
    shapes = batch.detections.shapes[mode.iou_type]
    ranges = area_ranges(batch.detections.area(mode.iou_type, RESULT_AREA), grouped.rules)
    # An invalid detection has no area to trust, so it is a false positive in every range.
    ranges.bitwise_or_(
        (~shapes.valid).to(ranges.dtype).mul_((1 << len(grouped.rules.area_bounds)) - 1)
    )
    if mode.iou_type in batch.never_false:
        ranges *= ~batch.never_false[mode.iou_type]
    return ranges.index_fill_(0, grouped.over_cap, 0)


def _similarity_table(batch: PreparedBatch, mode: MatchMode) -> SimilarityTable:
    valid, rules = batch.detections.shapes[mode.iou_type].valid, batch.settings.rules[mode.iou_type]
    grouped = group_detections(batch, mode, rules, torch.ones_like(valid))
    counts, values = torch.zeros_like(batch.detections.counts), [batch.confidences[:0].float()]
    for detection, target in candidate_pairs(grouped, threshold=0):
        rows = take(grouped.rows, detection)
        counts += batch.detections.per_image(rows)
        values.append(grouped.similarity(detection, target).float() * take(valid, rows))
    return SimilarityTable(counts, torch.cat(values))
