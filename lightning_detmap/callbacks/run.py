"""One pass over one loader: takes in the steps' outputs and ends with reports."""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from lightning_detmap.callbacks.gallery import Gallery
from lightning_detmap.callbacks.hints import BoxSample, sample_boxes
from lightning_detmap.callbacks.outputs import StepOutput
from lightning_detmap.callbacks.sampling import SampleOrder
from lightning_detmap.metric import MeanAP
from lightning_detmap.report import Report


@contextmanager
def optional_work(what: str) -> Iterator[None]:
    """No picture is worth a training run."""
    try:
        yield
    except Exception as error:
        warnings.warn(f"Could not {what}: {type(error).__name__}: {error}", stacklevel=3)


class Run:
    def __init__(self, group: str, metric: MeanAP, order: SampleOrder, drawn: bool) -> None:
        self.group = group  # of its logged keys: "val", "test", "val_1"...
        self.metric, self.order = metric, order
        self.gallery = Gallery(metric.settings) if drawn else None
        self.box_sample: BoxSample | None = None
        self.lacks_ids = False
        self.reports: dict[str, Report] = {}

    def add(self, step: StepOutput, batch_idx: int) -> None:
        if step.sample_ids is None:
            step = step._replace(sample_ids=self.order.ids(batch_idx, len(step.preds)))
            self.lacks_ids |= step.sample_ids is None
        self.metric.update(step.preds, step.targets, step.sample_ids)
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
