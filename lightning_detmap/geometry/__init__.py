"""Everything that knows the shape of an object. To add one: a file here, and a line below."""

from collections.abc import Iterable
from typing import Literal

from lightning_detmap.geometry.base import Geometry, GeometryOptions
from lightning_detmap.geometry.boxes import BoxGeometry
from lightning_detmap.geometry.keypoints import KeypointGeometry
from lightning_detmap.geometry.masks import MaskGeometry
from lightning_detmap.geometry.rotated import RotatedGeometry
from lightning_detmap.rules.protocols import EvalProtocol

GEOMETRIES: list[type[Geometry]] = [
    BoxGeometry,
    RotatedGeometry,
    MaskGeometry,
    KeypointGeometry,
]

IouType = Literal["bbox", "segm", "keypoints"]
DEFAULT_IOU_TYPE: IouType = "bbox"


def register(geometry: type[Geometry]) -> type[Geometry]:
    """Make a geometry from outside the package available under its `iou_type`."""
    GEOMETRIES.append(geometry)
    return geometry


def geometry_for(iou_type: str, options: GeometryOptions, protocol: EvalProtocol) -> Geometry:
    """Where several geometries share an IoU type, the options choose among them."""
    kinds: Iterable[type[Geometry]] = (one for one in GEOMETRIES if one.iou_type == iou_type)
    return next(kind for kind in kinds if kind.serves(options))(options, protocol)
