"""Every other interface on a small and a large input: protocols, reports, figures, the callback."""

import argparse
import logging
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from benchmarks.timing import DEVICE, print_row, quiet, race
from benchmarks.workloads import (
    HEIGHT,
    WIDTH,
    Workload,
    federated,
    generated,
    rotated,
    with_keypoints,
)
from lightning_detmap import MeanAP, MeanAPCallback, Report, figures, mean_ap
from lightning_detmap.figures.canvas import render, to_png
from lightning_detmap.figures.data import PlotData


def updated(work: Workload, method: str = "update", **options: Any) -> MeanAP:
    options = {"iou_type": work.iou_type, **work.options, **options}
    metric = MeanAP(warn_on_many_detections=False, **options)
    for batch in work.batches():
        getattr(metric, method)(*batch)
    return metric


def whole_report(work: Workload) -> Report:
    """With every analysis that the callback logs or draws."""
    report = updated(work, confusion_matrix=True, error_analysis=True).report()
    PlotData.of(report), report.summary(), report.worst_images, report.images_checksum
    report.suspect_labels, report.missing_labels  # noqa: B018
    return report


class Replay(pl.LightningModule):
    """Hands back ready predictions, and notes how long each validation keeps it from training."""

    def __init__(self, work: Workload) -> None:
        super().__init__()
        self.batches, self.image = work.batches(), torch.rand(3, HEIGHT, WIDTH)
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.stopped, self.pauses = 0.0, []

    def training_step(self, batch: int) -> torch.Tensor:
        if self.stopped:
            self.pauses.append(1e3 * (time.perf_counter() - self.stopped))
        time.sleep(2)  # a very short epoch
        self.stopped = time.perf_counter()
        return self.weight * 1

    def validation_step(self, batch: int) -> dict[str, Any]:
        preds, targets = self.batches[batch]
        return {"preds": preds, "targets": targets, "images": [self.image] * len(preds)}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters())


def pauses(work: Workload, callbacks: list[pl.Callback], repeats: int) -> tuple[float, float]:
    """The median pause between epochs, and the time from the last step to the end of `fit`."""
    model = Replay(work)
    loaders = [DataLoader(range(count), batch_size=None) for count in (1, len(model.batches))]
    with tempfile.TemporaryDirectory() as folder, quiet():
        pl.Trainer(
            callbacks=callbacks,
            accelerator="cpu",
            max_epochs=repeats + 1,
            num_sanity_val_steps=0,
            default_root_dir=folder,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(model, *loaders)
        return statistics.median(model.pauses), 1e3 * (time.perf_counter() - model.stopped)


def with_subsets(work: Workload) -> list[float]:
    names = [f"subset {i % 5}" for i in range(len(work.preds))]
    report = mean_ap(work.preds, work.targets, subsets=names, warn_on_many_detections=False)
    return [subset.fitness for subset in report.subsets.values()]


def coco_files(work: Workload) -> None:
    with tempfile.TemporaryDirectory() as folder:
        MeanAP().tm_to_coco(f"{folder}/a", work.preds, work.targets)
        MeanAP.coco_to_tm(f"{folder}/a_preds.json", f"{folder}/a_target.json")


def rows(images: int, batch_size: int, args: argparse.Namespace) -> Iterator[tuple[str, float]]:
    """Each one's name and milliseconds."""
    seed, repeats, plain = args.seed, args.repeats, generated(images, 80, 100, args.seed)
    work, *others = (
        replace(one, batch_size=batch_size).to(args.device)
        for one in (
            plain,
            with_keypoints(generated(images, 1, 20, seed), seed),
            rotated(plain),
            federated(generated(images, 1203, 300, seed), 1203, seed),
        )
    )
    kinds = dict(zip(["boxes", "keypoints", "rotated boxes", "LVIS"], [work, *others], strict=True))
    report = whole_report(work)
    calls: dict[str, Callable[[], Any]] = {
        **{
            f"compute(), {name}": lambda name=name: updated(work, protocol=name).compute()
            for name in ("coco", "ultralytics", "voc12")
        },
        "extended_summary": lambda: updated(work, extended_summary=True).compute(),
        "forward() on every batch": lambda: updated(work, "forward").compute(),
        "fitness with its error": lambda: updated(work).report().summary(),
        **{f"whole report, {kind}": partial(whole_report, one) for kind, one in kinds.items()},
        "five subsets' fitness": partial(with_subsets, work),
        "threshold_for()": partial(report.threshold_for, recall=0.1),
        **{
            f"figure {name}": lambda name=name: to_png(render(getattr(figures, name)(report)))
            for name in figures.__all__
        },
    }
    for name, call in calls.items():
        yield name, race({name: call}, repeats)[name].ms
    yield "COCO files, written and read", race({"": partial(coco_files, work)}, 0)[""].ms
    yield "pause between epochs, no callback", pauses(work, [], 2)[0]
    for kind, one in kinds.items():
        metric = MeanAP(iou_type=one.iou_type, **one.options)
        between, at_end = pauses(one, [MeanAPCallback(metric)], 2)
        yield f"pause between epochs, {kind}", between
        yield f"last epoch, {kind}", at_end


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=DEVICE)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    logging.disable(logging.INFO)
    print_row("", "200 images, ms", "5,000, ms")
    for (name, small), (_, large) in zip(rows(200, 4, args), rows(5000, 32, args), strict=True):
        print_row(name, small, large)


if __name__ == "__main__":
    main()
