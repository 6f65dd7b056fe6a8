"""What is kept of an image once it is matched: small tables, with no boxes or masks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from lightning_detmap.ops.indexing import (
    expand_runs,
    nonzero,
    offsets,
    owners,
    positions,
    starts_run,
    take,
)

T = TypeVar("T", bound="Table")


@dataclass
class Table:
    """Columns whose rows are grouped by image."""

    counts: Tensor  # (images,) rows of each image

    @property
    def image(self) -> Tensor:
        """(rows,) each row's image."""
        return owners(self.counts)

    def select_images(self: T, images: Tensor) -> T:
        counts = take(self.counts, images)
        _, rows = expand_runs(take(offsets(self.counts), images), counts)
        _, *columns = vars(self).values()
        return type(self)(counts, *(take(column, rows) for column in columns))


@dataclass
class Samples(Table):
    """One row per image."""

    ids: Tensor  # (images,) int64
    has_id: Tensor  # bool
    bad_detections: Tensor  # how many are not finite, or inverted
    bad_targets: Tensor


@dataclass
class Detections(Table):
    scores: Tensor  # (n,) float32 or float64
    labels: Tensor  # int32 or int64
    ranges: Tensor  # (n, views) a bit per size range in which it is a false positive if unmatched


@dataclass
class Targets(Table):
    labels: Tensor  # (m,)
    ranges: Tensor  # a bit per size range that counts it


@dataclass
class Matches(Table):
    """The detections that took a target in at least one lane."""

    position: Tensor  # (matches,) among its image's detections
    rank: Tensor  # by score, within its image and class
    hits: Tensor  # (matches, words) lanes
    ignored: Tensor


@dataclass
class Confusions(Table):
    """The confident detections, matched without regard to class."""

    predicted: Tensor  # (confident,) labels
    found: Tensor  # bool: it took a target
    actual: Tensor  # that target's label


@dataclass
class Ious(Table):
    values: Tensor  # (pairs,) float32, by class, then detection's rank, then target


_TABLES = {
    "images": Samples,
    "detections": Detections,
    "targets": Targets,
    "matches": Matches,
    "confusions": Confusions,
    "ious": Ious,
}


@dataclass
class Records:
    images: Samples
    detections: Detections
    targets: Targets
    matches: dict[str, Matches]  # by view
    confusions: dict[str, Confusions]  # by IoU type, if asked for
    ious: dict[str, Ious]  # by view, if asked for

    @property
    def device(self) -> torch.device:
        return self.images.ids.device

    def tables(self) -> dict[str, Table]:
        """By name: "targets", "matches/bbox" and so on."""
        named = {}
        for kind, value in vars(self).items():
            if isinstance(value, Table):
                named[kind] = value
            else:
                named.update({f"{kind}/{view}": table for view, table in value.items()})
        return named

    @classmethod
    def build(cls, names: Sequence[str], columns: Callable[[str], dict[str, Tensor]]) -> "Records":
        """From the tables' names, and a function that gives each one's columns."""
        fields: dict = {"matches": {}, "confusions": {}, "ious": {}}
        for name in names:
            kind, _, view = name.partition("/")
            (fields[kind] if view else fields)[view or kind] = _TABLES[kind](**columns(name))
        return cls(**fields)

    def with_ids(self, ids: Sequence[int]) -> "Records":
        known = self.images.ids.new_tensor(ids), torch.ones_like(self.images.has_id)
        return replace(self, images=replace(self.images, ids=known[0], has_id=known[1]))

    def select_images(self, images: Tensor) -> "Records":
        tables = self.tables()
        return Records.build(list(tables), lambda name: vars(tables[name].select_images(images)))


def join_records(parts: Sequence[Records], device: torch.device) -> Records:
    if len(parts) == 1 and parts[0].device == device:
        return parts[0]
    tables = [part.tables() for part in parts]

    def columns(name: str) -> dict[str, Tensor]:
        pieces = [vars(part[name]) for part in tables]
        return {key: torch.cat([piece[key].to(device) for piece in pieces]) for key in pieces[0]}

    return Records.build(list(tables[0]), columns)


def interleave_records(ranks: Sequence[Records], device: torch.device) -> Records:
    """Each rank's first image, then each one's second: the order in which a sampler dealt them."""
    turn = torch.cat([positions(rank.images.ids).to(device) for rank in ranks])
    return join_records(ranks, device).select_images(turn.argsort(stable=True))


def in_dataset_order(records: Records) -> Records:
    """The first image of each id, by id, then the images without ids as they came."""
    images = records.images
    known = nonzero(images.has_id)
    ids, order = take(images.ids, known).sort(stable=True)
    unique = take(take(known, order), nonzero(starts_run(ids)))
    wanted = torch.cat([unique, nonzero(~images.has_id)])
    return records if torch.equal(wanted, positions(images.ids)) else records.select_images(wanted)
