"""Dense masks, kept at a bit per pixel until they are matched.

Most of a mask is background, so the work is done on its 64-bit words that are not zero.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_detmap.ops.indexing import (
    bounded_slices,
    count_bits,
    expand_runs,
    lookup,
    nonzero,
    offsets,
    owners,
    pack_bits,
    skip_zeros,
    take,
)
from lightning_detmap.ops.threads import in_parallel

_PIXELS_AT_ONCE = 1 << 25
_WORDS_AT_ONCE = 1 << 17


class PackedMasks(NamedTuple):
    """Some masks of one image, end to end."""

    masks: int
    length: int  # words per mask
    place: Tensor  # (kept,) of each kept word. The others are zero.
    words: Tensor  # (kept,) int64

    def weight(self, as_target: bool) -> int:
        """In boxes. Targets regain their zeros when matched. A GPU keeps more, to wait less."""
        words = self.masks * self.length // 2 if as_target else self.words.shape[0]
        return words // (4 if self.words.is_cpu else 32)


def pack_masks(stacks: Sequence[Tensor]) -> list[list[PackedMasks]]:
    """Each (n, H, W) stack, hard or soft, in as many parts as keep the memory bounded."""
    sizes = [stack.numel() for stack in stacks]
    device = stacks[sizes.index(max(sizes))].device if stacks else torch.device("cpu")
    return in_parallel(_pack, stacks, device, sum(sizes) // 256)


def cut(masks: Tensor) -> Tensor:
    return masks > 0.5 if masks.is_floating_point() else masks.bool()


def _pack(stack: Tensor) -> list[PackedMasks]:
    count, height, width = stack.shape
    step = max(1, _PIXELS_AT_ONCE // max(1, height * width))
    parts = (pack_bits(cut(stack[i : i + step]).flatten(1)) for i in range(0, count, step))
    return [
        PackedMasks(len(words), words.shape[1], *skip_zeros(words.flatten())) for words in parts
    ]


@dataclass
class Masks:
    words: Tensor  # (filled,) the words of all masks that are not zero
    place: Tensor  # (filled,) where each would be if all words were laid end to end
    total: int  # of all words
    start: Tensor  # (n,) the place of each mask's first word
    first_filled: Tensor  # (n,) its first index in `words`
    filled_count: Tensor  # (n,)
    area: Tensor  # (n,) float64

    @classmethod
    def join(cls, parts: Sequence[PackedMasks], device: torch.device) -> "Masks":
        sizes = [(part.masks, part.length, part.words.shape[0]) for part in parts]
        counts, lengths, kept = torch.tensor(sizes, dtype=torch.int64, device=device).view(-1, 3).T
        start = offsets(lengths.repeat_interleave(counts))
        words = torch.cat([kept[:0], *(part.words.to(device) for part in parts)])
        place = torch.cat([kept[:0], *(part.place.to(device) for part in parts)])
        place += take(offsets(counts * lengths), owners(kept))
        filled = nonzero(words.bool())
        if filled.shape != words.shape:
            words, place = take(words, filled), take(place, filled)
        first = torch.searchsorted(place, start)
        area = take(offsets(count_bits(words)), first).diff().double()
        total = sum(count * length for count, length, _ in sizes)
        return cls(words, place, total, start[:-1], first[:-1], first.diff(), area)

    @cached_property
    def all_words(self) -> Tensor:
        return self.words.new_zeros(self.total).scatter_(0, self.place, self.words)

    def select(self, index: Tensor) -> "Masks":
        names = ("start", "first_filled", "filled_count", "area")
        columns: dict = {name: take(getattr(self, name), index) for name in names}
        return replace(self, **columns)

    def has_extent(self) -> Tensor:
        return self.area > 0

    def intersection(self, rows: Tensor, others: "Masks", other_rows: Tensor) -> Tensor:
        first, counts = take(self.first_filled, rows), take(self.filled_count, rows)
        distance = take(others.start, other_rows) - take(self.start, rows)
        (top, bottom), (their_top, their_bottom) = self._span(rows), others._span(other_rows)
        counts *= (top + distance <= their_bottom) & (bottom + distance >= their_top)
        shared = torch.zeros_like(counts)
        for part in bounded_slices(counts, _WORDS_AT_ONCE):
            pair, entry = expand_runs(first[part], counts[part])
            theirs = take(
                others.all_words, take(self.place, entry).add_(take(distance[part], pair))
            )
            both = count_bits(theirs.bitwise_and_(take(self.words, entry)))
            shared[part] = take(offsets(both), offsets(counts[part])).diff()
        return shared

    def _span(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The places of each mask's first and last filled words. Arbitrary for an empty mask."""
        first = take(self.first_filled, rows)
        ends = torch.stack([first, first + take(self.filled_count, rows) - 1])
        if self.place.numel():
            ends = lookup(self.place, ends.clamp_(0, self.place.shape[0] - 1))
        return ends[0], ends[1]

    def position(self, axis: int) -> Tensor:
        """Masks that overlap well have similar areas."""
        return self.area.clamp(min=1).log()

    def reach(self, axis: int, iou: float) -> Tensor:
        return torch.full_like(self.area, 1 / iou).log_()
