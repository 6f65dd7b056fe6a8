"""LVIS's rules for partly labelled images: a detection is judged only where the labels can tell."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from lightning_detmap.inputs.fields import LABEL_LISTS
from lightning_detmap.inputs.label_lists import LabelLists
from lightning_detmap.ops.codes import pair_codes
from lightning_detmap.ops.devices import integers
from lightning_detmap.ops.indexing import take
from lightning_detmap.ops.runs import owners

ImagesAndLabels = tuple[Tensor, Tensor]


def federated_flags(
    detections: ImagesAndLabels,
    targets: ImagesAndLabels,
    columns: dict[str, Sequence[LabelLists]],
    images: int,
) -> tuple[Tensor, Tensor]:
    """(n,) bool each, about a detection's class in its image.

    Whether it is known to be there or not, and whether some of its objects lack a label.
    """
    lists = [_flattened(columns[field.key], detections[0].device) for field in LABEL_LISTS]
    (ours, present, absent, incomplete), size = pair_codes(
        detections, targets, *lists, indices=images
    )

    def is_among(*listed: Tensor) -> Tensor:
        flags = ours.new_zeros(size, dtype=torch.bool)
        return take(flags.index_fill_(0, torch.cat(listed), True), ours)

    return is_among(present, absent), is_among(incomplete)


def _flattened(parts: Sequence[LabelLists], device: torch.device) -> ImagesAndLabels:
    counts = list(chain.from_iterable(part.counts for part in parts))
    image = owners(integers(counts, device), sum(counts))
    return image, torch.cat([image[:0], *(part.labels.to(device) for part in parts)])
