"""Each code base takes a few steps on BCCD, and our mAP equals that of pycocotools."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import lightning.pytorch
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchmetrics.detection import MeanAveragePrecision
from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn
from torchvision.ops import box_convert

from examples.coco_folder import CocoFolder, read_annotations
from lightning_detmap import MeanAP, MeanAPCallback, MeanAPMonitor, from_huggingface, from_yolo
from tests import oracles
from tests.test_docs import ROOT, blocks
from tests.training import events

DATA = Path(os.environ["DETMAP_DATA"])
BCCD = DATA / "bccd"
SHORT = {"accelerator": "cpu", "max_epochs": 1, "num_sanity_val_steps": 0, "limit_val_batches": 3}
Pairs = list[tuple[dict, dict]]


def bccd(name: str = "val.json", **options: Any) -> CocoFolder:
    annotations = read_annotations(BCCD / name)
    labels = {row["id"]: label for label, row in enumerate(annotations["categories"], start=1)}
    return CocoFolder(annotations, BCCD / "images", labels, **options)


def columns(samples: list) -> tuple:
    return tuple(map(list, zip(*samples, strict=True)))


@pytest.fixture
def fed(monkeypatch: pytest.MonkeyPatch) -> Iterator[Pairs]:
    """What the code base's own metric got, noted apart from the callback."""

    def update(
        metric: Any, preds: list, target: list, own: Callable = MeanAveragePrecision.update
    ) -> None:
        if not seen or seen[-1][0] is not preds[-1]:
            seen.extend(zip(preds, target, strict=True))
        own(metric, preds, target)

    seen: Pairs = []
    monkeypatch.setattr(MeanAveragePrecision, "update", update)
    torch.manual_seed(0)
    return seen


def assert_equals_pycocotools(
    callback: MeanAPMonitor, pairs: Pairs, tolerance: float = 1e-9
) -> None:
    keys = ("boxes", "scores", "labels", "iscrowd", "area")
    sides = [
        [{k: one[k].cpu() for k in keys if k in one} for one in side] for side in columns(pairs)
    ]
    precision, _ = oracles.pycocotools(*sides, iouThrs=callback.report.iou_thresholds)
    expected = np.nanmean(precision[..., 0, -1])
    print(f"mAP {callback.report.map:.12f}, by pycocotools {expected:.12f}")
    assert callback.report.images == len(pairs)
    assert callback.report.map == pytest.approx(expected, abs=tolerance)
    assert expected > 0


@pytest.mark.parametrize("task", ["ObjectDetectionTask", "InstanceSegmentationTask"])
def test_torchgeo(task: str, fed: Pairs, tmp_path: Path) -> None:
    from torchgeo import trainers

    def collate(samples: list) -> dict[str, Any]:
        images, targets = columns(samples)
        boxes = [target["boxes"] / 4 for target in targets]
        y, x = torch.arange(120)[:, None], torch.arange(160)
        edges = [one.T[..., None, None] for one in boxes]
        return {
            "image": torch.stack(images)[..., ::4, ::4].repeat(1, 5, 1, 1)[:, :13],
            "bbox_xyxy": boxes,
            "label": [target["labels"] for target in targets],
            "mask": [((x >= a) & (y >= b) & (x < c) & (y < d)).byte() for a, b, c, d in edges],
        }

    model = getattr(trainers, task)(in_channels=13, num_classes=4, backbone="resnet50", lr=1e-4)
    model.model.transform.min_size, model.model.transform.max_size = (120,), 160
    model.model.rpn._post_nms_top_n = {"training": 40, "testing": 100}
    callback = MeanAPCallback()
    trainer = lightning.pytorch.Trainer(
        callbacks=[callback], default_root_dir=tmp_path, limit_train_batches=12, **SHORT
    )
    loaders = [
        DataLoader(one, 2, collate_fn=collate) for one in (bccd("train.json", train=True), bccd())
    ]
    trainer.fit(model, *loaders)
    assert_equals_pycocotools(callback, fed)
    assert any(tag.endswith("images") for tag in events(trainer.log_dir).Tags()["images"])


