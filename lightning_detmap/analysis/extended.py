"""pycocotools' full arrays, for `extended_summary`."""

from typing import Any

import torch
from torch import Tensor

from lightning_detmap.analysis.curves import precision_on_grid, trace_curves
from lightning_detmap.analysis.matches import Evaluation
from lightning_detmap.ops.indexing import owners, position_in_run, sort_order, take


def extended_summary(evaluation: Evaluation) -> dict[str, Any]:
    ranking, rules = evaluation.ranking, evaluation.rules
    classes = owners(ranking.starts.diff())
    image = take(evaluation.records.detections.image, ranking.order)
    # Sorting the ranking by image leaves each image's classes together, in falling score.
    by_image = sort_order(image)
    groups = take(image * ranking.classes.shape[0] + classes, by_image)
    rank = torch.empty_like(groups).scatter_(0, by_image, position_in_run(groups))
    scores = take(evaluation.records.detections.scores, ranking.order).double()
    by_cap = [_arrays(evaluation, rank < cap, scores) for cap in rules.caps or [2**62]]
    arrays = {name: torch.stack([one[name] for one in by_cap], dim=-1).cpu() for name in by_cap[0]}
    return {"ious": _iou_matrices(evaluation, groups), **arrays}


def _arrays(evaluation: Evaluation, allowed: Tensor, scores: Tensor) -> dict[str, Tensor]:
    """At one cap: (thresholds, recall thresholds, classes, ranges). Recall lacks the second."""
    ranking, rules = evaluation.ranking.within_cap(allowed), evaluation.rules
    grid = scores.new_tensor(rules.recall_thresholds)
    # Recall 0 is reached at a class's first detection, whatever became of it.
    top = take(torch.cat([scores, scores.new_zeros(1)]), ranking.starts[:-1])
    top.masked_fill_(ranking.starts.diff() == 0, 0)
    precision, recall, reached_at = [], [], []
    for size_range in range(evaluation.lanes.ranges):
        curves = trace_curves(ranking, evaluation.lanes, size_range)
        precision.append(precision_on_grid(curves, rules).mT)
        recall.append(curves.recall())
        sampled = curves.sample(curves.at_hits(take(scores, ranking.matched)), grid)
        reached_at.append(torch.where(grid == 0, top[:, None], sampled).mT)
    arrays = {"precision": precision, "recall": recall, "scores": reached_at}
    undefined = ranking.targets.T == 0
    return {
        name: torch.stack(parts, -1).masked_fill_(undefined, -1) for name, parts in arrays.items()
    }


def _iou_matrices(evaluation: Evaluation, groups: Tensor) -> dict[tuple[int, int], Any]:
    """By image and label: (detections, targets), or an empty list, as in torchmetrics."""
    ranking, records = evaluation.ranking, evaluation.records
    labels, images = ranking.classes.tolist(), records.images.ids.shape[0]
    target_groups = records.targets.image * len(labels) + ranking.target_class
    used, columns = target_groups.unique(return_counts=True)
    rows = torch.searchsorted(groups, used, right=True) - torch.searchsorted(groups, used)
    rows.clamp_(max=evaluation.rules.cap or 2**62)
    with torch.inference_mode(False):
        values = records.ious[str(evaluation.view)].values.to("cpu", copy=True)
        parts = values.split((rows * columns).tolist())
        matrices: dict = {(image, label): [] for image in range(images) for label in labels}
        for group, height, part in zip(used.tolist(), rows.tolist(), parts, strict=False):
            if height:
                image, index = divmod(group, len(labels))
                matrices[image, labels[index]] = part.view(height, -1)
    return matrices
