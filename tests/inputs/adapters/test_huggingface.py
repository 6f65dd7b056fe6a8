from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torchvision.ops import box_convert

from lightning_detmap import MeanAP, from_huggingface, mean_ap
from lightning_detmap.callbacks.loaders.step_output import StepOutput
from lightning_detmap.callbacks.logging.gallery import Gallery


class Processor:
    """Halves an image of 200 x 400, and keeps Hugging Face's defaults."""

    def __init__(self):
        self.size = {"shortest_edge": 100, "longest_edge": 999}

    def post_process_object_detection(self, outputs, threshold=0.5, target_sizes=None, top_k=1):
        scores, labels = outputs.logits.sigmoid().max(-1)
        boxes = box_convert(outputs.pred_boxes, "cxcywh", "xyxy")
        boxes = boxes * target_sizes.flip(1).repeat(1, 2)[:, None]
        rows = zip(scores, labels, boxes, strict=True)
        return [
            {
                "scores": s[s > threshold][:top_k],
                "labels": c[s > threshold][:top_k],
                "boxes": b[s > threshold][:top_k],
            }
            for s, c, b in rows
        ]


def batch_of(padded_labels):
    """One object at (100, 50) to (200, 150). The batch is padded from 100 x 200 to 200 x 250."""
    rows, columns = (200, 250) if padded_labels else (100, 200)
    box = torch.tensor([[75 / columns, 50 / rows, 50 / columns, 50 / rows]])
    label = {"class_labels": torch.tensor([1]), "boxes": box, "area": torch.tensor([2000.0])}
    label |= {"orig_size": torch.tensor([200, 400]), "size": torch.tensor([rows, columns])}
    pixels, mask = torch.zeros(1, 3, 200, 250), torch.zeros(1, 200, 250)
    pixels[..., 25:75, 50:100], mask[:, :100, :200] = 1, 1
    outputs = SimpleNamespace(
        logits=torch.tensor([[[-9.0, -999], [-9, -2]]]), pred_boxes=torch.cat([box / 2, box])[None]
    )
    return outputs, {"pixel_values": pixels, "pixel_mask": mask, "labels": [label]}


@pytest.mark.parametrize("padded_labels", [False, True])
def test_everything_is_kept_in_the_original_pixels(padded_labels):
    outputs, batch = batch_of(padded_labels)
    preds, targets = from_huggingface(outputs, batch["labels"], Processor())
    assert len(preds[0]["scores"]) == 2
    np.testing.assert_allclose(targets[0]["boxes"], [[100, 50, 200, 150]], atol=1e-4)
    assert targets[0]["area"] == 8000
    assert mean_ap(preds, targets)["map_medium"] == 1


@pytest.mark.parametrize("form", ["adapter", "converted", "normalised", "input pixels"])
def test_a_box_is_drawn_on_its_object(form):
    outputs, batch = batch_of(padded_labels=False)
    [pred], [target] = from_huggingface(outputs, batch["labels"], Processor())
    if form != "adapter":
        scale = {"converted": 1, "normalised": torch.tensor([400, 200] * 2), "input pixels": 2}[
            form
        ]
        pred["boxes"], target = (
            pred["boxes"] / scale,
            {"boxes": target["boxes"] / scale, "labels": [1]},
        )
    if form == "input pixels":
        batch["labels"] = [target | {"orig_size": [200, 400]}]
    gallery = Gallery(True, [])
    gallery.offer(StepOutput([pred], [target]), batch, MeanAP().settings)
    [(_, pixels, objects)] = gallery.drawn("bbox", confidence=0.1)["images"]
    [path] = objects["true_positives"][0].outline.paths
    bright = np.argwhere(pixels[..., 0] > 127)[:, ::-1] / pixels.shape[1::-1]
    np.testing.assert_allclose(
        [path.min(0), path.max(0)], [bright.min(0), bright.max(0)], atol=0.01
    )


def test_labels_from_elsewhere_are_refused():
    with pytest.raises(ValueError, match=r"labels\[0\] to have \['class_labels', 'orig_size'\]"):
        from_huggingface(None, [{"boxes": []}], Processor())
