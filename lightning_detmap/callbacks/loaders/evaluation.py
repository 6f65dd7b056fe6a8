"""One pass over one loader: takes in the steps' outputs and ends with reports."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from lightning_detmap.analysis.influence import standard_error
from lightning_detmap.callbacks.failures import optional_work
from lightning_detmap.callbacks.loaders.identity import Identities, identify
from lightning_detmap.callbacks.loaders.metric_input import InputLayout
from lightning_detmap.callbacks.loaders.step_output import StepOutput
from lightning_detmap.callbacks.loaders.tracking import ImageSource, LoadedSamples, LoaderTracker
from lightning_detmap.callbacks.logging.gallery import Gallery, KeptImage
from lightning_detmap.callbacks.logging.keys import LoaderKeys
from lightning_detmap.callbacks.logging.position_hints import CoordinateSample
from lightning_detmap.callbacks.logging.predictions import (
    PREDICTIONS,
    encoded_predictions,
    predictions_by_id,
)
from lightning_detmap.evaluator import Evaluator
from lightning_detmap.inputs.containers import per_image
from lightning_detmap.inputs.sample_ids import SampleId
from lightning_detmap.report import Report, mean_fitness, mean_influence
from lightning_detmap.state.exchange import gather_records
from lightning_detmap.state.records import MatchRecords


@dataclass
class LoaderCounts:
    batches: int = 0
    skipped: int = 0  # batches without predictions
    images: int = 0
    given_ids: int = 0  # images that came with a sample id
    unknown: int = 0  # images that have neither a sample id nor a source
    not_given: int = 0  # images of the batches that were not passed on to be scored


class RankResult(NamedTuple):
    """One rank's part of a loader."""

    counts: LoaderCounts
    layout: InputLayout | None
    sources: list[ImageSource]  # of the images without a sample id
    loaded: LoadedSamples | None
    worst_images: dict[SampleId, KeptImage]  # for rank 0 to draw


