"""One sentence, with the fix, for each common cause of a misleading score.

An untrained model predicts nonsense too, so a hint needs evidence that chance does not give.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from lightning_detmap.report import Report, bad_detections_warning
from lightning_detmap.rules.protocols import YOLO_CONFIDENCE

_CAP_LIFTED = (
    "Some images have more targets of one class than the detection cap, so AP has no cap there, "
    "unlike pycocotools'. To keep it, pass `metric=MeanAP(uncap_dense=False)`."
)


def hints(report: Report, names: Mapping[int, str]) -> Iterator[tuple[str, str]]:
    """Topics and sentences."""
    located = _located(report)
    sentences: dict[str, Any] = {
        "bad detections": report.bad_detections and bad_detections_warning(report.bad_detections),
        "labels": _mismatched_labels(report, located),
        "names": _unnamed_labels(report, located, names),
        "cap": _cap_too_low(report),
        "uncapped": report.uncapped and _CAP_LIFTED,
        "filtered": _already_filtered(report),
    }
    return ((topic, sentence) for topic, sentence in sentences.items() if sentence)


def _mismatched_labels(report: Report, located: np.ndarray) -> str | None:
    predicted, actual = report.classes[report.detections > 0], report.classes[report.instances > 0]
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
    if matrix := report.confusion_at(YOLO_CONFIDENCE):  # wrong labels leave no operating point
        paired = np.maximum(matrix.actual, matrix.predicted) < matrix.size - 1
        if 3 * matrix.counts[paired].sum() >= matrix.counts.sum():
            labels = report.classes[matrix.actual[paired]], report.classes[matrix.predicted[paired]]
            cells = np.column_stack([*labels, matrix.counts[paired]])
    return cells


def _unnamed_labels(report: Report, located: np.ndarray, names: Mapping[int, str]) -> str | None:
    used = np.union1d(report.classes[report.instances > 0], located[:, 1])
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


def _already_filtered(report: Report) -> str | None:
    """A fixed number of detections per image is no filter, however confident they are."""
    lowest, distinct, is_fixed_number = report.confidence_spread
    is_cut = 0.2 <= lowest <= 0.85 and distinct >= 10 and not is_fixed_number
    if (
        not is_cut
        or not report.map > 0.05
        or np.nanmean(report.ar[:, report.operating_index]) > 0.98
    ):
        return None
    return (
        f"No detection scores below {lowest:.2f}, so they look cut at a confidence threshold, "
        "which lowers mAP: keep them all, as with `threshold=0` in Hugging Face's post-processing."
    )


def _some(labels: np.ndarray) -> str:
    return ", ".join(map(str, labels[:5])) + (", ..." if len(labels) > 5 else "")
