import pytest
import torch
from torchvision import tv_tensors

from lightning_detmap import MeanAP, mean_ap
from lightning_detmap.geometry import masks
from tests.scenes import add_masks, assert_same, convert, fed, random_images, with_masks

BOTH = ("bbox", "segm")


@pytest.mark.parametrize(
    "form",
    [
        lambda x: (x * 0.4 + 0.5)[:, None],
        lambda x: x.half(),
        lambda x: (x.byte() * 255).view(torch.bool),
        lambda x: x.byte() * 255,
        lambda x: x.mT.contiguous().mT,
        lambda x: torch.cat([x[:1], x])[len(x[:1]) :],
        lambda x: x if len(x) else torch.tensor([]),
        torch.Tensor.numpy,
        tv_tensors.Mask,
    ],
)
def test_forms_of_masks(form, device, monkeypatch):
    images = [add_masks(side) for side in random_images(1)]
    expected = fed(*images, iou_type="segm").compute()
    monkeypatch.setattr(masks, "_PIXELS_AT_ONCE", 100_000)
    monkeypatch.setattr(masks, "_WORDS_AT_ONCE", 500)
    metric = MeanAP(iou_type="segm")
    moved = [convert(side, lambda x: x.to(device)) for side in images]
    if form is torch.Tensor.numpy:  # an array has no device
        moved = images
    metric.update(*(convert(side, form, ["masks"]) for side in moved))
    assert_same(metric.compute(), expected)


def test_masks_of_unlike_size_are_refused():
    preds, targets = with_masks(0)
    targets[1]["masks"] = targets[1]["masks"][:, 1:]
    with pytest.raises(ValueError, match=r"preds\[1\]\['masks'\].*one size"):
        mean_ap(preds, targets, iou_type="segm")


def test_masks_are_dropped_once_matched():
    size = {kind: len(fed(*with_masks(0), iou_type=kind).metric_state["records"]) for kind in BOTH}
    assert size["segm"] < 1.1 * size["bbox"]
