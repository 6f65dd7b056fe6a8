"""Score Hugging Face's facebook/detr-resnet-50 on COCO data, and check it with pycocotools.

Needs `pip install transformers timm pycocotools`.
"""

import argparse
from typing import Any

import pytorch_lightning as pl
from coco_folder import CocoFolder, read_annotations
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from small_detector import collate
from torch.utils.data import DataLoader
from transformers import AutoImageProcessor, DetrForObjectDetection

from lightning_detmap import MeanAPCallback

MODEL = "facebook/detr-resnet-50"


class Detr(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.processor = AutoImageProcessor.from_pretrained(MODEL)
        self.model = DetrForObjectDetection.from_pretrained(MODEL)
        self.seen: list[dict] = []  # only for the check

    def validation_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        images, targets = batch
        inputs = self.processor(list(images), do_rescale=False, return_tensors="pt")
        # mAP needs every detection, in the pixels of the targets.
        preds = self.processor.post_process_object_detection(
            self.model(**inputs.to(self.device)),
            threshold=0,
            target_sizes=[image.shape[1:] for image in images],
        )
        self.seen += preds
        return {"preds": preds, "targets": targets}


def pycocotools_map(path: str, images: list[dict], preds: list[dict]) -> float:
    results = [
        {
            "image_id": image["id"],
            "category_id": label,
            "score": score,
            "bbox": [x, y, r - x, b - y],
        }
        for image, found in zip(images, preds, strict=True)
        for (x, y, r, b), score, label in zip(
            *(found[key].tolist() for key in ("boxes", "scores", "labels")), strict=True
        )
    ]
    truth = COCO(path)
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations", help="such as instances_val2017.json")
    parser.add_argument("images", help="their folder")
    parser.add_argument("--out", default="runs")
    args = parser.parse_args()
    annotations = read_annotations(args.annotations)
    names = {category["id"]: category["name"] for category in annotations["categories"]}
    dataset = CocoFolder(annotations, args.images)

    model, callback = Detr(), MeanAPCallback(class_names=names)
    trainer = pl.Trainer(callbacks=[callback], devices=1, default_root_dir=args.out)
    trainer.validate(model, DataLoader(dataset, collate_fn=collate))

    theirs = pycocotools_map(args.annotations, dataset.images, model.seen)
    print(f"mAP {callback.report.map:.12f}, by pycocotools {theirs:.12f}")
    if abs(callback.report.map - theirs) > 1e-9:
        raise SystemExit("They differ")


if __name__ == "__main__":
    main()
