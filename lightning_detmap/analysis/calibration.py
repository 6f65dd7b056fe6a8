"""Whether a confidence of 0.8 is right eight times in ten."""

import math

import numpy as np
import torch

from lightning_detmap.analysis.matches import EpochMatches
from lightning_detmap.ops.devices import to_numpy
from lightning_detmap.ops.fixed_point import from_fixed, to_fixed
from lightning_detmap.ops.indexing import sum_by
from lightning_detmap.results import Calibration, ReliabilityBin

_BINS = 10


def calibration(matches: EpochMatches) -> Calibration:
    """Over the counted detections of all classes."""
    sweep = matches.by_class.sweep
    confidences = sweep.confidences.double()
    if not confidences.numel() or not ((confidences >= 0) & (confidences <= 1)).all():
        return Calibration(math.nan, math.nan, [])
    index = (confidences * _BINS).long().clamp_(max=_BINS - 1)
    bits = confidences.shape[0].bit_length()
    total = from_fixed(sum_by(index, _BINS, to_fixed(confidences, bits)), bits)
    counts = sum_by(index, _BINS)
    means = torch.stack([total, sum_by(index, _BINS, sweep.is_true.long())]) / counts
    sizes, (confidence, precision) = to_numpy(counts), to_numpy(means)
    gaps = np.nan_to_num(np.abs(precision - confidence))
    rows = zip(sizes.tolist(), confidence.tolist(), precision.tolist(), strict=True)
    bins = [ReliabilityBin(i / _BINS, (i + 1) / _BINS, *row) for i, row in enumerate(rows)]
    return Calibration(float((gaps * sizes).sum() / sizes.sum()), float(gaps.max()), bins)
