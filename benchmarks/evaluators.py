"""Each evaluator's fastest public route from per-image tensors to COCO's twelve figures."""

import os
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import hotcoco
import numpy as np
import torch
import ultrafast_pycocotools as ultrafast
import vernier
import vernier.adapters
from torchmetrics import Metric
from torchmetrics.detection import MeanAveragePrecision

from benchmarks.workloads import HEIGHT, WIDTH, Images, Workload
from lightning_detmap import MeanAP

_LISTS = ("neg_category_ids", "not_exhaustive_category_ids")


def ours(work: Workload) -> list[float]:
    return _through_metric(MeanAP(**_metric_options(work)), work)


def torchmetrics(work: Workload) -> list[float]:
    metric = MeanAveragePrecision(
        iou_thresholds=np.linspace(0.5, 0.95, 10).tolist(),
        rec_thresholds=np.linspace(0, 1, 101).tolist(),
        backend="faster_coco_eval",
        **_metric_options(work),
    )
    return _through_metric(metric, work)


def with_hotcoco(work: Workload) -> list[float]:
    return _summarize(hotcoco_evaluation(work), work)


def hotcoco_evaluation(work: Workload) -> Any:
    found, truth = _columns(work.preds, hotcoco.mask), _columns(work.targets, hotcoco.mask)
    masks = work.iou_type == "segm"
    dataset = hotcoco.COCO.from_arrays(
        *_catalogue(work, found, truth),
        truth["images"],
        truth["labels"],
        truth["boxes"] if not masks else np.zeros((len(truth["labels"]), 4)),
        area=hotcoco.mask.area(truth["rles"]) if masks else None,
        segmentation=truth.get("rles"),
    )
    results = dataset.load_res(_annotations(found) if masks else _rows(found))
    return hotcoco.COCOeval(dataset, results, work.iou_type, lvis_style=_is_lvis(work))


def with_ultrafast(work: Workload) -> list[float]:
    found, truth = _columns(work.preds, ultrafast.mask), _columns(work.targets, ultrafast.mask)
    images, categories = _catalogue(work, found, truth)
    catalogue = {"images": images, "categories": categories, "annotations": []}
    empty = ultrafast.COCO(catalogue, verbose=False)
    # Loading the targets as results avoids a Python dict per box.
    convert = _annotations if work.iou_type == "segm" else _rows
    dataset, results = empty.loadRes(convert(truth)), empty.loadRes(convert(found))
    return _summarize(
        ultrafast.COCOeval(dataset, results, work.iou_type, lvis_style=_is_lvis(work)), work
    )


def with_vernier(work: Workload) -> list[float]:
    # vernier has no encoder of its own that is as fast as hotcoco's.
    found, truth = _columns(work.preds, hotcoco.mask), _columns(work.targets, hotcoco.mask)
    inputs = vernier.adapters.coco_inputs_from_columns(found, truth)
    options = {
        "parity_mode": "corrected",
        "max_dets_per_image": work.cap,
        "use_cats": True,
        "num_threads": os.cpu_count(),
    }
    if work.iou_type == "segm":
        grid = vernier.instance.evaluate_segm_grid(*inputs, dt_area="mask", **options)
    else:
        grid = vernier.instance.evaluate_bbox_grid(*inputs, dt_area="bbox", **options)
    caps = [1, 10, work.cap]
    return list(grid.accumulate(caps).summarize(caps).stats)


def with_annotations(library: Any, work: Workload) -> list[float]:
    """Keypoints and rotated boxes have no route through arrays here, so each is a dict."""
    found, truth = _columns(work.preds, None), _columns(work.targets, None)
    images, categories = _catalogue(work, found, truth)
    annotations = [row | {"id": i} for i, row in enumerate(_annotations(truth), start=1)]
    dataset = library.COCO({"images": images, "categories": categories, "annotations": annotations})
    iou_type = "obb" if "obb" in truth else work.iou_type
    return _summarize(
        library.COCOeval(dataset, dataset.loadRes(_annotations(found)), iou_type), work
    )


def keypoints_with_vernier(work: Workload) -> list[float]:
    found, truth = _columns(work.preds, None), _columns(work.targets, None)
    count, points = len(truth["labels"]), truth["keypoints"].astype(np.float64)
    sides = np.full(len(work.preds), WIDTH)
    dataset = vernier.instance.CocoDataset.from_arrays(
        {"id": np.arange(len(sides)), "width": sides, "height": sides},
        {
            "id": np.arange(1, count + 1),
            "image_id": truth["images"],
            "category_id": truth["labels"],
            "bbox": truth["boxes"],
            "area": truth["area"].astype(np.float64),
            "iscrowd": np.zeros(count, np.uint8),
            "keypoints": points,
            "num_keypoints": (points[..., 2] > 0).sum(1),
        },
        _catalogue(work, found, truth)[1],
    )
    found |= {key: found[key].astype(np.float64) for key in ("scores", "keypoints")}
    keys, ends = ("boxes", "scores", "labels", "keypoints"), found["counts"].cumsum().tolist()
    results = [
        {"image_id": i, **{key: found[key][start:end] for key in keys}}
        for i, (start, end) in enumerate(pairwise([0, *ends]))
    ]
    options = {"parity_mode": "corrected", "use_cats": True, "num_threads": os.cpu_count()}
    evaluate = vernier.instance.evaluate_keypoints_summary
    return list(evaluate(dataset, results, max_dets=[work.cap], sigmas={}, **options).stats)


