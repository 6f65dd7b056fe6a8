"""The confusion matrix.

Detections choose targets by falling confidence, so a threshold changes nothing for those above it.
They are therefore all matched once, and the matrix is cut here.
"""

import math

import torch

from lightning_detmap.analysis.matches import EpochMatches
from lightning_detmap.matching.threshold_bits import in_all_areas
from lightning_detmap.ops.devices import to_numpy
from lightning_detmap.ops.indexing import nonzero, sum_by, take
from lightning_detmap.results import ConfusionMatrix
from lightning_detmap.rules.protocols import YOLO_CONFIDENCE
from lightning_detmap.state.records import ONLY_CONFIDENT


def confusion_matrix(
    matches: EpochMatches, confidence: float | None = None
) -> ConfusionMatrix | None:
    """By default, at the operating point's threshold unless the protocol has another."""
    if not matches.settings.confusion_matrix:
        return None
    records, ranking = matches.records, matches.by_class.ranking
    table, detections = records.confusions[matches.iou_type], records.detections
    if confidence is None:
        confidence = math.nan if matches.rules.cuts_confusion_as_yolo else matches.confidence
    is_yolos = math.isnan(confidence) or ONLY_CONFIDENT in records.texts
    confidence = YOLO_CONFIDENCE if is_yolos else confidence
    kept = (torch.gt if is_yolos else torch.ge)(detections.confidences, confidence)

    background = ranking.classes.shape[0]
    rows = detections.rows(table.image, table.position)
    paired = nonzero(take(kept, rows) & table.is_paired)
    if ONLY_CONFIDENT not in records.texts:
        kept &= in_all_areas(detections.ranges[:, matches.by_class.index])
    unpaired = nonzero(kept.index_fill_(0, rows, False))
    predicted = take(detections.labels, torch.cat([take(rows, paired), unpaired]))
    predicted = torch.searchsorted(ranking.classes, predicted.long())
    actual = torch.searchsorted(ranking.classes, take(table.actual, paired).long())
    missed = ranking.targets[0] - sum_by(actual, background)
    actual = torch.cat([actual, torch.full_like(unpaired, background)])

    keys, counts = (actual * (background + 1) + predicted).unique(return_counts=True)
    some = nonzero(missed > 0)
    detected = torch.stack([keys // (background + 1), keys % (background + 1), counts])
    undetected = torch.stack([some, torch.full_like(some, background), take(missed, some)])
    cells = to_numpy(torch.cat([detected, undetected], dim=1))
    return ConfusionMatrix(confidence, background + 1, *cells)
