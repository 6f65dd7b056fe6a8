"""Sizes far above real use, past which the input is more likely a mistake than a job."""

from typing import Literal

Limited = Literal["classes", "subsets", "iou_thresholds", "rec_thresholds"]

LIMITS: dict[Limited, tuple[int, str]] = {
    "classes": (50_000, "The labels may be instance ids: give each object its class."),
    "subsets": (1_000, "The names may be file names, which belong in `sample_ids`."),
    "iou_thresholds": (128, "COCO has 10: check the step between them."),
    "rec_thresholds": (10_001, "COCO has 101: for every point, use protocol='voc12'."),
}


def check_limit(what: Limited, count: int) -> None:
    limit, advice = LIMITS[what]
    if count > limit:
        raise ValueError(f"Got {count:,} {what}, but the limit is {limit:,}. {advice}")
