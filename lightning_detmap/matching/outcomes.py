"""What became of each object of a few images, for drawing them."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_detmap.inputs.batch import Batch, join_batches
from lightning_detmap.matching.prepared import Scene
from lightning_detmap.matching.threshold_bits import lanes_for
from lightning_detmap.ops.indexing import positions
from lightning_detmap.ops.threads import engine_mode
from lightning_detmap.rules.settings import Settings


class Marks(NamedTuple):
    """Rows of the batch. Objects that the protocol does not count are in none of these."""

    hits: Tensor
    false_positives: Tensor
    found: Tensor
    misses: Tensor


def mark(batch: Batch, settings: Settings, iou_type: str, confidence: float) -> Marks:
    """On the CPU, at the operating IoU, for the detections with at least this confidence."""
    cpu, rules = torch.device("cpu"), settings.protocol
    lanes = lanes_for(rules, cpu)

    def in_lane(words: Tensor) -> Tensor:
        return lanes.unpack(lanes.cells_of(words.T, 0))[rules.operating_index].bool()

    with engine_mode(cpu):
        scene = Scene(join_batches([batch], cpu), settings)
        shown = scene.preds.valid[iou_type] & (scene.scores >= confidence)
        lineup = scene.line_up(settings.headline(iou_type), rules, shown)
        matching = scene.match(lineup)
        hits, ignored = (
            lineup.detections[in_lane(words)] for words in (matching.hits, matching.ignored)
        )
        shown.index_fill_(0, torch.cat([hits, ignored, lineup.over_cap]), False)
        counted, taken = (scene.target_ranges & 1).bool(), in_lane(matching.taken)
        detections = scene.preds.select(positions(batch.preds.labels.cpu()))
        targets = scene.targets.select(positions(batch.targets.labels.cpu()))
        return Marks(
            detections[hits], detections[shown], targets[counted & taken], targets[counted & ~taken]
        )
