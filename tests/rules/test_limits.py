import numpy as np
import pytest
import torch

from benchmarks.workloads import generated
from lightning_detmap import MeanAP, mean_ap
from lightning_detmap.ops import threads
from tests.ops.test_cost import Tab
from tests.scenes import fed, pred, random_images, target


def a_class_each(count):
    image = {"boxes": torch.tensor([0.0, 0, 9, 9]).expand(count, 4), "labels": torch.arange(count)}
    return [image | {"scores": torch.ones(count)}], [image]


def test_instance_ids_are_refused_as_classes():
    with pytest.raises(
        ValueError, match=r"1,000,000 classes, but the limit is 50,000.*instance ids"
    ):
        fed(*a_class_each(1_000_000)).compute()


@pytest.mark.parametrize("protocol", ["coco", "voc12", "ultralytics"])
def test_many_classes_need_no_table_by_class_and_recall(protocol):
    with Tab() as tab:
        assert fed(*a_class_each(50_000), protocol=protocol).compute()["map"] > 0.99
    assert tab.largest < 10_000_000


@pytest.mark.parametrize(("name", "count"), [("iou_thresholds", 129), ("rec_thresholds", 10_002)])
def test_too_many_thresholds(name, count):
    MeanAP(**{name: np.linspace(0, 1, count - 1)})
    with pytest.raises(ValueError, match=f"{count:,} {name}"):
        MeanAP(**{name: np.linspace(0, 1, count)})


def test_memory_grows_with_the_bits_and_not_with_ranges_times_bits():
    ranges = {f"size{i}": (i, i + 99) for i in range(62)}
    options = {"area_ranges": ranges, "iou_thresholds": np.linspace(0.5, 1, 128)}
    truth, words = target([[0, 0, 9, 9]] * 5000), 63 * 128 // 64
    with Tab() as tab:
        assert fed([pred([[0, 0, 9, 9]], [1])], [truth], **options).compute()["mar_size0"] > 0
    assert tab.largest <= 4 * words * 5000


def test_too_many_subsets_lose_nothing():
    images, metric = random_images(0, images=1), MeanAP()
    metric.update(*images, subsets=range(1000))
    with pytest.raises(ValueError, match=r"1,001 subsets.*file names"):
        metric.update(*images, subsets="one more")
    assert metric.report().images == 1


def test_labels_that_are_not_whole_are_refused_on_any_device(device):
    found = pred([[0, 0, 9, 9]], [0.5]) | {"labels": torch.tensor([0.5])}
    with pytest.raises(ValueError, match="to be whole"):
        fed([found], [target([])], device=device).compute()
    assert mean_ap([found | {"labels": torch.tensor([2.0])}], [target([])]).classes.tolist() == [2]


def work_and_largest_tensor(images=300, classes=80, detections=30, thresholds=10, subsets=3):
    work, names = generated(images, classes, detections, seed=0), np.arange(images) % subsets
    options = {"iou_thresholds": np.linspace(0.5, 0.95, thresholds), "error_analysis": True}
    with Tab() as tab:
        mean_ap(work.preds, work.targets, subsets=names, confusion_matrix=True, **options).to_dict()
    return np.array([tab.elements, tab.largest])


@pytest.mark.filterwarnings("ignore:Encountered more than")
@pytest.mark.parametrize(
    "tenfold",
    [{"images": 3000}, {"classes": 800}, {"detections": 300}, {"thresholds": 100}, {"subsets": 30}],
    ids=str,
)
def test_ten_times_the_job_is_at_most_ten_times_the_work(tenfold, monkeypatch):
    monkeypatch.setattr(threads, "_MOST_THREADS", 1)  # only this thread's work is counted
    assert (work_and_largest_tensor(**tenfold) <= 11 * work_and_largest_tensor()).all()
