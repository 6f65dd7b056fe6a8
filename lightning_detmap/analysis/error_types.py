"""TIDE's error types: how many of each there are, and what fixing one type alone would add."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_detmap.analysis.average_precision import average_precision
from lightning_detmap.analysis.curves import Curves
from lightning_detmap.analysis.matches import EpochMatches
from lightning_detmap.analysis.sweep import ConfidenceSweep
from lightning_detmap.ops.devices import to_numpy
from lightning_detmap.ops.indexing import nonzero, sum_by, take
from lightning_detmap.ops.runs import offsets
from lightning_detmap.ops.sorting import falling_keys, sort_order
from lightning_detmap.results import ErrorBreakdown
from lightning_detmap.rules.scores import defined_mean
from lightning_detmap.state.records import ErrorType

_FALSE_POSITIVES = [one for one in ErrorType if one not in (ErrorType.NONE, ErrorType.INVALID)]


class _Fixed(NamedTuple):
    """The ranking after one fix, as the arguments of `Curves.through` for a single row."""

    counted: Tensor
    points_before: Tensor
    counted_before: Tensor
    targets: Tensor


def error_breakdown(matches: EpochMatches) -> ErrorBreakdown | None:
    if not matches.settings.error_analysis:
        return None
    mode, records = matches.by_class, matches.records
    sweep, target_class, classes = mode.sweep, mode.ranking.target_class, len(mode.ranking.classes)
    every_type = records.detection_errors[matches.iou_type].types
    targets = records.target_errors[matches.iou_type]
    types = take(every_type, sweep.rows).clamp_(max=ErrorType.BACKGROUND)
    missed = sum_by(target_class, classes, targets.is_missed.long())
    cells = types.long().mul_(classes).add_(sweep.class_at)
    counts = sum_by(cells, len(ErrorType) * classes).view(len(ErrorType), classes)[1:-1]

    won = nonzero(targets.won_by >= 0)
    winner = records.detections.rows(take(records.targets.image, won), take(targets.won_by, won))
    is_winner = torch.zeros_like(every_type, dtype=torch.bool).index_fill_(0, winner, True)
    is_winner = take(is_winner, sweep.rows)

    def fixed(error_type: ErrorType) -> _Fixed:
        is_error = types == error_type
        if error_type == ErrorType.CLASSIFICATION:
            moved = nonzero(take(every_type, winner) == error_type)
            confidences = take(records.detections.confidences, take(winner, moved))
            new_class = take(target_class, take(won, moved))
            return _counted(*_with_true_positives(sweep, ~is_error, confidences, new_class))
        return _counted(
            replace(sweep, is_true=sweep.is_true | (is_error & is_winner)), ~is_error | is_winner
        )

    without_missed = replace(sweep, targets=sweep.targets - missed)
    fixes = [*map(fixed, _FALSE_POSITIVES), _counted(without_missed, torch.ones_like(is_winner))]
    after = [average_precision(Curves.through(*one), matches.rules)[0] for one in fixes]
    before = mode.quantities["ap"][0, matches.rules.operating_index]
    gains = np.nan_to_num(to_numpy(torch.stack(after))) - before
    names = [*(one.name.lower() for one in _FALSE_POSITIVES), "missed"]
    by_class = dict(zip(names, to_numpy(torch.cat([counts, missed[None]])), strict=True))
    return ErrorBreakdown(
        counts={name: int(row.sum()) for name, row in by_class.items()},
        gains=dict(zip(names, map(defined_mean, gains), strict=True)),
        counts_per_class=by_class,
        gains_per_class=dict(zip(names, gains, strict=True)),
    )


def _counted(sweep: ConfidenceSweep, is_kept: Tensor) -> _Fixed:
    places, before = nonzero(sweep.is_true), offsets(is_kept, torch.int32)
    return _Fixed(
        take(before[1:], places).flip(0),
        torch.searchsorted(places, sweep.starts)[None],
        take(before, sweep.starts)[None],
        sweep.targets,
    )


def _with_true_positives(
    sweep: ConfidenceSweep, is_kept: Tensor, confidences: Tensor, classes: Tensor
) -> tuple[ConfidenceSweep, Tensor]:
    """With more of them, each after the others of its class and confidence."""
    new = torch.ones_like(classes, dtype=torch.bool)
    confidences = torch.cat([sweep.confidences, confidences])
    order = sort_order(torch.cat([sweep.class_at, classes]), *falling_keys(confidences))
    starts = sweep.starts + offsets(sum_by(classes, sweep.targets.shape[0]))
    is_true, is_kept = (take(torch.cat([one, new]), order) for one in (sweep.is_true, is_kept))
    return replace(sweep, is_true=is_true, starts=starts), is_kept
