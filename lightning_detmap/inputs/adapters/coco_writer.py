"""Per-image dicts -> COCO's JSON files."""

import itertools
import json
import warnings
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from lightning_detmap.geometry.base import invalid_targets_error
from lightning_detmap.geometry.coco_entries import FLAGS
from lightning_detmap.inputs.batch import Objects, join_objects
from lightning_detmap.inputs.containers import per_image
from lightning_detmap.inputs.fields import AREA, SCORES, Annotations, Field, Side
from lightning_detmap.inputs.label_lists import read_label_lists
from lightning_detmap.inputs.reader import read_side
from lightning_detmap.inputs.sample_ids import SampleId, read_ids
from lightning_detmap.inputs.slow_reader import FieldReader
from lightning_detmap.matching.prepared import PreparedObjects
from lightning_detmap.ops.codes import extremes
from lightning_detmap.ops.devices import integers
from lightning_detmap.rules.settings import Settings

Entry = dict[str, Any]


def write_coco(
    name: str | PathLike[str], preds: Annotations, target: Annotations | None, settings: Settings
) -> None:
    given: dict[Side, Any] = {"preds": preds, "target": target}
    sides = {
        side: per_image(one, side, settings.fields[side])
        for side, one in given.items()
        if one is not None
    }
    if len({len(images) for images in sides.values()}) > 1:
        raise ValueError("Expected `preds` and `target` to have one dict per image each")
    stated = [stated_image_id(*dicts) for dicts in zip(*sides.values(), strict=True)]
    ids = image_ids(stated, range(len(stated)), "positions")
    entries: dict[Side, list[Entry]] = {}
    for side, images in sides.items():
        objects = read_side(images, side, settings)  # its errors name the image
        if side == "target":
            _check_targets(_prepared(objects, side, settings), settings)
        numbers = itertools.count(1)
        entries[side] = [
            {"id": next(numbers), "image_id": image_id, **entry}
            for image_id, image in zip(ids, images, strict=True)
            for entry in coco_entries(image, side, settings)
        ]
    Path(f"{name}_preds.json").write_text(json.dumps(entries["preds"]))
    if target is not None:
        dataset = _dataset(dict(zip(ids, sides["target"], strict=True)), entries, settings)
        Path(f"{name}_target.json").write_text(json.dumps(dataset))


def coco_entries(image: Mapping[str, Any], side: Side, settings: Settings) -> list[Entry]:
    """One image's objects, without its id. Padding is left out, and so are invalid detections."""
    objects = read_side([image], side, settings)
    columns: dict[str, list] = {"category_id": objects.labels.long().tolist()}
    for geometry in sorted(settings.geometries.values(), key=lambda one: one.has_exact_area):
        columns |= geometry.to_coco(image, objects, side)
    given = objects.columns
    if side == "preds":
        columns["score"] = given[SCORES.key].tolist()
    else:
        columns["iscrowd"] = [0] * objects.counts[0]
        for key in filter(lambda key: image.get(key) is not None, FLAGS):  # under any protocol
            [flags] = FieldReader(side, [image]).tensors(Field(key), objects.counts)
            columns[key] = flags.bool().int().tolist()
    if AREA.key in given:
        areas = zip(given[AREA.key].tolist(), columns["area"], strict=True)
        columns["area"] = [stated if stated > 0 else own for stated, own in areas]
    prepared = _prepared(objects, side, settings)
    rows = torch.arange(objects.counts[0]) if prepared.given_rows is None else prepared.given_rows
    if side == "preds":  # JSON has no NaN
        rows = rows[prepared.valid() & given[SCORES.key].cpu()[rows].isfinite()]
    return [{key: values[row] for key, values in columns.items()} for row in rows.tolist()]


def stated_image_id(*dicts: Mapping[str, Any]) -> SampleId | None:
    """The `image_id` of the last of one image's dicts that has one."""
    stated = [one["image_id"] for one in dicts if one.get("image_id") is not None]
    return read_ids(stated[-1:], 1)[0] if stated else None


def image_ids(
    stated: Sequence[SampleId | None], fallback: Sequence[SampleId], fallback_name: str
) -> Sequence[SampleId | None]:
    """The stated ones if they tell all images apart. A mix of both kinds might not."""
    if None not in stated and len(set(stated)) == len(stated):
        return stated
    if any(one is not None for one in stated):
        message = f"Some images lack or share an `image_id`, so their {fallback_name} are written."
        warnings.warn(message, stacklevel=4)
    return fallback


def _prepared(objects: Objects, side: Side, settings: Settings) -> PreparedObjects:
    on_cpu = join_objects([objects], settings.fields[side], torch.device("cpu"))
    counts = integers(on_cpu.counts, on_cpu.labels.device)
    return PreparedObjects.of(on_cpu, side, settings, counts, *extremes(on_cpu.labels))


def _check_targets(targets: PreparedObjects, settings: Settings) -> None:
    if images := targets.image[~targets.valid()].tolist():
        raise invalid_targets_error(
            settings.geometries.values(), len(images), f"target[{images[0]}]"
        )
    area = targets.column(AREA.key)
    if area is not None and (images := targets.image[area.isposinf()].tolist()):
        raise ValueError(f"Expected target[{images[0]}]['area'] to be finite, as JSON has no inf")


def _dataset(
    targets: Mapping[Any, Mapping[str, Any]],
    entries: Mapping[Side, list[Entry]],
    settings: Settings,
) -> dict[str, Any]:
    every = [*entries["preds"], *entries["target"]]
    images: dict[Any, Entry] = {image_id: {"id": image_id} for image_id in targets}
    labels = {entry["category_id"] for entry in every}
    if settings.protocol.is_federated:
        for image_id, target in targets.items():
            for key, [listed] in read_label_lists([target]).items():
                images[image_id][key] = listed.labels.tolist()
                labels.update(images[image_id][key])
    for entry in filter(lambda one: "segmentation" in one, every):
        height, width = entry["segmentation"]["size"]
        images[entry["image_id"]] |= {"height": height, "width": width}
    groups = settings.protocol.class_groups
    frequency = {label: {"frequency": name[0]} for name, group in groups for label in group}
    return {
        "info": {},
        "images": list(images.values()),
        "annotations": entries["target"],
        "categories": [
            {"id": label, "name": str(label), **frequency.get(label, {})}
            for label in sorted(labels)
        ],
    }
