"""From per-image tensors to COCO's twelve figures, beside the fastest other evaluators."""

import argparse
import contextlib
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from tabulate import tabulate

from benchmarks import evaluators
from benchmarks.timing import DEVICE, race
from benchmarks.workloads import Workload, generated, voc, with_masks

CASES: dict[str, Callable[[int], Workload]] = {
    "voc": lambda seed: voc(),
    "100-detections": partial(generated, 5000, 80, 100),
    "300-detections": partial(generated, 5000, 80, 300),
    "dense": partial(generated, 1500, 1, 300, crowded=150),
    "long-tail": partial(generated, 5000, 1203, 300),
    "large": partial(generated, 50_000, 365, 100),
    "tenth-of-large": partial(generated, 5000, 365, 100),
    "small": lambda seed: replace(generated(200, 80, 100, seed), batch_size=4),
    "batches-of-1": lambda seed: replace(generated(5000, 80, 100, seed), batch_size=1),
    "busy-core": partial(generated, 5000, 80, 100),
    "masks": lambda seed: with_masks(generated(200, 80, 50, seed)),
    "odd-shape": lambda seed: replace(generated(2300, 17, 170, seed), batch_size=12),
}
WITH_TORCHMETRICS = {"voc", "100-detections", "small", "masks"}  # it takes minutes on the others


@contextlib.contextmanager
def busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def run_case(name: str, device: str, seed: int, repeats: int) -> dict[str, object]:
    work = CASES[name](seed).to(device)
    contestants = {"ours": evaluators.ours, **evaluators.PEERS}
    with busy_core() if name == "busy-core" else contextlib.nullcontext():
        timings = race({key: partial(run, work) for key, run in contestants.items()}, repeats)
    if name in WITH_TORCHMETRICS:
        timings |= race({"torchmetrics": partial(evaluators.torchmetrics, work)}, 1)
    ours = timings["ours"]
    for peer, timing in timings.items():
        # Like pycocotools, some peers give no headline AP when 100 is not among the caps.
        first = int(work.cap != 100 and timing.result[0] == -1)
        tolerance = 1e-4 if peer == "torchmetrics" else 1e-7  # it converts boxes in float32
        np.testing.assert_allclose(
            timing.result[first:], ours.result[first:], rtol=0, atol=tolerance, err_msg=peer
        )
    ratio = min(timings[peer].ms for peer in evaluators.PEERS) / ours.ms
    return {"case": name, "ratio": ratio, **{f"{key} ms": t.ms for key, t in timings.items()}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--device", default=DEVICE)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    rows = []
    for name in args.cases:
        try:
            rows.append(run_case(name, args.device, args.seed, args.repeats))
        except FileNotFoundError as error:
            print(f"Skipping {name}: {error}")
    print(tabulate(rows, headers="keys", tablefmt="github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
