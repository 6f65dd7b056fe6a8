"""Kernel launches, waits and memory that a GPU would need, counted on the simulated device.

These are counts, not times. Composite operations are weighed as CUDA runs them.
"""

import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.timing import print_row, quiet
from benchmarks.workloads import Workload, generated, with_masks
from lightning_detmap import MeanAP
from tests import simulated_device

# Launches and waits. Any other operation is one launch.
WEIGHTS = {
    **dict.fromkeys(["empty", "empty_strided", "resize_"], (0, 0)),
    **dict.fromkeys(["sort", "topk"], (12, 0)),
    **dict.fromkeys(["_local_scalar_dense", "equal"], (1, 1)),
    "nonzero": (3, 1),
    "_unique2": (16, 1),
    "bincount": (4, 2),
}


class DeviceCost:
    """Give it to `simulated_device.recording`."""

    def __init__(self) -> None:
        self.launches: Counter[str] = Counter()
        self.waits: Counter[str] = Counter()
        self.peak_bytes = 0
        self._live: dict[int, int] = {}

    def append(self, call: simulated_device.Call) -> None:
        name = call.op.overloadpacket.__name__
        launches, waits = WEIGHTS.get(name, (1, 0))
        if name == "_copy_from":
            waits = call.args[0].device != call.args[1].device
        elif name == "repeat_interleave":
            launches, waits = 2, 2 * (call.kwargs.get("output_size") is None)
        self.launches[name] += launches
        self.waits[name] += waits
        given = {id(one) for one in tree_leaves((call.args, call.kwargs))}
        for result in tree_leaves(call.result):
            if torch.is_tensor(result) and id(result) not in given and result.numel():
                storage = result.untyped_storage()
                self._live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._live.pop, id(storage), None)
        self.peak_bytes = max(self.peak_bytes, sum(self._live.values()))


def cost_of(run: Callable[[], Any]) -> DeviceCost:
    """Of a second run, when constants are on the device already."""
    cost = DeviceCost()
    with quiet():
        run()
        with simulated_device.recording(cost):
            run()
    return cost


def epoch(work: Workload, **options: Any) -> MeanAP:
    metric = MeanAP(iou_type=work.iou_type, **work.options, **options).to("sim")
    for batch in work.batches():
        metric.update(*batch)
    return metric


def computed(work: Workload) -> None:
    epoch(work).compute()


def analysed(work: Workload) -> None:
    epoch(work, confusion_matrix=True, error_analysis=True).report().to_dict()


def main() -> None:
    boxes = partial(generated, 5000, 80, 100, 0)
    cases = {
        "5,000 x 100, compute()": (computed, boxes),
        "5,000 x 100, whole report": (analysed, boxes),
        "dense, compute()": (computed, partial(generated, 1500, 1, 300, 0, crowded=150)),
        "96 x 100 masks, 640 x 480": (computed, lambda: with_masks(generated(96, 80, 100, 0))),
        "16 x 100 masks, 1333 x 800": (
            computed,
            lambda: with_masks(generated(16, 80, 100, 0), 1333, 800),
        ),
    }
    print_row("", "launches", "waits", "extra MiB")
    for name, (run, make) in cases.items():
        cost = cost_of(partial(run, make().to("sim")))
        print_row(name, cost.launches.total(), cost.waits.total(), cost.peak_bytes >> 20)


if __name__ == "__main__":
    main()
