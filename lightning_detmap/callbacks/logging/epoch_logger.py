"""`EpochLogger`: when the loggers, the drawing process and the console get what."""

from collections.abc import Mapping

import numpy as np
from pytorch_lightning import Trainer

from lightning_detmap.callbacks import internals
from lightning_detmap.callbacks.checkpoints.record import Record
from lightning_detmap.callbacks.checkpoints.search import BestSearch
from lightning_detmap.callbacks.failures import optional_work
from lightning_detmap.callbacks.loaders.epoch import EvaluationEpoch
from lightning_detmap.callbacks.loaders.evaluation import LoaderEvaluation
from lightning_detmap.callbacks.loaders.loop import EvaluationLoop
from lightning_detmap.callbacks.logging import tensorboard
from lightning_detmap.callbacks.logging.console import print_best, print_latest, print_verdict
from lightning_detmap.callbacks.logging.diagnostics import Diagnostics, warn
from lightning_detmap.callbacks.logging.figures import log_figures
from lightning_detmap.callbacks.logging.gallery import Gallery
from lightning_detmap.callbacks.logging.loggers import run_folder
from lightning_detmap.callbacks.logging.predictions import write_predictions
from lightning_detmap.callbacks.logging.renderer import FigureRenderer
from lightning_detmap.callbacks.logging.scalars import ScalarLog


class EpochLogger:
    def __init__(self, prefix: str, figures_every: int, print_table: bool) -> None:
        if not isinstance(figures_every, int | np.integer) or figures_every < 0:
            raise ValueError(f"Expected `figures_every` to be 0, 1, 2..., not {figures_every!r}")
        self._prefix, self._figures_every, self._print_table = prefix, figures_every, print_table
        self._validations = 0
        self.prediction_files: list[str] = []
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
        if stage == "fit":
            for logger in tensorboard.loggers(trainer):
                internals.drop_placeholder_metric(logger)

    def begin_epoch(self, trainer: Trainer, loop: EvaluationLoop) -> list[Gallery | None]:
        """A gallery for each loader, if the coming epoch is drawn."""
        loaders, is_fit = range(len(loop.trackers)), trainer.state.fn == "fit"
        is_real = not (trainer.sanity_checking or internals.is_trial(trainer))
        self._validations += is_fit and is_real
        is_due = self._figures_every and (
            not is_fit or self._validations % self._figures_every == 0
        )
        if not (is_real and is_due and trainer.loggers):
            return [None for _ in loaders]
        if trainer.is_global_zero:
            with optional_work("start the drawing process"):
                self.renderer.start()
        worst = {index: loader.worst_ids() for index, loader in enumerate(self._latest)}
        return [Gallery(trainer.is_global_zero, worst.get(index, [])) for index in loaders]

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
        self._scalars.write(trainer, epoch, self._step)
        if keys := sorted(self._scalars.users_keys):
            sentence = (
                f"Your code also logs {', '.join(keys[:5])}. Those keys keep your values, and the "
                "callback's checkpoints go by its own: to log both, give it a `prefix`."
            )
            self._diagnostics.warn_once(trainer, "keys", sentence)
        if not trainer.is_global_zero:
            return
        self.prediction_files = [
            write_predictions(
                run_folder(trainer, trainer.logger), loader.keys.group, loader.predictions
            )
            for loader in epoch.loaders
            if loader.predictions is not None
        ]
        for loader in epoch.loaders:
            if loader.gallery:
                log_figures(trainer, loader, self._step, self.renderer)
        if trainer.state.fn != "fit":
            self.renderer.finish()

    def write_best(self, trainer: Trainer, epoch: EvaluationEpoch, best: Record | None) -> None:
        self._declare_hparams(trainer)
        if best and epoch.is_complete and trainer.is_global_zero:
            tensorboard.log_best(trainer, self._prefix, best, self._step)

    def end_stage(self, trainer: Trainer, stage: str, search: BestSearch) -> None:
        """By now every progress bar has closed."""
        self.renderer.finish()
        if stage == "fit":
            self._declare_hparams(trainer)
        if not trainer.is_global_zero or not self._print_table:
            return
        if stage == "fit":
            if search.best_record and search.history.latest and self._latest:
                print_verdict(search.best_record, search.history.latest.record)
            print_best(search.best_record, search.best_loaders)
        else:
            print_latest(self._latest)

    def _declare_hparams(self, trainer: Trainer) -> None:
        """Late, so that a declaration of the user's own comes first."""
        if trainer.is_global_zero and not self._has_declared_hparams:
            self._has_declared_hparams = True
            with optional_work("fill TensorBoard's HParams tab"):
                tensorboard.declare_hparams(trainer)
