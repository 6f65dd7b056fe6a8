"""A bit for each IoU threshold in each area range, so that all of them are matched at once."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from lightning_detmap.ops.bits import pack_bits
from lightning_detmap.ops.indexing import count_reached, take
from lightning_detmap.rules.protocols import EvalProtocol


class ThresholdBits:
    """The layout of those bits in 64-bit words.

    Each area range has whole 16-bit cells, so COCO's 4 ranges of 10 thresholds fill one word.
    """

    def __init__(self, rules: EvalProtocol, device: torch.device) -> None:
        self.rules = rules
        self.thresholds, self.ranges = len(rules.iou_thresholds), len(rules.area_bounds)
        self.cells = -(-self.thresholds // 16)  # per range
        capped = [min(threshold, rules.highest_threshold) for threshold in rules.iou_thresholds]
        rising, order = torch.tensor(capped, dtype=rules.dtype, device=device).sort()
        self._least_passing = _just_above(rising) if rules.strict else rising
        levels = torch.arange(self.thresholds + 1, device=device)
        self._passed = self._pack(order.argsort() < levels[:, None, None]).T.contiguous()
        self.words = self._passed.shape[0]
        self._range_bit = torch.arange(self.ranges, dtype=torch.uint8, device=device)[:, None]
        cell = torch.arange(4 * self.words, device=device).view(-1, 4, 1)  # four to a word
        self._cell_range = (cell // self.cells).clamp_(max=self.ranges - 1).byte()
        self._cell_bits = self._passed[:, -1, None, None] & (0xFFFF << 16 * (cell % 4))
        self._cell_of, self._bit_of = levels[:-1] // 16, (levels[:-1, None] % 16).short()

    def _pack(self, flags: Tensor) -> Tensor:
        """(n, ranges, thresholds), or what broadcasts to it -> (n, words)."""
        padded = flags.new_zeros((flags.shape[0], self.ranges, 16 * self.cells))
        padded[..., : self.thresholds] = flags
        return pack_bits(padded.flatten(1))

    def passed(self, similarity: Tensor) -> list[Tensor]:
        """Per word (n,): the bits whose threshold each similarity passes."""
        level = count_reached(similarity, self._least_passing)
        return [take(word, level) for word in self._passed]

    def of_ranges(self, ranges: Tensor) -> Tensor:
        """(words, n): the bits of the ranges that `area_ranges` gave."""
        return ((ranges >> self._cell_range).bitwise_and_(1) * self._cell_bits).sum(1)

    def are_inside(self, ranges: Tensor, wanted: range) -> Tensor:
        """(wanted, n) 0 or 1, from the (n,) that `area_ranges` gave."""
        return (ranges >> self._range_bit[wanted.start : wanted.stop]).bitwise_and_(1)

    def cells_of(self, words: Tensor, ranges: range) -> Tensor:
        """(n, words) -> (ranges * n, cells) int16."""
        cells = words.flatten().view(torch.int16).view(-1, 4 * self.words)
        wanted = cells[:, ranges.start * self.cells : ranges.stop * self.cells]
        return (
            wanted.unflatten(1, (len(ranges), self.cells))
            .transpose(0, 1)
            .flatten(0, 1)
            .contiguous()
        )

    def unpack(self, cells: Tensor) -> Tensor:
        """(n, cells) -> (thresholds, n) int16, 0 or 1."""
        rows = cells.T if self.cells == 1 else take(cells.T, self._cell_of)
        return (rows >> self._bit_of).bitwise_and_(1)

    def at_operating_iou(self, words: Tensor) -> Tensor:
        """(n, words) -> (n,) bool: the bit for all areas at the IoU of precision and recall."""
        word, bit = divmod(self.rules.operating_index, 64)
        return (words[:, word] >> bit).bitwise_and_(1).bool()


@lru_cache(maxsize=32)
def threshold_bits(rules: EvalProtocol, device: torch.device) -> ThresholdBits:
    return ThresholdBits(rules, device)


def area_ranges(area: Tensor, rules: EvalProtocol) -> Tensor:
    """(n,) with bit i set where the area is within range i, both ends included."""
    edges, bits = _area_table(tuple(rules.area_bounds), area.dtype, area.device)
    return take(bits, count_reached(area, edges))


@lru_cache(maxsize=32)
def _area_table(
    bounds: tuple[tuple[float, float], ...], dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The areas at which a range begins or is left, and the bits before and from each."""
    low, high = torch.tensor(bounds, dtype=dtype, device="cpu").T
    low, end = low.where(low > 0, -math.inf), _just_above(high)
    starts = torch.cat([low.new_tensor([-math.inf]), low, end[end.isfinite()]]).unique()[:, None]
    bits = pack_bits((low <= starts) & ((starts < end) | high.isinf()))[:, 0]
    return starts[1:, 0].to(device), (bits.byte() if len(bounds) <= 8 else bits).to(device)


def _just_above(values: Tensor) -> Tensor:
    """Above 0 is above `ZERO_AREA` too. Anything less is 0 to a CPU that flushes denormals."""
    lifted = values.clamp(min=torch.finfo(values.dtype).tiny)
    return lifted.nextafter(torch.full_like(values, math.inf))


def in_all_areas(ranges: Tensor) -> Tensor:
    """(n,) bool: the bit of the range of all areas."""
    return (ranges & 1).bool()
