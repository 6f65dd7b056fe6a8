"""A whole run on a device that refuses what a GPU refuses, and on a GPU if there is one."""

import pytest
import torch
from pytorch_lightning.accelerators import CPUAccelerator
from pytorch_lightning.plugins.io import TorchCheckpointIO
from pytorch_lightning.strategies import SingleDeviceStrategy
from pytorch_lightning.utilities import move_data_to_device

from lightning_detmap import MeanAP, MeanAPCallback, mean_ap, read_record
from tests.callbacks.checkpoints.test_weights import Ema
from tests.scenes import add_masks, random_images
from tests.training import Replay, events, loader, make_trainer, train_loader, weight_in

IMAGES = [add_masks(side) for side in random_images(0)]
BOTH = ("bbox", "segm")


class Improves(Replay):
    """Finds everything only at a validated weight of 2."""

    def __init__(self):
        super().__init__()
        self.register_buffer("statistic", torch.ones(()))

    def validation_step(self, batch, batch_idx):
        preds, targets = batch
        assert preds[0]["boxes"].device == self.weight.device == self.device
        kept = slice(None if self.weight == 2 else 1)
        return {
            "preds": [{key: value[kept] for key, value in image.items()} for image in preds],
            "targets": targets,
            "images": torch.rand(len(preds), 3, 150, 180).to(self.device),
        }


class ThroughTheHost(TorchCheckpointIO):
    """The simulated device's memory can't be pickled."""

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        super().save_checkpoint(move_data_to_device(checkpoint, "cpu"), path)


def run(folder, device, **options):
    class Accelerator(CPUAccelerator):
        def setup_device(self, device):
            pass

    callback = MeanAPCallback(MeanAP(iou_type=BOTH), dirpath=folder)
    placed = {"accelerator": "cuda", "devices": 1}
    if device == "sim":
        strategy = SingleDeviceStrategy("sim:0", Accelerator(), ThroughTheHost())
        placed = {"accelerator": "auto", "strategy": strategy}
    trainer = make_trainer(folder, callback, Ema(), max_epochs=options.pop("epochs"), **placed)
    trainer.fit(Improves(), train_loader(), loader(*IMAGES), **options)
    return trainer, callback


@pytest.mark.parametrize("device", ["sim", "cuda"], indirect=True)
def test_a_fit_with_figures_and_a_resume(device, tmp_path, recwarn):
    _, first = run(tmp_path, device, epochs=1)
    trainer, second = run(tmp_path, device, epochs=3, ckpt_path=first.last_model_path)
    assert (weight_in(second.best_model_path), weight_in(second.last_model_path)) == (2, 6)
    expected = mean_ap(*IMAGES, iou_type=BOTH).map
    assert read_record(second.best_model_path)["scores"]["bbox_map"] == pytest.approx(expected)
    logged = events(trainer.log_dir)
    assert sorted(len(logged.Images(tag)) for tag in logged.Tags()["images"]) == [1] * 2 + [2] * 12
    assert not [w for w in recwarn if "Could not" in str(w.message)]
