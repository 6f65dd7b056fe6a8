"""A COCO-format data set that gives torchvision's `(image, target)` pairs."""

import json
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.ops import box_convert
from torchvision.transforms.functional import to_tensor


def read_annotations(path: str | Path) -> dict:
    return json.loads(Path(path).read_bytes())


class CocoFolder(Dataset):
    """Images at their own size, by rising id. `label_of` renumbers the category ids."""

    def __init__(
        self,
        annotations: dict,
        folder: str | Path,
        label_of: dict | None = None,
        train: bool = False,
    ) -> None:
        self.folder, self.label_of, self.train = Path(folder), label_of, train
        self.images = sorted(annotations["images"], key=lambda image: image["id"])
        self.objects: dict[int, list[dict]] = {image["id"]: [] for image in self.images}
        for row in annotations["annotations"]:
            # torchvision can't train on crowds or zero-size boxes. Evaluation keeps them.
            if not train or (min(row["bbox"][2:]) > 0 and not row.get("iscrowd")):
                self.objects[row["image_id"]].append(row)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, dict[str, Tensor]]:
        entry = self.images[index]
        image = to_tensor(Image.open(self.folder / entry["file_name"]).convert("RGB"))
        rows = self.objects[entry["id"]]
        ids = [row["category_id"] for row in rows]
        boxes = torch.tensor([row["bbox"] for row in rows], dtype=torch.float32).view(-1, 4)
        if self.train and torch.rand(1) < 0.5:
            image = image.flip(-1)
            boxes[:, 0] = image.shape[-1] - boxes[:, 0] - boxes[:, 2]
        return image, {
            "boxes": box_convert(boxes, "xywh", "xyxy"),
            "labels": torch.tensor(
                [self.label_of[i] for i in ids] if self.label_of else ids
            ).long(),
            "iscrowd": torch.tensor([row.get("iscrowd") or 0 for row in rows]),
            "area": torch.tensor([row.get("area") or 0 for row in rows]),
        }
