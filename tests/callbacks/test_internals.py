"""If an upgrade of Lightning or torch breaks the callbacks, this names what it has removed."""

import ast
from pathlib import Path

import lightning.pytorch
import pytest
import pytorch_lightning as pl
from lightning_fabric.utilities.distributed import DistributedSamplerWrapper

from lightning_detmap.callbacks import internals
from tests.training import Peaks, fit, train_loader


def private_names(path):
    """Those used on any object but `self`."""
    nodes = [node for node in ast.walk(ast.parse(path.read_text())) if type(node) is ast.Attribute]
    foreign = {node.attr for node in nodes if ast.unparse(node.value) not in ("self", "super()")}
    return {name for name in foreign if name.startswith("_") and not name.endswith("__")}


@pytest.mark.parametrize("package", [pl, lightning.pytorch])
def test_every_name_that_we_rely_on_exists(package, tmp_path):
    class Model(Peaks, package.LightningModule):
        pass

    trainer = fit(tmp_path, model=Model(), package=package, max_epochs=1)
    epochs = trainer.fit_loop.epoch_loop
    loop_names = "run setup_data max_batches restarting _combined_loader _is_sequential _has_run"
    callback_names = "_every_n_train_steps _train_time_interval _enable_version_counter"
    owners = [
        (trainer, "_checkpoint_connector _logger_connector _results"),
        (trainer._checkpoint_connector, "dump_checkpoint restore_model _loaded_checkpoint"),
        (trainer._logger_connector, "metrics on_batch_end"),
        (trainer.lightning_module, "_current_fx_name"),
        (epochs, "_batches_that_stepped"),
        (epochs.val_loop, loop_names),
        (trainer.checkpoint_callback, f"{callback_names} _monitor_candidates"),
        (trainer.checkpoint_callback, "_last_global_step_saved"),
        (trainer.logger, "_default_hp_metric"),
        (trainer.logger.experiment, "_get_file_writer"),
        (DistributedSamplerWrapper([0], 1, 0).dataset, "reset _sampler _sampler_list"),
        (train_loader(), "_get_iterator _iterator"),
    ]
    used = [(owner, name) for owner, names in owners for name in names.split()]
    removed = [f"{type(owner).__name__}.{name}" for owner, name in used if name not in dir(owner)]
    assert not removed, f"callbacks/internals.py needs {removed}"
    assert private_names(Path(internals.__file__)) <= {name for _, name in used}


def test_no_other_file_uses_a_private_name():
    files = set(Path(internals.__file__).parent.rglob("*.py")) - {Path(internals.__file__)}
    ours = {"_around_evaluation", "_search", "_replace", "_asdict"}
    assert {file.name: names for file in files if (names := private_names(file) - ours)} == {}
