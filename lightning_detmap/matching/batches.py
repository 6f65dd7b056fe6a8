"""Matches waiting batches and writes down their records."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from lightning_detmap.inputs.batch import Batch, join_batches
from lightning_detmap.matching.pairs import nearby_pairs
from lightning_detmap.matching.prepared import Lineup, Scene, Side
from lightning_detmap.matching.threshold_bits import area_ranges
from lightning_detmap.ops.indexing import extremes, nonzero, offsets, take
from lightning_detmap.ops.threads import engine_mode
from lightning_detmap.rules.protocols import CONFUSION_CONFIDENCE, confusion_rules
from lightning_detmap.rules.settings import Settings, View
from lightning_detmap.state.records import (
    Confusions,
    Detections,
    Ious,
    Matches,
    Records,
    Samples,
    Targets,
)


def match_batches(batches: Sequence[Batch], settings: Settings, device: torch.device) -> Records:
    """Never raises for bad values: they are counted, so that every rank can learn of them."""
    with engine_mode(device):
        batch = join_batches(batches, device)
        scene = Scene(batch, settings)
        preds, targets = scene.preds, scene.targets
        matches, ious, ranges = {}, {}, []
        for view in settings.views:
            lineup = scene.line_up(view, scene.rules, preds.valid[view.iou_type])
            matches[str(view)] = _matches(scene, lineup)
            ranges.append(_detection_ranges(scene, view, lineup))
            if settings.extended_summary and view == settings.headline(view.iou_type):
                ious[str(view)] = _ious(scene, view)
        confused = settings.iou_types if settings.confusion_matrix else ()
        return Records(
            _images(scene, batch.ids),
            Detections(preds.counts, scene.scores, _narrow(preds.labels), torch.stack(ranges, 1)),
            Targets(targets.counts, _narrow(targets.labels), scene.target_ranges),
            matches,
            {iou_type: _confusions(scene, iou_type) for iou_type in confused},
            ious,
        )


def _images(scene: Scene, ids: list[int | None]) -> Samples:
    def bad(side: Side) -> Tensor:
        valid = reduce(torch.logical_and, side.valid.values())
        return _per_image(side, nonzero(~valid)).int()

    ones = torch.ones_like(scene.preds.counts)
    if ids.count(None) == len(ids):
        numbers, has_id = torch.zeros_like(ones), torch.zeros_like(ones, dtype=torch.bool)
    else:
        numbers = ones.new_tensor([number or 0 for number in ids])
        has_id = ones.new_tensor([number is not None for number in ids], dtype=torch.bool)
    return Samples(ones, numbers, has_id, bad(scene.preds), bad(scene.targets))


def _matches(scene: Scene, lineup: Lineup) -> Matches:
    matching = scene.match(lineup)
    matched = nonzero(reduce(torch.bitwise_or, [*matching.hits, *matching.ignored]).bool())
    rows = take(lineup.detections, matched)
    position = rows - take(offsets(scene.preds.counts), take(scene.preds.image, rows))
    return Matches(
        _per_image(scene.preds, rows),
        position.int(),
        take(lineup.rank, matched).int(),
        take(matching.hits.T, matched),
        take(matching.ignored.T, matched),
    )


def _detection_ranges(scene: Scene, view: View, lineup: Lineup) -> Tensor:
    ranges = area_ranges(scene.preds.shapes[view.iou_type].area, scene.rules)
    # A broken detection has no size to trust, so it is a false positive in every range.
    everywhere = (1 << len(scene.rules.area_bounds)) - 1
    ranges.index_fill_(0, nonzero(~scene.preds.valid[view.iou_type]), everywhere)
    return ranges.index_fill_(0, lineup.over_cap, 0)


def _confusions(scene: Scene, iou_type: str) -> Confusions:
    confident = scene.scores > CONFUSION_CONFIDENCE
    eligible = confident & scene.preds.valid[iou_type]
    lineup = scene.line_up(View(iou_type, pooled=True), confusion_rules(scene.rules), eligible)
    matching = scene.match(lineup)
    assert matching.partner is not None
    hit = nonzero(matching.hits[0].bool())
    hit_rows, partner = take(lineup.detections, hit), take(matching.partner, hit)
    found = torch.zeros_like(confident).index_fill_(0, hit_rows, True)
    actual = torch.zeros_like(scene.preds.labels)
    actual.scatter_(0, hit_rows, take(scene.targets.labels, partner))
    absorbed = take(lineup.detections, nonzero(matching.ignored[0].bool()))
    rows = nonzero(confident.index_fill_(0, absorbed, False))
    return Confusions(
        _per_image(scene.preds, rows),
        _narrow(take(scene.preds.labels, rows)),
        take(found, rows),
        _narrow(take(actual, rows)),
    )


def _ious(scene: Scene, view: View) -> Ious:
    valid = scene.preds.valid[view.iou_type]
    lineup = scene.line_up(view, scene.rules, torch.ones_like(valid))
    counts, values = torch.zeros_like(scene.preds.counts), [scene.scores[:0].float()]
    for detection, target in nearby_pairs(lineup.groups, lineup.overlap, iou=0):
        rows = take(lineup.detections, detection)
        counts += _per_image(scene.preds, rows)
        values.append(lineup.overlap.iou(detection, target).float() * take(valid, rows))
    return Ious(counts, torch.cat(values))


def _per_image(side: Side, rows: Tensor) -> Tensor:
    return torch.bincount(take(side.image, rows), minlength=side.counts.shape[0])


def _narrow(labels: Tensor) -> Tensor:
    low, high = extremes(labels)
    return labels.int() if low >= -(2**31) and high < 2**31 else labels
