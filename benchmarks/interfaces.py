"""Every other interface on a small and a large input: protocols, reports, figures, the callback."""

import argparse
import logging
import statistics
import tempfile
import time
from dataclasses import replace
from functools import partial
from typing import Any

import pytorch_lightning as pl
import torch
from tabulate import tabulate
from torch.utils.data import DataLoader

from benchmarks import evaluators
from benchmarks.timing import DEVICE, quiet, race
from benchmarks.workloads import HEIGHT, WIDTH, Workload, generated
from lightning_detmap import MeanAP, MeanAPCallback, Report, figures
from lightning_detmap.figures.canvas import render, to_png
from lightning_detmap.figures.data import PlotData
from lightning_detmap.rules.protocols import PRESETS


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


def time_interfaces(work: Workload, repeats: int) -> dict[str, float]:
    report = updated(work, confusion_matrix=True).report()
    metric_calls = {
        f"compute(), {name}": lambda name=name: updated(work, protocol=name).compute()
        for name, rules in PRESETS.items()
        if name == rules.name
    } | {
        "report()": lambda: updated(work).report(),
        "report(), confusion matrix": lambda: updated(work, confusion_matrix=True).report(),
        "extended_summary": lambda: updated(work, extended_summary=True).compute(),
        "forward() on every batch": lambda: updated(work, "forward").compute(),
    }
    drawing = {
        f"figure {name}": lambda name=name: to_png(render(getattr(figures, name)(report)))
        for name in figures.__all__
    }
    timings = race(metric_calls, repeats) | race(drawing, repeats)
    timings |= race({"torchmetrics, no figures": partial(evaluators.torchmetrics, work)}, 1)
    times = {name: timing.ms for name, timing in timings.items()}
    times["pause between epochs, no callback"], _ = pauses(work, [], repeats)
    between, at_end = pauses(work, [MeanAPCallback()], repeats)
    return times | {"pause between epochs, callback": between, "last epoch, callback": at_end}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=DEVICE)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    logging.disable(logging.INFO)
    sizes = {
        "200 images, ms": replace(generated(200, 80, 100, args.seed), batch_size=4),
        "5,000 images, ms": generated(5000, 80, 100, args.seed),
    }
    columns = [time_interfaces(work.to(args.device), args.repeats) for work in sizes.values()]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    print(tabulate(rows, ["", *sizes], tablefmt="github", floatfmt=".0f"))


if __name__ == "__main__":
    main()