def test_deepforest(fed: Pairs, tmp_path: Path) -> None:
    import pandas as pd
    from deepforest import main
    from torchvision.models.detection import retinanet_resnet50_fpn

    data = bccd(train=True)
    rows = [
        (image["file_name"], x, y, min(x + w, 640), min(y + h, 480), "Tree")
        for image in data.images[:12]
        for x, y, w, h in (row["bbox"] for row in data.objects[image["id"]])
    ]
    pd.DataFrame(rows, columns=["image_path", "xmin", "ymin", "xmax", "ymax", "label"]).to_csv(
        tmp_path / "a.csv"
    )
    split = {"csv_file": str(tmp_path / "a.csv"), "root_dir": str(BCCD / "images")}
    config = {"train": split, "workers": 0, "log_root": str(tmp_path)}
    config |= {"num_classes": 1, "label_dict": {"Tree": 0}, "model": {"name": None}}
    detector = retinanet_resnet50_fpn(
        weights_backbone=None, num_classes=1, min_size=240, score_thresh=0
    )
    model = main.deepforest(model=detector, config_args=config)
    model.set_labels({"Tree": 0})
    model.config.validation.csv_file, model.config.validation.root_dir = split.values()

    callback = MeanAPCallback()
    model.create_trainer(callbacks=[callback], enable_checkpointing=True, **SHORT)
    model.trainer.fit(model)
    assert_equals_pycocotools(callback, fed)
    assert Path(callback.best_model_path).exists()


