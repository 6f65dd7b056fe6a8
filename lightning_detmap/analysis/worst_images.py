"""The images that cost the most fitness."""

import numpy as np
import torch

from lightning_detmap.analysis.influence import influence
from lightning_detmap.analysis.matches import EpochMatches
from lightning_detmap.ops.devices import to_numpy
from lightning_detmap.ops.indexing import nonzero, sum_by, take
from lightning_detmap.results import ImageErrors

_LISTED = 20
_ROUNDING = 1e-12


def worst_images(matches: EpochMatches, influences: np.ndarray) -> list[ImageErrors]:
    """Where fitness has no `influences`, by what they cost in mAP, and then by their mistakes."""
    records, sweep = matches.records, matches.headline.sweep
    if np.isnan(influences).any():
        influences = influence(matches, {"map": 1})
    images, kept = len(influences), nonzero(sweep.confidences >= matches.confidence)
    image = take(records.detections.image, take(sweep.rows, kept))
    true = sum_by(image, images, take(sweep.is_true, kept).long())
    targets = sum_by(records.targets.image, images, matches.headline.ranking.target_ranges & 1)
    false_positives, misses = to_numpy(torch.stack([sum_by(image, images), targets]) - true)
    costs, mistakes = np.nan_to_num(0 - influences), false_positives + misses
    ranked = np.lexsort((-mistakes, -costs))
    worst, ids = ranked[((costs > _ROUNDING) | (mistakes > 0))[ranked]], records.sample_ids()
    return [
        ImageErrors(ids[i], int(false_positives[i]), int(misses[i]), float(costs[i]))
        for i in worst[:_LISTED]
    ]
