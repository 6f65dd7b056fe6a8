"""What became of each object of a few images, for drawing them."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_detmap.inputs.batch import Batch, join_batches
from lightning_detmap.matching.batches import match_groups
from lightning_detmap.matching.grouping import group_detections
from lightning_detmap.matching.prepared import PreparedBatch, PreparedObjects
from lightning_detmap.matching.threshold_bits import threshold_bits
from lightning_detmap.ops.indexing import nonzero
from lightning_detmap.ops.threads import engine_mode
from lightning_detmap.rules.settings import Settings


class MatchOutcomes(NamedTuple):
    """Rows of the batch. Objects that the protocol does not count are in none of these."""

    true_positives: list[int]
    false_positives: list[int]
    matched_targets: list[int]
    missed_targets: list[int]


def match_outcomes(
    given: Batch, settings: Settings, iou_type: str, confidence: float
) -> MatchOutcomes:
    """On the CPU, at the operating IoU, for the detections with at least this confidence."""
    cpu, rules = torch.device("cpu"), settings.rules[iou_type]
    with engine_mode(cpu):
        batch = PreparedBatch(join_batches([given], settings.fields, cpu), settings)
        shown = batch.eligible[iou_type] & (batch.confidences >= confidence)
        grouped = group_detections(batch, settings.headline(iou_type), rules, shown)
        is_true, is_ignored, taken = (
            threshold_bits(rules, cpu).at_operating_iou(words.T)
            for words in match_groups(batch, grouped)[:3]
        )
        shown[torch.cat([grouped.rows[is_true | is_ignored], grouped.over_cap])] = False
        if iou_type in batch.never_false:
            shown &= ~batch.never_false[iou_type]
        counted = batch.counted(iou_type)
        return MatchOutcomes(
            _given_rows(batch.detections, grouped.rows[is_true]),
            _given_rows(batch.detections, nonzero(shown)),
            _given_rows(batch.targets, nonzero(counted & taken)),
            _given_rows(batch.targets, nonzero(counted & ~taken)),
        )


def _given_rows(objects: PreparedObjects, rows: Tensor) -> list[int]:
    return (rows if objects.given_rows is None else objects.given_rows[rows]).tolist()
