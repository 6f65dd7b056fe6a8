"""What each image adds to fitness, in one pass. docs/analysis.md gives the method.

The spread of these values is the error that a bootstrap finds with hundreds of evaluations.
"""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from lightning_detmap.analysis.curves import TracedMatches
from lightning_detmap.analysis.matches import EpochMatches, ModeMatches
from lightning_detmap.analysis.ranking import RankedDetections
from lightning_detmap.ops.codes import pair_codes
from lightning_detmap.ops.fixed_point import from_fixed, to_fixed
from lightning_detmap.ops.indexing import nonzero, sum_by, take
from lightning_detmap.ops.runs import offsets
from lightning_detmap.rules.scores import score_table

_FEWEST_IMAGES = 3  # with targets
_BITS = 10  # with weights up to 1, no sum here comes near 2 ** 10


def fitness_influence(matches: EpochMatches) -> np.ndarray:
    """(images,) what fitness loses if an image is left out. NaN where the method does not hold."""
    return influence(matches, matches.fitness_weights)


def influence(matches: EpochMatches, weights: Mapping[str, float]) -> np.ndarray:
    """The same for any weighted sum of AP scores."""
    mode, records = matches.headline, matches.records
    undefined = np.full(records.images.ids.shape[0], np.nan)
    has_targets = ~np.isnan(mode.quantities["ap"][:, 0])
    table, scale = score_table(matches.rules), math.fsum(map(abs, weights.values()))
    cells = np.zeros(mode.quantities["ap"].shape)  # each AP's weight, by range, threshold and class
    for name, weight in weights.items():
        spec = table.get(name)
        if not spec or spec.quantity != "ap" or (spec.labels is not None and mode.mode.pooled):
            return undefined
        classes = has_targets[spec.row] & spec.is_among(mode.labels)
        if not classes.any():
            return undefined
        averaged = cells[spec.row, spec.thresholds]
        averaged += classes * weight / scale / len(averaged) / classes.sum()
    if int(records.targets.counts.count_nonzero()) < _FEWEST_IMAGES:
        return undefined
    in_ranges = (
        _within_range(mode, row, torch.from_numpy(one).to(records.device))
        for row, one in enumerate(cells)
        if one.any()
    )
    return scale * from_fixed(sum(in_ranges, records.images.ids * 0), _BITS).cpu().numpy()


def standard_error(influences: np.ndarray) -> float:
    """Of the score that has these influences, over the choice of images."""
    if not len(influences):
        return math.nan
    return math.sqrt(math.fsum(((influences - influences.mean()) ** 2).tolist()))


def _within_range(mode: ModeMatches, area_range: int, weights: Tensor) -> Tensor:
    """(images,) in fixed point. `weights` are (thresholds, classes)."""
    ranking, records = mode.ranking, mode.records
    traced = mode.traced(range(area_range, area_range + 1))
    curves, classes = traced.curves, ranking.classes.shape[0]
    ap = curves.all_point_ap()

    counted = nonzero((ranking.target_ranges >> area_range & 1).bool())
    image, target_image = take(records.detections.image, ranking.order), records.targets.image
    target_image, target_class = take(target_image, counted), take(ranking.target_class, counted)
    images = records.images.ids.shape[0]
    pairs = [(image, ranking.class_at), (target_image, target_class)]
    (group, target_group), groups = pair_codes(*pairs, indices=images, span=(0, classes - 1))
    own_targets = sum_by(target_group, groups)

    def others(group: Tensor, of_class: Tensor) -> Tensor:
        """The class's targets in the other images."""
        return take(curves.targets, of_class).sub_(take(own_targets, group))

    # A class that only one image has leaves the mean along with that image.
    remain, target_remain = others(group, ranking.class_at), others(target_group, target_class)
    defined = weights.bool().any(0).sum()
    mean = ((weights * ap).sum(1, keepdim=True) / weights.sum(1, keepdim=True)).nan_to_num_(0, 0, 0)
    above_mean = (weights * (ap - mean)).sum(0)
    if_alone = above_mean * defined / (defined - 1).clamp(min=1) / curves.targets.clamp(min=1)
    of_targets = torch.where(
        target_remain > 0,
        -take((weights * ap).sum(0), target_class) / target_remain,
        take(if_alone, target_class),
    )
    of_detections = _contributions(ranking, traced, area_range, weights)
    of_detections = of_detections.div_(remain).masked_fill_(remain == 0, 0)
    return sum_by(image, images, to_fixed(of_detections, _BITS)) + sum_by(
        target_image, images, to_fixed(of_targets, _BITS)
    )


def _contributions(
    ranking: RankedDetections, traced: TracedMatches, area_range: int, weights: Tensor
) -> Tensor:
    """(n,) what the detection at each place adds to its class's summed envelope.

    A true positive adds its own point. Every counted detection also moves the precision of each
    peak at or after its place, and with it the envelope of the points that rely on that peak.
    """
    curves, changes = traced.curves, traced.changes
    weight, peak_cell = curves.spread(weights), take(traced.cell, curves.peak)
    per_detection = weight / take(curves.counted_so_far, curves.peak)

    def in_table(cell: Tensor, values: Tensor) -> Tensor:
        return sum_by(cell, changes.numel(), values).view(changes.shape)

    raised = in_table(peak_cell, to_fixed(per_detection, _BITS))
    lowered = in_table(peak_cell, to_fixed(per_detection.mul_(curves.envelope), _BITS))
    place, class_end = take(ranking.matched, traced.match), ranking.starts[1:]
    entry_end = take(torch.searchsorted(place, class_end), take(ranking.class_at, place))
    of_points = take(_sums_onward(raised, entry_end).flatten(), traced.cell)
    of_points += to_fixed(weight.mul_(curves.envelope), _BITS)
    of_entries = in_table(traced.cell, of_points) - _sums_onward(lowered, entry_end).mul_(changes)

    at_places = sum_by(place, ranking.order.shape[0], lowered.sum(0))
    total = _sums_onward(at_places[None], take(class_end, ranking.class_at))[0].neg_()
    total *= ranking.ranges >> area_range & 1
    return from_fixed(total.scatter_add_(0, place, of_entries.sum(0)), _BITS)


def _sums_onward(table: Tensor, end: Tensor) -> Tensor:
    """For each cell, the sum of its row from there up to that column's `end`."""
    before = offsets(table.flatten())
    through = before[1:].view(table.shape)
    return through.gather(1, (end - 1).expand(table.shape)).sub_(before[:-1].view(table.shape))
