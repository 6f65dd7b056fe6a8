"""`Output`: when the loggers, the drawing process and the console get what."""

from collections.abc import Mapping

from pytorch_lightning import Trainer

from lightning_detmap.callbacks import internals
from lightning_detmap.callbacks.checkpoints.record import Record
from lightning_detmap.callbacks.failures import optional_work
from lightning_detmap.callbacks.loaders.epoch import EvaluationEpoch
from lightning_detmap.callbacks.loaders.evaluation import LoaderEvaluation
from lightning_detmap.callbacks.logging import tensorboard
from lightning_detmap.callbacks.logging.console import print_tables
from lightning_detmap.callbacks.logging.diagnostics import Diagnostics, warn
from lightning_detmap.callbacks.logging.figures import log_figures
from lightning_detmap.callbacks.logging.renderer import FigureRenderer
from lightning_detmap.callbacks.logging.scalars import ScalarLog


class Output:
    def __init__(self, figures_every: int) -> None:
        if not isinstance(figures_every, int) or figures_every < 0:
            raise ValueError(f"Expected `figures_every` to be 0, 1, 2..., not {figures_every!r}")
        self._figures_every, self._validations = figures_every, 0
        self._diagnostics = Diagnostics()
        self.renderer = FigureRenderer()
        self._scalars = ScalarLog()
        self._latest: list[LoaderEvaluation] = []
        self._step = 0
        self._has_declared_hparams = False

    def begin_stage(self, trainer: Trainer, stage: str) -> None:
        self._latest, self._has_declared_hparams = [], False
        if trainer.global_step == 0:
            self._validations = 0
        for logger in tensorboard.loggers(trainer) if stage == "fit" else ():
            internals.drop_placeholder_metric(logger)

    def begin_epoch(self, trainer: Trainer) -> bool:
        """Whether this rank draws the coming epoch."""
        if trainer.sanity_checking or internals.is_trial(trainer) or not self._figures_every:
            return False
        is_fit = trainer.state.fn == "fit"
        self._validations += is_fit
        in_turn = not is_fit or self._validations % self._figures_every == 0
        if drawn := in_turn and bool(trainer.loggers) and trainer.is_global_zero:
            with optional_work("start the drawing process"):
                self.renderer.start()
        return drawn

    def publish(self, trainer: Trainer, epoch: EvaluationEpoch, names: Mapping[int, str]) -> None:
        """The scores and warnings, as soon as the epoch is scored."""
        self._scalars.publish(trainer, epoch)
        if epoch.is_complete:
            self._latest = epoch.loaders
            self._diagnostics.review(trainer, epoch, names)
        else:
            warn(
                trainer,
                "This run resumed in the middle of a validation, and Lightning ran only some of "
                "its batches. That validation is neither logged nor ranked.",
            )

    def write(self, trainer: Trainer, epoch: EvaluationEpoch) -> None:
        """The rest, once the module's hooks have had their chance to choose the step."""
        self._step = internals.logging_step(trainer)
        if not trainer.is_global_zero:
            return
        self._scalars.write(trainer, epoch, self._step)
        for loader in epoch.loaders:
            if loader.gallery:
                log_figures(trainer, loader, self._step, self.renderer)
        if trainer.state.fn != "fit":
            self.renderer.finish()

    def write_best(self, trainer: Trainer, epoch: EvaluationEpoch, best: Record | None) -> None:
        self._declare_hparams(trainer)
        if best and epoch.is_complete and trainer.is_global_zero:
            tensorboard.log_best(trainer, best, self._step)

    def end_stage(self, trainer: Trainer, stage: str, best: Record | None) -> None:
        """By now every progress bar has closed."""
        self.renderer.finish()
        if not trainer.is_global_zero:
            return
        if stage == "fit":
            self._declare_hparams(trainer)
            if best:
                title = f"Best epoch {best['epoch']}, step {best['global_step']}"
                print_tables(title, best["reports"])
            return
        for loader in self._latest:
            summaries = {kind: report.summary() for kind, report in loader.reports.items()}
            print_tables(loader.keys.group, summaries, _source_of_confidence(loader))

    def _declare_hparams(self, trainer: Trainer) -> None:
        """Late, so that a declaration of the user's own comes first."""
        if trainer.is_global_zero and not self._has_declared_hparams:
            self._has_declared_hparams = True
            with optional_work("fill TensorBoard's HParams tab"):
                tensorboard.declare_hparams(trainer)


def _source_of_confidence(loader: LoaderEvaluation) -> str:
    if loader.keys.stage != "test" or loader.keys.settings.protocol.operating_point == "fixed":
        return ""
    if loader.has_given_confidence:
        return " (chosen on the validation data)"
    return " (chosen on this test data, as no validation of these weights is known)"
