"""What would hurt a GPU or fill memory, counted and not timed."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_detmap import MeanAP, mean_ap
from tests.scenes import add_masks, convert, random_images

# These make the host wait for the device: they return a value, or a size that depends on values.
READS = (
    "_local_scalar_dense",
    "nonzero",
    "unique",
    "bincount",
    "repeat_interleave",
    "equal",
    "_copy_from",
)


class Tab(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.largest, self.elements = Counter(), 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.calls[func.__name__] += 1
        sizes = [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        self.largest, self.elements = max([self.largest, *sizes]), self.elements + sum(sizes)
        return result

    def append(self, call):
        self.calls[call.op.__name__] += 1

    @property
    def operations(self):
        return self.calls.total()

    @property
    def reads(self):
        return sum(n for name, n in self.calls.items() if any(read in name for read in READS))


def tabs(simulation, preds, targets):
    """The operations of `update` and of `compute`, on the simulated device."""
    images = [convert(side, lambda x: x.to("sim")) for side in (preds, targets)]
    mean_ap(*images).summary()  # fills the caches
    metric = MeanAP()
    update, compute = Tab(), Tab()
    with simulation.recording(update):
        metric.update(*images, sample_ids=range(len(preds)))
    with simulation.recording(compute):
        metric.compute()
    return update, compute


def test_operations_do_not_grow_with_images_or_classes(simulation):
    preds, targets = random_images(0)
    small = tabs(simulation, preds, targets)
    for shift in (0, 10):
        copies = [
            [image | {"labels": image["labels"] + shift * i} for i in range(40) for image in side]
            for side in (preds, targets)
        ]
        for few, many in zip(small, tabs(simulation, *copies), strict=True):
            assert many.operations <= few.operations + 25
            assert many.reads <= few.reads + 4
    assert small[0].operations <= 14
    assert small[0].reads == 0 < small[1].reads


def test_an_update_never_reads_from_the_device():
    """Meta tensors have no values, so any read raises."""
    images = [convert(add_masks(side), lambda x: x.to("meta")) for side in random_images(0)]
    metric = MeanAP(iou_type=("bbox", "segm"))
    metric.update(*images)
    assert metric.update_count == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_an_update_never_waits_for_the_gpu():
    images = [convert(add_masks(side), torch.Tensor.cuda) for side in random_images(0)]
    metric = MeanAP(iou_type=("bbox", "segm"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        metric.update(*images)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert metric.metric_state["records"].is_cuda


def test_forward_does_not_slow_down_over_an_epoch():
    metric, images = MeanAP(), random_images(0)
    work = []
    for _ in range(12):
        with Tab() as tab:
            metric(*images)
        work.append(tab.elements)
    assert work[-1] == work[1]


def test_state_takes_at_most_24_bytes_per_detection():
    from benchmarks.workloads import generated

    work, metric = (
        generated(100, 80, 100, seed=5),
        MeanAP(confusion_matrix=True, error_analysis=True),
    )
    metric.update(work.preds, work.targets)
    assert len(metric.metric_state["records"]) <= 24 * 100 * 100


def one_image(found, truth):
    scores = torch.linspace(1, 0.3, len(found))
    preds = {"boxes": found, "scores": scores, "labels": torch.zeros(len(found)).long()}
    return [preds], [{"boxes": truth, "labels": torch.zeros(len(truth)).long()}]


@pytest.mark.parametrize(
    "options", [{"protocol": "ultralytics"}, {"max_detection_thresholds": [30_000]}]
)
def test_a_huge_image_needs_no_huge_tensor(options):
    corner = torch.rand(5000, 2, generator=torch.Generator().manual_seed(0)) * 1000
    truth = torch.cat([corner, corner + 40], 1)
    with Tab() as tab:
        report = mean_ap(
            *one_image(truth.repeat(6, 1), truth),
            confusion_matrix=True,
            error_analysis=True,
            **options,
        )
        assert report.to_dict()["scores"]["recall"] == 1
    assert tab.largest < 1_000_000


def test_work_on_a_chain_grows_about_linearly():
    def work(links):
        left = 4.0 * torch.arange(links)[:, None]
        truth = left * torch.tensor([1, 0, 1, 0]) + torch.tensor([0, 0, 20, 20])
        with Tab() as tab:
            report = mean_ap(
                *one_image(truth + torch.tensor([1, 0, 1, 0]), truth), protocol="ultralytics"
            )
            assert report.recall == 1
        return tab.elements

    assert work(1200) < 3 * work(600)
