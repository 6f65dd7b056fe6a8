"""Where the time of one case goes: by phase, and by tensor operation."""

import argparse
import copy
from functools import partial

import torch

from benchmarks.interfaces import updated
from benchmarks.peers import CASES
from benchmarks.timing import DEVICE, race
from lightning_detmap.inputs.reader import read_batch

REPEATS = 7


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="?", default="100-detections", choices=CASES)
    parser.add_argument("--device", default=DEVICE)
    args = parser.parse_args()
    work = CASES[args.case](0).to(args.device)
    caps = [1, 10, work.cap]
    feed = partial(updated, work, iou_type=work.iou_type, max_detection_thresholds=caps)
    metric, batches = feed(compute_with_cache=False), work.batches()
    waiting = [copy.deepcopy(metric) for _ in range(REPEATS + 1)]
    phases = {
        "checking and copying": lambda: [read_batch(*b, metric.settings) for b in batches],
        "all updates": feed,
        "compute()": lambda: waiting.pop().compute(),
        "compute() with nothing left to match": metric.compute,
    }
    for name, timing in race(phases, REPEATS).items():
        print(f"{timing.ms:8.1f} ms  {name}")
    torch.set_num_threads(1)  # the profiler sees only this thread
    with torch.profiler.profile() as profile:
        feed().compute()
    key = "self_cpu_time_total" if args.device == "cpu" else "self_device_time_total"
    print(profile.key_averages().table(sort_by=key, row_limit=15))


if __name__ == "__main__":
    main()
