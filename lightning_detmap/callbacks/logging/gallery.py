"""Holds a few validation images until the threshold is known."""

from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from pytorch_lightning.utilities import move_data_to_device

from lightning_detmap.callbacks.loaders.collation import rows_behind
from lightning_detmap.callbacks.loaders.step_output import StepOutput
from lightning_detmap.callbacks.logging.pictures import Picture, images_of, in_frame, picture_of
from lightning_detmap.figures.images import DrawnImage, DrawnObject
from lightning_detmap.inputs.batch import Batch
from lightning_detmap.inputs.fields import SCORES
from lightning_detmap.inputs.reader import read_batch
from lightning_detmap.inputs.sample_ids import SampleId, read_ids
from lightning_detmap.matching.outcomes import match_outcomes
from lightning_detmap.results import Outline
from lightning_detmap.rules.settings import Settings

_IMAGES = 4


class KeptImage(NamedTuple):
    pixels: np.ndarray
    settings: Settings
    batch: Batch  # of this one image, on the CPU
    detections: dict[str, list[Outline]]  # by IoU type, in fractions of the image's sides
    targets: dict[str, list[Outline]]


class Gallery:
    """Keeps the images with the lowest ids, which a shuffled loader does not change.

    It also keeps the first few of `worst_ids`. Those may be on any rank.
    """

    def __init__(self, keeps_fixed: bool, worst_ids: Sequence[SampleId]) -> None:
        self._fixed_count, self._worst_ids = _IMAGES * keeps_fixed, worst_ids[:_IMAGES]
        self._fixed: dict[SampleId, KeptImage] = {}
        self.worst: dict[SampleId, KeptImage] = {}
        self._seen = 0

    def offer(self, step: StepOutput, batch: Any, settings: Settings) -> None:
        count, first = len(step.preds), self._seen
        self._seen += count
        ids = [
            first + i if one is None else one
            for i, one in enumerate(read_ids(step.sample_ids, count))
        ]
        lowest = sorted({*self._fixed, *ids}, key=lambda one: (isinstance(one, str), one))
        lowest = lowest[: self._fixed_count]
        wanted = {*lowest, *self._worst_ids}.intersection(ids)
        if not wanted:
            return
        images = images_of(step.images, batch)
        rows = (
            range(count) if len(images) == count else rows_behind(step.targets, batch, len(images))
        )
        kept = {
            sample_id: _keep(picture, pred, target, settings)
            for sample_id, row, pred, target in zip(
                ids, rows or (), step.preds, step.targets, strict=False
            )
            if sample_id in wanted and (picture := picture_of(images[row], batch, row, target))
        }
        self._fixed = _among(kept | self._fixed, lowest)
        self.worst = _among(kept | self.worst, self._worst_ids)

    def drawn(self, iou_type: str, confidence: float) -> dict[str, list[DrawnImage]]:
        """By the name of their figure."""
        groups = {"images": self._fixed, "worst_images": _among(self.worst, self._worst_ids)}
        return {
            name: [
                DrawnImage(f"Image {sample_id}", kept.pixels, _objects(kept, iou_type, confidence))
                for sample_id, kept in images.items()
            ]
            for name, images in groups.items()
            if images
        }


def _among(
    images: Mapping[SampleId, KeptImage], ids: Sequence[SampleId]
) -> dict[SampleId, KeptImage]:
    return {one: images[one] for one in ids if one in images}


def _keep(
    picture: Picture, pred: Mapping[str, Any], target: Mapping[str, Any], settings: Settings
) -> KeptImage:
    batch = read_batch([pred], [target], settings)
    geometries = settings.geometries.items()
    detections = {kind: one.outlines(pred, batch.detections, "preds") for kind, one in geometries}
    targets = {kind: one.outlines(target, batch.targets, "target") for kind, one in geometries}
    of_targets, of_detections = _points(targets), _points(detections)
    pixels, size = in_frame(picture, target, of_targets if len(of_targets) else of_detections)
    for outlines in [*detections.values(), *targets.values()]:
        outlines[:] = [one._replace(paths=[path / size for path in one.paths]) for one in outlines]
    return KeptImage(pixels, settings, move_data_to_device(batch, "cpu"), detections, targets)


def _points(by_type: Mapping[str, list[Outline]]) -> np.ndarray:
    paths = [path for outlines in by_type.values() for one in outlines for path in one.paths]
    points = np.concatenate([np.zeros((0, 2)), *paths])
    return points[(points > 0).any(1)]  # without padding


def _objects(kept: KeptImage, iou_type: str, confidence: float) -> dict[str, list[DrawnObject]]:
    detections, targets = kept.batch.detections, kept.batch.targets
    labels, confidences = detections.labels.tolist(), detections.columns[SCORES.key].tolist()
    predicted = [*map(DrawnObject, kept.detections[iou_type], labels, confidences)]
    actual = [*map(DrawnObject, kept.targets[iou_type], targets.labels.tolist(), repeat(None))]
    outcomes = match_outcomes(kept.batch, kept.settings, iou_type, confidence)
    return {
        outcome: [(actual if outcome.endswith("targets") else predicted)[row] for row in rows]
        for outcome, rows in outcomes._asdict().items()
    }
