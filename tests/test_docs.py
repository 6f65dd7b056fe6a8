"""The docs' snippets and the examples run."""

import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import pytorch_lightning as pl
from lightning_fabric import Fabric
from PIL import Image
from torch.utils.data import DataLoader

from lightning_detmap import MeanAP, mean_ap, scalars
from tests.processes import on_ranks
from tests.scenes import random_images
from tests.training import Steps, columns, loader, train_loader

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def example(name, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_snippets(tmp_path, monkeypatch, capsys):
    class YourLightningModule(Steps, pl.LightningModule):
        model = staticmethod(list)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)  # or "auto" would launch ranks
    data = loader(*random_images(0, labels=[1, 2]))
    names = {"YourLightningModule": YourLightningModule, "train_loader": train_loader()}
    names |= {"val_loader": data, "test_loader": data}
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        for code in blocks(page, "python"):
            exec(code, names)
    [shown] = blocks(ROOT / "README.md", "text")
    assert shown in capsys.readouterr().out
    assert names["trainer"].callback_metrics["test/fitness"] > 0


def fabric_recipe(folder):
    [code] = (one for one in blocks(ROOT / "docs/recipes.md", "py") if "fabric" in one)
    logger = mock.Mock()
    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp", loggers=logger)
    fabric.launch()
    samples = [*zip(*random_images(0, images=9), range(9), strict=True)]
    names = {"fabric": fabric, "model": list, "MeanAP": MeanAP, "scalars": scalars}
    exec(code, names | {"loader": DataLoader(samples, batch_size=2, collate_fn=columns)})
    return logger.log_metrics.call_args.kwargs["metrics"]["fitness"]


def test_the_fabric_recipe_counts_padding_once(tmp_path):
    expected = mean_ap(*random_images(0, images=9)).fitness
    assert on_ranks(2, tmp_path, fabric_recipe) == pytest.approx([expected] * 2, abs=1e-7)


def test_quickstart(tmp_path):
    options = ["--epochs", 4, "--images", 200, "--accelerator", "cpu", "--devices", 2]
    best, score, command = example("quickstart.py", *options, "--out", tmp_path).splitlines()[-3:]
    assert Path(best.removeprefix("Best checkpoint: ")).exists()
    assert float(re.findall(r"Test fitness (\d\.\d+)", score)[0]) > 0.03
    assert command.endswith(f"tensorboard --logdir {tmp_path}")


def test_coco_format_learns_and_reloads(data, tmp_path):
    options = ["--epochs", 7, "--image-size", 160, "--accelerator", "cpu", "--devices", 2]
    options += ["--ema", 0.8, "--val-size", 71]
    output = example("train_coco_format.py", data / "bccd", *options, "--out", tmp_path)
    saved, reloaded, map_50 = re.findall(r"\d\.\d\d+", " ".join(output.splitlines()[-3:-1]))
    assert saved == reloaded
    assert float(map_50) > 0.3


def test_torchvision_example(tmp_path):
    Image.new("RGB", (64, 48)).save(tmp_path / "a.png")
    annotations = {
        "images": [{"id": 5, "file_name": "a.png"}],
        "annotations": [{"image_id": 5, "category_id": 17, "bbox": [4, 4, 30, 30]}],
        "categories": [{"id": 17, "name": "cat"}],
    }
    (tmp_path / "a.json").write_text(json.dumps(annotations))
    arguments = tmp_path / "a.json", tmp_path, "--untrained", "--out", tmp_path
    assert example("evaluate_torchvision.py", *arguments).splitlines()[-1].startswith("cat")


def test_yolo_example(capsys):
    exec((ROOT / "examples/yolo_tensors.py").read_text(), {})
    assert capsys.readouterr().out.count("bicycle") == 3
