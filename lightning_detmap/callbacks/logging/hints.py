"""One sentence, with the fix, for each common cause of a misleading score.

An untrained model predicts nonsense too, so a hint needs evidence that chance does not give.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_detmap.callbacks.loaders.outputs import StepOutput
from lightning_detmap.inputs.fields import SIDES, as_tensor
from lightning_detmap.inputs.reader import read_batch
from lightning_detmap.report import Report, bad_detections_warning
from lightning_detmap.rules.settings import Settings

_CAP_LIFTED = (
    "Some images have more targets of one class than the detection cap, so AP has no cap there, "
    "unlike pycocotools'. To keep it, pass `metric=MeanAP(max_detection_thresholds=[1, 10, 100])`."
)
_ROUNDING = {
    "bf16-true": (torch.bfloat16, "1003 becomes 1004"),
    "16-true": (torch.float16, "1025.5 becomes 1026"),
}


class CoordinateSample(NamedTuple):
    """What the coordinates of one batch looked like."""

    pred_edges: np.ndarray  # (n, 2) right and bottom
    target_edges: np.ndarray
    target_dtypes: set[torch.dtype]


def sample_coordinates(step: StepOutput, settings: Settings) -> CoordinateSample | None:
    """None until a batch has coordinates on both sides."""
    geometry = next((one for one in settings.geometries.values() if one.has_coordinates), None)
    if geometry is None:
        return None
    batch = read_batch(
        step.preds, step.targets, None, replace(settings, iou_types=(geometry.iou_type,))
    )
    edges = []
    for side, objects in zip(SIDES, (batch.detections, batch.targets), strict=True):
        outlines = compress(geometry.outlines({}, objects, side), (objects.labels >= 0).tolist())
        edges.append(np.array([np.concatenate(one.paths).max(0) for one in outlines if one.paths]))
    if not all(map(len, edges)):
        return None
    fullest = step.targets[int(np.argmax(batch.targets.counts))]
    keys = [field.key for field in geometry.fields() if field.key in fullest]
    return CoordinateSample(edges[0], edges[1], {as_tensor(fullest[key]).dtype for key in keys})


def hints(
    report: Report, names: Mapping[int, str], boxes: CoordinateSample | None, precision: str
) -> Iterator[tuple[str, str]]:
    """Topics and sentences."""
    sentences: dict[str, Any] = {
        "bad detections": report.bad_detections and bad_detections_warning(report.bad_detections),
        "labels": _mismatched_labels(report),
        "names": _unnamed_labels(report, names),
        "cap": _cap_too_low(report),
        "uncapped": report.uncapped and _CAP_LIFTED,
        "scale": boxes and _mismatched_scale(report, boxes),
        "rounding": boxes and _rounded_targets(boxes, precision),
    }
    return ((topic, sentence) for topic, sentence in sentences.items() if sentence)


def _mismatched_labels(report: Report) -> str | None:
    predicted, actual = report.classes[report.detections > 0], report.classes[report.instances > 0]
    located = _located(report)
    mirrored = len(predicted) == len(actual) >= 3
    apart = not np.intersect1d(predicted, actual).size
    for shift, fix in [(1, "subtract 1 from"), (-1, "add 1 to")]:
        shifted = located[located[:, 1] - located[:, 0] == shift]
        # A young model may call everything by one name, so one shifted class proves nothing.
        mostly = shifted[:, 2].sum() > 0.8 * located[:, 2].sum() and (len(shifted) > 1 or apart)
        if mostly or (not len(located) and mirrored and np.array_equal(predicted, actual + shift)):
            return (
                f"The predicted labels look shifted by {shift:+d} from the targets' labels: "
                f"{fix} the predicted labels."
            )
    if apart and (len(located) or mirrored):
        return (
            f"The predicted labels ({_some(predicted)}) and the targets' labels ({_some(actual)}) "
            "don't overlap: map both to the same ids."
        )
    return None


def _located(report: Report) -> np.ndarray:
    """(cells, 3) actual label, predicted label and count; none unless the model finds objects."""
    cells = np.zeros((0, 3), dtype=np.int64)
    if matrix := report.confusion_matrix:
        paired = np.maximum(matrix.actual, matrix.predicted) < matrix.size - 1
        if 3 * matrix.counts[paired].sum() >= matrix.counts.sum():
            labels = report.classes[matrix.actual[paired]], report.classes[matrix.predicted[paired]]
            cells = np.column_stack([*labels, matrix.counts[paired]])
    return cells


def _unnamed_labels(report: Report, names: Mapping[int, str]) -> str | None:
    used = np.union1d(report.classes[report.instances > 0], _located(report)[:, 1])
    unnamed = np.array([label for label in used.tolist() if label not in names])
    if not names or not unnamed.size:
        return None
    return (
        f"`class_names` has no name for label {_some(unnamed)}: a list starts at label 0, so give "
        "a dict such as {1: 'cat', 2: 'dog'} that covers every label."
    )


def _cap_too_low(report: Report) -> str | None:
    if not (report.beyond_cap > 0.01 * report.instances).any():
        return None
    return (
        f"The detection cap puts {report.beyond_cap.sum()} targets out of reach even for a perfect "
        "model: raise it, as in `metric=MeanAP(max_detection_thresholds=[1, 10, 1000])`."
    )


def _mismatched_scale(report: Report, boxes: CoordinateSample) -> str | None:
    sides = {"predicted": boxes.pred_edges, "target": boxes.target_edges}
    normalised = [name for name, e in sides.items() if e.max() <= 1.5 and np.median(e) > 0.05]
    in_pixels = [name for name, edges in sides.items() if np.median(edges) > 4]
    if not normalised or not in_pixels or report.map > 0.01:
        return None
    return (
        f"The {normalised[0]} boxes look normalised (0 to 1) but the {in_pixels[0]} boxes are in "
        f"pixels: multiply the {normalised[0]} boxes by the image's width and height."
    )


def _rounded_targets(boxes: CoordinateSample, precision: str) -> str | None:
    dtype, example = _ROUNDING.get(precision, (None, ""))
    if dtype not in boxes.target_dtypes:
        return None
    return (
        f"precision={precision!r} has rounded the target boxes ({example}): use "
        f"{precision.replace('true', 'mixed')!r}, or have the loader give them as integer tensors "
        "or NumPy arrays."
    )


def _some(labels: np.ndarray) -> str:
    return ", ".join(map(str, labels[:5])) + (", ..." if len(labels) > 5 else "")
