"""A training script for Lightning's and torch's launchers: `folder strategy devices nodes`."""

import json
import sys
from pathlib import Path

from lightning_detmap import MeanAPCallback
from tests.scenes import random_images
from tests.training import Replay, loader, make_trainer, train_loader

if __name__ == "__main__":
    folder, strategy, devices, nodes = sys.argv[1:]
    options = {"strategy": strategy, "devices": int(devices), "num_nodes": int(nodes)}
    trainer = make_trainer(folder, MeanAPCallback(), max_epochs=2, **options)
    model, data = Replay(), loader(*random_images(0, images=21))
    trainer.fit(model, train_loader(), data)
    [scores] = trainer.test(model, data, ckpt_path="best")
    if trainer.is_global_zero:
        result = {"best": trainer.checkpoint_callback.best_model_path, **scores}
        Path(folder, "result.json").write_text(json.dumps(result))
