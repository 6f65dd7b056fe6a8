"""All detections in the order that a precision-recall curve visits them."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_detmap.ops.indexing import (
    falling_keys,
    nonzero,
    offsets,
    positions,
    small_codes,
    sort_order,
    take,
)
from lightning_detmap.rules.settings import Settings, View
from lightning_detmap.state.records import Records


@dataclass
class Ranking:
    """By class, then falling score, then image, then the order within the image."""

    classes: Tensor  # (classes,) labels, rising
    starts: Tensor  # (classes + 1,) each class's first place
    order: Tensor  # (n,) the row of `Detections` at each place
    ranges: Tensor  # (n,) its size ranges
    matched: Tensor  # (matches,) the places of the matched detections, rising
    rank: Tensor  # (matches,) within their image and class
    hits: Tensor  # (matches, words) lanes
    ignored: Tensor  # (matches, words)
    target_class: Tensor  # (m,) index into `classes`
    targets: Tensor  # (ranges, classes) counted targets

    def within_cap(self, allowed: Tensor) -> "Ranking":
        """As if only the places with `allowed` (n,) held a detection."""
        kept = take(allowed, self.matched)[:, None]
        return replace(
            self, ranges=self.ranges * allowed, hits=self.hits * kept, ignored=self.ignored * kept
        )


def rank_detections(records: Records, settings: Settings, view: View) -> Ranking:
    detections, matches = records.detections, records.matches[str(view)]
    labels = [detections.labels, records.targets.labels]
    codes, names = small_codes(*(map(torch.zeros_like, labels) if view.pooled else labels))
    sizes, target_sizes = (torch.bincount(code, minlength=names.shape[0]) for code in codes)
    seen = (sizes + target_sizes).bool()
    classes = nonzero(seen)
    order = sort_order(codes[0], *falling_keys(detections.scores))

    matched_rows = take(offsets(detections.counts), matches.image) + matches.position
    match_number = torch.zeros_like(order, dtype=torch.int32)
    match_number.scatter_(0, matched_rows, positions(matched_rows).int() + 1)
    match_number = take(match_number, order)
    matched = nonzero(match_number.bool())
    rows = take(match_number, matched).long() - 1

    target_class = take(offsets(seen), codes[1])
    counted = [
        torch.zeros_like(classes).scatter_add_(
            0, target_class, records.targets.ranges.long() >> i & 1
        )
        for i in range(len(settings.protocol.area_bounds))
    ]
    return Ranking(
        classes=take(names, classes),
        starts=offsets(take(sizes, classes)),
        order=order,
        ranges=take(detections.ranges[:, settings.views.index(view)], order),
        matched=matched,
        rank=take(matches.rank, rows),
        hits=take(matches.hits, rows),
        ignored=take(matches.ignored, rows),
        target_class=target_class,
        targets=torch.stack(counted),
    )
