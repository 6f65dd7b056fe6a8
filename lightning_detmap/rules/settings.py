"""Everything that decides what an evaluation matches and keeps."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from lightning_detmap.geometry import geometry_for
from lightning_detmap.geometry.base import Geometry, GeometryOptions
from lightning_detmap.inputs.fields import Field, Side, field_table
from lightning_detmap.rules.arguments import check_choice, check_flag
from lightning_detmap.rules.protocols import NO_CAP, EvalProtocol

Average = Literal["macro", "micro"]


class MatchMode(NamedTuple):
    """One way to match the same input."""

    iou_type: str
    pooled: bool = False  # all classes as one, for average="micro"

    def __str__(self) -> str:
        return f"{self.iou_type}_pooled" if self.pooled else self.iou_type


@dataclass(frozen=True)
class Settings:
    protocol: EvalProtocol
    given: frozenset[str]  # the protocol's fields that the user chose
    iou_types: tuple[str, ...]
    geometry_options: GeometryOptions
    average: Average = "macro"
    extended_summary: bool = False
    confusion_matrix: bool = False
    error_analysis: bool | None = None  # None is off, and leaves the choice to a callback

    def __post_init__(self) -> None:
        check_choice("average", self.average, ("macro", "micro"))
        check_flag("extended_summary", self.extended_summary)
        check_flag("confusion_matrix", self.confusion_matrix)
        if self.error_analysis is not None:
            check_flag("error_analysis", self.error_analysis)
        if self.extended_summary and self.protocol.uncap_dense:
            raise ValueError("`extended_summary` has an array per cap: drop it, or `uncap_dense`")
        if self.extended_summary and self.protocol.is_federated:
            raise ValueError(f"Protocol {self.protocol.name!r} has no `extended_summary`: drop it")
        _ = self.geometries  # so that one that refuses its options does so now

    @cached_property
    def geometries(self) -> dict[str, Geometry]:
        """By IoU type."""
        options = self.geometry_options
        return {kind: geometry_for(kind, options, self.protocol) for kind in self.iou_types}

    @cached_property
    def rules(self) -> dict[str, EvalProtocol]:
        """By IoU type: the protocol, with the geometry's own defaults where the user chose none."""

        def with_defaults(geometry: Geometry) -> EvalProtocol:
            own = geometry.protocol_defaults()
            return replace(self.protocol, **{name: own[name] for name in own.keys() - self.given})

        return {kind: with_defaults(geometry) for kind, geometry in self.geometries.items()}

    @cached_property
    def fields(self) -> dict[Side, tuple[Field, ...]]:
        """What to read from each image's dict."""
        of_geometries = [field for one in self.geometries.values() for field in one.fields()]
        return field_table(of_geometries, self.protocol)

    @cached_property
    def packed_fields(self) -> list[Field]:
        return [field for field in self.fields["preds"] if field.pack]

    @cached_property
    def cost_per_object(self) -> int:
        return max(geometry.cost for geometry in self.geometries.values())

    @cached_property
    def lowest_cap(self) -> int:
        """Among the IoU types, of the caps that always hold."""
        caps = [rules.cap or NO_CAP for rules in self.rules.values()]
        return NO_CAP if self.protocol.uncap_dense else min(caps)

    @cached_property
    def free_keys(self) -> set[str]:
        """Of the columns whose rows have a length that the input decides."""
        fields = [field for side in self.fields.values() for field in side if not field.in_parts]
        return {field.key for field in fields if field.fixed_row_shape != field.row_shape}

    @cached_property
    def modes(self) -> list[MatchMode]:
        by_class = [MatchMode(iou_type) for iou_type in self.iou_types]
        return list(dict.fromkeys([*by_class, *map(self.headline, self.iou_types)]))

    def headline(self, iou_type: str) -> MatchMode:
        """The mode that gives the scalar results."""
        return MatchMode(iou_type, pooled=self.average == "micro")

    def type_prefix(self, iou_type: str) -> str:
        """What the names of this type's results start with."""
        return f"{iou_type}_" if len(self.iou_types) > 1 else ""

    def scoring_rule(self, fitness_weights: Mapping[str, float]) -> dict[str, Any]:
        """What decides the scores, as plain data. Checkpoint records hold this."""
        groups = self.protocol.class_groups
        weighed = {name: sorted(one) for name, one in groups if f"map_{name}" in fitness_weights}
        return self.describe() | {
            **({"class_frequency": weighed} if weighed else {}),
            "rec_thresholds": list(self.protocol.recall_thresholds),
            "fitness_weights": dict(fitness_weights),
        }

    def describe(self) -> dict[str, Any]:
        """What decides the matches, as plain data. Stored formats hold this."""
        first, *others = (_counting_rule(rules) for rules in self.rules.values())
        described = {
            "protocol": self.protocol.name,
            "iou_types": list(self.iou_types),
            "iou_thresholds": list(self.protocol.iou_thresholds),
            **first,
            "uncap_dense": self.protocol.uncap_dense,
            "average": self.average,
        }
        for kind, other in zip(self.iou_types[1:], others, strict=True):
            described |= {f"{kind}_{key}": one for key, one in other.items() if one != first[key]}
        for geometry in self.geometries.values():
            described |= geometry.describe()
        return described


def _counting_rule(rules: EvalProtocol) -> dict[str, Any]:
    # Ranges are text, since JSON has no infinity.
    ranges = [f"{name}: {low:.17g} to {high:.17g}" for name, low, high in rules.area_ranges]
    return {"max_detection_thresholds": list(rules.caps), "area_ranges": ranges}
