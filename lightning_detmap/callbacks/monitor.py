"""`MeanAPMonitor`: evaluates, logs and draws."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer

from lightning_detmap.callbacks import internals
from lightning_detmap.callbacks.checkpoints.record import (
    RECORD_KEY,
    RECORD_VERSION,
    Record,
    check_version,
    make_record,
    scoring_rule,
)
from lightning_detmap.callbacks.failures import optional_work, raise_on_all_ranks
from lightning_detmap.callbacks.loaders.evaluation import Run
from lightning_detmap.callbacks.loaders.identity import SampleOrder
from lightning_detmap.callbacks.loaders.outputs import read_output
from lightning_detmap.callbacks.logging import loggers, tensorboard
from lightning_detmap.callbacks.logging.console import Adviser, print_tables
from lightning_detmap.callbacks.logging.renderer import Painter
from lightning_detmap.metric import MeanAP
from lightning_detmap.names import ClassNames, read_class_names
from lightning_detmap.report import Report
from lightning_detmap.scores import defined_scores


class MeanAPMonitor(internals.AnyCallback):
    """Scores what `validation_step` and `test_step` return. It saves no checkpoints.

    Args:
        metric: The rules to score by. The callback works on copies, and leaves this one empty.
        class_names: A list, or a dict by label.
        extract: `(outputs, batch) -> (preds, targets)`, for a step that returns something else.
        figures_every: Draw at every this many validations, and at each test. 0 never draws.
        confusion_matrix: Whether to compute one.
    """

    def __init__(
        self,
        metric: MeanAP | None = None,
        class_names: ClassNames | None = None,
        extract: Callable[[Any, Any], Any] | None = None,
        figures_every: int = 1,
        confusion_matrix: bool = True,
    ) -> None:
        self.metric = MeanAP() if metric is None else metric
        if not isinstance(self.metric, MeanAP):
            raise ValueError(f"Expected `metric` to be a MeanAP, but got {metric!r:.80}")
        if not isinstance(figures_every, int) or figures_every < 0:
            raise ValueError(f"Expected `figures_every` to be 0, 1, 2..., not {figures_every!r}")
        if self.metric.fitness_weights.keys() - {*defined_scores(self.metric.settings.protocol)}:
            raise ValueError(
                "The default fitness needs 0.5 among `iou_thresholds`: add it, or give the metric "
                "`fitness_weights={'map': 1}`"
            )
        self.class_names = read_class_names(class_names)
        self.extract = extract
        self.figures_every = figures_every
        self.confusion_matrix = confusion_matrix
        self.reports: list[dict[str, Report]] = []  # of the latest evaluation, by loader and type
        self.best_record: Record | None = None
        self._record: Record | None = None  # of the weights that the model has now
        self._runs: list[Run] = []
        self._failure: str | None = None
        self._painter = Painter()
        self._validations = 0
        self._adviser = Adviser()
        self._class_keys: set[str] = set()
        self._declared_hparams = False

    @property
    def report(self) -> Report | None:
        """The latest report of the deciding loader, for the first IoU type."""
        latest = self.reports[: self._deciding_loader + 1]  # a test may have fewer loaders
        return latest[-1][self.metric.iou_type[0]] if latest else None

    @property
    def state_key(self) -> str:
        return "lightning_detmap"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and trainer.global_step == 0:  # a new Trainer; a resume is loaded later
            self._start_afresh()
        super().setup(trainer, pl_module, stage)
        self._record, self._runs, self._declared_hparams = None, [], False
        if stage == "fit":
            tensorboard.drop_placeholder_metric(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._painter.finish()
        # By now every progress bar has closed.
        if not trainer.is_global_zero:
            return
        if stage != "fit":
            for run in self._runs:
                print_tables(run.group, {kind: one.summary() for kind, one in run.reports.items()})
            return
        self._declare_hparams(trainer)
        if best := self.best_record:
            print_tables(f"Best epoch {best['epoch']}, step {best['global_step']}", best["reports"])

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validations += _is_training(trainer)
        stage = "test" if trainer.testing else "val"
        self._failure = None
        self._runs = [
            Run(
                f"{stage}_{index}" if index else stage,
                self.metric._for_callback(self.confusion_matrix, gather=trainer.world_size > 1),
                SampleOrder(loader, trainer.world_size),
                self._draws(trainer),
            )
            for index, loader in enumerate(internals.evaluation_loaders(trainer))
        ]
        if sum(run.order.pin() for run in self._runs):
            internals.restart_loaders(trainer)
        if self._draws(trainer):
            self._painter.warm_up()

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        run, step = (
            self._runs[dataloader_idx],
            "test_step" if trainer.testing else "validation_step",
        )
        try:
            if not self._failure:
                found = self.extract(outputs, batch) if self.extract else outputs
                run.add(read_output(found, batch, "extract" if self.extract else step), batch_idx)
        except ValueError as error:
            if trainer.world_size == 1:
                raise
            # The other ranks can only be told where they all meet.
            self._failure = f"On rank {trainer.global_rank}, in batch {batch_idx}: {error}"
        if batch_idx == 0 and run.order.ranks_in_step:
            raise_on_all_ranks(self._failure, trainer.world_size)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._unpin()
        raise_on_all_ranks(self._failure, trainer.world_size)
        for run in self._runs:
            run.finish(self.class_names)
        if trainer.sanity_checking:
            return
        self.reports = [run.reports for run in self._runs]
        self._log_scores(trainer, pl_module)
        for run in self._runs:
            self._adviser.explain(trainer, run, self.class_names)
        if not trainer.testing and self._deciding_loader < len(self._runs):
            self._record = make_record(trainer, self._runs[self._deciding_loader])

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        step = internals.logging_step(trainer)
        if _is_training(trainer):
            self._keep_if_best(trainer)
        if not trainer.is_global_zero:
            return
        for run in self._runs:
            loggers.log_class_scores(trainer, run, step)
            if run.gallery:
                loggers.log_figures(trainer, run, step, self._painter)
        if _is_training(trainer):
            self._declare_hparams(trainer)
            if self.best_record:
                tensorboard.log_best(trainer, self.best_record, step)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_validation_start(trainer, pl_module)

    def on_test_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self.on_validation_batch_end(*args, **kwargs)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_validation_epoch_end(trainer, pl_module)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_validation_end(trainer, pl_module)

    def on_train_batch_start(self, *args: Any, **kwargs: Any) -> None:
        self._record = None

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        callbacks = internals.callbacks_of(trainer)
        averaging = [other for other in callbacks if internals.is_a(other, "WeightAveraging")]
        if any(other.should_update(epoch_idx=trainer.current_epoch) for other in averaging):
            self._record = None

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if any(
            internals.is_a(c, "StochasticWeightAveraging") for c in internals.callbacks_of(trainer)
        ):
            self._record = None  # it now puts weights in place that were never validated
        super().on_train_end(trainer, pl_module)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._unpin()
        self._painter.finish()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._record:
            checkpoint[RECORD_KEY] = self._record

    def state_dict(self) -> dict[str, Any]:
        return {"version": RECORD_VERSION, "rule": self._rule(), "best_record": self.best_record}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Done in `on_load_checkpoint`, which knows whether training resumes."""

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        state = checkpoint.get("callbacks", {}).get(self.state_key)
        if not state:
            return
        check_version(state)
        if trainer.state.fn != "fit":
            self._load_for_evaluation(state)
            return
        rule = self._rule()
        changed = [name for name in rule if state["rule"].get(name, rule[name]) != rule[name]]
        if changed and trainer.is_global_zero:
            warnings.warn(
                f"The scoring rule has changed since this checkpoint ({', '.join(changed)}), so "
                "the search for the best model starts afresh. Earlier checkpoints stay on disk.",
                stacklevel=1,
            )
        self._resume(trainer, state, comparable=not changed)

    # What MeanAPCallback changes

    _deciding_loader = 0

    def _rule(self) -> dict[str, Any]:
        return scoring_rule(self.metric)

    def _keep_if_best(self, trainer: Trainer) -> None:
        if _fitness(self._record) > _fitness(self.best_record):
            self.best_record = self._record

    def _start_afresh(self) -> None:
        self.best_record, self._validations = None, 0

    def _resume(self, trainer: Trainer, state: dict[str, Any], comparable: bool) -> None:
        self.best_record = state["best_record"] if comparable else None

    def _load_for_evaluation(self, state: dict[str, Any]) -> None:
        pass

    # Steps

    def _draws(self, trainer: Trainer) -> bool:
        if not (self.figures_every and trainer.loggers and trainer.is_global_zero):
            return False
        if trainer.sanity_checking or internals.is_trial(trainer):
            return False
        return not _is_training(trainer) or self._validations % self.figures_every == 0

    def _declare_hparams(self, trainer: Trainer) -> None:
        """Late, so that a declaration of the user's own comes first."""
        if not self._declared_hparams:
            self._declared_hparams = True
            with optional_work("fill TensorBoard's HParams tab"):
                tensorboard.declare_hparams(trainer)

    def _unpin(self) -> None:
        for run in self._runs:
            run.order.unpin()

    def _log_scores(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for run in self._runs:
            for name, value in run.scores().items():
                key = f"{run.group}/{name}"
                if math.isnan(value):
                    internals.withdraw(trainer, key)
                else:
                    # Every rank has the same value: "max" passes it on, where "mean" would round.
                    pl_module.log(key, value, name == "fitness", sync_dist=True, reduce_fx="max")
        # `log` would cost a collective per class, so these go to the loggers directly.
        by_class = {key: ap for run in self._runs for key, (_, ap) in run.class_scores().items()}
        for key in self._class_keys - by_class.keys():
            internals.withdraw(trainer, key)
        self._class_keys = set(by_class)
        trainer.callback_metrics.update({key: torch.tensor(ap) for key, ap in by_class.items()})


def _is_training(trainer: Trainer) -> bool:
    return trainer.state.fn == "fit" and not trainer.sanity_checking


def _fitness(record: Record | None) -> float:
    fitness = record["scores"]["fitness"] if record else None
    return -math.inf if fitness is None else fitness
