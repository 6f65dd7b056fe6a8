"""Greedy assignment by falling confidence, for all thresholds and many images at once.

Done one detection at a time, it would be a long loop. But a pair that is the first remaining
choice of its detection, and that no earlier detection competes with for its target, gets the
same result whatever happens to the others. Each round assigns all such pairs together.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_detmap.matching.pairs import Pairs
from lightning_detmap.matching.threshold_bits import ThresholdBits
from lightning_detmap.ops.indexing import nonzero, positions, take
from lightning_detmap.ops.runs import starts_run

_FEW_PAIRS = 1024


class Assignment(NamedTuple):
    """In threshold bits."""

    true_positives: Tensor  # (words, detections) where it took a counted target
    ignored: Tensor  # (words, detections) where it took an ignored one
    taken: Tensor  # (words, targets)
    partner: Tensor | None  # (detections,) the counted target that it took, if there is one bit


class _OpenPairs(NamedTuple):
    """In order of priority."""

    detection: Tensor
    target: Tensor
    wanted: Tensor  # threshold bits


class _Assigned(NamedTuple):
    """One word of an `Assignment`, filled in place."""

    won: Tensor  # (detections,) threshold bits
    taken: Tensor  # (targets,) threshold bits
    partner: Tensor | None = None
    absorbs: Tensor | None = None  # (targets,) bool: it stays free for any number of detections


def assign(
    slices: Iterable[Pairs],
    detections: int,
    target_ranges: Tensor,
    absorbing: Tensor | None,
    bits: ThresholdBits,
) -> Assignment:
    """Detections are numbered by priority. `target_ranges` and `absorbing` are (targets,)."""
    counted = bits.of_ranges(target_ranges)
    true_positives, ignored = counted.new_zeros((2, bits.words, detections))
    taken = torch.zeros_like(counted)
    partner = counted.new_zeros(detections) if bits.thresholds * bits.ranges == 1 else None
    for detection, target, similarity in slices:
        for word, passed in enumerate(bits.passed(similarity)):
            is_counted = take(counted[word], target)
            wanted = is_counted if bits.rules.decided_once else passed & is_counted
            first = _Assigned(true_positives[word], taken[word], partner)
            _assign_all(_OpenPairs(detection, target, wanted), first)
            won = take(first.won, detection)
            if bits.rules.decided_once:
                first.won.scatter_(0, detection, won & passed)
            # Any counted target beats an ignored one, so those get what is left over.
            leftover = _OpenPairs(detection, target, passed & ~(is_counted | won))
            _assign_all(leftover, _Assigned(ignored[word], taken[word], absorbs=absorbing))
    return Assignment(true_positives, ignored, taken, partner)


def _assign_all(pairs: _OpenPairs, assigned: _Assigned) -> None:
    """Give each pair the wanted bits that no earlier pair took from its detection or target."""
    pairs = _still_open(pairs, assigned)
    while before := pairs.wanted.shape[0]:
        _assign_uncontested(pairs, assigned)
        pairs = _still_open(pairs, assigned)
        left = pairs.wanted.shape[0]
        if left > _FEW_PAIRS and 16 * left > 15 * before:
            # Where each pair depends on the one before it, a round assigns only one. Halving
            # keeps such rounds cheap.
            for half in (slice(left // 2), slice(left // 2, None)):
                _assign_all(_OpenPairs(*(column[half] for column in pairs)), assigned)
            return


def _still_open(pairs: _OpenPairs, assigned: _Assigned) -> _OpenPairs:
    gone = take(assigned.won, pairs.detection).bitwise_or_(take(assigned.taken, pairs.target))
    wanted = gone.bitwise_not_().bitwise_and_(pairs.wanted)
    rows = nonzero(wanted.bool())
    return _OpenPairs(take(pairs.detection, rows), take(pairs.target, rows), take(wanted, rows))


def _assign_uncontested(pairs: _OpenPairs, assigned: _Assigned) -> None:
    detection, target, wanted = pairs
    priority = positions(target)
    first = torch.empty_like(assigned.taken)
    first.scatter_reduce_(0, target, priority, "amin", include_self=False)
    ready = take(first, target) == priority
    absorbs = None if assigned.absorbs is None else take(assigned.absorbs, target)
    if absorbs is not None:
        ready |= absorbs
    ready &= starts_run(detection)
    # These bits are free on both sides, so adding them sets them.
    claimed = wanted * ready
    assigned.won.scatter_add_(0, detection, claimed)
    assigned.taken.scatter_add_(0, target, claimed if absorbs is None else claimed * ~absorbs)
    if assigned.partner is not None:
        assigned.partner.scatter_add_(0, detection, target * ready)
