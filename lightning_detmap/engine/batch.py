"""Images' detections and targets as flat columns, waiting to be matched."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

import torch
from torch import Tensor

from lightning_detmap.engine.primitives import working_device


@dataclass(slots=True)
class Objects:
    """The detections or the targets of some images, image after image."""

    counts: list[int]  # per image
    labels: Tensor  # (n,) integers
    boxes: Tensor | None = None  # (n, 4) in the user's format
    scores: Tensor | None = None  # (n,), for detections
    flagged: Tensor | None = None  # (n,) bool: crowd or difficult
    area: Tensor | None = None  # (n,), 0 where not given
    masks: list[Tensor] = field(default_factory=list)  # per image (count, words), a bit per pixel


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
        """Its cost while it waits, in boxes. A KiB of packed masks counts for a few."""
        words = sum(map(Tensor.numel, self.preds.masks + self.targets.masks))
        return len(self.ids) + sum(self.preds.counts) + sum(self.targets.counts) + words // 32


def join_batches(batches: Sequence[Batch], device: torch.device) -> Batch:
    """One batch on `device`, with every column present."""
    return Batch(
        _join([batch.preds for batch in batches], device, ("boxes", "scores")),
        _join([batch.targets for batch in batches], device, ("boxes", "flagged", "area")),
        list(chain.from_iterable(batch.ids for batch in batches)),
    )


_BLANK = {
    "labels": ((), torch.int64),
    "boxes": ((4,), torch.float32),
    "scores": ((), torch.float32),
    "flagged": ((), torch.bool),
    "area": ((), torch.float32),
}


def _join(parts: Sequence[Objects], device: torch.device, names: Sequence[str]) -> Objects:
    counts = list(chain.from_iterable(part.counts for part in parts))

    def column(name: str) -> Tensor:
        def blank(rows: int) -> Tensor:
            shape, dtype = _BLANK[name]
            return torch.zeros((rows, *shape), dtype=dtype, device=device)

        pieces = [getattr(part, name) for part in parts]
        if all(piece is None for piece in pieces):
            return blank(sum(counts))
        if any(piece is None or piece.device != device for piece in pieces):
            pieces = [
                blank(sum(part.counts)) if piece is None else piece.to(device)
                for part, piece in zip(parts, pieces, strict=True)
            ]
        return torch.cat(pieces)

    masks = [stack.to(device) for part in parts for stack in part.masks]
    return Objects(counts, masks=masks, **{name: column(name) for name in ("labels", *names)})
