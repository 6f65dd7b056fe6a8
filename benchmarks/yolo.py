"""The YOLO protocols beside the installed ultralytics package's own matching and AP code."""

import argparse
import os
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch

from benchmarks.interfaces import updated
from benchmarks.timing import DEVICE, print_row, race
from benchmarks.workloads import Workload, generated

os.environ["YOLO_OFFLINE"] = "true"  # or the import looks for a network
from ultralytics.engine.validator import BaseValidator
from ultralytics.utils.metrics import ap_per_class, box_iou


def with_ultralytics(work: Workload) -> float:
    validator = SimpleNamespace(iouv=torch.linspace(0.5, 0.95, 10))
    correct = [
        BaseValidator.match_predictions(
            validator, found["labels"], truth["labels"], box_iou(truth["boxes"], found["boxes"])
        )
        for found, truth in zip(work.preds, work.targets, strict=True)
    ]
    fields = [(work.preds, "scores"), (work.preds, "labels"), (work.targets, "labels")]
    columns = [correct, *([image[key] for image in images] for images, key in fields)]
    return ap_per_class(*(torch.cat(column).cpu().numpy() for column in columns))[5].mean()


def ours(work: Workload, protocol: str) -> float:
    # Weighing F1 makes compute() find the operating point too, as ultralytics always does.
    metric = updated(work, protocol=protocol, fitness_weights={"f1": 1})
    return metric.compute()["map"].item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=DEVICE)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    print_row("", "ratio", "ours ms", "ultralytics ms")
    for detections in (100, 300):
        work = generated(5000, 80, detections, args.seed).to(args.device)
        protocols = {
            name: partial(ours, work, name) for name in ("ultralytics", "yolov5", "yolov5-4.0")
        }
        timings = race({"theirs": partial(with_ultralytics, work), **protocols}, 5)
        theirs = timings.pop("theirs")
        # Its sort is unstable, so tied scores move its result a little.
        np.testing.assert_allclose(timings["ultralytics"].result, theirs.result, atol=1e-5)
        for name, timing in timings.items():
            print_row(
                f"{name}, {detections} detections", theirs.ms / timing.ms, timing.ms, theirs.ms
            )


if __name__ == "__main__":
    main()
