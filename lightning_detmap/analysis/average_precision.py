"""AP and recall of each class, by each protocol's way to integrate a curve."""

import numpy as np
import torch
from torch import Tensor

from lightning_detmap.analysis.curves import Curves, trace_curves
from lightning_detmap.analysis.ranking import RankedDetections
from lightning_detmap.ops.threads import in_parallel
from lightning_detmap.rules.protocols import EvalProtocol


def class_quantities(ranking: RankedDetections, over_all_areas: Curves) -> dict[str, np.ndarray]:
    """What a `ScoreSpec` names: (ranges or caps, thresholds, classes), NaN without targets."""
    rules = ranking.bits.rules

    def in_range(area_range: int) -> tuple[Tensor, Tensor]:
        curves = trace_curves(ranking, area_range) if area_range else over_all_areas
        return average_precision(curves, rules), curves.recall()

    work, device = ranking.order.shape[0], ranking.order.device
    by_range = in_parallel(in_range, range(ranking.bits.ranges), device, work)
    ap, recall = map(torch.stack, zip(*by_range, strict=True))
    quantities = {"ap": ap, "recall": recall}
    if rules.caps:
        quantities["capped_recall"] = _recall_within_caps(over_all_areas, ranking.turn, rules)
    return {name: values.cpu().numpy() for name, values in quantities.items()}


def precision_on_grid(curves: Curves, rules: EvalProtocol) -> Tensor:
    """(thresholds, classes, recall thresholds): the curve that the protocol integrates."""
    grid = curves.envelope.new_tensor(rules.recall_thresholds)
    if rules.integration != "trapezoid":
        return curves.sample(curves.envelope, grid)
    reached = curves.recall()[..., None]
    last = (curves.true_positives.double() / curves.counted.clamp(min=1))[..., None]
    width = 1 - reached if rules.tail_width is None else rules.tail_width
    fade = (1 - (grid - reached) / width).nan_to_num_(0).clamp_(0, 1)
    return torch.where(
        grid < reached, curves.sample(curves.envelope, grid, beyond=True), last * fade
    )


def average_precision(curves: Curves, rules: EvalProtocol) -> Tensor:
    """(thresholds, classes), NaN without targets."""
    if rules.integration == "steps":
        # Summed as integers, since the order in which a GPU adds floats varies from run to run.
        unit = 2.0 ** (62 - curves.envelope.shape[0].bit_length())
        ap = curves.total((curves.envelope * unit).round_().long()).double() / unit / curves.targets
    elif rules.integration == "trapezoid":
        precision = precision_on_grid(curves, rules)
        ends = precision[..., 0] + precision[..., -1]
        ap = (precision.sum(-1) - ends / 2) / (precision.shape[-1] - 1)
    else:
        ap = precision_on_grid(curves, rules).mean(-1)
    return ap.masked_fill_(curves.targets == 0, torch.nan)


def _recall_within_caps(curves: Curves, turn: Tensor, rules: EvalProtocol) -> Tensor:
    """(caps, thresholds, classes), NaN without targets."""
    turn = curves.at_points(turn)
    applied = None if rules.uncap_dense else rules.cap  # by the matching
    within = [
        curves.true_positives if cap == applied else curves.total(turn < cap) for cap in rules.caps
    ]
    return torch.stack(within).double() / curves.targets
