"""The shapes in one entry of a COCO file. Masks need pycocotools, for their encoding."""

import math
import re
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

CocoEntry = Mapping[str, Any]  # an annotation, a result or an image
FLAGS = ("iscrowd", "ignore", "difficult")  # of an annotation
_NUMBERS = {bool, int, float}
_COUNT = "[P-o]{0,6}[0-O]"  # compressed: its digits, lowest first. The last has letters of its own.


def number(entry: CocoEntry, key: str) -> float:
    value = entry[key]
    if type(value) not in _NUMBERS or not math.isfinite(value):
        raise ValueError(f"{key!r} is not a finite number: {value!r:.60}")
    return float(value)


def numbers(values: Any, key: str, count: int | None = None) -> list[float]:
    is_list = isinstance(values, list) and count in (None, len(values))
    if not (is_list and _NUMBERS.issuperset(map(type, values)) and all(map(math.isfinite, values))):
        raise ValueError(f"{key!r} is not {count or 'a list of'} finite numbers: {values!r:.60}")
    return [*map(float, values)]


def has_box(entry: CocoEntry) -> bool:
    return bool(entry.get("bbox"))


def box_of(entry: CocoEntry, image: CocoEntry) -> list[float]:
    """As xywh. Without a box, the one around the mask."""
    if not has_box(entry) and entry.get("segmentation"):
        return mask_tools().toBbox(rle_of(entry, image)).tolist()
    return numbers(entry["bbox"], "bbox", 4)


def result_area(entry: CocoEntry, image: CocoEntry, first: CocoEntry) -> float | None:
    """pycocotools goes by the file's first result: the box's area, or else the mask's."""
    if has_box(entry) and (has_box(first) or not entry.get("segmentation")):
        return math.prod(box_of(entry, image)[2:])
    return float(mask_tools().area(rle_of(entry, image))) if entry.get("segmentation") else None


def rle_of(entry: CocoEntry, image: CocoEntry) -> Any:
    """From polygons, one flat polygon, plain counts or compressed counts."""
    shape, tools = entry["segmentation"], mask_tools()
    if isinstance(shape, dict):
        size = [int(side) for side in numbers(shape["size"], "size", 2)]
        if size != [image.get("height", size[0]), image.get("width", size[1])]:
            raise ValueError(f"the mask's size {size} is not its image's height and width")
        given = shape["counts"]
        is_compressed = isinstance(given, str)
        counts = _expanded(given) if is_compressed else numbers(given, "counts")
        # pycocotools would leave the other pixels as they happen to be in memory.
        if sum(counts) != math.prod(size) or min(counts, default=0) < 0:
            raise ValueError("the mask's 'counts' don't add up to its size")
        return shape if is_compressed else tools.frPyObjects(shape, *size)
    parts = shape if isinstance(shape, list) else []
    parts = parts if all(isinstance(part, list) for part in parts) else [parts]
    polygons = [numbers(part, "segmentation") for part in parts if len(part) >= 6]
    if not polygons:
        raise ValueError(f"'segmentation' has no polygon of three points or more: {shape!r:.60}")
    height, width = (int(number(image, key)) for key in ("height", "width"))
    return tools.merge(tools.frPyObjects(polygons, height, width))


def _expanded(compressed: str) -> list[int]:
    """Each count is signed, in base 32. From the fourth on, it is relative to the last but one."""
    if not re.fullmatch(f"(?:{_COUNT})*", compressed):
        raise ValueError(f"the mask's 'counts' are not compressed counts: {compressed!r:.60}")
    counts: list[int] = []
    for digits in re.findall(_COUNT, compressed):
        count = -1 if digits[-1] >= "@" else 0
        for digit in reversed(digits):
            count = 32 * count + (ord(digit) - ord("0")) % 32
        counts.append(count + counts[-2] if len(counts) > 2 else count)
    return counts


def encode(mask: np.ndarray) -> dict[str, Any]:
    rle = mask_tools().encode(np.asfortranarray(mask, dtype=np.uint8))
    return rle | {"counts": rle["counts"].decode()}


def mask_tools() -> ModuleType:
    try:
        from pycocotools import mask
    except ModuleNotFoundError as error:
        error.msg = "Masks in COCO files need pycocotools: install the `coco` extra"
        raise
    return mask
