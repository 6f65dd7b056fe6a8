"""`MeanAP`'s arguments, checked and put in the form that the engine reads."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lightning_detmap.rules.protocols import PRESETS, Protocol

MAX_AREA_RANGES = 62  # a detection's ranges are the bits of one integer


class View(NamedTuple):
    """One way to match the same input."""

    iou_type: str
    pooled: bool = False  # all classes as one, for average="micro"

    def __str__(self) -> str:
        return f"{self.iou_type}_pooled" if self.pooled else self.iou_type


@dataclass(frozen=True)
class Settings:
    protocol: Protocol
    box_format: str = "xyxy"
    iou_types: tuple[str, ...] = ("bbox",)
    average: str = "macro"
    extended_summary: bool = False
    confusion_matrix: bool = False

    def __post_init__(self) -> None:
        check_choice("box_format", self.box_format, ("xyxy", "xywh", "cxcywh"))
        check_choice("average", self.average, ("macro", "micro"))
        check_flag("extended_summary", self.extended_summary)
        check_flag("confusion_matrix", self.confusion_matrix)
        if self.extended_summary and self.protocol.uncap_dense:
            raise ValueError(
                "`extended_summary` has an array per cap, so it excludes `uncap_dense`"
            )

    @property
    def views(self) -> list[View]:
        by_class = [View(iou_type) for iou_type in self.iou_types]
        return list(dict.fromkeys([*by_class, *map(self.headline, self.iou_types)]))

    def headline(self, iou_type: str) -> View:
        """The view that gives the scalar results."""
        return View(iou_type, pooled=self.average == "micro")

    def prefix(self, iou_type: str) -> str:
        return f"{iou_type}_" if len(self.iou_types) > 1 else ""

    def describe(self) -> dict[str, Any]:
        """What decides the matches, as plain data. Stored formats hold this."""
        rules = self.protocol
        return {
            "protocol": rules.name,
            "iou_types": list(self.iou_types),
            "iou_thresholds": list(rules.iou_thresholds),
            "max_detection_thresholds": list(rules.caps),
            "uncap_dense": rules.uncap_dense,
            # As text, since JSON has no infinity.
            "area_ranges": [
                f"{name}: {low:.17g} to {high:.17g}" for name, low, high in rules.area_ranges
            ],
            "average": self.average,
        }


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"Expected `{name}` to be one of {list(choices)}, but got {value!r}")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"Expected `{name}` to be True or False, but got {value!r}")


def read_iou_types(iou_type: str | Sequence[str]) -> tuple[str, ...]:
    names = iou_type if isinstance(iou_type, list | tuple) and iou_type else [iou_type]
    for name in names:
        check_choice("iou_type", name, ("bbox", "segm"))
    return tuple(dict.fromkeys(map(str, names)))


def read_protocol(
    name: str,
    *,
    iou_thresholds: Iterable[float] | None,
    rec_thresholds: Iterable[float] | None,
    caps: Iterable[int] | None,
    uncap_dense: bool,
    area_ranges: Mapping[str, Sequence[float]] | None,
) -> Protocol:
    """A preset with the user's grids in place of its own."""
    check_choice("protocol", name, PRESETS)
    check_flag("uncap_dense", uncap_dense)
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
    return replace(
        rules,
        iou_thresholds=_numbers("iou_thresholds", iou_thresholds, 0, 1) or rules.iou_thresholds,
        recall_thresholds=_numbers("rec_thresholds", rec_thresholds, 0, 1)
        or rules.recall_thresholds,
        caps=tuple(sorted(map(int, limits))) or rules.caps,
        uncap_dense=uncap_dense and bool(rules.caps),
        area_ranges=rules.area_ranges if area_ranges is None else _named_ranges(area_ranges),
    )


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