def peers_for(work: Workload) -> dict[str, Callable[[Workload], list[float]]]:
    """Those that can score it."""
    if "box_format" in work.options:
        return {"hotcoco": partial(with_annotations, hotcoco)}
    if work.iou_type == "keypoints":
        libraries = {"hotcoco": hotcoco, "ultrafast": ultrafast}
        by_name = {name: partial(with_annotations, one) for name, one in libraries.items()}
        return {**by_name, "vernier": keypoints_with_vernier}
    return {name: run for name, run in PEERS.items() if name != "vernier" or not _is_lvis(work)}


PEERS: dict[str, Callable[[Workload], list[float]]] = {
    "hotcoco": with_hotcoco,
    "ultrafast": with_ultrafast,
    "vernier": with_vernier,
}


def _is_lvis(work: Workload) -> bool:
    return work.options.get("protocol") == "lvis"


def _caps(work: Workload) -> list[int]:
    return [work.cap] if _is_lvis(work) or work.iou_type == "keypoints" else [1, 10, work.cap]


def _metric_options(work: Workload) -> dict[str, Any]:
    return {"iou_type": work.iou_type, "max_detection_thresholds": _caps(work), **work.options}


def _through_metric(metric: Metric, work: Workload) -> list[float]:
    metric.warn_on_many_detections = False
    for preds, targets in work.batches():
        metric.update(preds, targets)
    result = metric.compute()
    sizes = ["small", "medium", "large"]
    names = [f"map{x}" for x in ["", "_50", "_75"]]
    names += [f"map_{x}" for x in [*sizes, "rare", "common", "frequent"]]
    names += [f"mar_{x}" for x in [*_caps(work), "20_iou50", "20_iou75", *sizes]]
    return [result[name].item() for name in names if name in result]


def _columns(images: Images, encoder: Any) -> dict[str, Any]:
    keys = images[0].keys() - {"masks", *_LISTS}
    columns = {key: torch.cat([image[key] for image in images]).cpu().numpy() for key in keys}
    columns["counts"] = np.array([image["labels"].numel() for image in images])
    columns["images"] = np.repeat(np.arange(len(images)), columns["counts"])
    if "boxes" in columns and columns["boxes"].shape[1] == 5:
        boxes = columns["obb"] = columns.pop("boxes").astype(np.float64)
        boxes[:, 4] *= -np.pi / 180
        columns["area"] = boxes[:, 2] * boxes[:, 3]
    elif "boxes" in columns:
        boxes = columns["boxes"] = columns["boxes"].astype(np.float64)
        boxes[:, 2] -= boxes[:, 0]
        boxes[:, 3] -= boxes[:, 1]
    else:
        # Transposed masks have the same overlaps and are in the encoder's memory order already,
        # which makes encoding ten times as fast.
        stacks = (image["masks"].cpu().numpy().view(np.uint8).T for image in images)
        columns["rles"] = [rle for stack in stacks for rle in encoder.encode(stack)]
    return columns


def _catalogue(work: Workload, *sides: dict[str, Any]) -> tuple[list[dict], list[dict]]:
    classes = max(side["labels"].max() for side in sides) + 1
    images = [{"id": i, "height": WIDTH, "width": HEIGHT} for i in range(len(work.preds))]
    categories = [{"id": i, "name": str(i)} for i in range(classes)]
    if _is_lvis(work):
        for image, target in zip(images, work.targets, strict=True):
            image |= {key: target[key].tolist() for key in _LISTS}
        categories = [
            {"id": i, "name": str(i), "frequency": one}
            for i, one in work.options["class_frequency"].items()
        ]
    return images, categories


def _rows(side: dict[str, Any]) -> np.ndarray:
    scores = side.get("scores", np.ones(len(side["labels"])))
    return np.column_stack([side["images"], side["boxes"], scores, side["labels"]])


def _annotations(side: dict[str, Any]) -> list[dict]:
    names = {"images": "image_id", "labels": "category_id", "scores": "score", "boxes": "bbox"}
    names |= {"area": "area", "obb": "obb"}
    columns = {name: side[key].tolist() for key, name in names.items() if key in side}
    if "rles" in side:
        columns |= {"segmentation": side["rles"]} | (
            {} if "scores" in side else {"score": [1] * len(side["rles"])}
        )
    if "keypoints" in side:
        columns["keypoints"] = side["keypoints"].reshape(len(side["labels"]), -1).tolist()
        columns["num_keypoints"] = (side["keypoints"][..., 2] > 0).sum(1).tolist()
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _summarize(evaluation: Any, work: Workload) -> list[float]:
    evaluation.params.maxDets = _caps(work)
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return list(evaluation.stats)
