"""The match records: what is kept of an image once it is matched. They hold no shapes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_detmap.ops.indexing import nonzero, positions, take
from lightning_detmap.ops.runs import expand_runs, offsets, owners, starts_run

T = TypeVar("T", bound="Table")

# Keys of `MatchRecords.texts`
TEXT_IDS = "text_ids"  # the sample ids that are strings
SUBSETS = "subsets"
ONLY_CONFIDENT = "only_confident"  # images whose confusions are known only above YOLO's threshold


class ErrorType(IntEnum):
    """Why a detection is a false positive."""

    NONE = 0
    CLASSIFICATION = 1
    LOCALIZATION = 2
    BOTH = 3
    DUPLICATE = 4
    BACKGROUND = 5
    INVALID = 6  # it counts as on the background, but shows nothing there


@dataclass
class Table:
    """Columns whose rows are grouped by image."""

    counts: Tensor  # (images,) rows of each image

    @property
    def image(self) -> Tensor:
        """(rows,) each row's image."""
        _, column, *_ = vars(self).values()
        return owners(self.counts, column.shape[0])

    def rows(self, image: Tensor, position: Tensor) -> Tensor:
        """From images, and positions within them."""
        return take(offsets(self.counts), image).add_(position)

    def positions_of(self, rows: Tensor, image: Tensor) -> Tensor:
        """Within their images."""
        return rows - take(offsets(self.counts), image)

    def select_images(self: T, images: Tensor) -> T:
        counts = take(self.counts, images)
        _, rows = expand_runs(take(offsets(self.counts), images), counts)
        _, *columns = vars(self).values()
        return type(self)(counts, *(take(column, rows) for column in columns))


@dataclass
class ImageTable(Table):
    """One row per image."""

    ids: Tensor  # (images,) int64
    has_id: Tensor  # bool: whether it has an integer id
    bad_detections: Tensor  # how many are not valid
    bad_targets: Tensor


@dataclass
class DetectionTable(Table):
    confidences: Tensor  # (n,) float32 or float64
    labels: Tensor  # int32 or int64
    ranges: Tensor  # (n, modes) a bit per area range in which it is a false positive if unmatched


@dataclass
class TargetTable(Table):
    labels: Tensor  # (m,)
    ranges: Tensor  # (m, IoU types) a bit per area range that counts it


@dataclass
class MatchTable(Table):
    """The detections that took a target at some threshold."""

    position: Tensor  # (matches,) among its image's detections
    turn: Tensor  # by falling confidence, within the cap's scope
    true_positives: Tensor  # (matches, words) threshold bits
    ignored: Tensor


@dataclass
class ConfusionTable(Table):
    """The detections that took a target when matched without regard to class."""

    position: Tensor  # (matches,) among its image's detections
    is_paired: Tensor  # bool: the target counts
    actual: Tensor  # its label, if it does


@dataclass
class DetectionErrorTable(Table):
    types: Tensor  # (n,) uint8: an `ErrorType`


@dataclass
class TargetErrorTable(Table):
    """Detections are given by their position in the image, with -1 for none."""

    is_missed: Tensor  # (m,) bool: unmatched, and no error aims at it
    won_by: Tensor  # the error that would take it, once fixed
    doubted_by: Tensor  # a detection of another class that fits it, and beats all of its own class


@dataclass
class SimilarityTable(Table):
    values: Tensor  # (pairs,) float32, by class, then the detection's turn, then target


@dataclass
class MatchRecords:
    images: ImageTable
    detections: DetectionTable
    targets: TargetTable
    matches: dict[str, MatchTable]  # by mode
    confusions: dict[str, ConfusionTable]  # by IoU type, if asked for
    detection_errors: dict[str, DetectionErrorTable]  # by IoU type, if asked for
    target_errors: dict[str, TargetErrorTable]
    similarities: dict[str, SimilarityTable]  # by mode, if asked for
    texts: dict[str, list[Any]]  # by name, plain data for each image. Absent if all are None.

    @property
    def device(self) -> torch.device:
        return self.images.ids.device

    def with_ids(self, ids: Sequence[int]) -> "MatchRecords":
        numbers, has_id = self.images.ids.new_tensor(ids), torch.ones_like(self.images.has_id)
        return replace(self, images=replace(self.images, ids=numbers, has_id=has_id))

    def with_positions_as_ids(self) -> "MatchRecords":
        """For the images that have no integer id."""
        ids, has_id = self.images.ids, self.images.has_id
        numbered = replace(
            self.images, ids=ids.where(has_id, positions(ids)), has_id=torch.ones_like(has_id)
        )
        return replace(self, images=numbered)

    def select_images(self, images: Tensor) -> "MatchRecords":
        chosen = images.tolist() if self.texts else []
        texts = {name: [values[i] for i in chosen] for name, values in self.texts.items()}
        return _combined([self], lambda tables: tables[0].select_images(images), texts)

    def text(self, name: str) -> list[Any]:
        return self.texts.get(name) or [None] * self.images.ids.shape[0]

    def sample_ids(self) -> list[int | str]:
        """Each image's id, or else its position."""
        numbers = self.with_positions_as_ids().images.ids.tolist()
        if TEXT_IDS not in self.texts:
            return list(numbers)
        pairs = zip(self.texts[TEXT_IDS], numbers, strict=True)
        return [number if text is None else text for text, number in pairs]


def join_records(parts: Sequence[MatchRecords], device: torch.device) -> MatchRecords:
    def join(tables: list[Table]) -> Table:
        columns = zip(*(vars(table).values() for table in tables), strict=True)
        return type(tables[0])(
            *(torch.cat([one.to(device) for one in pieces]) for pieces in columns)
        )

    if len(parts) == 1 and parts[0].device == device:
        return parts[0]
    names = dict.fromkeys(name for part in parts for name in part.texts)
    return _combined(
        parts, join, {name: [v for one in parts for v in one.text(name)] for name in names}
    )


def in_dataset_order(records: MatchRecords) -> MatchRecords:
    """The first image of each id, by integer and then by text, then those without ids."""
    images = records.images
    known = nonzero(images.has_id)
    if not len(known) and TEXT_IDS not in records.texts:
        return records
    ids, order = take(images.ids, known).sort(stable=True)
    rest = nonzero(~images.has_id)
    if texts := records.texts.get(TEXT_IDS):
        first = {texts[i]: i for i in reversed(range(len(texts))) if texts[i] is not None}
        unnamed = [i for i in rest.tolist() if texts[i] is None]
        rest = rest.new_tensor([first[text] for text in sorted(first)] + unnamed)
    wanted = torch.cat([take(take(known, order), nonzero(starts_run(ids))), rest])
    return records if torch.equal(wanted, positions(images.ids)) else records.select_images(wanted)


def _combined(
    parts: Sequence[MatchRecords], combine: Callable[[list], Table], texts: dict[str, list[Any]]
) -> MatchRecords:
    """Each table of the result is made from that table of every part."""

    def field(values: list) -> Any:
        if isinstance(values[0], Table):
            return combine(values)
        return {key: combine([one[key] for one in values]) for key in values[0]}

    names = vars(parts[0]).keys() - {"texts"}
    return MatchRecords(
        **{name: field([getattr(one, name) for one in parts]) for name in names}, texts=texts
    )
