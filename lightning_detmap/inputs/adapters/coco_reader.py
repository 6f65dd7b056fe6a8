"""COCO's JSON files -> per-image dicts that score as pycocotools scores the files."""

import json
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_detmap.geometry import DEFAULT_IOU_TYPE, geometry_for
from lightning_detmap.geometry.base import Geometry, GeometryOptions
from lightning_detmap.geometry.coco_entries import FLAGS, CocoEntry, has_box, number, result_area
from lightning_detmap.inputs.fields import LABEL_LISTS, RESULT_AREA, ZERO_AREA, Side
from lightning_detmap.rules.arguments import read_iou_types
from lightning_detmap.rules.protocols import COCO

FilePath = str | PathLike[str]


def read_coco(
    coco_preds: FilePath,
    coco_target: FilePath,
    iou_type: str | Sequence[str] = DEFAULT_IOU_TYPE,
    backend: str = "pycocotools",
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Read a results file and its annotations.

    Args:
        coco_preds: A list of results.
        coco_target: With `images`, `annotations` and `categories`.
        iou_type: Which shapes to read.
        backend: Accepted as in torchmetrics. It has no effect.

    Returns:
        Predictions and targets of every image, by rising image id. Boxes are xywh in float64.

    Raises:
        ValueError: If a file can't be read. The message names the file and the entry.
    """
    options = GeometryOptions("xywh")
    geometries = [geometry_for(kind, options, COCO) for kind in read_iou_types(iou_type)]
    results, dataset = _load(coco_preds), _load(coco_target)
    results = results.get("annotations") if isinstance(results, dict) else results
    if not isinstance(results, list):
        raise ValueError(f"Expected {coco_preds} to hold a list of COCO results")
    lists = (
        [dataset.get(key) for key in ("images", "annotations")] if isinstance(dataset, dict) else []
    )
    if [type(one) for one in lists] != [list, list]:
        raise ValueError(f"Expected {coco_target} to hold lists of 'images' and 'annotations'")
    catalogue = _Catalogue(coco_target, dataset)
    return (
        catalogue.read(coco_preds, results, "preds", geometries),
        catalogue.read(coco_target, dataset["annotations"], "target", geometries),
    )


class _Catalogue:
    """The images and categories that an annotations file lists."""

    def __init__(self, path: FilePath, dataset: dict[str, Any]) -> None:
        with _naming(path, lambda: "an entry of 'images'"):
            by_id = {image["id"]: image for image in dataset["images"]}
            if len({isinstance(one, str) for one in by_id}) > 1:
                raise ValueError("some ids are numbers and some are text")
            self.images = dict(sorted(by_id.items(), key=lambda pair: pair[0]))
        with _naming(path, lambda: "an entry of 'categories'"):
            self.labels = {_label(category["id"]) for category in dataset.get("categories") or ()}

    def read(
        self, path: FilePath, entries: list[Any], side: Side, geometries: Sequence[Geometry]
    ) -> list[dict[str, Any]]:
        # With boxes and masks both in the file and both asked for, each has its own area.
        has_both = len(geometries) > 1 and all(
            isinstance(one, dict) and has_box(one) for one in entries
        )
        has_result_areas = side == "preds" and not has_both
        shapes = _row_shapes(side, geometries, has_result_areas)
        tensor_keys = [key for key, shape in shapes.items() if len(shape) > 1]
        by_image: dict[Any, list[dict[str, Any]]] = {image_id: [] for image_id in self.images}
        left_out: Counter[str] = Counter()
        index = 0
        with _naming(path, lambda: _describe_entry(index, entries[index])):
            for index, entry in enumerate(entries):  # noqa: B007
                label = _label(entry["category_id"])
                if unlisted := self._unlisted(entry["image_id"], label, side):
                    left_out[unlisted] += 1
                    continue
                image, values = self.images[entry["image_id"]], _plain_values(entry, label, side)
                if has_result_areas:
                    values[RESULT_AREA.key] = _stated(result_area(entry, image, entries[0]))
                for geometry in geometries:
                    values |= geometry.from_coco(entry, image, side)
                rows = by_image[entry["image_id"]]
                rows.append(values)
                for key in tensor_keys:
                    _check_same_shape(key, values[key], rows[0][key])
        if left_out:
            warnings.warn(
                f"{left_out.total()} entries of {path} are left out, as in pycocotools, because "
                f"these are not listed: {', '.join(list(left_out)[:5])}",
                stacklevel=3,
            )
        return [self._as_dict(path, one, rows, shapes, side) for one, rows in by_image.items()]

    def _unlisted(self, image_id: Any, label: int, side: Side) -> str | None:
        """What an entry refers to that the annotations file lacks."""
        if image_id not in self.images:
            if side == "preds" or self._has_as_other_type(image_id):
                raise ValueError(f"image id {image_id!r} is not among the images")
            return f"image {image_id!r}"
        return f"category {label}" if self.labels and label not in self.labels else None

    def _as_dict(
        self, path: FilePath, image_id: Any, rows: list[dict], shapes: dict[str, Any], side: Side
    ) -> dict[str, Any]:
        with _naming(path, lambda: f"image {image_id!r}"):
            lists = _label_lists(self.images[image_id]) if side == "target" else {}
            return _columns(rows, shapes) | lists | {"image_id": _as_field(image_id)}

    def _has_as_other_type(self, image_id: Any) -> bool:
        """As "7" for 7, which would otherwise leave every target out."""
        return isinstance(image_id, str) != isinstance(next(iter(self.images), image_id), str)


def _plain_values(entry: CocoEntry, label: int, side: Side) -> dict[str, Any]:
    if side == "preds":
        return {"labels": label, "scores": number(entry, "score")}
    area = _stated(None if entry.get("area") is None else number(entry, "area"))
    return {"labels": label, **{key: _flag(entry, key) for key in FLAGS}, "area": area}


def _flag(entry: CocoEntry, key: str) -> bool:
    if key == "difficult":  # it is no COCO field, and converters from VOC may leave it as text
        return entry.get(key) in (1, "1")
    return entry.get(key) is not None and number(entry, key) != 0


def _row_shapes(side: Side, geometries: Sequence[Geometry], has_result_areas: bool) -> dict:
    """By key, for the images that have no entries to show them."""
    plain = ["scores"] if side == "preds" else [*FLAGS, "area"]
    fields = [field for one in geometries for field in one.fields() if not field.optional]
    return {
        **dict.fromkeys(["labels", *plain, *[RESULT_AREA.key] * has_result_areas], ()),
        **{field.key: field.fixed_row_shape for field in fields},
    }


def _check_same_shape(key: str, value: torch.Tensor, first: torch.Tensor) -> None:
    if value.shape != first.shape:
        raise ValueError(
            f"{key!r} has shape {tuple(value.shape)}, but {tuple(first.shape)} in the first "
            "annotation of its image"
        )


def _label_lists(image: CocoEntry) -> dict[str, torch.Tensor]:
    """Those of an LVIS file."""
    lists = {field.key: image[field.key] for field in LABEL_LISTS if field.key in image}
    return {
        key: torch.tensor([*map(_label, one or ())], dtype=torch.int64)
        for key, one in lists.items()
    }


def _stated(area: float | None) -> float:
    """For the metric, an area of 0 means that none is given."""
    return 0.0 if area is None else max(area, ZERO_AREA)


def _columns(rows: list[dict[str, Any]], shapes: dict[str, Any]) -> dict[str, torch.Tensor]:
    def column(key: str) -> torch.Tensor:
        values = [row[key] for row in rows]
        if values and torch.is_tensor(values[0]):
            return torch.stack(values)
        array = np.array(values, np.int64 if key in ("labels", *FLAGS) else np.float64)
        return torch.from_numpy(array if values else array.reshape(0, *shapes[key]))

    return {key: column(key) for key in (rows[0] if rows else shapes)}


def _label(value: Any) -> int:
    if not isinstance(value, int | float) or value % 1 or abs(value) >= 2**63:
        raise ValueError(f"the category id {value!r} is no integer of 64 bits")
    return int(value)


def _as_field(image_id: Any) -> Any:
    is_integer = isinstance(image_id, int) and -(2**63) <= image_id < 2**63
    return torch.tensor(image_id) if is_integer else image_id


def _describe_entry(index: int, entry: Any) -> str:
    known = entry if isinstance(entry, dict) else {}
    facts = [f"{key} {known[key]!r}" for key in ("id", "image_id") if key in known]
    return f"annotation {index}" + (f" ({', '.join(facts)})" if facts else "")


@contextmanager
def _naming(path: FilePath, place: Callable[[], str]) -> Iterator[None]:
    """Errors within say where in which file they arose."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"Can't read {path}: {place()} lacks {error}") from error
    except (TypeError, ValueError, AttributeError, OverflowError, RuntimeError) as error:
        raise ValueError(f"Can't read {path}: in {place()}, {error}") from error


def _load(path: FilePath) -> Any:
    try:
        return json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"Can't read {path} as JSON: {error}") from error
