"""Matches waiting batches, and keeps their match records."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from lightning_detmap.inputs.batch import Batch, join_batches
from lightning_detmap.inputs.fields import RESULT_AREA
from lightning_detmap.inputs.sample_ids import SampleId
from lightning_detmap.matching.greedy import Assignment, assign
from lightning_detmap.matching.grouping import GroupedDetections, group_detections
from lightning_detmap.matching.pairs import candidate_pairs, passing_pairs
from lightning_detmap.matching.prepared import PreparedBatch, PreparedObjects
from lightning_detmap.matching.threshold_bits import area_ranges, threshold_bits
from lightning_detmap.ops.indexing import extremes, nonzero, offsets, take
from lightning_detmap.ops.threads import engine_mode
from lightning_detmap.rules.protocols import CONFUSION_CONFIDENCE, confusion_rules
from lightning_detmap.rules.settings import MatchMode, Settings
from lightning_detmap.state.records import (
    TEXT_IDS,
    ConfusionTable,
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
        matches, similarities, ranges = {}, {}, []
        for mode in settings.modes:
            valid = detections.shapes[mode.iou_type].valid
            grouped = group_detections(batch, mode, settings.rules[mode.iou_type], valid)
            matches[str(mode)] = _match_table(batch, grouped)
            ranges.append(_detection_ranges(batch, mode, grouped))
            if settings.extended_summary and mode == settings.headline(mode.iou_type):
                similarities[str(mode)] = _similarity_table(batch, mode)
        target_ranges = torch.stack([*batch.target_ranges.values()], 1)
        text_ids = [one if isinstance(one, str) else None for one in joined.ids]
        confused = settings.iou_types if settings.confusion_matrix else ()
        return MatchRecords(
            _image_table(batch, joined.ids),
            DetectionTable(
                detections.counts,
                batch.confidences,
                _narrow(detections.labels),
                torch.stack(ranges, 1),
            ),
            TargetTable(targets.counts, _narrow(targets.labels), target_ranges),
            matches,
            {iou_type: _confusion_table(batch, iou_type) for iou_type in confused},
            similarities,
            {TEXT_IDS: text_ids} if any(one is not None for one in text_ids) else {},
        )


def match_groups(batch: PreparedBatch, grouped: GroupedDetections) -> Assignment:
    bits = threshold_bits(grouped.rules, batch.confidences.device)
    ranges = batch.target_ranges[grouped.geometry.iou_type]
    return assign(passing_pairs(grouped), grouped.rows.shape[0], ranges, batch.flagged, bits)


def _image_table(batch: PreparedBatch, ids: list[SampleId | None]) -> ImageTable:
    def invalid(objects: PreparedObjects) -> Tensor:
        valid = reduce(torch.logical_and, (shapes.valid for shapes in objects.shapes.values()))
        return objects.per_image(nonzero(~valid)).int()

    ones = torch.ones_like(batch.detections.counts)
    if ids.count(None) == len(ids):
        numbers, has_id = torch.zeros_like(ones), torch.zeros_like(ones, dtype=torch.bool)
    else:
        numbers = ones.new_tensor([one if isinstance(one, int) else 0 for one in ids])
        has_id = ones.new_tensor([isinstance(one, int) for one in ids], dtype=torch.bool)
    return ImageTable(ones, numbers, has_id, invalid(batch.detections), invalid(batch.targets))


def _match_table(batch: PreparedBatch, grouped: GroupedDetections) -> MatchTable:
    true_positives, ignored, _, _ = match_groups(batch, grouped)
    matched = nonzero(reduce(torch.bitwise_or, [*true_positives, *ignored]).bool())
    rows, detections = take(grouped.rows, matched), batch.detections
    position = rows - take(offsets(detections.counts), take(detections.image, rows))
    return MatchTable(
        detections.per_image(rows),
        position.int(),
        take(grouped.turn, matched).int(),
        take(true_positives.T, matched),
        take(ignored.T, matched),
    )


def _detection_ranges(batch: PreparedBatch, mode: MatchMode, grouped: GroupedDetections) -> Tensor:
    shapes = batch.detections.shapes[mode.iou_type]
    ranges = area_ranges(batch.detections.area(mode.iou_type, RESULT_AREA), grouped.rules)
    # An invalid detection has no area to trust, so it is a false positive in every range.
    ranges.index_fill_(0, nonzero(~shapes.valid), (1 << len(grouped.rules.area_bounds)) - 1)
    return ranges.index_fill_(0, grouped.over_cap, 0)


def _confusion_table(batch: PreparedBatch, iou_type: str) -> ConfusionTable:
    detections, confident = batch.detections, batch.confidences > CONFUSION_CONFIDENCE
    mode, rules = MatchMode(iou_type, pooled=True), confusion_rules(batch.settings.protocol)
    grouped = group_detections(batch, mode, rules, confident & detections.shapes[iou_type].valid)
    true_positives, ignored, _, partner = match_groups(batch, grouped)
    assert partner is not None
    paired = nonzero(true_positives[0].bool())
    paired_rows = take(grouped.rows, paired)
    is_paired = torch.zeros_like(confident).index_fill_(0, paired_rows, True)
    actual = torch.zeros_like(detections.labels)
    actual.scatter_(0, paired_rows, take(batch.targets.labels, take(partner, paired)))
    absorbed = take(grouped.rows, nonzero(ignored[0].bool()))
    rows = nonzero(confident.index_fill_(0, absorbed, False))
    return ConfusionTable(
        detections.per_image(rows),
        _narrow(take(detections.labels, rows)),
        take(is_paired, rows),
        _narrow(take(actual, rows)),
    )


def _similarity_table(batch: PreparedBatch, mode: MatchMode) -> SimilarityTable:
    valid, rules = batch.detections.shapes[mode.iou_type].valid, batch.settings.rules[mode.iou_type]
    grouped = group_detections(batch, mode, rules, torch.ones_like(valid))
    counts, values = torch.zeros_like(batch.detections.counts), [batch.confidences[:0].float()]
    for detection, target in candidate_pairs(grouped, threshold=0):
        rows = take(grouped.rows, detection)
        counts += batch.detections.per_image(rows)
        values.append(grouped.similarity(detection, target).float() * take(valid, rows))
    return SimilarityTable(counts, torch.cat(values))


def _narrow(labels: Tensor) -> Tensor:
    low, high = extremes(labels)
    return labels.int() if low >= -(2**31) and high < 2**31 else labels
