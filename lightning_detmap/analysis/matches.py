"""One view's figures, each worked out when it is first asked for. Use within `engine_mode`."""

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lightning_detmap.analysis import thresholds as confidence
from lightning_detmap.analysis.curves import (
    Curves,
    average_precision,
    recall_within_caps,
    trace_curves,
)
from lightning_detmap.analysis.ranking import rank_detections
from lightning_detmap.matching.threshold_bits import lanes_for
from lightning_detmap.ops.threads import in_parallel
from lightning_detmap.rules.scores import OPERATING_SCORES, defined_mean, score_sources
from lightning_detmap.rules.settings import Settings, View
from lightning_detmap.state.records import Records


class Evaluation:
    def __init__(self, records: Records, settings: Settings, view: View) -> None:
        self.records, self.view, self.rules = records, view, settings.protocol
        self.lanes = lanes_for(self.rules, records.device)
        self.ranking = rank_detections(records, settings, view)

    @cached_property
    def curves(self) -> Curves:
        """Over all sizes."""
        return trace_curves(self.ranking, self.lanes, 0)

    @cached_property
    def figures(self) -> dict[str, np.ndarray]:
        """(ranges or caps, thresholds, classes) each, NaN without targets."""

        def in_range(size_range: int) -> tuple[Tensor, Tensor]:
            curves = (
                trace_curves(self.ranking, self.lanes, size_range) if size_range else self.curves
            )
            return average_precision(curves, self.rules), curves.recall()

        work = self.ranking.order.shape[0]
        by_range = in_parallel(in_range, range(self.lanes.ranges), self.records.device, work)
        ap, recall = map(torch.stack, zip(*by_range, strict=True))
        figures = {"ap": ap, "recall": recall}
        if self.rules.caps:
            rank = self.ranking.rank
            figures["capped_recall"] = recall_within_caps(self.curves, rank, self.rules)
        return {name: figure.cpu().numpy() for name, figure in figures.items()}

    @cached_property
    def swept(self) -> tuple[confidence.Sweep, Tensor]:
        return confidence.sweep_detections(self.ranking, self.lanes, self.records.detections.scores)

    @cached_property
    def confidence(self) -> float:
        return confidence.operating_confidence(self.swept[0], self.rules)

    def rates(self, threshold: float) -> list[np.ndarray]:
        """Precision, recall and F1, (classes,) each. A threshold of NaN keeps nothing."""
        at = np.array([math.inf if math.isnan(threshold) else threshold])
        rates = confidence.protocol_rates(self.swept[0], self.rules, at)
        return [rate[:, 0].cpu().numpy() for rate in rates]

    def filtered_rates(self, threshold: float) -> list[np.ndarray]:
        """The same for `scores >= threshold`, which no protocol interpolates."""
        sweep = self.swept[0]
        return [
            rate[:, 0].cpu().numpy() for rate in sweep.rates(sweep.scores.new_tensor([threshold]))
        ]

    def scores(self, rates: list[np.ndarray] | None) -> dict[str, float]:
        scores = {
            name: defined_mean(self.figures[source.figure][source.row, source.thresholds])
            if source
            else math.nan
            for name, source in score_sources(self.rules).items()
        }
        if rates:
            scores.update(zip(OPERATING_SCORES, map(defined_mean, rates), strict=True))
        return scores
