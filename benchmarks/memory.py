"""Peak memory on 50,000 images, less the input's, each evaluator in its own process (Linux)."""

import ctypes
import multiprocessing
import re
from pathlib import Path

from benchmarks import evaluators
from benchmarks.interfaces import updated
from benchmarks.peers import CASES
from benchmarks.timing import print_row, quiet

CONTESTANTS = {"ours": evaluators.ours, **evaluators.PEERS}


def peak_mib(name: str) -> float:
    def status(field: str) -> float:
        return (
            int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
        )

    work = CASES["large"](0)
    ctypes.CDLL(None).malloc_trim(0)  # or memory freed after generating would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    with quiet():
        CONTESTANTS[name](work)
    return status("VmHWM") - before


def main() -> None:
    print_row("", "peak MiB")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name, peak in zip(CONTESTANTS, pool.imap(peak_mib, CONTESTANTS), strict=True):
            print_row(name, peak)
    metric = updated(CASES["100-detections"](0), confusion_matrix=True, error_analysis=True)
    state = metric.metric_state["records"]
    print(f"\nGathered: {len(state) / 500_000:.1f} bytes per detection, with every analysis")


if __name__ == "__main__":
    main()
