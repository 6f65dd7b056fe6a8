import numpy as np
import pytest
import torch

from lightning_detmap import from_yolo, mean_ap


def test_from_yolo():
    detections = [torch.tensor([[40, 25, 120, 75, 0.9, 3]]), None, torch.zeros(0, 6)]
    labels = torch.tensor([[2, 1, 0.5, 0.5, 1, 1], [0, 3, 0.4, 0.5, 0.4, 0.5]])
    preds, targets = from_yolo(detections, labels, image_size=(100, 200))
    assert [image["boxes"].tolist() for image in targets] == [
        [[40, 25, 120, 75]],
        [],
        [[0, 0, 200, 100]],
    ]
    assert mean_ap(preds, targets).ap.mean(1).tolist() == [0, 1]
    assert mean_ap(*from_yolo(detections, np.zeros((0, 6)), 640)).images == 3


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([1, 0, 0.5, 0.5, 1, 1], "index"),
        ([0, 0, 50, 50, 9, 9], "0 to 1"),
        ([0, 1, 1, 1, 1], r"\(n, 6\)"),
    ],
)
def test_from_yolo_refuses(labels, message):
    with pytest.raises(ValueError, match=message):
        from_yolo([torch.zeros(0, 6)], torch.tensor([labels]), 640)
