"""Dense masks, kept at a bit per pixel until they are matched.

Most of a mask is background, so the work is done on its 64-bit words that are not zero.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

from lightning_detmap.geometry.base import (
    Geometry,
    ShapePairs,
    Shapes,
    Window,
    intersection_over_union,
)
from lightning_detmap.geometry.coco_entries import CocoEntry, encode, mask_tools, rle_of
from lightning_detmap.inputs.batch import Objects
from lightning_detmap.inputs.fields import Field, Side, as_tensor
from lightning_detmap.ops.bits import count_bits, pack_bits
from lightning_detmap.ops.devices import at_once, integers
from lightning_detmap.ops.indexing import positions, take, without_zeros
from lightning_detmap.ops.runs import bounded_slices, expand_runs, offsets, owners
from lightning_detmap.ops.threads import in_parallel
from lightning_detmap.results import Outline
from lightning_detmap.rules.protocols import EvalProtocol

_PIXELS_AT_ONCE = 1 << 25
_WORDS_AT_ONCE = 1 << 17
_DRAWN_SIDE = 240  # pixels


class PackedMasks(NamedTuple):
    """Masks end to end, a bit per pixel."""

    sizes: list[tuple[int, int]]  # for each run of equal masks: how many, and the words of each
    words: Tensor  # (kept,) int64
    address: Tensor | None  # (kept,) of each word, once those that are zero have been dropped
    is_target: bool

    @property
    def total(self) -> int:
        return sum(count * length for count, length in self.sizes)

    @property
    def cost(self) -> int:
        """Targets regain some of their zeros when they are matched."""
        kept = 0 if self.address is None else self.address.shape[0]
        return (self.total // 4 if self.is_target else kept) // (4 if self.words.is_cpu else 6)

    @property
    def spare_bytes(self) -> int:
        return self.words.nbytes if self.address is None else 0


class Spans(NamedTuple):
    """Each mask from its first filled word to its last, with the zeros between them."""

    low: Tensor  # (masks,) addresses
    high: Tensor
    shift: Tensor  # (masks,) from an address to an index into `words`
    words: Tensor


@dataclass
class FilledWords:
    """The words of many masks that are not zero."""

    words: Tensor  # (filled,)
    address: Tensor  # (filled,) where each would be if all words were laid end to end
    first: Tensor  # (masks + 1,) each mask's first index into those

    @cached_property
    def spans(self) -> Spans:
        """Only targets need these, to look up a word by its address."""
        counts, address = self.first.diff(), torch.cat([self.address, self.first[:1]])
        low = take(address, self.first[:-1])
        high = (take(address, (self.first[1:] - 1).clamp_(min=0)) + 1).where(counts > 0, low)
        before = offsets(high - low)
        shift = before[:-1] - low
        index = take(shift, owners(counts, len(self.words))).add_(self.address)
        return Spans(
            low, high, shift, self.words.new_zeros(int(before[-1])).scatter_(0, index, self.words)
        )


@dataclass
class Masks(Shapes):
    number: Tensor  # (n,) among the masks of `filled`
    start: Tensor  # (n,) the address of each mask's first word
    filled: FilledWords


class MaskGeometry(Geometry[Masks]):
    iou_type = "segm"
    has_exact_area = True
    is_in_torchmetrics = True

    @override
    def fields(self) -> Sequence[Field]:
        return [Field("masks", ("H", "W"), pack=_pack_both_sides, compact=_without_zeros)]

    @override
    def shapes(self, objects: Objects, side: Side) -> Masks:
        parts, device = _without_zeros(objects.columns["masks"]), objects.labels.device
        lengths = chain.from_iterable([length] * n for part in parts for n, length in part.sizes)
        start = offsets(integers([*lengths], device))
        words = torch.cat([start[:0], *(part.words.to(device) for part in parts)])
        address, kept, total = torch.empty_like(words), 0, 0
        for part in parts:
            assert part.address is not None
            torch.add(part.address.to(device), total, out=address[kept : kept + len(part.words)])
            kept, total = kept + len(part.words), total + part.total
        first = torch.searchsorted(address, start)
        # The running sum may wrap around, which leaves its differences right.
        area = take(offsets(count_bits(words), torch.int32), first).diff().double()
        valid = torch.ones_like(area, dtype=torch.bool)
        return Masks(area, valid, positions(area), start[:-1], FilledWords(words, address, first))

    @override
    def similarity(self, pairs: ShapePairs[Masks], rules: EvalProtocol) -> Tensor:
        ours, spans = pairs.detections.filled, pairs.targets.filled.spans
        number = take(pairs.targets.number, pairs.target)
        low, high, shift = (take(column, number) for column in (spans.low, spans.high, spans.shift))
        distance = take(pairs.targets.start, pairs.target) - take(
            pairs.detections.start, pairs.detection
        )
        # Only the detection's words within the target's span can be shared.
        first, end = torch.searchsorted(ours.address, torch.stack([low, high]).sub_(distance))
        counts, shift = end - first, shift.add_(distance)
        shared = torch.zeros_like(counts)
        for part, total in bounded_slices(counts, at_once(counts.device, _WORDS_AT_ONCE)):
            pair, word = expand_runs(first[part], counts[part], total)
            index = take(ours.address, word).add_(take(shift[part], pair))
            both = take(spans.words, index).bitwise_and_(take(ours.words, word))
            shared[part] = take(
                offsets(count_bits(both), torch.int32), offsets(counts[part])
            ).diff()
        return intersection_over_union(shared, pairs, rules)

    @override
    def window(self, shapes: Masks, axis: int, threshold: float) -> Window:
        """Masks that overlap well have similar areas."""
        return Window(shapes.area * threshold, shapes.area)

    @override
    def invalid_targets(self) -> None:
        return None

    @override
    def outlines(self, image: Mapping[str, Any], objects: Objects, side: Side) -> list[Outline]:
        masks = _masks_of(image, objects)
        step = -(-max(masks.shape[1:]) // _DRAWN_SIDE)
        small = _cut(masks[:, step // 2 :: step, step // 2 :: step]).cpu().numpy()
        return [Outline([], region.copy()) for region in small]

    @override
    def from_coco(self, entry: CocoEntry, image: CocoEntry, side: Side) -> dict[str, Any]:
        return {"masks": torch.from_numpy(mask_tools().decode(rle_of(entry, image)))}

    @override
    def to_coco(self, image: Mapping[str, Any], objects: Objects, side: Side) -> dict[str, list]:
        encoded = [encode(mask) for mask in _cut(_masks_of(image, objects)).cpu().numpy()]
        return {
            "segmentation": encoded,
            "area": [int(mask_tools().area(one)) for one in encoded],
        }


def _masks_of(image: Mapping[str, Any], objects: Objects) -> Tensor:
    masks = as_tensor(image["masks"])
    count = len(objects.labels)
    return masks.reshape(count, *masks.shape[-2:]) if count else masks.new_zeros(0, 1, 1)


def _cut(masks: Tensor) -> Tensor:
    return masks > 0.5 if masks.is_floating_point() else masks.bool()


def _pack_both_sides(preds: list[Tensor], targets: list[Tensor]) -> tuple[list, list]:
    for image, (ours, theirs) in enumerate(zip(preds, targets, strict=True)):
        if len(ours) and len(theirs) and ours.shape[1:] != theirs.shape[1:]:
            raise ValueError(
                f"Expected preds[{image}]['masks'] and target[{image}]['masks'] to have one size, "
                f"but got {tuple(ours.shape[1:])} and {tuple(theirs.shape[1:])}"
            )
    stacks = [(stack, False) for stack in preds] + [(stack, True) for stack in targets]
    largest = max(preds + targets, key=Tensor.numel, default=torch.empty(0, device="cpu"))
    pixels = sum(stack.numel() for stack, _ in stacks)
    packed = in_parallel(lambda pair: _pack(*pair), stacks, largest.device, pixels // 256)
    of_preds, of_targets = packed[: len(preds)], packed[len(preds) :]
    return [part for one in of_preds for part in one], [part for one in of_targets for part in one]


def _pack(stack: Tensor, is_target: bool) -> list[PackedMasks]:
    """(n, H, W), hard or soft, in as many parts as keep the memory bounded."""
    count, height, width = stack.shape
    step, parts = max(1, _PIXELS_AT_ONCE // max(1, height * width)), []
    for first in range(0, count, step):
        words = pack_bits(_cut(stack[first : first + step]).flatten(1))
        parts.append(
            PackedMasks([(words.shape[0], words.shape[1])], words.flatten(), None, is_target)
        )
    return _without_zeros(parts) if stack.is_cpu else parts  # elsewhere, that needs a wait


def _without_zeros(parts: list[PackedMasks]) -> list[PackedMasks]:
    compact = []
    for (is_done, _), group in groupby(
        parts, lambda one: (one.address is not None, one.words.device)
    ):
        run = list(group)
        if not is_done:
            words = torch.cat([part.words for part in run]) if len(run) > 1 else run[0].words
            address, kept = without_zeros(words)
            sizes = [size for part in run for size in part.sizes]
            run = [PackedMasks(sizes, kept, address, run[0].is_target)]
        compact += run
    return compact
