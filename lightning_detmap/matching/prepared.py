"""A batch made ready for matching: its shapes measured, and its padding dropped."""

from dataclasses import dataclass
from functools import cached_property, reduce

import torch
from torch import Tensor

from lightning_detmap.geometry.base import Shapes
from lightning_detmap.inputs.batch import Batch, Objects
from lightning_detmap.inputs.fields import AREA, RESULT_AREA, SCORES, ZERO_AREA, Field, Side
from lightning_detmap.matching.federated import federated_flags
from lightning_detmap.matching.threshold_bits import area_ranges, in_all_areas
from lightning_detmap.ops.codes import extremes
from lightning_detmap.ops.devices import integers
from lightning_detmap.ops.indexing import is_finite, nonzero, positions, sum_by, take
from lightning_detmap.ops.runs import offsets, owners
from lightning_detmap.ops.sorting import falling_keys, sort_order
from lightning_detmap.rules.settings import Settings


@dataclass
class PreparedObjects:
    """The detections or the targets."""

    counts: Tensor  # (images,)
    image: Tensor  # (n,)
    labels: Tensor  # (n,)
    shapes: dict[str, Shapes]  # by IoU type
    given: Objects
    label_span: tuple[int, int]  # no label is outside it
    given_rows: Tensor | None = None  # (n,) each one's row in `given`, if that has padding

    @classmethod
    def of(
        cls, objects: Objects, side: Side, settings: Settings, counts: Tensor, span: tuple[int, int]
    ) -> "PreparedObjects":
        """`counts` are the objects' own as a tensor, and `span` is their labels' extremes."""
        shapes = {kind: one.shapes(objects, side) for kind, one in settings.geometries.items()}
        prepared = cls(
            counts, owners(counts, sum(objects.counts)), objects.labels, shapes, objects, span
        )
        return prepared._without_padding() if span[0] < 0 else prepared

    def column(self, key: str | None) -> Tensor | None:
        """(n,) None for an optional field that no image has."""
        column = self.given.columns.get(key or "")
        return (
            column if column is None or self.given_rows is None else take(column, self.given_rows)
        )

    def valid(self) -> Tensor:
        """(n,) bool: under every IoU type."""
        return reduce(torch.logical_and, (shapes.valid for shapes in self.shapes.values()))

    def area(self, iou_type: str, stated: Field) -> Tensor:
        """(n,) the value of the `stated` field where it is above 0, and else the shape's own."""
        own, given = self.shapes[iou_type].area, self.column(stated.key)
        return own if given is None else torch.where(given > 0, given.double(), own)

    def per_image(self, rows: Tensor) -> Tensor:
        """(images,) how many of these rows each image has."""
        return sum_by(take(self.image, rows), self.counts.shape[0])

    def position(self, rows: Tensor) -> Tensor:
        """int32: where each of these rows is within its image."""
        return (rows - take(offsets(self.counts), take(self.image, rows))).int()

    @cached_property
    def stored_labels(self) -> Tensor:
        """In 32 bits, if they fit."""
        low, high = self.label_span
        return self.labels.int() if low >= -(2**31) and high < 2**31 else self.labels

    def _without_padding(self) -> "PreparedObjects":
        """Rows with a negative label and no extent only fill a tensor to a fixed length."""
        extents = [shapes.has_extent() for shapes in self.shapes.values()]
        rows = nonzero(reduce(torch.logical_or, extents, self.labels >= 0))
        shapes = {kind: one.select(rows) for kind, one in self.shapes.items()}
        image, labels = take(self.image, rows), take(self.labels, rows)
        [span] = extremes(labels)
        return PreparedObjects(self.per_image(rows), image, labels, shapes, self.given, span, rows)


