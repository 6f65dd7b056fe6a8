"""Train on a folder with train.json, val.json and images/, in COCO's format."""

import json
from pathlib import Path

import torch
from PIL import Image
from small_detector import TENSORBOARD, SmallDetector, argument_parser, loader, make_trainer
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.ops import box_convert
from torchvision.transforms.functional import to_tensor

from lightning_detmap import MeanAPCallback


class CocoFolder(Dataset):
    """Images at their own size, with the classes numbered from 0 as in `categories`."""

    def __init__(self, dataset: dict, images: Path, categories: list[dict], train: bool) -> None:
        self.folder, self.images, self.train = images, dataset["images"], train
        self.label_of = {category["id"]: label for label, category in enumerate(categories)}
        self.objects: dict[int, list[dict]] = {image["id"]: [] for image in self.images}
        for row in dataset["annotations"]:
            # torchvision can't train on crowds or zero-size boxes. Evaluation keeps them.
            if not train or (min(row["bbox"][2:]) > 0 and not row.get("iscrowd")):
                self.objects[row["image_id"]].append(row)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, dict[str, Tensor]]:
        entry = self.images[index]
        image = to_tensor(Image.open(self.folder / entry["file_name"]).convert("RGB"))
        rows = self.objects[entry["id"]]
        boxes = torch.tensor([row["bbox"] for row in rows], dtype=torch.float32).view(-1, 4)
        if self.train and torch.rand(1) < 0.5:
            image = image.flip(-1)
            boxes[:, 0] = image.shape[-1] - boxes[:, 0] - boxes[:, 2]
        return image, {
            "boxes": box_convert(boxes, "xywh", "xyxy"),
            "labels": torch.tensor([self.label_of[row["category_id"]] for row in rows]).long(),
            "iscrowd": torch.tensor([row.get("iscrowd", 0) for row in rows]),
            "area": torch.tensor([row.get("area", 0) for row in rows]),
        }


def main() -> None:
    parser = argument_parser(__doc__, epochs=15)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--train", default="train.json", help="within the folder")
    parser.add_argument("--val", default="val.json")
    parser.add_argument("--train-images", default="images")
    parser.add_argument("--val-images", default="images")
    parser.add_argument("--image-size", type=int, default=256, help="longer side inside the model")
    args = parser.parse_args()
    train, val = (json.loads((args.folder / name).read_bytes()) for name in (args.train, args.val))
    categories = list({row["id"]: row for row in train["categories"] + val["categories"]}.values())
    train_set = CocoFolder(train, args.folder / args.train_images, categories, train=True)
    val_set = CocoFolder(val, args.folder / args.val_images, categories, train=False)

    callback = MeanAPCallback(class_names=[category["name"] for category in categories])
    trainer = make_trainer(args, callback)
    model = SmallDetector(len(categories), args.image_size)
    trainer.fit(model, loader(train_set, shuffle=True), loader(val_set))
    [scores] = trainer.validate(model, loader(val_set), ckpt_path="best", verbose=False)

    trainer.print(f"\nBest checkpoint: {callback.best_model_path}")
    trainer.print(f"Fitness when saved {callback.best_model_score:.6f}")
    trainer.print(
        f"Fitness reloaded   {scores['val/fitness']:.6f}, mAP@0.5 {scores['val/map_50']:.3f}"
    )
    trainer.print(f"See the curves:  {TENSORBOARD} --logdir {args.out}")


if __name__ == "__main__":
    main()
