"""Dense masks, kept at a bit per pixel until they are matched."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_detmap.engine.primitives import (
    bounded_slices,
    count_bits,
    expand_runs,
    nonzero,
    offsets,
    pack_bits,
    take,
)

_PIXELS_AT_ONCE = 1 << 26
_WORDS_AT_ONCE = 1 << 20


def pack_masks(masks: Tensor) -> Tensor:
    """(n, H, W), hard or soft -> (n, words) int64."""
    count, height, width = masks.shape
    step = max(1, _PIXELS_AT_ONCE // max(1, height * width))
    parts = [masks] if count <= step else masks.split(step)
    packed = [pack_bits(cut(part).flatten(1)) for part in parts]
    return packed[0] if len(packed) == 1 else torch.cat(packed)


def cut(masks: Tensor) -> Tensor:
    return masks > 0.5 if masks.is_floating_point() else masks.bool()


@dataclass
class Masks:
    """Most of a mask is background, so the work is done on its words that are not zero."""

    words: Tensor  # (all words,) of all masks, end to end
    filled: Tensor  # indices of the words that are not zero
    start: Tensor  # (n,) each mask's first index in `words`
    first_filled: Tensor  # (n,) its first index in `filled`
    filled_count: Tensor  # (n,)
    area: Tensor  # (n,) float64

    @classmethod
    def index(cls, stacks: list[Tensor], device: torch.device) -> "Masks":
        shapes = torch.tensor([stack.shape for stack in stacks], dtype=torch.int64, device=device)
        counts, lengths = shapes.view(-1, 2).T
        start = offsets(lengths.repeat_interleave(counts))
        words = torch.cat([counts[:0], *(stack.flatten() for stack in stacks)])
        filled = nonzero(words.bool())
        first = torch.searchsorted(filled, start)
        area = take(offsets(count_bits(take(words, filled))), first).diff()
        return cls(words, filled, start[:-1], first[:-1], first.diff(), area.double())

    def select(self, index: Tensor) -> "Masks":
        names = ("start", "first_filled", "filled_count", "area")
        return replace(self, **{name: take(getattr(self, name), index) for name in names})

    def intersection(self, rows: Tensor, others: "Masks", other_rows: Tensor) -> Tensor:
        first, counts = take(self.first_filled, rows), take(self.filled_count, rows)
        distance = take(others.start, other_rows) - take(self.start, rows)
        shared = torch.zeros_like(counts)
        for part in bounded_slices(counts, _WORDS_AT_ONCE):
            pair, entry = expand_runs(first[part], counts[part])
            word = take(self.filled, entry)
            both = take(self.words, word) & take(
                others.words, take(distance[part], pair).add_(word)
            )
            shared[part] = take(offsets(count_bits(both)), offsets(counts[part])).diff()
        return shared

    def position(self, axis: int) -> Tensor:
        """Masks that overlap well have similar areas."""
        return self.area.clamp(min=1).log()

    def reach(self, axis: int, iou: float) -> Tensor:
        return torch.full_like(self.area, 1 / iou).log_()
