"""One pass over one loader: takes in the steps' outputs and ends with reports."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lightning_detmap.callbacks.failures import optional_work
from lightning_detmap.callbacks.loaders.identity import Identities, identify
from lightning_detmap.callbacks.loaders.outputs import StepOutput
from lightning_detmap.callbacks.loaders.tracking import ImageSource, LoadedSamples, LoaderTracker
from lightning_detmap.callbacks.logging.gallery import Gallery
from lightning_detmap.callbacks.logging.hints import CoordinateSample, sample_coordinates
from lightning_detmap.callbacks.logging.keys import LoaderKeys
from lightning_detmap.evaluator import Evaluator
from lightning_detmap.report import Report
from lightning_detmap.state.exchange import gather_records
from lightning_detmap.state.records import MatchRecords


class RankShare(NamedTuple):
    """One rank's part of a loader."""

    batches: int
    skipped: int  # batches whose step returned None
    images: int
    unknown: int  # images that have neither a sample id nor a source
    sources: list[ImageSource]  # of the images without a sample id
    loaded: LoadedSamples | None


class LoaderEvaluation:
    def __init__(
        self, keys: LoaderKeys, evaluator: Evaluator, tracker: LoaderTracker | None, drawn: bool
    ) -> None:
        self.keys, self._evaluator, self._tracker = keys, evaluator, tracker
        self.gallery = Gallery(evaluator.settings) if drawn else None
        self.coordinates: CoordinateSample | None = None
        self._sources: list[ImageSource] = []
        # This rank's counts until `finish`, and then those of all ranks.
        self.batches = self.skipped = self.images = self.unknown = 0
        self.given_ids = 0  # images that came with a sample id
        self.identities: Identities | None = None
        self.reports: dict[str, Report] = {}
        self.has_given_confidence = False

    def add(self, step: StepOutput | None, batch_idx: int) -> None:
        self.batches += 1
        if step is None:
            self.skipped += 1
            return
        batch = self._evaluator.add(step.preds, step.targets, step.sample_ids)
        count = len(batch.ids)
        self.images += count
        if step.sample_ids is None:
            sources = self._tracker.sources(batch_idx, count) if self._tracker else None
            self._sources += sources or []
            self.unknown += 0 if sources else count
            if sources and all(isinstance(one.sample, int) and not one.part for one in sources):
                step = step._replace(sample_ids=[int(one.sample) for one in sources])
        self.coordinates = self.coordinates or sample_coordinates(step, self._evaluator.settings)
        if self.gallery:
            with optional_work("keep images to draw"):
                self.gallery.offer(step)

    def rank_share(self) -> RankShare:
        loaded = self._tracker.loaded_samples() if self._tracker else None
        counts = self.batches, self.skipped, self.images, self.unknown
        return RankShare(*counts, self._sources, loaded)

    def finish(
        self,
        shares: Sequence[RankShare],
        rank: int,
        class_names: Mapping[int, str],
        confidences: Mapping[str, float],
    ) -> None:
        """Every rank calls this with every rank's share. `confidences` are by IoU type."""
        totals = map(sum, zip(*(share[:4] for share in shares), strict=True))
        self.batches, self.skipped, self.images, self.unknown = totals
        self.given_ids = self.images - self.unknown - sum(len(one.sources) for one in shares)
        records = self._evaluator.records()
        loaded = [share.loaded for share in shares if share.loaded]
        if len(loaded) == len(shares):
            self.identities = identify(loaded, [share.sources for share in shares])
            if not self.unknown and not self.given_ids:
                records = records.with_ids(self.identities.ids[rank])
        if len(shares) > 1:
            records = gather_records(records, self._evaluator.settings)
            if self.identities and not self.given_ids and _copies_differ(records):
                self.identities = self.identities._replace(is_certain=False)
        if self.keys.settings.protocol.operating_point == "fixed":  # no data chooses that one
            confidences = {}
        self.reports = self._evaluator.holding(records).reports(class_names, confidences)
        self.has_given_confidence = bool(confidences)
        self._evaluator = self._evaluator.holding(None)
        self._tracker, self._sources = None, []

    @property
    def fitness(self) -> float:
        return sum(report.fitness for report in self.reports.values()) / len(self.reports)

    def scores(self) -> dict[str, float]:
        """By name, without the group. NaN for undefined."""
        prefix = self._evaluator.settings.type_prefix
        return {"fitness": self.fitness} | {
            prefix(iou_type) + name: value
            for iou_type, report in self.reports.items()
            for name, value in report.scores.items()
        }

    def class_scores(self) -> dict[str, tuple[int, float]]:
        """The label and AP of each class that has targets, by logged key."""
        return {
            f"{self.keys.by_class(iou_type, 'ap')}/{name}": (label, ap)
            for iou_type, report in self.reports.items()
            for name, label, ap in zip(
                report.names, report.classes.tolist(), report.ap.mean(1).tolist(), strict=True
            )
            if not math.isnan(ap)
        }


def _copies_differ(records: MatchRecords) -> bool:
    """If images with one id have unlike numbers of targets, their order was misjudged."""
    known = records.images.has_id
    ids, order = records.images.ids[known].sort()
    return bool(((ids.diff() == 0) & (records.targets.counts[known][order].diff() != 0)).any())
