"""Images' detections and targets as flat columns, waiting to be matched."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from lightning_detmap.geometry.masks import PackedMasks
from lightning_detmap.ops.threads import working_device


@dataclass(slots=True)
class Objects:
    """The detections or the targets of some images, image after image."""

    counts: list[int]  # per image
    labels: Tensor  # (n,) integers
    boxes: Tensor | None = None  # (n, 4) in the user's format
    scores: Tensor | None = None  # (n,), for detections
    flagged: Tensor | None = None  # (n,) not 0 for a crowd or a difficult target
    area: Tensor | None = None  # (n,), 0 where not given
    masks: Sequence[PackedMasks] = ()


@dataclass(slots=True)
class Batch:
    preds: Objects
    targets: Objects
    ids: list[int | None]  # per image

    @property
    def device(self) -> torch.device:
        return working_device(self.preds.labels.device)

    @property
    def weight(self) -> int:
        """What matching it costs, in boxes."""
        weight = len(self.ids) + sum(self.preds.counts) + sum(self.targets.counts)
        for part in self.preds.masks:
            weight += part.weight(as_target=False)
        for part in self.targets.masks:
            weight += part.weight(as_target=True)
        return weight


def join_batches(batches: Sequence[Batch], device: torch.device) -> Batch:
    """One batch on `device`, with every column present."""
    return Batch(
        _join([batch.preds for batch in batches], device, ("boxes", "scores")),
        _join([batch.targets for batch in batches], device, ("boxes", "flagged", "area")),
        list(chain.from_iterable(batch.ids for batch in batches)),
    )


def _join(parts: Sequence[Objects], device: torch.device, names: Sequence[str]) -> Objects:
    counts = list(chain.from_iterable(part.counts for part in parts))

    def zeros(name: str, rows: int) -> Tensor:
        # As bool, they give way to the type of whatever they are joined with.
        return torch.zeros((rows, 4) if name == "boxes" else rows, dtype=torch.bool, device=device)

    def column(name: str) -> Tensor:
        pieces = [getattr(part, name) for part in parts]
        if all(piece is None for piece in pieces):
            return zeros(name, sum(counts))
        with suppress(TypeError, RuntimeError):  # some lack the column, or are on other devices
            return torch.cat(pieces).to(device)
        return torch.cat(
            [
                zeros(name, sum(part.counts)) if piece is None else piece.to(device)
                for part, piece in zip(parts, pieces, strict=True)
            ]
        )

    masks = [packed for part in parts for packed in part.masks]
    columns = {name: column(name) for name in names}
    return Objects(counts, column("labels").long(), masks=masks, **columns)
