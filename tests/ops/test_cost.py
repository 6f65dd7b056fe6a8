"""What would hurt a GPU or fill memory, counted and not timed."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.workloads import generated, with_masks
from lightning_detmap import MeanAP, mean_ap
from tests.scenes import add_masks, convert, random_images


class Tab(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.largest, self.elements = 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        sizes = [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        self.largest, self.elements = max([self.largest, *sizes]), self.elements + sum(sizes)
        return result


@pytest.fixture
def launches(simulation):
    from benchmarks import launches  # it needs the simulated device

    return launches


def test_an_epoch_of_boxes_needs_few_launches_and_waits(launches):
    cost = launches.cost_of(partial(launches.computed, generated(5000, 80, 100, seed=3).to("sim")))
    assert cost.launches.total() <= 1900
    assert cost.waits.total() <= 40


@pytest.mark.parametrize(("images", "size"), [(96, (640, 480)), (16, (1333, 800))])
def test_an_epoch_of_masks_needs_little_memory_too(images, size, launches):
    work = generated(images, 80, 100, seed=3)
    some = with_masks(replace(work, preds=work.preds[:4], targets=work.targets[:4]), *size).to(
        "sim"
    )
    work = replace(some, preds=some.preds * (images // 4), targets=some.targets * (images // 4))
    cost = launches.DeviceCost()
    launches.computed(some)
    with launches.simulated_device.recording(cost):
        launches.computed(work)
    assert cost.launches.total() <= 1800
    assert cost.waits.total() <= 50
    assert 20 << 20 < cost.peak_bytes <= 256 << 20


def test_launches_do_not_grow_with_classes(launches):
    works = [replace(generated(600, n, 50, seed=0), batch_size=600).to("sim") for n in (3, 1203)]
    few, many = (launches.cost_of(partial(launches.analysed, work)) for work in works)
    assert many.launches.total() < 1.1 * few.launches.total()


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_an_update_is_a_few_launches_and_no_wait(dtype, launches):
    images = [
        convert(convert(side, lambda x: x.to(dtype), ["labels"]), lambda x: x.to("sim"))
        for side in random_images(0, flags=False)
    ]
    cost = launches.cost_of(partial(MeanAP().update, *images, sample_ids=range(8)))
    assert cost.launches.total() <= (5 if dtype == torch.int64 else 15)
    assert cost.waits.total() == 0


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
