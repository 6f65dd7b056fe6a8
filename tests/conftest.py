import os
from pathlib import Path

import pytest
import torch
from torch.utils import backend_registration

CAN_SIMULATE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
if CAN_SIMULATE:
    from tests import simulated_device
else:
    collect_ignore = ["simulated_device.py"]


@pytest.fixture(scope="session")
def data():
    if "DETMAP_DATA" not in os.environ:
        pytest.skip("set DETMAP_DATA to the folder of recorded data sets")
    return Path(os.environ["DETMAP_DATA"])


@pytest.fixture(params=["cpu", "sim", "cuda"])
def device(request):
    """The simulated device runs a GPU's code path, with a GPU's refusals, in host memory."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if request.param == "sim":
        request.getfixturevalue("simulation")
    return request.param


@pytest.fixture
def simulation():
    if not CAN_SIMULATE:
        pytest.skip("the simulated device needs a newer torch")
    return simulated_device


@pytest.fixture
def offline_wandb(tmp_path, monkeypatch):
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
