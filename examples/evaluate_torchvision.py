"""Score a pretrained torchvision detector on COCO-format data that has COCO's own class ids."""

import argparse
from typing import Any

import pytorch_lightning as pl
from coco_folder import CocoFolder, read_annotations
from small_detector import loader
from torchvision.models import get_model

from lightning_detmap import MeanAPCallback


class Detector(pl.LightningModule):
    def __init__(self, name: str, weights: str | None) -> None:
        super().__init__()
        self.model = get_model(name, weights=weights, weights_backbone=None)

    def validation_step(self, batch: Any, batch_idx: int) -> Any:
        images, _ = batch
        return self.model(images)  # the callback takes the targets from the batch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations", help="such as instances_val2017.json")
    parser.add_argument("images", help="their folder")
    parser.add_argument("--model", default="fasterrcnn_mobilenet_v3_large_320_fpn")
    parser.add_argument("--untrained", action="store_true", help="download no weights")
    parser.add_argument("--out", default="runs")
    args = parser.parse_args()
    annotations = read_annotations(args.annotations)
    names = {category["id"]: category["name"] for category in annotations["categories"]}

    model = Detector(args.model, None if args.untrained else "DEFAULT")
    trainer = pl.Trainer(callbacks=[MeanAPCallback(class_names=names)], default_root_dir=args.out)
    trainer.validate(model, loader(CocoFolder(annotations, args.images)))


if __name__ == "__main__":
    main()