def test_rf_detr(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    from rfdetr.config import RFDETRNanoConfig, TrainConfig
    from rfdetr.training import RFDETRDataModule, RFDETRModelModule, build_trainer, coco_map

    def update(
        metric: Any,
        preds: list,
        target: list,
        own: Callable = coco_map.OnePassCocoMeanAveragePrecision.update,
    ) -> None:
        seen.extend(zip(preds, target, strict=True))
        own(metric, preds, target)

    seen: Pairs = []
    monkeypatch.setattr(coco_map.OnePassCocoMeanAveragePrecision, "update", update)
    annotations = read_annotations(BCCD / "val.json")
    for split in ("train", "valid", "test"):
        (tmp_path / split).mkdir()
        (tmp_path / split / "_annotations.coco.json").write_text(json.dumps(annotations))
        for image in annotations["images"]:
            (tmp_path / split / image["file_name"]).symlink_to(BCCD / "images" / image["file_name"])
    sizes = RFDETRNanoConfig(pretrain_weights=None, num_classes=4, device="cpu")
    config = TrainConfig(
        dataset_dir=str(tmp_path),
        output_dir=str(tmp_path / "out"),
        batch_size=2,
        grad_accum_steps=1,
        epochs=1,
        num_workers=0,
        augmentation_backend="torchvision",
    )
    torch.manual_seed(0)
    trainer = build_trainer(
        config,
        sizes,
        accelerator="cpu",
        limit_train_batches=2,
        limit_val_batches=3,
        num_sanity_val_steps=0,
    )

    # Without pretrained weights, it finds nothing at IoU 0.5.
    callback = MeanAPMonitor(MeanAP(iou_thresholds=[0.05, 0.5]), prefix="detmap_")
    trainer.callbacks.append(callback)
    trainer.fit(RFDETRModelModule(sizes, config), RFDETRDataModule(sizes, config))
    assert_equals_pycocotools(callback, seen)
    assert {"val/precision", "detmap_val/fitness"} <= trainer.callback_metrics.keys()


def test_effdet(tmp_path: Path) -> None:
    from effdet import create_model
    from effdet.data.loader import DetectionFastCollate

    class Detector(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.bench = create_model(
                "efficientdet_d0",
                "train",
                3,
                pretrained_backbone=False,
                bench_labeler=True,
                image_size=(128, 128),
            )

        def training_step(self, batch: Any) -> torch.Tensor:
            return self.bench(batch[0] / 255, batch[1])["loss"]

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.Adam(self.parameters())

        def validation_step(self, batch: Any) -> Any:
            images, target = batch
            found = self.bench(images / 255, target | {"img_scale": None, "img_size": None})[
                "detections"
            ]
            for rows, boxes, labels in zip(found, target["bbox"], target["cls"], strict=True):
                truth = {
                    "boxes": boxes[labels >= 0][:, [1, 0, 3, 2]],
                    "labels": labels[labels >= 0].long(),
                }
                seen.append(
                    (
                        {"boxes": rows[:, :4], "scores": rows[:, 4], "labels": rows[:, 5].long()},
                        truth,
                    )
                )
            preds = {"boxes": found[..., :4], "scores": found[..., 4], "labels": found[..., 5]}
            return preds, {"boxes": target["bbox"], "labels": target["cls"]}

    def sample(image: torch.Tensor, target: dict) -> tuple:
        pixels = torch.nn.functional.interpolate(image[None] * 255, (128, 128))[0].byte().numpy()
        boxes = target["boxes"][:, [1, 0, 3, 2]] * torch.tensor([128 / 480, 128 / 640] * 2)
        return pixels, {"bbox": boxes.numpy(), "cls": target["labels"].numpy()}

    seen: Pairs = []
    torch.manual_seed(0)
    data = bccd(train=True)
    loader = DataLoader([sample(*data[i]) for i in range(48)], 4, collate_fn=DetectionFastCollate())
    callback = MeanAPCallback(MeanAP(target_box_format="yxyx"))
    pl.Trainer(callbacks=[callback], default_root_dir=tmp_path, **SHORT).fit(
        Detector(), loader, loader
    )
    assert_equals_pycocotools(callback, seen)


def test_torchvision(tmp_path: Path) -> None:
    class Detector(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None, num_classes=4)

        def training_step(self, batch: Any) -> torch.Tensor:
            return sum(self.model(*batch).values())

        def validation_step(self, batch: Any) -> torch.Tensor:
            seen.extend(zip(self.model(batch[0]), batch[1], strict=True))
            return torch.zeros(())

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.Adam(self.parameters(), 1e-4)

    seen: Pairs = []
    torch.manual_seed(0)
    callback = MeanAPCallback(predict=lambda module, batch: module.model(batch[0]))
    loaders = [
        DataLoader(one, 2, collate_fn=columns) for one in (bccd("train.json", train=True), bccd())
    ]
    trainer = pl.Trainer(
        callbacks=[callback], default_root_dir=tmp_path, limit_train_batches=10, **SHORT
    )
    trainer.fit(Detector(), *loaders)
    assert_equals_pycocotools(callback, seen)


def test_hugging_face_detr(tmp_path: Path) -> None:
    """Pretrained, on COCO's photographs, against the annotations in their file."""
    from transformers import AutoImageProcessor, DetrForObjectDetection

    class Detector(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")

        def validation_step(self, batch: Any) -> Any:
            outputs = self.model(**batch)
            sizes = torch.stack([label["orig_size"] for label in batch["labels"]])
            preds.extend(processor.post_process_object_detection(outputs, 0, sizes))
            return from_huggingface(outputs, batch["labels"], processor)

    def collate(images: list[dict]) -> dict[str, Any]:
        encoded = [
            processor(
                Image.open(data.folder / image["file_name"]).convert("RGB"),
                {"image_id": image["id"], "annotations": data.objects[image["id"]]},
                return_tensors="pt",
            )
            for image in images
        ]
        pixels = [one["pixel_values"][0] for one in encoded]
        height, width = np.max([one.shape[1:] for one in pixels], axis=0)

        def padded(one: torch.Tensor) -> torch.Tensor:
            return torch.nn.functional.pad(
                one, (0, width - one.shape[-1], 0, height - one.shape[-2])
            )

        return {
            "pixel_values": torch.stack([padded(one) for one in pixels]),
            "pixel_mask": torch.stack([padded(torch.ones_like(one[0]).long()) for one in pixels]),
            "labels": [one["labels"][0] for one in encoded],
        }

    folder, preds = DATA / "coco-val2017-50", []
    data = CocoFolder(read_annotations(next(folder.glob("*.json"))), folder / "images", train=False)
    size = {"shortest_edge": 400, "longest_edge": 666}
    processor = AutoImageProcessor.from_pretrained("facebook/detr-resnet-50", size=size)
    callback = MeanAPCallback()
    trainer = pl.Trainer(callbacks=[callback], default_root_dir=tmp_path, **SHORT)
    trainer.validate(Detector(), DataLoader(data.images, 2, collate_fn=collate))
    targets = [data[i][1] for i in range(len(preds))]
    targets = [
        {key: one[key][one["iscrowd"] == 0] for key in one} for one in targets
    ]  # as the processor does
    assert_equals_pycocotools(callback, list(zip(preds, targets, strict=True)))


def as_yolo_folder(name: str, folder: Path) -> str:
    """BCCD as the images and label files that ultralytics reads."""
    data = bccd(f"{name}.json")
    for kind in ("images", "labels"):
        (folder / name / kind).mkdir(parents=True)
    for index, entry in enumerate(data.images):
        image, target = data[index]
        size = torch.tensor([image.shape[2], image.shape[1]] * 2)
        boxes = box_convert(target["boxes"], "xyxy", "cxcywh") / size
        shutil.copy(data.folder / entry["file_name"], folder / name / f"images/{index}.jpg")
        rows = torch.cat([target["labels"][:, None] - 1, boxes], 1)
        np.savetxt(folder / name / f"labels/{index}.txt", rows, "%g")
    return str(folder / name / "images")


def test_ultralytics(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("YOLO_OFFLINE", "true")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_yolo_dataset
    from ultralytics.models.yolo.detect import DetectionValidator
    from ultralytics.nn.tasks import DetectionModel
    from ultralytics.utils.nms import non_max_suppression

    torch.manual_seed(0)
    model = DetectionModel("yolov8n.yaml", nc=3, verbose=False)
    model.args = get_cfg(overrides={"imgsz": 160, "plots": False, "conf": 0.001, "cache": True})
    facts = {"names": model.names, "channels": 3}
    folder = as_yolo_folder("val", tmp_path)
    data = build_yolo_dataset(model.args, folder, 8, facts, mode="val", rect=True)
    loader = DataLoader(data, 8, collate_fn=data.collate_fn)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for batch in [*loader] * 15:
        optimizer.zero_grad()
        model(batch | {"img": batch["img"] / 255})[0].sum().backward()
        optimizer.step()
    model.eval().requires_grad_(False)

    [code] = (one for one in blocks(ROOT / "docs/recipes.md", "py") if "from_yolo" in one)
    names = {"MeanAP": MeanAP, "from_yolo": from_yolo, "torch": torch, "model": model}
    names |= {"loader": loader, "non_max_suppression": non_max_suppression}
    exec(code, names)

    theirs = DetectionValidator(loader, tmp_path, model.args)
    theirs.data, theirs.device = facts, torch.device("cpu")
    theirs.init_metrics(model)
    for batch in map(theirs.preprocess, loader):
        theirs.update_metrics(theirs.postprocess(model(batch["img"])), batch)
    expected, report = theirs.get_stats(), names["metric"].report()
    print(f"mAP {report.map:.12f}, by ultralytics {expected['metrics/mAP50-95(B)']:.12f}")
    assert report.map == pytest.approx(expected["metrics/mAP50-95(B)"], abs=1e-9)
    assert report["precision"] == pytest.approx(expected["metrics/precision(B)"], abs=1e-6)
    assert report.map > 0.01
