"""Where the mistakes are: by pair of classes, by image, and beyond the detection cap."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_detmap.analysis.matches import Evaluation
from lightning_detmap.ops.indexing import nonzero, positions, sort_order, take


class Spread(NamedTuple):
    """(classes,) each."""

    images: Tensor  # that hold a counted target of the class
    beyond_cap: Tensor  # targets that no detection within the cap is left for
    uncapped: Tensor  # images in which `uncap_dense` lifted the cap


def confusion_cells(evaluation: Evaluation) -> Tensor:
    """(cells, 3): actual class, predicted class and count. The background comes last."""
    table, ranking = evaluation.records.confusions[evaluation.view.iou_type], evaluation.ranking
    background = ranking.classes.shape[0]
    predicted = torch.searchsorted(ranking.classes, table.predicted.long())
    actual = torch.searchsorted(ranking.classes, table.actual.long()).where(table.found, background)
    keys, counts = (actual * (background + 1) + predicted).unique(return_counts=True)
    missed = ranking.targets[0] - torch.bincount(actual, minlength=background + 1)[:-1]
    some = nonzero(missed > 0)
    detected = torch.stack([keys // (background + 1), keys % (background + 1), counts], dim=1)
    undetected = torch.stack([some, torch.full_like(some, background), take(missed, some)], dim=1)
    return torch.cat([detected, undetected])


def worst_images(evaluation: Evaluation, confidence: float, limit: int) -> Tensor:
    """(at most limit, 3): id, false positives and misses, at this confidence."""
    records, (sweep, rows) = evaluation.records, evaluation.swept
    images = records.images
    kept = nonzero(sweep.scores >= confidence)
    image = take(records.detections.image, take(rows, kept))
    hits = torch.zeros_like(images.ids).scatter_add_(0, image, take(sweep.hit, kept).long())
    false_positives = torch.bincount(image, minlength=hits.shape[0]) - hits
    counted = (records.targets.ranges & 1).long()
    misses = (-hits).scatter_add_(0, records.targets.image, counted)
    ids = images.ids.where(images.has_id, positions(hits))
    errors = false_positives + misses
    worst = sort_order(-errors)[: min(limit, int(errors.count_nonzero()))]
    return take(torch.stack([ids, false_positives, misses], dim=1), worst)


def target_spread(evaluation: Evaluation) -> Spread:
    targets, ranking = evaluation.records.targets, evaluation.ranking
    classes = ranking.classes.shape[0]
    groups = take(
        targets.image * classes + ranking.target_class, nonzero((targets.ranges & 1).bool())
    )
    used, sizes = groups.unique(return_counts=True)
    excess = (sizes - (evaluation.rules.cap or 2**62)).clamp_(min=0)
    used %= classes
    none = torch.zeros_like(ranking.classes)
    images = torch.bincount(used, minlength=classes)
    if evaluation.rules.uncap_dense:
        return Spread(images, none, none.scatter_add(0, used, excess.sign()))
    return Spread(images, none.scatter_add(0, used, excess), none)
