"""What the callbacks tell the user on rank 0: warnings and tables."""

import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from pytorch_lightning import Trainer

from lightning_detmap.callbacks.internals import callbacks_of
from lightning_detmap.callbacks.loaders.evaluation import Run
from lightning_detmap.callbacks.logging.hints import hints
from lightning_detmap.table import class_table


class Adviser:
    def __init__(self) -> None:
        self._said: set[str] = set()

    def say_once(self, trainer: Trainer, topic: str, sentence: str) -> None:
        if trainer.is_global_zero and topic not in self._said:
            self._said.add(topic)
            warnings.warn(sentence, stacklevel=1)

    def explain(self, trainer: Trainer, run: Run, class_names: Mapping[int, str]) -> None:
        if not trainer.is_global_zero:
            return
        if math.isnan(run.fitness):
            some = any(report.instances.any() for report in run.reports.values())
            cause = "no targets for a score that it weighs" if some else "no targets"
            warnings.warn(
                f"There is no {run.group}/fitness in epoch {trainer.current_epoch}: the data had "
                f"{cause}, so this can't be the best model.",
                stacklevel=1,
            )
        sentences = dict(_about_the_set_up(trainer, run))
        for report in run.reports.values():
            sentences.update(hints(report, class_names, run.box_sample, trainer.precision))
        for topic, sentence in sentences.items():
            self.say_once(trainer, topic, sentence)


def _about_the_set_up(trainer: Trainer, run: Run) -> Iterator[tuple[str, str]]:
    if run.lacks_ids and trainer.world_size > 1:
        yield (
            "no ids",
            "This loader's images can't be told apart by position, so any that ranks share "
            "count twice: return 'sample_ids' from the step, beside 'preds' and 'targets'.",
        )
    counted = next(iter(run.reports.values())).images
    if run.images_seen >= 2 * counted > 0:
        yield (
            "repeated ids",
            f"Only {counted} of {run.images_seen} images count, as the others repeat their "
            "'sample_ids': give each image an id of its own, such as its dataset index.",
        )
    for other in callbacks_of(trainer):
        key = getattr(other, "monitor", None)
        if getattr(other, "mode", None) == "min" and run.logs(key):
            yield "mode", f"{type(other).__name__} looks for the lowest {key}: pass mode='max'."


def print_tables(title: str, summaries: Mapping[str, Mapping[str, Any]]) -> None:
    for iou_type, summary in summaries.items():
        fitness, confidence = summary["scores"]["fitness"], summary["confidence"]
        facts = [f"{summary['protocol']} {iou_type}"]
        facts += [] if fitness is None else [f"fitness {fitness:.4f}"]
        facts += [] if confidence is None else [f"P and R at confidence {confidence:.3g}"]
        print(f"\n{title}: {', '.join(facts)}\n{class_table(summary)}", flush=True)
