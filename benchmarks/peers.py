"""From per-image tensors to COCO's twelve figures, beside the fastest other evaluators."""

import argparse
import contextlib
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks import evaluators
from benchmarks.timing import DEVICE, print_row, race
from benchmarks.workloads import (
    Workload,
    federated,
    generated,
    rotated,
    voc,
    with_keypoints,
    with_masks,
)

CASES: dict[str, Callable[[int], Workload]] = {
    "voc": lambda seed: voc(),
    "100-detections": partial(generated, 5000, 80, 100),
    "300-detections": partial(generated, 5000, 80, 300),
    "dense": partial(generated, 1500, 1, 300, crowded=150),
    "long-tail": partial(generated, 5000, 1203, 300),
    "large": partial(generated, 50_000, 365, 100),
    "tenth-of-large": partial(generated, 5000, 365, 100),
    "small": lambda seed: replace(generated(200, 80, 100, seed), batch_size=4),
    "tiny": lambda seed: replace(generated(200, 3, 30, seed), batch_size=4),
    "batches-of-1": lambda seed: replace(generated(5000, 80, 100, seed), batch_size=1),
    "busy-core": partial(generated, 5000, 80, 100),
    "masks": lambda seed: with_masks(generated(200, 80, 50, seed)),
    "odd-shape": lambda seed: replace(generated(2300, 17, 170, seed), batch_size=12),
    "keypoints": lambda seed: with_keypoints(generated(5000, 1, 20, seed), seed),
    "rotated": lambda seed: rotated(generated(5000, 15, 100, seed)),
    "lvis": lambda seed: federated(generated(5000, 1203, 300, seed), 1203, seed),
}
COLUMNS = ["ours", *evaluators.PEERS, "torchmetrics"]
WITH_TORCHMETRICS = {"voc", "100-detections", "small", "masks"}  # it takes minutes on the others


@contextlib.contextmanager
def busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def run_case(name: str, device: str, seed: int, repeats: int) -> list[object]:
    work = CASES[name](seed).to(device)
    peers = evaluators.peers_for(work)
    contestants = {"ours": evaluators.ours, **peers}
    with busy_core() if name == "busy-core" else contextlib.nullcontext():
        timings = race({key: partial(run, work) for key, run in contestants.items()}, repeats)
    if name in WITH_TORCHMETRICS and repeats > 3:
        timings |= race({"torchmetrics": partial(evaluators.torchmetrics, work)}, 1)
    ours = timings["ours"]
    for peer, timing in timings.items():
        # Like pycocotools, some peers give no headline AP when 100 is not among the caps.
        first = int(work.cap != 100 and timing.result[0] == -1)
        tolerance = 1e-4 if peer == "torchmetrics" else 1e-7  # it converts boxes in float32
        np.testing.assert_allclose(
            timing.result[first:], ours.result[first:], rtol=0, atol=tolerance, err_msg=peer
        )
    ratio = min(timings[peer].ms for peer in peers) / ours.ms
    return [name, f"{ratio:.1f}x", *(timings[key].ms if key in timings else "" for key in COLUMNS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--device", default=DEVICE)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    print_row("case", "ratio", *(f"{key} ms" for key in COLUMNS))
    for name in args.cases:
        try:
            print_row(*run_case(name, args.device, args.seed, args.repeats))
        except FileNotFoundError as error:
            print(f"Skipping {name}: {error}")


if __name__ == "__main__":
    main()
