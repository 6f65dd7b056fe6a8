"""Where a batch's predictions come from: `predict`, the step's outputs, or the user's metric."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pytorch_lightning import Trainer

from lightning_detmap.callbacks.loaders.metric_input import InputLayout, MetricInput
from lightning_detmap.callbacks.loaders.step_output import StepOutput, UnreadableOutput, read_output


class Sources(NamedTuple):
    """The callback's arguments of these names."""

    extract: Callable[[Any, Any], Any] | None
    predict: Callable[[Any, Any], Any] | None
    read_from: Sequence[str]


class BatchReader:
    """For one epoch."""

    def __init__(self, trainer: Trainer, sources: Sources, loaders: int) -> None:
        self._trainer, self._sources = trainer, sources
        self.metric_input = MetricInput(sources.read_from)
        self.metric_input.is_needed = not (sources.extract or sources.predict)
        step = "test_step" if trainer.testing else "validation_step"
        self._origin = "extract" if sources.extract else "predict" if sources.predict else step
        self.error = UnreadableOutput("predictions", "None", self._origin)  # if no batch is read
        self._was_unreadable, self._has_several_loaders = False, loaders > 1

    def from_outputs(self, outputs: Any, batch: Any) -> StepOutput | None:
        """None if the batch is skipped, or left to `from_metric`."""
        self._was_unreadable = False
        if self._sources.read_from:
            return None
        if (outputs := self._converted(outputs, batch)) is None:
            return None
        try:
            step = read_output(outputs, batch, self._origin)
        except UnreadableOutput as error:
            self.error, self._was_unreadable = error, True
            return None
        # Copying a metric's input is wasted work, unless another loader relies on it.
        self.metric_input.is_needed &= self._has_several_loaders
        return step

    def from_metric(self) -> tuple[StepOutput, InputLayout] | None:
        """Once every hook of the batch has run. None if it is skipped."""
        fed = self.metric_input.take()
        if not fed and self._was_unreadable and not self.metric_input.may_be_updated:
            raise self.error
        return fed

    def _converted(self, outputs: Any, batch: Any) -> Any:
        extract, predict, _ = self._sources
        if predict:
            precision = self._trainer.precision_plugin
            with (
                precision.test_step_context()
                if self._trainer.testing
                else precision.val_step_context()
            ):
                outputs = predict(self._trainer.lightning_module, batch)
        if not extract:
            return outputs
        try:
            return extract(outputs, batch)
        except (TypeError, AttributeError):
            if outputs is None:  # `extract` may not need the outputs, but if it does it can't run
                return None
            raise
