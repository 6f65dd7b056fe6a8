"""All detections in the order that a precision-recall curve visits them."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from lightning_detmap.inputs.fields import NOT_WHOLE
from lightning_detmap.matching.threshold_bits import ThresholdBits, threshold_bits
from lightning_detmap.ops.codes import code_count, extremes, small_codes
from lightning_detmap.ops.indexing import nonzero, positions, sum_by, take
from lightning_detmap.ops.runs import offsets, owners
from lightning_detmap.ops.sorting import falling_keys, sort_order
from lightning_detmap.rules.limits import check_limit
from lightning_detmap.rules.settings import MatchMode, Settings
from lightning_detmap.state.records import MatchRecords


@dataclass
class RankedDetections:
    """By class, then falling confidence, then image, then the order within the image.

    A place is an index into this order.
    """

    bits: ThresholdBits
    classes: Tensor  # (classes,) labels, rising
    starts: Tensor  # (classes + 1,) each class's first place
    order: Tensor  # (n,) the row of `DetectionTable` at each place
    ranges: Tensor  # (n,) its area ranges
    matched: Tensor  # (matches,) the places of the matched detections, rising
    turn: Tensor  # (matches,) within the cap's scope
    true_positives: Tensor  # (matches, words) threshold bits
    ignored: Tensor  # (matches, words)
    target_class: Tensor  # (m,) index into `classes`
    target_ranges: Tensor  # (m,)
    targets: Tensor  # (ranges, classes) counted targets

    @cached_property
    def class_at(self) -> Tensor:
        """(n,) each place's index into `classes`."""
        return owners(self.starts.diff(), self.order.shape[0])

    def within_cap(self, allowed: Tensor) -> "RankedDetections":
        """As if only the places with `allowed` (n,) held a detection."""
        kept = take(allowed, self.matched)[:, None]
        bits = {"true_positives": self.true_positives * kept, "ignored": self.ignored * kept}
        return replace(self, ranges=self.ranges * allowed, **bits)  # type: ignore[arg-type]


def rank_detections(records: MatchRecords, settings: Settings, mode: MatchMode) -> RankedDetections:
    detections, matches = records.detections, records.matches[str(mode)]
    labels = [detections.labels, records.targets.labels]
    lows, highs = zip(*extremes(*labels), strict=True)
    if min(lows) == NOT_WHOLE:
        raise ValueError("Expected 'labels' to be whole, but some are not: are they scores?")
    labels = [*map(torch.zeros_like, labels)] if mode.pooled else labels
    codes, names = small_codes(*labels, span=(0, 0) if mode.pooled else (min(lows), max(highs)))
    sizes, target_sizes = (sum_by(code, code_count(names)) for code in codes)
    seen = (sizes + target_sizes).bool()
    classes = nonzero(seen)
    check_limit("classes", len(classes))
    order = sort_order(codes[0], *falling_keys(detections.confidences))

    matched_rows = detections.rows(matches.image, matches.position)
    match_number = torch.zeros_like(order, dtype=torch.int32)
    match_number.scatter_(0, matched_rows, positions(matched_rows).int() + 1)
    match_number = take(match_number, order)
    matched = nonzero(match_number.bool())
    rows = take(match_number, matched).long() - 1

    bits = threshold_bits(settings.rules[mode.iou_type], records.device)
    target_class = take(offsets(seen), codes[1])
    target_ranges = records.targets.ranges[:, settings.iou_types.index(mode.iou_type)].long()
    counted = classes.new_zeros((bits.ranges, len(classes)))
    counted.index_add_(1, target_class, bits.are_inside(target_ranges, range(bits.ranges)))
    return RankedDetections(
        bits=bits,
        classes=classes if isinstance(names, int) else take(names, classes),
        starts=offsets(take(sizes, classes)),
        order=order,
        ranges=take(detections.ranges[:, settings.modes.index(mode)], order),
        matched=matched,
        turn=take(matches.turn, rows),
        true_positives=take(matches.true_positives, rows),
        ignored=take(matches.ignored, rows),
        target_class=target_class,
        target_ranges=target_ranges,
        targets=counted,
    )
