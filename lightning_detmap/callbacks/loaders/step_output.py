"""Finds the predictions and targets in what a step returned."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lightning_detmap.inputs.containers import describe, is_batched
from lightning_detmap.inputs.sample_ids import SampleIds
from lightning_detmap.inputs.subsets import Subsets

_HOW = """Return one of these from `{step}`:
    return {{"preds": preds, "targets": targets}}
    return preds, targets
    return preds  # if the batch is (images, targets, ...)
`preds` is a list with a dict of "boxes", "scores" and "labels" per image, and `targets` a list
with a dict of "boxes" and "labels". `from_yolo` and `from_huggingface` make both. Otherwise give
the callback `extract=lambda outputs, batch: ...` or `predict=lambda module, batch: ...`, or let
the step update a `MeanAveragePrecision`."""
_TARGET_KEYS = ("targets", "target")


class StepOutput(NamedTuple):
    preds: Any  # a list with a dict per image, or one dict of batched tensors
    targets: Any
    sample_ids: SampleIds | None = None
    images: Any = None  # as the step returned them
    subsets: Subsets | None = None


class UnreadableOutput(ValueError):
    def __init__(self, lacking: str, where: str, step: str) -> None:
        super().__init__(f"Can't find the {lacking} in {where}. " + _HOW.format(step=step))

    def __reduce__(self) -> tuple:
        return ValueError, self.args


def read_output(outputs: Any, batch: Any, step: str) -> StepOutput:
    """`step` names what returned the outputs."""
    fields = _by_key(outputs)
    if not _is_side(fields.get("preds")):
        raise UnreadableOutput("predictions", _where(outputs, "preds"), step)
    key = next((key for key in _TARGET_KEYS if key in fields), None)
    if key:
        targets = fields[key]
    elif any(_is_side(value) and len(value) for name, value in fields.items() if name != "preds"):
        targets = None  # they may be under that other key, so the batch's would be a guess
    else:
        targets = batch_targets(batch)
    if not _is_side(targets):
        raise UnreadableOutput("targets", _where(outputs, key), step)
    return StepOutput(
        fields["preds"], targets, *map(fields.get, ("sample_ids", "images", "subsets"))
    )


def batch_targets(batch: Any) -> Any:
    """None unless the batch has them in a usual place."""
    if isinstance(batch, Mapping):
        places = [batch.get(key) for key in (*_TARGET_KEYS, "labels")] + [batch]
    else:
        places = list(batch[1:2]) if isinstance(batch, list | tuple) else []
    return next((place for place in places if _is_side(place)), None)


def _by_key(outputs: Any) -> Mapping[str, Any]:
    if isinstance(outputs, Mapping) and ("preds" in outputs or not is_batched(outputs)):
        return outputs
    if isinstance(outputs, list | tuple) and len(outputs) == 2:
        is_two_images = all(isinstance(part, Mapping) for part in outputs)
        if not is_two_images or (is_batched(outputs[0]) and "scores" not in outputs[1]):
            return {"preds": outputs[0], "targets": outputs[1]}
    return {"preds": outputs}


def _is_side(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return not value or isinstance(value[0], Mapping)
    return is_batched(value)


def _where(outputs: Any, key: str | None) -> str:
    if isinstance(outputs, Mapping) and key in outputs:
        return f"{key!r}, which is {describe(outputs[key])}"
    if key in _TARGET_KEYS:
        return f"the pair's second part, which is {describe(outputs[1])}"
    return describe(outputs)
