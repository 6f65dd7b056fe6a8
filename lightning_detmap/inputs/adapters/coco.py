"""COCO's JSON files to per-image dicts, and back. Masks need pycocotools, for their encoding."""

import json
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_detmap.geometry import DEFAULT_IOU_TYPE, geometry_for
from lightning_detmap.geometry.base import Geometry, GeometryOptions
from lightning_detmap.inputs.fields import Annotations
from lightning_detmap.inputs.reader import read_batch
from lightning_detmap.rules.arguments import read_iou_types
from lightning_detmap.rules.protocols import COCO
from lightning_detmap.rules.settings import Settings

Annotation = dict[str, Any]


def read_coco(
    coco_preds: str | PathLike[str],
    coco_target: str | PathLike[str],
    iou_type: str | Sequence[str] = DEFAULT_IOU_TYPE,
    backend: str = "pycocotools",
) -> tuple[list[dict[str, Tensor]], list[dict[str, Tensor]]]:
    """Predictions and targets of every image, by rising image id. Boxes are xywh."""
    options = GeometryOptions("xywh")
    geometries = [geometry_for(kind, options, COCO) for kind in read_iou_types(iou_type)]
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
            return [_image(by_image[image["id"]], image, geometries, scored) for image in images]
        except KeyError as error:
            raise ValueError(f"Can't read {path}: an entry lacks {error}") from error
        except (TypeError, ValueError) as error:
            raise ValueError(f"Can't read {path}: {error}") from error

    return side(coco_preds, results, True), side(coco_target, dataset["annotations"], False)


def write_coco(
    name: str | PathLike[str], preds: Annotations, target: Annotations, settings: Settings
) -> None:
    images: list[Annotation] = []
    results: list[Annotation] = []
    annotations: list[Annotation] = []
    read_batch(preds, target, None, settings)  # its errors name the image
    for index, (found, truth) in enumerate(zip(preds, target, strict=True)):
        batch = read_batch([found], [truth], None, settings)
        image: dict[str, Any] = {"id": index}
        sides: Any = [
            ("preds", batch.detections, found, results),
            ("target", batch.targets, truth, annotations),
        ]
        for side, objects, fields, rows in sides:
            columns: dict[str, list] = {}
            for geometry in sorted(
                settings.geometries.values(), key=lambda one: one.has_exact_area
            ):
                columns |= geometry.to_coco(fields, objects, side)
            if columns.get("segmentation"):
                image["height"], image["width"] = columns["segmentation"][0]["size"]
            given = {
                key: one.tolist() for key, one in objects.columns.items() if torch.is_tensor(one)
            }
            columns["category_id"] = objects.labels.tolist()
            columns["iscrowd"] = [
                int(bool(flag)) for flag in given.get("iscrowd", [0] * objects.counts[0])
            ]
            if "area" in given:
                areas = zip(given["area"], columns["area"], strict=True)
                columns["area"] = [stated if stated > 0 else own for stated, own in areas]
            if "scores" in given:
                columns["score"] = given["scores"]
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
    rows: list[Annotation], image: Annotation, geometries: Sequence[Geometry], scored: bool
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
    for geometry in geometries:
        fields |= geometry.from_coco(rows, image)
    return fields