class PreparedBatch:
    def __init__(self, batch: Batch, settings: Settings) -> None:
        """`batch` comes from `join_batches`."""
        self.settings = settings
        detections, targets = batch.detections, batch.targets
        # Both sides together, since each of these waits for the device.
        counts = integers(detections.counts + targets.counts, detections.labels.device)
        counts = counts.view(2, len(targets.counts))
        spans = extremes(detections.labels, targets.labels)
        self.detections = PreparedObjects.of(detections, "preds", settings, counts[0], spans[0])
        self.targets = PreparedObjects.of(targets, "target", settings, counts[1], spans[1])
        self.most_detections = max(batch.detections.counts, default=0)  # in one image

        flags = self.targets.column(settings.protocol.flag_key)
        # (m,) bool: crowds or difficult targets, and those that absorb any number of detections
        self.flagged = flags.bool() if flags is not None and flags.count_nonzero() else None
        self.absorbing = self.flagged if settings.protocol.flagged_absorb_all else None
        # By IoU type, (m,): a bit for each area range in which the target counts
        self.target_ranges = {kind: self._target_ranges(kind) for kind in settings.iou_types}

        scores = self.detections.column(SCORES.key)
        assert scores is not None
        # Without any, take the type that gives way when records are joined.
        is_wide = scores.numel() and scores.dtype in (torch.int64, torch.float64)
        scores = scores.double() if is_wide else scores.float()
        finite = is_finite(scores)
        for shapes in self.detections.shapes.values():
            shapes.valid = shapes.valid & finite
        # NaN sorts last, as in pycocotools. Adding zero makes -0.0 tie with 0.0.
        self.confidences = scores.nan_to_num(-torch.inf, torch.inf, -torch.inf).add_(0)
        # By IoU type, (n,) bool: the detections that may match, and those that can't be false
        self.eligible = {kind: shapes.valid for kind, shapes in self.detections.shapes.items()}
        self.never_false: dict[str, Tensor] = {}
        self.image_turn = self._image_turn()
        if settings.protocol.is_federated:
            self._apply_federation()

    def counted(self, iou_type: str) -> Tensor:
        """(m,) bool: the targets that count over all areas."""
        return in_all_areas(self.target_ranges[iou_type])

    def confidence_keys(self, rows: Tensor) -> list[Tensor]:
        """For `sort_order`: what puts these rising rows in falling confidence within each image."""
        return [] if self._is_sorted else falling_keys(take(self.confidences, rows))

    @cached_property
    def _is_sorted(self) -> bool:
        """As most detectors give them. Off the CPU, finding out would cost more than it saves."""
        if not self.confidences.is_cpu:
            return False
        rises, image = nonzero(self.confidences[1:] > self.confidences[:-1]), self.detections.image
        return len(rises) < len(self.detections.counts) and bool(
            (take(image, rises) != take(image, rises + 1)).all()
        )

    def _image_turn(self) -> Tensor | None:
        """(n,) each detection's turn in its image, if a cap on whole images can reach it."""
        rules, image = self.settings.protocol, self.detections.image
        if rules.cap_scope != "image" or self.most_detections <= rules.caps[0]:
            return None
        rows = positions(image)
        order = sort_order(image, *self.confidence_keys(rows))
        turn = self.detections.position(rows).long()
        return torch.empty_like(image).scatter_(0, order, turn)

    def _apply_federation(self) -> None:
        ours, theirs = self.detections, self.targets
        for kind, shapes in ours.shapes.items():
            has_area = self._target_area(kind) > ZERO_AREA
            self.target_ranges[kind] *= has_area
            present = take(theirs.image, rows := nonzero(has_area)), take(theirs.labels, rows)
            is_kept, is_lenient = federated_flags(
                (ours.image, ours.labels), present, theirs.given.columns, len(ours.counts)
            )
            is_kept &= (ours.area(kind, RESULT_AREA) > ZERO_AREA) | ~shapes.valid
            if self.image_turn is not None:
                is_kept &= self.image_turn < self.settings.protocol.caps[-1]
            self.eligible[kind] = shapes.valid & is_kept
            self.never_false[kind] = is_lenient | ~is_kept

    def _target_area(self, iou_type: str) -> Tensor:
        exact = [kind for kind, one in self.settings.geometries.items() if one.has_exact_area]
        return self.targets.area(exact[0] if exact else iou_type, AREA).double()

    def _target_ranges(self, iou_type: str) -> Tensor:
        ranges = area_ranges(self._target_area(iou_type), self.settings.rules[iou_type])
        for ignored in (self.flagged, self.targets.shapes[iou_type].ignored()):
            if ignored is not None:
                ranges *= ~ignored
        return ranges
