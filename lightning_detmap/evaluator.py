"""`Evaluator`: the plain object that `MeanAP`, `mean_ap` and the callbacks all drive."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from lightning_detmap.analysis.matches import EpochMatches
from lightning_detmap.geometry.base import NeedsOptions, invalid_targets_error
from lightning_detmap.inputs.batch import Batch
from lightning_detmap.inputs.containers import per_image
from lightning_detmap.inputs.fields import Annotations
from lightning_detmap.inputs.reader import read_batch
from lightning_detmap.inputs.sample_ids import SampleIds
from lightning_detmap.inputs.subsets import Subsets
from lightning_detmap.ops.indexing import nonzero
from lightning_detmap.ops.threads import engine_mode
from lightning_detmap.report import Report
from lightning_detmap.rules.limits import check_limit
from lightning_detmap.rules.settings import Settings
from lightning_detmap.state.buffer import MatchBuffer
from lightning_detmap.state.records import MatchRecords, in_dataset_order


class Evaluator:
    """Takes in images and gives their results. It knows no ranks, and warns of nothing."""

    def __init__(
        self, settings: Settings, fitness_weights: Mapping[str, float], keep_on_cpu: bool = False
    ) -> None:
        self.settings, self.fitness_weights = settings, fitness_weights
        self._given_settings = settings  # before any input has stated a format of its own
        self._buffer = MatchBuffer(settings, keep_on_cpu)
        self._matches: dict[str, EpochMatches] | None = None
        self._subset_names: set[str] = set()
        self._row_shapes: dict[str, tuple[int, ...]] = {}

    def add(
        self,
        preds: Annotations,
        targets: Annotations,
        ids: SampleIds | None = None,
        subsets: Subsets | None = None,
    ) -> Batch:
        """Bad input raises a `ValueError`, and adds nothing."""
        settings = self.settings
        if type(preds) is not list or type(targets) is not list:
            preds = per_image(preds, "preds", settings.fields["preds"])
            targets = per_image(targets, "target", settings.fields["target"])
        try:
            batch = read_batch(preds, targets, settings, ids, subsets)
        except NeedsOptions as needed:
            settings = replace(settings, geometry_options=needed.options)
            batch = read_batch(preds, targets, settings, ids, subsets)
        if settings.free_keys:
            self._check_row_shapes(batch)
        if batch.subsets:
            names = self._subset_names.union(*filter(None, batch.subsets))
            check_limit("subsets", len(names))
            self._subset_names = names
        self.settings = settings
        self._buffer.add_batch(batch, settings)
        self._matches = None
        return batch

    def add_records(self, records: MatchRecords) -> None:
        self._buffer.add_records(records)
        self._matches = None

    def emptied(self) -> "Evaluator":
        """Another evaluator, as this one was before any input."""
        return Evaluator(self._given_settings, self.fitness_weights, self._buffer.keep_on_cpu)

    def with_records(self, records: MatchRecords) -> "Evaluator":
        """Another evaluator that reads input as this one now does, and has only these records."""
        other = self.emptied()
        other.settings = self.settings
        other.add_records(records)
        return other

    def records(self) -> MatchRecords:
        """Every image so far, in order of arrival."""
        return self._buffer.records()

    def move_to(self, device: torch.device) -> None:
        self._buffer.records(device)
        self._matches = None

    def matches(self, keep: bool = True) -> dict[str, EpochMatches]:
        """By IoU type, ready for any analysis. With `keep`, later calls share their steps."""
        if self._matches:
            return self._matches
        records = self.records()
        with engine_mode(records.device):
            records = in_dataset_order(records)
            self._refuse_invalid_targets(records)
        matches = {
            iou_type: EpochMatches(records, self.settings, iou_type, self.fitness_weights)
            for iou_type in self.settings.iou_types
        }
        self._matches = matches if keep else None
        return matches

    def reports(
        self, class_names: Mapping[int, str], confidences: Mapping[str, float] | None = None
    ) -> dict[str, Report]:
        """By IoU type. Given `confidences` replace the protocol's own operating points."""
        return {
            kind: Report(
                replace(matches, given_confidence=confidences[kind])
                if confidences and kind in confidences
                else matches,
                class_names,
            )
            for kind, matches in self.matches().items()
        }

    def _check_row_shapes(self, batch: Batch) -> None:
        """A length that a field leaves free must still be the same in all images."""
        known = dict(self._row_shapes)
        for objects in filter(lambda one: any(one.counts), (batch.detections, batch.targets)):
            for key in self.settings.free_keys & objects.columns.keys():
                shape = tuple(objects.columns[key].shape[1:])
                if known.setdefault(key, shape) != shape:
                    raise ValueError(
                        f"Expected all {key!r} to have one shape, but got {known[key]} and {shape}"
                    )
        self._row_shapes = known

    def _refuse_invalid_targets(self, records: MatchRecords) -> None:
        images = records.images
        if len(bad := nonzero(images.bad_targets.bool())):
            first = int(bad[0])
            sample = records.sample_ids()[first]
            has_id = images.has_id[first] or isinstance(sample, str)
            where = f"sample {sample!r}" if has_id else f"image {first}"
            count = int(images.bad_targets.sum())
            raise invalid_targets_error(self.settings.geometries.values(), count, where)
