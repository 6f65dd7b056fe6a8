"""The results in torchmetrics' form: a dict of float32 tensors, with -1 for undefined."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_detmap.analysis.extended import extended_summary
from lightning_detmap.analysis.matches import EpochMatches
from lightning_detmap.analysis.scores import scalar_scores
from lightning_detmap.ops.threads import engine_mode
from lightning_detmap.rules.protocols import COCO
from lightning_detmap.rules.scores import score_table


def result_dict(
    by_type: Mapping[str, EpochMatches], class_metrics: bool, device: torch.device
) -> dict[str, Any]:
    values: dict[str, Any] = {}
    extended: dict[str, Any] = {}
    for iou_type, matches in by_type.items():
        prefix = matches.settings.type_prefix(iou_type)
        with engine_mode(matches.records.device):
            values |= {prefix + name: one for name, one in _values(matches, class_metrics).items()}
            if matches.settings.extended_summary:
                extended |= {
                    prefix + k: one for k, one in extended_summary(matches, device).items()
                }
            labels = matches.by_class.labels.tolist()
    fitnesses = [values[matches.settings.type_prefix(kind) + "fitness"] for kind in by_type]
    values["fitness"] = sum(fitnesses) / len(fitnesses)
    fits = not labels or -(2**31) <= labels[0] <= labels[-1] < 2**31
    classes = torch.tensor(labels, dtype=torch.int32 if fits else torch.int64, device=device)
    return _as_tensors(values, device) | extended | {"classes": classes}


def _values(matches: EpochMatches, class_metrics: bool) -> dict[str, Any]:
    scores, rules = scalar_scores(matches, with_operating_point=False), matches.rules
    ap: Any = math.nan
    recall: Any = math.nan
    if class_metrics:
        quantities = matches.by_class.quantities
        ap = quantities["ap"][0].mean(0)
        recall = quantities["capped_recall"][-1].mean(0) if rules.caps else np.full_like(ap, np.nan)
    return {name: scores[name] for name in score_table(rules)} | {
        "map_per_class": ap,
        f"mar_{rules.cap or COCO.cap}_per_class": recall,
        "fitness": scores["fitness"],
    }


def _as_tensors(values: Mapping[str, Any], device: torch.device) -> dict[str, Tensor]:
    """They travel to the device together."""
    joined = np.concatenate([*values.values()], axis=None).astype(np.float32)
    joined[np.isnan(joined)] = -1
    sizes = [np.size(value) for value in values.values()]
    parts = zip(values.items(), torch.from_numpy(joined).to(device).split(sizes), strict=True)
    return {name: part if np.ndim(value) else part[0] for (name, value), part in parts}
