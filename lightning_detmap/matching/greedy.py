"""Greedy matching by falling score, for all lanes and many images at once."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_detmap.matching.pairs import Pairs
from lightning_detmap.matching.threshold_bits import Lanes
from lightning_detmap.ops.indexing import nonzero, positions, starts_run, take

_SHORT_QUEUE = 1024


class Matching(NamedTuple):
    hits: Tensor  # (words, detections) lanes in which it took a counted target
    ignored: Tensor  # (words, detections) lanes in which it took an uncounted one
    taken: Tensor  # (words, targets) lanes in which it is taken
    partner: Tensor | None  # (detections,) the counted target that it took, if there is one lane


class _Queue(NamedTuple):
    """Pairs in order of priority."""

    detection: Tensor
    target: Tensor
    wanted: Tensor  # lanes

    def unsettled(self) -> "_Queue":
        live = nonzero(self.wanted.bool())
        return _Queue(*(take(column, live) for column in self))


class _Ledger(NamedTuple):
    won: Tensor  # (detections,) lanes
    taken: Tensor  # (targets,) lanes
    partner: Tensor | None = None
    absorbs: Tensor | None = None  # (targets,) bool: it stays free for any number of detections


def match(
    slices: Iterable[Pairs], detections: int, counted: Tensor, flagged: Tensor | None, lanes: Lanes
) -> Matching:
    """Detections are numbered by priority. `counted` (words, targets) has each target's lanes."""
    hits, ignored = counted.new_zeros((2, lanes.words, detections))
    taken = torch.zeros_like(counted)
    partner = counted.new_zeros(detections) if lanes.thresholds * lanes.ranges == 1 else None
    for detection, target, iou in slices:
        for word, passed in enumerate(lanes.passed(iou)):
            counts = take(counted[word], target)
            wanted = counts if lanes.rules.decided_once else passed & counts
            _settle(_Queue(detection, target, wanted), _Ledger(hits[word], taken[word], partner))
            won = take(hits[word], detection)
            if lanes.rules.decided_once:
                hits[word].scatter_(0, detection, won & passed)
            # Any counted target beats an uncounted one, so those get what is left over.
            leftover = _Queue(detection, target, passed & ~(counts | won))
            _settle(leftover, _Ledger(ignored[word], taken[word], absorbs=flagged))
    return Matching(hits, ignored, taken, partner)


def _settle(queue: _Queue, ledger: _Ledger) -> None:
    """Give each pair the wanted lanes that no earlier pair took from its detection or target."""
    queue = _still_wanted(queue, ledger)
    while waiting := queue.wanted.shape[0]:
        _serve_first_in_line(queue, ledger)
        queue = _still_wanted(queue, ledger)
        left = queue.wanted.shape[0]
        if left > _SHORT_QUEUE and 16 * left > 15 * waiting:
            # A chain settles a link per round. Halving keeps each of its rounds cheap.
            for half in (slice(left // 2), slice(left // 2, None)):
                _settle(_Queue(*(column[half] for column in queue)), ledger)
            return


def _still_wanted(queue: _Queue, ledger: _Ledger) -> _Queue:
    gone = take(ledger.won, queue.detection).bitwise_or_(take(ledger.taken, queue.target))
    return queue._replace(wanted=gone.bitwise_not_().bitwise_and_(queue.wanted)).unsettled()


def _serve_first_in_line(queue: _Queue, ledger: _Ledger) -> None:
    """A pair that is first for both its detection and its target depends on no other."""
    detection, target, wanted = queue
    place = positions(target)
    first = torch.empty_like(ledger.taken)
    first.scatter_reduce_(0, target, place, "amin", include_self=False)
    ready = take(first, target) == place
    absorbs = None if ledger.absorbs is None else take(ledger.absorbs, target)
    if absorbs is not None:
        ready |= absorbs
    ready &= starts_run(detection)
    # These lanes are free on both sides, so adding them sets their bits.
    claimed = wanted * ready
    ledger.won.scatter_add_(0, detection, claimed)
    ledger.taken.scatter_add_(0, target, claimed if absorbs is None else claimed * ~absorbs)
    if ledger.partner is not None:
        ledger.partner.scatter_add_(0, detection, target * ready)
