"""How many images, targets and detections each class has, and what the detection cap does."""

import hashlib
import json
import math
from typing import NamedTuple

import numpy as np
import torch

from lightning_detmap.analysis.matches import EpochMatches, ModeMatches
from lightning_detmap.matching.threshold_bits import in_all_areas
from lightning_detmap.ops.devices import to_numpy
from lightning_detmap.ops.indexing import nonzero, take
from lightning_detmap.rules.protocols import NO_CAP


class ClassCounts(NamedTuple):
    """(classes,) each."""

    classes: np.ndarray  # labels
    instances: np.ndarray  # counted targets
    detections: np.ndarray
    images: np.ndarray  # that hold a counted target of the class
    beyond_cap: np.ndarray  # targets that no detection within the cap is left for
    uncapped: np.ndarray  # images in which `uncap_dense` lifted the cap


def class_counts(matches: EpochMatches, of: ModeMatches | None = None) -> ClassCounts:
    """By class, unless they are to be `of` another mode."""
    ranking, rules = (of or matches.by_class).ranking, matches.rules
    classes = ranking.classes.shape[0]
    groups = matches.records.targets.image * classes + ranking.target_class
    groups, sizes = take(groups, nonzero(in_all_areas(ranking.target_ranges))).unique(
        return_counts=True
    )
    excess = (sizes - (rules.class_cap or NO_CAP)).clamp_(min=0)
    lifted = excess.sign() * rules.uncap_dense
    per_group = torch.stack([torch.ones_like(sizes), excess * (1 - lifted), lifted])
    per_class = per_group.new_zeros((3, classes)).index_add_(1, groups % max(classes, 1), per_group)
    others = torch.stack([ranking.classes, ranking.targets[0], ranking.starts.diff()])
    return ClassCounts(*to_numpy(torch.cat([others, per_class])))


def uncapped_groups(matches: EpochMatches) -> int:
    if not matches.rules.uncap_dense:
        return 0
    return int(class_counts(matches, of=matches.headline).uncapped.sum())


def bad_detections(matches: EpochMatches) -> int:
    return int(matches.records.images.bad_detections.sum())


class ConfidenceSpread(NamedTuple):
    lowest: float  # NaN without detections
    distinct: int  # among the first thousand
    is_fixed_number: bool  # whether every image has as many detections


def confidence_spread(matches: EpochMatches) -> ConfidenceSpread:
    counts, confidences = matches.records.detections.counts, matches.records.detections.confidences
    if not confidences.numel():
        return ConfidenceSpread(math.nan, 0, True)
    distinct = confidences[:1000].unique().shape[0]
    return ConfidenceSpread(float(confidences.min()), distinct, not counts.diff().any())


def images_checksum(matches: EpochMatches) -> str:
    """Of the sample ids, and of each image's target labels in any order."""
    targets = matches.records.targets
    labels, image = to_numpy(targets.labels.long()), to_numpy(targets.image)
    digest = hashlib.sha256(json.dumps(matches.records.sample_ids()).encode())
    digest.update(np.stack([image, labels[np.lexsort((labels, image))]]).astype("<i8").tobytes())
    return digest.hexdigest()
