"""COCO's JSON files to per-image dicts, and back. Masks need pycocotools, for their encoding."""

import json
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_detmap.geometry.boxes import corners, from_corners
from lightning_detmap.geometry.masks import cut
from lightning_detmap.inputs.mending import Images, as_tensor
from lightning_detmap.inputs.reader import read_batch
from lightning_detmap.rules.settings import Settings, read_iou_types

Annotation = dict[str, Any]


def read_coco(
    coco_preds: str | PathLike[str],
    coco_target: str | PathLike[str],
    iou_type: str | Sequence[str] = ("bbox",),
    backend: str = "pycocotools",
) -> tuple[list[dict[str, Tensor]], list[dict[str, Tensor]]]:
    """Predictions and targets of every image, by rising image id. Boxes are xywh."""
    iou_types = read_iou_types(iou_type)
    results, dataset = _load(coco_preds), _load(coco_target)
    if not isinstance(dataset, dict) or not {"images", "annotations"} <= dataset.keys():
        raise ValueError(f"Expected {coco_target} to hold COCO's 'images' and 'annotations'")
    if isinstance(results, dict):
        results = results.get("annotations")
    if not isinstance(results, list):
        raise ValueError(f"Expected {coco_preds} to hold a list of COCO results")

    def side(path: object, annotations: list[Annotation], scored: bool) -> list[dict[str, Tensor]]:
        try:
            images = sorted(dataset["images"], key=lambda image: image["id"])
            by_image: dict[Any, list[Annotation]] = {image["id"]: [] for image in images}
            for annotation in annotations:
                if annotation["image_id"] not in by_image:
                    raise ValueError(f"image id {annotation['image_id']!r} is not among the images")
                by_image[annotation["image_id"]].append(annotation)
            return [_image(by_image[image["id"]], image, iou_types, scored) for image in images]
        except KeyError as error:
            raise ValueError(f"Can't read {path}: an entry lacks {error}") from error
        except (TypeError, ValueError) as error:
            raise ValueError(f"Can't read {path}: {error}") from error

    return side(coco_preds, results, True), side(coco_target, dataset["annotations"], False)


def write_coco(
    name: str | PathLike[str], preds: Images, target: Images, settings: Settings
) -> None:
    images: list[Annotation] = []
    results: list[Annotation] = []
    annotations: list[Annotation] = []
    read_batch(preds, target, None, settings)  # its errors name the image
    for index, (found, truth) in enumerate(zip(preds, target, strict=True)):
        batch = read_batch([found], [truth], None, settings)
        image: dict[str, Any] = {"id": index}
        for objects, fields, rows in [
            (batch.preds, found, results),
            (batch.targets, truth, annotations),
        ]:
            columns = _geometry(objects.boxes, fields, settings)
            if columns.get("segmentation"):
                image["height"], image["width"] = columns["segmentation"][0]["size"]
            count = objects.counts[0]
            columns["category_id"] = objects.labels.tolist()
            columns["iscrowd"] = (
                [0] * count if objects.flagged is None else objects.flagged.bool().int().tolist()
            )
            if objects.area is not None:
                areas = zip(objects.area.tolist(), columns["area"], strict=True)
                columns["area"] = [given if given > 0 else own for given, own in areas]
            if objects.scores is not None:
                columns["score"] = objects.scores.tolist()
            for row in zip(*columns.values(), strict=True):
                rows.append(
                    {"id": len(rows) + 1, "image_id": index, **dict(zip(columns, row, strict=True))}
                )
        images.append(image)
    labels = sorted({row["category_id"] for row in results + annotations})
    categories = [{"id": label, "name": str(label)} for label in labels]
    dataset = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    Path(f"{name}_preds.json").write_text(json.dumps(results))
    Path(f"{name}_target.json").write_text(json.dumps(dataset))


def _load(path: str | PathLike[str]) -> Any:
    try:
        return json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"Can't read {path} as JSON: {error}") from error


def _image(
    rows: list[Annotation], image: Annotation, iou_types: Sequence[str], scored: bool
) -> dict[str, Tensor]:
    def column(key: str, values: list[Any]) -> Tensor:
        try:
            return torch.tensor(values, dtype=torch.float32)
        except (TypeError, ValueError):
            raise ValueError(f"a {key!r} of image {image['id']!r} is not numeric") from None

    labels = [row["category_id"] for row in rows]
    if any(not isinstance(label, int | float) or label % 1 for label in labels):
        raise ValueError(f"image {image['id']!r} has category ids that are no integers: {labels}")
    fields = {"labels": torch.tensor([*map(int, labels)], dtype=torch.int64)}
    if scored:
        fields["scores"] = column("score", [row["score"] for row in rows])
    else:
        fields["iscrowd"] = column("iscrowd", [row.get("iscrowd") or 0 for row in rows]).int()
        fields["area"] = column("area", [row.get("area") or 0 for row in rows])
    if "bbox" in iou_types:
        boxes = [
            row["bbox"]
            if "bbox" in row or "segmentation" not in row
            else _mask_tools().toBbox(_rle(row, image)).tolist()
            for row in rows
        ]
        if any(len(box) != 4 for box in boxes):
            raise ValueError(f"image {image['id']!r} has a 'bbox' that is not four numbers")
        fields["boxes"] = column("bbox", boxes).view(-1, 4)
    if "segm" in iou_types:
        masks = [_mask_tools().decode(_rle(row, image)) for row in rows]
        fields["masks"] = torch.from_numpy(np.array(masks, dtype=np.uint8))
    return fields


def _rle(row: Annotation, image: Annotation) -> Any:
    """From polygons, plain counts or compressed counts."""
    shape, tools = row["segmentation"], _mask_tools()
    if isinstance(shape, dict):
        return (
            tools.frPyObjects(shape, *shape["size"]) if isinstance(shape["counts"], list) else shape
        )
    polygons = [polygon for polygon in shape if len(polygon) >= 6]
    if not polygons:
        raise ValueError(f"image {image['id']!r} has an object without a 'segmentation'")
    return tools.merge(tools.frPyObjects(polygons, image["height"], image["width"]))


def _geometry(boxes: Tensor | None, fields: Any, settings: Settings) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {}
    if boxes is not None:
        boxes = boxes.cpu().double()
        if settings.box_format != "xywh":
            boxes = from_corners(corners(boxes, settings.box_format), "xywh")
        columns = {"bbox": boxes.tolist(), "area": (boxes[:, 2] * boxes[:, 3]).tolist()}
    if "segm" in settings.iou_types:
        masks = cut(as_tensor(fields["masks"])).to("cpu", torch.uint8).numpy()
        rles = [_mask_tools().encode(np.asfortranarray(m.reshape(m.shape[-2:]))) for m in masks]
        columns["area"] = [int(_mask_tools().area(rle)) for rle in rles]
        columns["segmentation"] = [rle | {"counts": rle["counts"].decode()} for rle in rles]
    return columns


def _mask_tools() -> ModuleType:
    try:
        from pycocotools import mask
    except ModuleNotFoundError as error:
        error.msg = "Masks in COCO files need pycocotools: install the `coco` extra"
        raise
    return mask
