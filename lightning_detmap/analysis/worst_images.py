"""The images with the most mistakes at the operating point."""

import torch

from lightning_detmap.analysis.matches import EpochMatches
from lightning_detmap.ops.indexing import nonzero, positions, take
from lightning_detmap.ops.sorting import sort_order
from lightning_detmap.results import ImageErrors

_LISTED = 20


def worst_images(matches: EpochMatches) -> list[ImageErrors]:
    records, sweep = matches.records, matches.headline.sweep
    images = records.images
    kept = nonzero(sweep.confidences >= matches.confidence)
    image = take(records.detections.image, take(sweep.rows, kept))
    true = torch.zeros_like(images.ids).scatter_add_(0, image, take(sweep.is_true, kept).long())
    false_positives = torch.bincount(image, minlength=true.shape[0]) - true
    counted = matches.headline.ranking.target_ranges & 1
    misses = (-true).scatter_add_(0, records.targets.image, counted)
    mistakes = false_positives + misses
    worst = sort_order(-mistakes)[: min(_LISTED, int(mistakes.count_nonzero()))]
    rows = take(torch.stack([positions(true), false_positives, misses], dim=1), worst)
    ids = records.sample_ids()
    return [ImageErrors(ids[image], *counts) for image, *counts in rows.tolist()]
