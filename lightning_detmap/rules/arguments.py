"""`MeanAP`'s arguments, checked and turned into `Settings`."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from lightning_detmap.geometry import GEOMETRIES
from lightning_detmap.rules.protocols import PRESETS, EvalProtocol

MAX_AREA_RANGES = 62  # a detection's area ranges are the bits of one integer


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"Expected `{name}` to be one of {list(choices)}, but got {value!r}")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"Expected `{name}` to be True or False, but got {value!r}")


def read_iou_types(iou_type: str | Sequence[str]) -> tuple[str, ...]:
    names = iou_type if isinstance(iou_type, list | tuple) and iou_type else [iou_type]
    for name in names:
        check_choice("iou_type", name, dict.fromkeys(kind.iou_type for kind in GEOMETRIES))
    return tuple(dict.fromkeys(map(str, names)))


def read_protocol(
    name: str,
    *,
    iou_thresholds: Iterable[float] | None,
    rec_thresholds: Iterable[float] | None,
    caps: Iterable[int] | None,
    uncap_dense: bool | None,
    area_ranges: Mapping[str, Sequence[float]] | None,
) -> tuple[EvalProtocol, frozenset[str]]:
    """A preset with the user's grids in place of its own, and which of its fields those are."""
    check_choice("protocol", name, PRESETS)
    rules = PRESETS[name]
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
    given: dict[str, Any] = {field: values for field, values in grids.items() if values}
    if area_ranges is not None:
        given["area_ranges"] = _named_ranges(area_ranges)
    if uncap_dense is not None:
        check_flag("uncap_dense", uncap_dense)
        given["uncap_dense"] = uncap_dense and bool(rules.caps)
    return replace(rules, **given), frozenset(given)


def _numbers(name: str, values: Any, low: float, high: float) -> tuple[float, ...]:
    problem = f"Expected `{name}` to be a list of numbers from {low} to {high}, but got {values!r}"
    try:
        numbers = () if values is None else tuple(map(float, values))
    except (TypeError, ValueError):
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
