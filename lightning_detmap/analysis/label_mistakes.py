"""Where a confident model disagrees with the labels."""

import torch
from torch import Tensor

from lightning_detmap.analysis.matches import EpochMatches
from lightning_detmap.ops.indexing import nonzero, take
from lightning_detmap.ops.sorting import falling_keys, sort_order
from lightning_detmap.results import MissingLabel, SuspectLabel
from lightning_detmap.state.records import ErrorType, MatchRecords

_LISTED = 100


def suspect_labels(matches: EpochMatches) -> list[SuspectLabel] | None:
    """Targets on which the model is surer of another class than of theirs, the surest first."""
    if not matches.settings.error_analysis:
        return None
    records = matches.records
    doubted_by = matches.records.target_errors[matches.iou_type].doubted_by
    targets = nonzero(doubted_by >= 0)
    image = take(records.targets.image, targets)
    rows = records.detections.rows(image, take(doubted_by, targets))
    position = records.targets.positions_of(targets, image)
    labels = take(records.targets.labels, targets), take(records.detections.labels, rows)
    listed = _most_confident(records, rows, image, *labels, position)
    return [
        SuspectLabel(one, actual, predicted, score, row)
        for one, actual, predicted, row, score in listed
    ]


def missing_labels(matches: EpochMatches) -> list[MissingLabel] | None:
    """Detections on the background, the most confident first."""
    if not matches.settings.error_analysis:
        return None
    records, detections = matches.records, matches.records.detections
    types = records.detection_errors[matches.iou_type].types
    is_candidate = types == ErrorType.BACKGROUND
    confidences = detections.confidences.where(is_candidate, -torch.inf)
    lowest = confidences.topk(min(_LISTED, len(confidences))).values[-1:]  # spares sorting them all
    rows = nonzero(is_candidate & (confidences >= lowest))
    image = take(detections.image, rows)
    position = detections.positions_of(rows, image)
    listed = _most_confident(records, rows, image, take(detections.labels, rows), position)
    return [MissingLabel(one, label, score, row) for one, label, row, score in listed]


def _most_confident(records: MatchRecords, rows: Tensor, *columns: Tensor) -> list[list]:
    """For the best of these detections: sample id, the columns after `image`, and confidence."""
    confidences = take(records.detections.confidences, rows)
    best = sort_order(*falling_keys(confidences))[:_LISTED]
    table, ids = take(torch.stack(columns, 1), best).tolist(), records.sample_ids()
    listed = zip(table, take(confidences, best).tolist(), strict=True)
    return [[ids[image], *rest, confidence] for (image, *rest), confidence in listed]
