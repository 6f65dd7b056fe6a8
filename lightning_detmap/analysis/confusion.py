"""The confusion matrix."""

import torch

from lightning_detmap.analysis.matches import EpochMatches
from lightning_detmap.ops.devices import to_numpy
from lightning_detmap.ops.indexing import nonzero, take
from lightning_detmap.results import ConfusionMatrix
from lightning_detmap.rules.protocols import CONFUSION_CONFIDENCE


def confusion_matrix(matches: EpochMatches) -> ConfusionMatrix | None:
    if not matches.settings.confusion_matrix:
        return None
    table, ranking = matches.records.confusions[matches.iou_type], matches.by_class.ranking
    background = ranking.classes.shape[0]
    predicted = torch.searchsorted(ranking.classes, table.predicted.long())
    actual = torch.searchsorted(ranking.classes, table.actual.long())
    actual = actual.where(table.is_paired, background)
    keys, counts = (actual * (background + 1) + predicted).unique(return_counts=True)
    missed = ranking.targets[0] - torch.bincount(actual, minlength=background + 1)[:-1]
    some = nonzero(missed > 0)
    detected = torch.stack([keys // (background + 1), keys % (background + 1), counts])
    undetected = torch.stack([some, torch.full_like(some, background), take(missed, some)])
    cells = to_numpy(torch.cat([detected, undetected], dim=1))
    return ConfusionMatrix(CONFUSION_CONFIDENCE, background + 1, *cells)
