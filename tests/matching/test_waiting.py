import numpy as np
import pytest
import torch

from lightning_detmap import mean_ap
from lightning_detmap.inputs.reader import read_batch
from lightning_detmap.matching import waiting
from lightning_detmap.metric import MeanAP
from tests.scenes import add_masks, assert_same, convert, fed, pred, random_images, target


@pytest.mark.parametrize("iou_type", ["bbox", "segm"])
def test_many_unlike_updates_equal_one(iou_type, device, monkeypatch):
    monkeypatch.setattr(waiting, "_JOIN_AT_COUNT", 3)
    monkeypatch.setattr(waiting, "_CHUNK_COST", 100)
    preds, targets = (add_masks(side) for side in random_images(4, images=20))
    preds[5:8] = convert(preds[5:8], torch.Tensor.double, ["boxes", "scores"])
    for image in targets[:6] + targets[13:14]:
        del image["iscrowd"], image["area"]
    one_by_one, at_once = (fed(preds, targets, n, device, iou_type=iou_type) for n in (1, 20))
    assert_same(one_by_one.compute(), at_once.compute())


def test_ids_and_subsets_stay_with_their_images():
    preds, targets = random_images(1, images=150)
    ids, names = [f"image {i % 140}" for i in range(150)], ["ab"[i % 3 == 0] for i in range(150)]
    metric = MeanAP()
    for i in range(150):
        metric.update(*(one[i : i + 1] for one in (preds, targets, ids, names)))
    expected = mean_ap(preds, targets, sample_ids=ids, subsets=names)
    np.testing.assert_equal(metric.report().to_dict(), expected.to_dict())


def test_chunks_are_even_and_keep_the_order(monkeypatch):
    monkeypatch.setattr(waiting, "_CHUNK_COST", 100)
    settings, sizes = MeanAP().settings, [9] * 20 + [49] * 4
    batches = waiting.WaitingBatches(settings.fields)
    for size in sizes:
        batches.add(read_batch([pred([[0, 0, 1, 1]] * size, [1] * size)], [target([])], settings))
    chunks, _ = batches.chunks()
    assert [sum(batch.cost for batch in chunk) for chunk in chunks] == [100] * 4
    assert [batch.detections.counts[0] for chunk in chunks for batch in chunk] == sizes
