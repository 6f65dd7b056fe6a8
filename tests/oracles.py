"""pycocotools, and a slow, plain reading of the rules in docs/protocols.md."""

import contextlib
import io
from collections import Counter

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

THRESHOLDS = np.linspace(0.5, 0.95, 10)


def pycocotools(preds, targets, box_format="xyxy", iou_type="bbox", **params):
    """Its `precision` and `recall` arrays, with NaN for -1."""
    labels = sorted({label for image in preds + targets for label in image["labels"].tolist()})

    def dataset(images):
        rows = []
        for index, image in enumerate(images):
            for i, (x, y, w, h) in enumerate(image["boxes"].tolist()):
                if box_format == "xyxy":
                    w, h = w - x, h - y
                own = {key: image[key][i].tolist() for key in image.keys() - {"boxes", "masks"}}
                points = np.reshape(own.get("keypoints", []), (-1, 3))
                rows.append(
                    {
                        "id": len(rows) + 1,
                        "image_id": index,
                        "category_id": own["labels"],
                        "bbox": [x, y, w, h],
                        "area": own.get("area") or w * h,
                        "iscrowd": own.get("iscrowd", 0),
                        "score": own.get("scores"),
                        "keypoints": points.flatten().tolist(),
                        "num_keypoints": int((points[:, 2] > 0).sum()),
                    }
                )
        coco = COCO()
        coco.dataset = {
            "images": [{"id": index} for index in range(len(images))],
            "categories": [{"id": label} for label in labels],
            "annotations": rows,
        }
        coco.createIndex()
        return coco

    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(dataset(targets), dataset(preds), iou_type)
        vars(evaluation.params).update(params)
        evaluation.evaluate()
        evaluation.accumulate()
    arrays = evaluation.eval["precision"], evaluation.eval["recall"]
    return [np.where(array == -1, np.nan, array) for array in arrays]


def iou(a, b, protocol):
    kind = np.float64 if protocol.startswith(("voc", "coco")) else np.float32
    a, b, extra = np.array(a, kind), np.array(b, kind), kind(protocol.startswith("voc"))
    shared = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]) + extra, 0).prod()
    union = (a[2:] - a[:2] + extra).prod() + (b[2:] - b[:2] + extra).prod() - shared
    union += kind(1e-7 if protocol in ("yolov5", "ultralytics") else 0)
    return shared / union if union else kind(0)


def outcomes(preds, targets, label, protocol):
    """Per threshold, (score, hit) of each counted detection, ranked; and the counted targets."""
    rows, count = [[] for _ in THRESHOLDS], 0
    for found, truth in zip(preds, targets, strict=True):
        boxes = truth["boxes"][truth["labels"] == label].tolist()
        hard = truth["difficult"][truth["labels"] == label] & protocol.startswith("voc")
        count += int((~hard).sum())
        mine = found["labels"] == label
        ranked = zip(found["scores"][mine].tolist(), found["boxes"][mine].tolist(), strict=True)
        ranked = [
            (score, [iou(box, other, protocol) for other in boxes])
            for score, box in sorted(ranked, key=lambda pair: -pair[0])
        ]
        for row, threshold in zip(rows, THRESHOLDS.tolist(), strict=True):
            taken = set()
            for score, overlaps in ranked:
                free = [j for j in range(len(boxes)) if protocol != "ultralytics" or j not in taken]
                best = max(
                    free[::-1] if protocol == "yolov5" else free,
                    key=overlaps.__getitem__,
                    default=None,
                )
                overlap = 0 if best is None else overlaps[best]
                once, threshold = protocol == "yolov5-4.0", type(overlap or 0.0)(threshold)
                claims = overlap > 0.5 if once else overlap >= threshold
                if claims and hard[best]:
                    continue
                row.append(
                    (score, claims and best not in taken and (not once or overlap > threshold))
                )
                if claims:
                    taken.add(best)
    return [sorted(row, key=lambda pair: -pair[0]) for row in rows], count


def curve(row, count):
    hits = np.cumsum([hit for _, hit in row])
    return hits / np.arange(1, len(row) + 1), hits / count


def average_precision(row, count, protocol):
    if not row:
        return 0
    p, r = curve(row, count)
    envelope = np.maximum.accumulate(p[::-1])[::-1]
    if protocol == "voc12":
        return (np.diff(r, prepend=0) * envelope).sum()
    if protocol == "voc07":
        return np.mean([envelope[r >= k * 0.1].max(initial=0) for k in range(11)])
    width = {"yolov5-4.0": 0.01, "yolov5": 1 - r[-1], "ultralytics": 0}[protocol]

    def y(x):
        if x < r[-1]:
            return envelope[r > x][0]
        return p[-1] * max(0, 1 - (x - r[-1]) / width) if width else 0

    return sum(y(k * 0.01) + y((k + 1) * 0.01) for k in range(100)) * 0.01 / 2


def operating_point(classes, protocol):
    """Mean precision, recall and F1, from each class's (ranked outcomes at 0.5, targets)."""

    def filtered(row, count, at):
        kept = [hit for score, hit in row if score >= at]
        return sum(kept) / len(kept) if kept else np.nan, sum(kept) / count

    def interpolated(row, count, at):
        if not row:
            return 0, 0
        tops = (None, None) if protocol == "yolov5-4.0" else (1, 0)
        falling = [-score for score, _ in row]
        both = zip(curve(row, count), tops, strict=True)
        return [np.interp(-at, falling, values, left=top) for values, top in both]

    def means(rates, at):
        pairs = [rates(row, count, at) for row, count in classes]
        return np.nanmean([(p, r, 2 * p * r / (p + r) if r else 0) for p, r in pairs], axis=0)

    if protocol == "yolov5-4.0":
        return means(interpolated, 0.1)
    if protocol.startswith("voc"):
        scores = sorted({score for row, _ in classes for score, _ in row}, reverse=True)
        return max((means(filtered, at) for at in scores), key=lambda mean: mean[2].round(13))
    table = np.array([means(interpolated, at) for at in np.linspace(0, 1, 1000)])
    padded = np.pad(table[:, 2], 50, mode="edge")
    return table[np.argmax([padded[i : i + 101].mean().round(13) for i in range(1000)])]


def confusion(preds, targets, is_kept):
    """Counts by (actual, predicted) label, None for the background."""
    cells = Counter()
    for found, truth in zip(preds, targets, strict=True):
        free = dict(enumerate(truth["boxes"].tolist()))
        for i in found["scores"].argsort(descending=True, stable=True):
            if is_kept(found["scores"][i]):
                overlaps = {
                    j: iou(found["boxes"][i].tolist(), box, "coco") for j, box in free.items()
                }
                best = max(overlaps, key=overlaps.get, default=None)
                actual = None
                if best is not None and overlaps[best] > 0.45:
                    actual = truth["labels"][best].item()
                    del free[best]
                cells[actual, found["labels"][i].item()] += 1
        cells.update((truth["labels"][j].item(), None) for j in free)
    return cells
