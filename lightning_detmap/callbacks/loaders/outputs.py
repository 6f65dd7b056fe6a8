"""Finds the predictions and targets in what a step returned."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeGuard

from lightning_detmap.inputs.fields import Annotations
from lightning_detmap.inputs.sample_ids import SampleIds

_HOW = """Return one of these from `{step}`:
    return {{"preds": preds, "targets": targets}}
    return preds, targets
    return preds  # if the batch is (images, targets)
`preds` is a list with a dict of "boxes", "scores" and "labels" per image, and `targets` a list
with a dict of "boxes" and "labels". `from_yolo` makes both from YOLO's tensors. For anything else,
give the callback `extract=lambda outputs, batch: (preds, targets)`."""
_IMAGE_KEYS = ("images", "image", "img", "pixel_values")


class StepOutput(NamedTuple):
    preds: Annotations
    targets: Annotations
    sample_ids: SampleIds | None
    images: Any  # as the user has them, or None


def read_step(
    outputs: Any, batch: Any, extract: Callable[[Any, Any], Any] | None, step: str
) -> StepOutput | None:
    """None if the step skipped this batch."""
    if extract:
        try:
            outputs = extract(outputs, batch)
        except (TypeError, AttributeError):
            if outputs is not None:  # `extract` may not need the outputs, but if so can't read None
                raise
    return None if outputs is None else _read_output(outputs, batch, step)


def unreadable(lacking: str, outputs: Any, step: str) -> ValueError:
    return ValueError(
        f"Can't find the {lacking} in {_describe(outputs)}. " + _HOW.format(step=step)
    )


def _read_output(outputs: Any, batch: Any, step: str) -> StepOutput:
    if isinstance(outputs, Mapping):
        fields = outputs
    elif _is_pair(outputs) and not all(isinstance(part, Mapping) for part in outputs):
        fields = {"preds": outputs[0], "targets": outputs[1]}
    else:
        fields = {"preds": outputs}
    # Targets under another key would be a reason not to take the batch's.
    others = [value for key, value in fields.items() if key != "preds" and _is_per_image(value)]
    in_batch = batch[1] if _is_pair(batch) and not any(others) else None
    preds, targets = fields.get("preds"), fields.get("targets", fields.get("target", in_batch))
    if not _is_per_image(preds) or not _is_per_image(targets):
        raise unreadable("targets" if _is_per_image(preds) else "predictions", outputs, step)
    images = fields["images"] if "images" in fields else _batch_images(batch)
    return StepOutput(preds, targets, fields.get("sample_ids"), images)


def _batch_images(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return next((batch[key] for key in _IMAGE_KEYS if key in batch), None)
    return batch[0] if isinstance(batch, list | tuple) and batch else None


def _is_pair(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2


def _is_per_image(value: Any) -> TypeGuard[Annotations]:
    return isinstance(value, list | tuple) and (not value or isinstance(value[0], Mapping))


def _describe(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)}"
    if isinstance(value, list | tuple) and value:
        kinds = dict.fromkeys(type(part).__name__ for part in value)
        return f"a {type(value).__name__} of {', '.join(kinds)}"
    return "None" if value is None else f"a {type(value).__name__}"
