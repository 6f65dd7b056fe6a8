"""`MeanAP`'s arguments, checked and turned into `Settings`."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from lightning_detmap.geometry import GEOMETRIES
from lightning_detmap.geometry.base import GeometryOptions
from lightning_detmap.geometry.box_formats import BoxFormat
from lightning_detmap.inputs.fields import as_tensor
from lightning_detmap.rules.limits import check_limit
from lightning_detmap.rules.protocols import PRESETS, EvalProtocol

MAX_AREA_RANGES = 62  # a detection's area ranges are the bits of one integer


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"Expected `{name}` to be one of {list(choices)}, but got {value!r}")


def read_choice(name: str, value: Any, choices: Collection[str]) -> Any:
    """In any case, or as an enum's member such as torchvision's `BoundingBoxFormat.XYXY`."""
    text = getattr(value, "name", value)
    text = text.lower() if isinstance(text, str) and text.lower() in choices else text
    check_choice(name, text, choices)
    return str(text)


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"Expected `{name}` to be True or False, but got {value!r}")


def read_iou_types(iou_type: Any) -> tuple[str, ...]:
    is_several = isinstance(iou_type, Iterable) and not isinstance(iou_type, str)
    names = (sorted if isinstance(iou_type, Set) else list)(iou_type) if is_several else []
    known = dict.fromkeys(kind.iou_type for kind in GEOMETRIES)
    return tuple(
        dict.fromkeys(read_choice("iou_type", name, known) for name in names or [iou_type])
    )


def read_geometry_options(
    box_format: Any, target_box_format: Any, keypoint_sigmas: Any
) -> GeometryOptions:
    formats = get_args(BoxFormat)
    if target_box_format is not None:
        target_box_format = read_choice("target_box_format", target_box_format, formats)
    sigmas = _numbers("keypoint_sigmas", keypoint_sigmas, 1e-9, 1e9) or None
    return GeometryOptions(
        read_choice("box_format", box_format, formats), target_box_format, sigmas
    )


def read_protocol(
    name: str,
    *,
    iou_thresholds: Iterable[float] | None,
    rec_thresholds: Iterable[float] | None,
    caps: Iterable[int] | None,
    uncap_dense: bool | None,
    area_ranges: Mapping[str, Sequence[float]] | None,
    class_frequency: Mapping[int, str] | None,
) -> tuple[EvalProtocol, frozenset[str]]:
    """A preset with the user's grids in place of its own, and which of its fields those are."""
    rules = PRESETS[read_choice("protocol", name, PRESETS)]
    for argument, value, defined in [
        ("rec_thresholds", rec_thresholds, rules.integration == "mean"),
        ("max_detection_thresholds", caps, rules.caps),
        ("area_ranges", area_ranges, rules.area_ranges),
    ]:
        if value is not None and not defined:
            raise ValueError(f"Protocol {name!r} has no `{argument}`: drop it, or use 'coco'")
    limits = _numbers("max_detection_thresholds", caps, 1, 2**31 - 1)
    if any(limit % 1 for limit in limits):
        raise ValueError(f"Expected `max_detection_thresholds` to be whole numbers, but got {caps}")
    grids = {
        "iou_thresholds": _numbers("iou_thresholds", iou_thresholds, 0, 1),
        "recall_thresholds": _numbers("rec_thresholds", rec_thresholds, 0, 1),
        "caps": tuple(sorted(map(int, limits))),
    }
    check_limit("iou_thresholds", len(grids["iou_thresholds"]))
    check_limit("rec_thresholds", len(grids["recall_thresholds"]))
    given: dict[str, Any] = {field: values for field, values in grids.items() if values}
    if area_ranges is not None:
        given["area_ranges"] = _named_ranges(area_ranges)
    if uncap_dense is not None:
        check_flag("uncap_dense", uncap_dense)
        given["uncap_dense"] = bool(uncap_dense and rules.class_cap)
    if class_frequency is not None:
        given["class_groups"] = _frequency_groups(class_frequency)
    return replace(rules, **given), frozenset(given)


def _numbers(name: str, values: Any, low: float, high: float) -> tuple[float, ...]:
    problem = f"Expected `{name}` to be a list of numbers from {low} to {high}, but got {values!r}"
    try:
        values = (
            (sorted if isinstance(values, Set) else list)(values)
            if isinstance(values, Set | Iterator | ValuesView)
            else values
        )
        array = as_tensor([] if values is None else values).cpu().flatten()
        # float32(0.55) stands for 0.55, which its shortest text gives back.
        numbers = tuple(
            float(str(one)) for one in (array.float() if array.itemsize < 4 else array).numpy()
        )
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(problem) from None
    if isinstance(values, str) or not all(low <= number <= high for number in numbers):
        raise ValueError(problem)
    return numbers


def _named_ranges(ranges: Mapping[str, Sequence[float]]) -> tuple[tuple[str, float, float], ...]:
    if not isinstance(ranges, Mapping) or len(ranges) > MAX_AREA_RANGES:
        raise ValueError(
            f"Expected `area_ranges` to map at most {MAX_AREA_RANGES} names to (low, high), "
            f"but got {ranges!r}"
        )
    named = []
    for name, value in ranges.items():
        if not isinstance(name, str) or name.isdigit() or name.endswith("per_class"):
            raise ValueError(f"`area_ranges` can't name a range {name!r}: other result keys do")
        bounds = _numbers(f"area_ranges[{name!r}]", value, 0, math.inf)
        if len(bounds) != 2 or bounds[0] > bounds[1]:
            raise ValueError(f"Expected `area_ranges[{name!r}]` to be (low, high), but got {value}")
        named.append((name, bounds[0], bounds[1]))
    return tuple(named)


def _frequency_groups(frequency: Any) -> tuple[tuple[str, frozenset[int]], ...]:
    groups: dict[str, set[int]] = {"rare": set(), "common": set(), "frequent": set()}
    by_spelling = groups | {name[0]: labels for name, labels in groups.items()}
    try:
        for label, name in frequency.items():
            by_spelling[name].add(int(label))
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ValueError(
            f"Expected `class_frequency` to map labels to 'r', 'c' or 'f', not {frequency!r:.80}"
        ) from None
    return tuple((name, frozenset(labels)) for name, labels in groups.items())
