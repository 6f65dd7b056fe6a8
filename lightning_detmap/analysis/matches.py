"""What an analysis is given: one IoU type's match records, and the steps that analyses share.

Each step runs when it is first asked for. Use them within `engine_mode`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lightning_detmap.analysis.average_precision import class_quantities
from lightning_detmap.analysis.curves import TracedMatches, trace_curves
from lightning_detmap.analysis.ranking import RankedDetections, rank_detections
from lightning_detmap.analysis.sweep import ConfidenceSweep, operating_confidence, sweep_detections
from lightning_detmap.rules.protocols import EvalProtocol
from lightning_detmap.rules.settings import MatchMode, Settings
from lightning_detmap.state.records import MatchRecords


@dataclass
class ModeMatches:
    """The matches of one mode: by class, or with all classes pooled."""

    records: MatchRecords
    settings: Settings
    mode: MatchMode

    @cached_property
    def ranking(self) -> RankedDetections:
        return rank_detections(self.records, self.settings, self.mode)

    @property
    def index(self) -> int:
        """Its column in the detections' ranges."""
        return self.settings.modes.index(self.mode)

    @cached_property
    def labels(self) -> np.ndarray:
        """(classes,) on the host."""
        return self.ranking.classes.cpu().numpy()

    def traced(self, ranges: range) -> TracedMatches:
        """Only the curves over all areas are kept, as several analyses need them."""
        return self._over_all_areas if ranges == range(1) else trace_curves(self.ranking, ranges)

    @cached_property
    def _over_all_areas(self) -> TracedMatches:
        return trace_curves(self.ranking, range(1))

    @cached_property
    def quantities(self) -> dict[str, np.ndarray]:
        return class_quantities(self.ranking, self.traced)

    @cached_property
    def sweep(self) -> ConfidenceSweep:
        return sweep_detections(self.ranking, self.records.detections.confidences)


@dataclass
class EpochMatches:
    records: MatchRecords  # each image once, in dataset order
    settings: Settings
    iou_type: str
    fitness_weights: Mapping[str, float]
    given_confidence: float | None = None  # in place of the protocol's own operating point

    @property
    def rules(self) -> EvalProtocol:
        return self.settings.rules[self.iou_type]

    @cached_property
    def by_class(self) -> ModeMatches:
        return ModeMatches(self.records, self.settings, MatchMode(self.iou_type))

    @cached_property
    def headline(self) -> ModeMatches:
        """Those that give the scalar scores."""
        mode = self.settings.headline(self.iou_type)
        return ModeMatches(self.records, self.settings, mode) if mode.pooled else self.by_class

    @cached_property
    def confidence(self) -> float:
        """The operating point's threshold."""
        if self.given_confidence is not None:
            return self.given_confidence
        return operating_confidence(self.headline.sweep, self.rules)
