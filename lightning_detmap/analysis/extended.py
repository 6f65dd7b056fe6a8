"""pycocotools' full arrays, for `extended_summary`."""

from typing import Any

import torch
from torch import Tensor

from lightning_detmap.analysis.average_precision import precision_on_grid
from lightning_detmap.analysis.curves import trace_curves
from lightning_detmap.analysis.matches import EpochMatches
from lightning_detmap.analysis.ranking import RankedDetections
from lightning_detmap.ops.indexing import take
from lightning_detmap.ops.runs import position_in_run
from lightning_detmap.ops.sorting import sort_order
from lightning_detmap.rules.protocols import NO_CAP


def extended_summary(matches: EpochMatches, device: torch.device) -> dict[str, Any]:
    """Tensors on `device` that the caller may change."""
    ranking, detections = matches.headline.ranking, matches.records.detections
    image = take(detections.image, ranking.order)
    # Sorting the ranking by image leaves each image's classes together, in falling confidence.
    by_image = sort_order(image)
    groups = take(image * ranking.classes.shape[0] + ranking.class_at, by_image)
    turn = torch.empty_like(groups).scatter_(0, by_image, position_in_run(groups))
    confidences = take(detections.confidences, ranking.order).double()
    caps = matches.rules.caps or [NO_CAP]
    by_cap = [_arrays(ranking.within_cap(turn < cap), confidences) for cap in caps]
    with torch.inference_mode(False):
        arrays = {
            name: torch.stack([one[name] for one in by_cap], -1).to(device) for name in by_cap[0]
        }
    return {"ious": _similarity_matrices(matches, groups, device), **arrays}


def _arrays(ranking: RankedDetections, confidences: Tensor) -> dict[str, Tensor]:
    """At one cap: (thresholds, recall thresholds, classes, ranges). Recall lacks the second."""
    rules = ranking.bits.rules
    grid = confidences.new_tensor(rules.recall_thresholds)
    # Recall 0 is reached at a class's first detection, whatever became of it.
    top = take(torch.cat([confidences, confidences.new_zeros(1)]), ranking.starts[:-1])
    top.masked_fill_(ranking.starts.diff() == 0, 0)
    precision, recall, reached_at = [], [], []
    for area_range in range(ranking.bits.ranges):
        traced = trace_curves(ranking, range(area_range, area_range + 1))
        curves = traced.curves
        precision.append(precision_on_grid(curves, rules).mT)
        recall.append(curves.recall())
        sampled = curves.sample(traced.at_points(take(confidences, ranking.matched)), grid)
        reached_at.append(torch.where(grid == 0, top[:, None], sampled).mT)
    arrays = {"precision": precision, "recall": recall, "scores": reached_at}
    undefined = ranking.targets.T == 0
    return {
        name: torch.stack(parts, -1).masked_fill_(undefined, -1) for name, parts in arrays.items()
    }


def _similarity_matrices(
    matches: EpochMatches, groups: Tensor, device: torch.device
) -> dict[tuple[int, int], Any]:
    """By image and label: (detections, targets), or an empty list, as in torchmetrics."""
    ranking, records = matches.headline.ranking, matches.records
    labels, images = ranking.classes.tolist(), records.images.ids.shape[0]
    target_groups = records.targets.image * len(labels) + ranking.target_class
    used, columns = target_groups.unique(return_counts=True)
    rows = torch.searchsorted(groups, used, right=True) - torch.searchsorted(groups, used)
    rows.clamp_(max=matches.rules.cap or NO_CAP)
    with torch.inference_mode(False):
        values = records.similarities[str(matches.headline.mode)].values.to(device, copy=True)
        parts = values.split((rows * columns).tolist())
        matrices: dict = {(image, label): [] for image in range(images) for label in labels}
        for group, height, part in zip(used.tolist(), rows.tolist(), parts, strict=False):
            if height:
                image, index = divmod(group, len(labels))
                matrices[image, labels[index]] = part.view(height, -1)
    return matrices
