"""One pass over one loader: takes in the steps' outputs and ends with reports."""

import math
from collections.abc import Mapping

from lightning_detmap.callbacks.failures import optional_work
from lightning_detmap.callbacks.loaders.identity import SampleOrder
from lightning_detmap.callbacks.loaders.outputs import StepOutput
from lightning_detmap.callbacks.logging.gallery import Gallery
from lightning_detmap.callbacks.logging.hints import BoxSample, sample_boxes
from lightning_detmap.metric import MeanAP
from lightning_detmap.report import Report


class Run:
    def __init__(self, group: str, metric: MeanAP, order: SampleOrder, drawn: bool) -> None:
        self.group = group  # of its logged keys: "val", "test", "val_1"...
        self.metric, self.order = metric, order
        self.gallery = Gallery(metric.settings) if drawn else None
        self.box_sample: BoxSample | None = None
        self.lacks_ids, self.images_seen = False, 0
        self.reports: dict[str, Report] = {}

    def add(self, step: StepOutput, batch_idx: int) -> None:
        if step.sample_ids is None:
            step = step._replace(sample_ids=self.order.ids(batch_idx, len(step.preds)))
            self.lacks_ids |= step.sample_ids is None
        self.metric.update(step.preds, step.targets, step.sample_ids)
        self.images_seen += len(step.preds)
        self.box_sample = self.box_sample or sample_boxes(step, self.metric.settings)
        if self.gallery:
            with optional_work("keep images to draw"):
                self.gallery.offer(step)

    def finish(self, class_names: Mapping[int, str]) -> None:
        self.reports = self.metric.reports(class_names)
        self.metric.reset()

    @property
    def fitness(self) -> float:
        return sum(report.fitness for report in self.reports.values()) / len(self.reports)

    def scores(self) -> dict[str, float]:
        """By name, without the group. NaN for undefined."""
        prefix = self.metric.settings.prefix
        return {"fitness": self.fitness} | {
            prefix(iou_type) + name: value
            for iou_type, report in self.reports.items()
            for name, value in report.scores.items()
        }

    def logs(self, key: str | None) -> bool:
        """Whether the key is one of this run's, be it defined now or not."""
        group, _, name = (key or "").partition("/")
        by_class = [f"{self.group}_{self.metric.settings.prefix(kind)}ap" for kind in self.reports]
        return group in by_class or (group == self.group and name in self.scores())

    def class_scores(self) -> dict[str, tuple[int, float]]:
        """The label and AP of each class that has targets, by logged key."""
        prefix = self.metric.settings.prefix
        return {
            f"{self.group}_{prefix(iou_type)}ap/{name}": (label, ap)
            for iou_type, report in self.reports.items()
            for name, label, ap in zip(
                report.names, report.classes.tolist(), report.ap.mean(1).tolist(), strict=True
            )
            if not math.isnan(ap)
        }
