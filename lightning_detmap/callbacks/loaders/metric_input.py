"""Reads along with the mAP metrics that the user's own code updates during a batch."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from pytorch_lightning import Trainer
from torch import Tensor

from lightning_detmap.callbacks.internals import callbacks_of, is_a, replaced
from lightning_detmap.callbacks.loaders.step_output import StepOutput
from lightning_detmap.geometry.base import GeometryOptions
from lightning_detmap.inputs.containers import per_image
from lightning_detmap.inputs.sample_ids import read_ids
from lightning_detmap.inputs.subsets import read_subsets
from lightning_detmap.metric import MeanAP
from lightning_detmap.rules.arguments import read_iou_types


class InputLayout(NamedTuple):
    """How a metric reads its input."""

    iou_types: tuple[str, ...]
    geometry_options: GeometryOptions


@dataclass
class _Updates:
    """What one metric was given during this batch."""

    metric: Any
    preds: list[dict[str, Any]] = field(default_factory=list)
    targets: list[dict[str, Any]] = field(default_factory=list)
    ids: list[Any] = field(default_factory=list)
    subsets: list[Any] = field(default_factory=list)
    latest: list[Any] = field(default_factory=list)  # the objects of the latest call


class MetricInput:
    def __init__(self, chosen: Collection[str]) -> None:
        """`chosen` names the metrics to read, or what holds them. Empty for all."""
        self._chosen = chosen
        self._updates: dict[str, _Updates] = {}
        self.is_needed = True
        self._listened_to: set[int] = set()
        self._has_read = False

    @property
    def may_be_updated(self) -> bool:
        return self.is_needed and bool(self._listened_to)

    def listen(self, trainer: Trainer, until: ExitStack) -> None:
        """Call it before each step, since a hook may make a metric at any time before that."""
        if self._has_read or not self.is_needed:
            return
        metrics = dict(_metrics_of(trainer))
        wanted = {name: one for name, one in metrics.items() if self._is_chosen(name)}
        if self._chosen and not wanted:
            raise ValueError(f"`read_from` names {self._chosen}, but the metrics are {[*metrics]}")
        for name, metric in wanted.items():
            if id(metric) not in self._listened_to:
                self._listened_to.add(id(metric))
                until.enter_context(replaced(metric, update=self._noting(name, metric)))

    def take(self) -> tuple[StepOutput, InputLayout] | None:
        """The input of the batch that has just ended. None if no metric got any."""
        updates, self._updates = self._updates, {}
        if not updates:
            return None
        self._has_read = True
        first, *others = updates.values()
        if not all(_agree(first, other) for other in others):
            raise ValueError(
                f"The metrics {[*updates]} got different input. Say which one the callback is to "
                f"read, as in `read_from={next(iter(updates))!r}`."
            )
        # Metrics of several IoU types may each get only their own fields.
        every = [*updates.values()]
        sides = ([one.preds for one in every], [one.targets for one in every])
        preds, targets = ([_merged(dicts) for dicts in zip(*side, strict=True)] for side in sides)
        ids = None if None in first.ids else first.ids
        iou_types = [kind for one in every for kind in read_iou_types(one.metric.iou_type)]
        layout = InputLayout(tuple(dict.fromkeys(iou_types)), _geometry_options(first.metric))
        return StepOutput(
            preds, targets, ids or None, subsets=first.subsets if any(first.subsets) else None
        ), layout

    def forget(self) -> None:
        self._updates = {}

    def _is_chosen(self, name: str) -> bool:
        return not self._chosen or any(f"{name}.".startswith(f"{one}.") for one in self._chosen)

    def _noting(self, name: str, metric: Any) -> Callable:
        update = metric.update

        def update_and_note(*args: Any, **kwargs: Any) -> Any:
            if not self.is_needed:
                return update(*args, **kwargs)
            call = inspect.signature(update).bind(*args, **kwargs)
            # An iterator can be read only once.
            call.arguments.update(
                {key: list(one) for key, one in call.arguments.items() if isinstance(one, Iterator)}
            )
            result = update(*call.args, **call.kwargs)
            self._note(self._updates.setdefault(name, _Updates(metric)), call.arguments)
            return result

        return update_and_note

    def _note(self, updates: _Updates, arguments: Mapping[str, Any]) -> None:
        given = list(arguments.values())[:2]
        objects = [*given, *(image for side in given if isinstance(side, list) for image in side)]
        # `MeanAveragePrecision.forward` calls `update` twice.
        if [*map(id, objects)] == [*map(id, updates.latest)]:
            return
        updates.latest = objects
        fields = updates.metric.settings.fields if isinstance(updates.metric, MeanAP) else {}
        preds = per_image(given[0], "preds", fields.get("preds", ()))
        updates.preds += map(_copied, preds)
        updates.targets += map(_copied, per_image(given[1], "target", fields.get("target", ())))
        updates.ids += read_ids(arguments.get("sample_ids"), len(preds))
        updates.subsets += read_subsets(arguments.get("subsets"), len(preds))


def _metrics_of(trainer: Trainer) -> Iterator[tuple[str, Any]]:
    """In the module and in other callbacks, by the path of attributes that leads to each."""
    seen: set[int] = set()

    def within(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
        if id(value) in seen:
            return
        seen.add(id(value))
        if is_a(value, "MeanAveragePrecision") or isinstance(value, MeanAP):
            yield path.removeprefix("."), value
        elif isinstance(value, torch.nn.Module):
            for name, child in value.named_children():
                yield from within(child, f"{path}.{name}", 0)
        elif depth and isinstance(value, dict | list | tuple):
            for key, child in value.items() if isinstance(value, dict) else enumerate(value[:100]):
                yield from within(child, f"{path}.{key}", depth - 1)

    yield from within(trainer.lightning_module, "", 0)
    holders = [("", trainer.lightning_module)]
    holders += [
        (type(one).__name__, one) for one in callbacks_of(trainer) if not is_a(one, "MeanAPMonitor")
    ]
    for path, holder in holders:
        for name, value in vars(holder).items():
            yield from within(value, f"{path}.{name}", 1)


def _copied(image: Mapping[str, Any]) -> dict[str, Any]:
    """The step may go on to change its tensors, as for drawing them."""
    return {key: one.clone() if isinstance(one, Tensor) else one for key, one in image.items()}


def _agree(a: _Updates, b: _Updates) -> bool:
    if (len(a.preds), len(a.targets)) != (len(b.preds), len(b.targets)):
        return False
    return all(
        torch.equal(ours[key].nan_to_num(), theirs[key].nan_to_num())
        for ours, theirs in zip(a.preds + a.targets, b.preds + b.targets, strict=True)
        for key in ours.keys() & theirs.keys()
        if isinstance(ours[key], Tensor) and isinstance(theirs[key], Tensor)
    )


def _merged(dicts: tuple[dict[str, Any], ...]) -> dict[str, Any]:
    return {key: value for one in dicts for key, value in one.items()}


def _geometry_options(metric: Any) -> GeometryOptions:
    if isinstance(metric, MeanAP):
        return metric.settings.geometry_options
    return GeometryOptions(metric.box_format)
