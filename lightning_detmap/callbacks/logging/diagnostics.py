"""Warnings about an epoch's scores and about the set-up, each given once and on rank 0."""

import math
import warnings
from collections.abc import Iterator, Mapping

from pytorch_lightning import Trainer

from lightning_detmap.callbacks.internals import callbacks_of
from lightning_detmap.callbacks.loaders.epoch import EvaluationEpoch
from lightning_detmap.callbacks.loaders.evaluation import LoaderEvaluation
from lightning_detmap.callbacks.logging.hints import hints
from lightning_detmap.callbacks.logging.position_hints import position_hints


def warn(trainer: Trainer, sentence: str) -> None:
    if trainer.is_global_zero:
        warnings.warn(sentence, stacklevel=1)


class Diagnostics:
    def __init__(self) -> None:
        self._said: set[str] = set()

    def warn_once(self, trainer: Trainer, topic: str, sentence: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            warn(trainer, sentence)

    def review(self, trainer: Trainer, epoch: EvaluationEpoch, names: Mapping[int, str]) -> None:
        if not trainer.is_global_zero:
            return
        for index, loader in enumerate(epoch.loaders):
            if math.isnan(loader.fitness):
                warn(trainer, _no_fitness(loader, trainer.current_epoch))
            sentences = dict(_about_the_loader(loader, trainer, epoch.loop.is_limited(index)))
            sentences.update(_about_watchers(loader, trainer))
            for report in loader.reports.values():
                sentences.update(hints(report, names))
                sample, settings = loader.coordinates, loader.keys.settings
                sentences.update(position_hints(report, sample, settings, trainer.precision))
            for topic, sentence in sentences.items():
                self.warn_once(trainer, topic, sentence)


def _no_fitness(loader: LoaderEvaluation, epoch: int) -> str:
    some = any(report.instances.any() for report in loader.reports.values())
    cause = "no targets or detections for a score that it weighs" if some else "no targets"
    return (
        f"There is no {loader.keys.group}/fitness in epoch {epoch}: the data had {cause}, so this "
        "can't be the best model."
    )


def _about_the_loader(
    loader: LoaderEvaluation, trainer: Trainer, is_limited: bool
) -> Iterator[tuple[str, str]]:
    identities, counts = loader.identities, loader.counts
    if trainer.world_size > 1 and (counts.unknown or (identities and not identities.is_certain)):
        yield (
            "no ids",
            "This loader's images can't be told apart by position, so any that ranks share "
            "count twice: return 'sample_ids' from the step, beside 'preds' and 'targets'.",
        )
    if identities and identities.left_out and not is_limited and not counts.unknown:
        yield (
            "left out",
            f"The {loader.keys.group} loader leaves out {identities.left_out} of its samples, so "
            "they are not scored: check `drop_last`, and any sampler or batch sampler of your own.",
        )
    if counts.skipped:
        yield (
            "skipped",
            f"The step gave None or no predictions for {counts.skipped} of {counts.batches} "
            "batches, so their images are not scored. To count their targets as missed, give "
            "empty predictions.",
        )
    if counts.not_given:
        yield (
            "not given",
            f"The module passed on only {counts.images} of the {counts.images + counts.not_given} "
            "images in its batches, so the others are not scored, and nor are their false "
            "positives. To score them all, return them from the step, or give `predict`.",
        )
    counted = next(iter(loader.reports.values())).images
    if counts.given_ids >= 2 * counted > 0:
        yield (
            "repeated ids",
            f"Only {counted} of {counts.images} images count, as the others repeat their "
            "'sample_ids': give each image an id of its own, such as its dataset index.",
        )


def _about_watchers(loader: LoaderEvaluation, trainer: Trainer) -> Iterator[tuple[str, str]]:
    watchers = [(other, getattr(other, "monitor", None)) for other in callbacks_of(trainer)]
    watchers += [(config.scheduler, config.monitor) for config in trainer.lr_scheduler_configs]
    for watcher, key in watchers:
        if getattr(watcher, "mode", None) == "min" and isinstance(key, str) and key in loader.keys:
            name = type(watcher).__name__
            yield f"mode of {name}", f"{name} looks for the lowest {key}: pass mode='max'."