class LoaderEvaluation:
    def __init__(
        self,
        keys: LoaderKeys,
        new_evaluator: Callable[[InputLayout | None], Evaluator],
        tracker: LoaderTracker | None,
        gallery: Gallery | None,
        keeps_predictions: bool,
    ) -> None:
        self.keys, self._new_evaluator, self._tracker = keys, new_evaluator, tracker
        self.gallery, self.coordinates = gallery, CoordinateSample()
        self._evaluator = new_evaluator(None)
        self._layout: InputLayout | None = None
        self._sources: list[ImageSource] = []
        self._own_predictions: list[Any] | None = [] if keeps_predictions else None
        self.counts = LoaderCounts()  # of this rank until `finish`, and then of all
        self.identities: Identities | None = None
        self.reports: dict[str, Report] = {}
        self.predictions: dict[SampleId, Any] | None = None  # of all ranks, if they are kept
        self._unrepeated: Mapping[Any, int] = {}
        self.has_given_confidence = False
        self._ids_are_known_at_once = False  # and not only once all ranks are heard

    def add(
        self, step: StepOutput | None, batch: Any, batch_idx: int, layout: InputLayout | None = None
    ) -> None:
        """A `layout` is that of the user's metric, if the step was read from there."""
        self.counts.batches += 1
        if step is None:
            self.counts.skipped += 1
            return
        if not self.counts.images:
            self._adopt(layout)
        settings = self._evaluator.settings
        preds = per_image(step.preds, "preds", settings.fields["preds"])
        targets = per_image(step.targets, "target", settings.fields["target"])
        read = self._evaluator.add(preds, targets, step.sample_ids, step.subsets)
        if self._evaluator.settings is not settings:  # the input has stated its own format
            settings = self._evaluator.settings
            self.keys = replace(self.keys, settings=settings)
        self.counts.images += len(preds)
        ids = self._identify(targets, batch, batch_idx) if step.sample_ids is None else read.ids
        self.counts.given_ids += 0 if step.sample_ids is None else len(preds)
        self.coordinates.offer(read, targets)
        if self._own_predictions is not None:
            self._own_predictions += encoded_predictions(preds, targets, settings)
        if self.gallery:
            with optional_work("keep images to draw"):
                self.gallery.offer(StepOutput(preds, targets, ids, step.images), batch, settings)

    def rank_result(self) -> RankResult:
        loaded = self._tracker.loaded_samples() if self._tracker else None
        return RankResult(
            self.counts,
            self._layout,
            self._sources,
            loaded,
            self.gallery.worst if self.gallery else {},
        )

    def finish(
        self,
        by_rank: Sequence[RankResult],
        rank: int,
        class_names: Mapping[int, str],
        confidences: Mapping[str, float],
    ) -> None:
        """Every rank calls this with every rank's result. `confidences` are by IoU type."""
        if not self.counts.images:
            self._adopt(next((result.layout for result in by_rank if result.layout), None))
        self.counts = LoaderCounts(
            *map(sum, zip(*(astuple(one.counts) for one in by_rank), strict=True))
        )
        if self.gallery:
            self.gallery.worst = {k: v for one in by_rank for k, v in one.worst_images.items()}
        everything = self._evaluator.with_records(self._all_records(by_rank, rank))
        if self.keys.settings.protocol.operating_point == "fixed":  # no data chooses that one
            confidences = {}
        self.reports = everything.reports(class_names, confidences)
        if self._own_predictions is not None:
            records = next(iter(everything.matches().values())).records
            self.predictions = predictions_by_id(records, self._unrepeated)
        self.has_given_confidence = bool(confidences)
        self._evaluator, self._tracker, self._sources = everything.emptied(), None, []

    @property
    def fitness_weights(self) -> Mapping[str, float]:
        return self._evaluator.fitness_weights

    @property
    def fitness(self) -> float:
        return mean_fitness(self.reports.values())

    @cached_property
    def scores(self) -> dict[str, float]:
        """By name, without the group. NaN for undefined."""
        prefix = self.keys.settings.type_prefix
        error = standard_error(mean_influence(self.reports.values()))
        return {"fitness": self.fitness, "fitness_error": error} | {
            prefix(iou_type) + name: value
            for iou_type, report in self.reports.items()
            for name, value in report.scores.items()
        }

    @cached_property
    def grouped_scores(self) -> dict[str, tuple[int, float]]:
        """Those of each class, error type and subset that are defined, by logged key.

        Each has a number too, for loggers that can't keep its name.
        """
        rows: list[tuple[str, str, int, float]] = []
        for kind, report in self.reports.items():
            by_class = zip(report.names, report.classes.tolist(), report.ap.mean(1), strict=True)
            rows += [(self.keys.by_class(kind, "ap"), *row) for row in by_class]
            gains = report.errors.gains.items() if report.errors else ()
            rows += [(self.keys.by_class(kind, "errors"), name, 0, gain) for name, gain in gains]
        for number, name in enumerate(self._first_report.subsets):
            fitness = mean_fitness([report.subsets[name] for report in self.reports.values()])
            rows.append((self.keys.by_subset, name, number, fitness))
        return {
            f"{group}/{name}": (number, float(value))
            for group, name, number, value in rows
            if not math.isnan(value)
        }

    @cached_property
    def logged_scores(self) -> dict[str, float]:
        """The scalars and the grouped scores, by logged key."""
        scalars = {f"{self.keys.group}/{name}": value for name, value in self.scores.items()}
        return scalars | {key: value for key, (_, value) in self.grouped_scores.items()}

    def worst_ids(self) -> list[SampleId]:
        """Of the worst images. Empty if they could not be recognised when they come again."""
        listed = self._first_report.worst_images if self._ids_are_known_at_once else []
        return [image.sample_id for image in listed]

    @property
    def _first_report(self) -> Report:
        return next(iter(self.reports.values()))

    def _adopt(self, layout: InputLayout | None) -> None:
        if layout and layout != self._layout:
            self._layout, self._evaluator = layout, self._new_evaluator(layout)
            self.keys = replace(self.keys, settings=self._evaluator.settings)

    def _identify(self, targets: Sequence[Any], batch: Any, batch_idx: int) -> list[Any] | None:
        """Note each image's source. Returns the dataset indices, if they can serve as ids."""
        traced = self._tracker.sources(batch_idx, batch, targets) if self._tracker else None
        if traced is None:
            self.counts.unknown += len(targets)
            return None
        sources, not_given = traced
        self._sources += sources
        self.counts.not_given += not_given
        is_plain = all(isinstance(one.sample, int) and not one.part for one in sources)
        return [one.sample for one in sources] if is_plain else None

    def _all_records(self, by_rank: Sequence[RankResult], rank: int) -> MatchRecords:
        records = self._evaluator.records()
        if self._own_predictions:
            records = replace(records, texts=records.texts | {PREDICTIONS: self._own_predictions})
        loaded = [result.loaded for result in by_rank if result.loaded]
        self._ids_are_known_at_once = len(by_rank) == 1 or not self.counts.unknown
        if len(loaded) == len(by_rank):
            self.identities = identify(loaded, [result.sources for result in by_rank])
            if not self.counts.unknown and not self.counts.given_ids:
                ids, self._unrepeated = self.identities.ids[rank], self.identities.unrepeated
                records = records.with_ids(ids)
                self._ids_are_known_at_once = ids == [one.sample for one in self._sources]
        if len(by_rank) > 1:
            records = gather_records(records, self._evaluator.settings)
            if self.identities and not self.counts.given_ids and _copies_differ(records):
                self.identities = self.identities._replace(is_certain=False)
        return records


def _copies_differ(records: MatchRecords) -> bool:
    """If images with one id have unlike numbers of targets, their order was misjudged."""
    known = records.images.has_id
    ids, order = records.images.ids[known].sort()
    return bool(((ids.diff() == 0) & (records.targets.counts[known][order].diff() != 0)).any())
