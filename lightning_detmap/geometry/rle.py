"""COCO's polygons and run-length encoded masks, through pycocotools."""

from types import ModuleType
from typing import Any

import numpy as np

from lightning_detmap.geometry.base import CocoEntry


def rle_of(entry: CocoEntry, image: CocoEntry) -> Any:
    """From polygons, plain counts or compressed counts."""
    shape, tools = entry["segmentation"], mask_tools()
    if isinstance(shape, dict):
        return (
            tools.frPyObjects(shape, *shape["size"]) if isinstance(shape["counts"], list) else shape
        )
    polygons = [polygon for polygon in shape if len(polygon) >= 6]
    if not polygons:
        raise ValueError(f"image {image['id']!r} has an object without a 'segmentation'")
    return tools.merge(tools.frPyObjects(polygons, image["height"], image["width"]))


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
