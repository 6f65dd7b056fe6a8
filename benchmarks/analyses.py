"""The callback's whole report, and `compare`, beside hotcoco's error types and bootstrap."""

import argparse
from dataclasses import replace
from functools import partial
from typing import Any

import hotcoco

from benchmarks.evaluators import hotcoco_evaluation
from benchmarks.interfaces import updated, whole_report
from benchmarks.peers import CASES
from benchmarks.timing import DEVICE, print_row, quiet, race
from benchmarks.workloads import Workload
from lightning_detmap import compare

RESAMPLES = 20  # of a bootstrap's 1,000, which take minutes


def with_hotcoco(work: Workload) -> Any:
    evaluation = hotcoco_evaluation(work)
    evaluation.run()
    evaluation.tide_errors()
    return evaluation


def comparisons(work: Workload) -> tuple[float, float]:
    """Ours starts from matched records, as the bootstrap does, and has to find the influences."""
    other = replace(work, preds=[one | {"boxes": one["boxes"] + 1} for one in work.preds])
    metrics = [updated(one, compute_with_cache=False) for one in (work, other)]
    with quiet():
        evaluations = [with_hotcoco(one) for one in (work, other)]
    ours = race({"": lambda: compare(*(metric.report() for metric in metrics))}, 3)[""].ms
    sizes = {str(n): partial(hotcoco.compare, *evaluations, n_bootstrap=n) for n in (0, RESAMPLES)}
    fixed, sampled = (timing.ms for timing in race(sizes, 1).values())
    return ours, fixed + (sampled - fixed) * 1000 / RESAMPLES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["voc", "100-detections"])
    parser.add_argument("--device", default=DEVICE)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    print_row("", "ratio", "ours ms", "hotcoco ms")
    for name in args.cases:
        try:
            work = CASES[name](args.seed).to(args.device)
        except FileNotFoundError as error:
            print(f"Skipping {name}: {error}")
            continue
        runs = {"ours": partial(whole_report, work), "hotcoco": partial(with_hotcoco, work)}
        ours, theirs = (timing.ms for timing in race(runs, 7).values())
        print_row(f"{name}, whole report", f"{theirs / ours:.1f}x", ours, theirs)
        ours, theirs = comparisons(work)
        print_row(f"{name}, compare", f"{theirs / ours:.0f}x", ours, theirs)


if __name__ == "__main__":
    main()
