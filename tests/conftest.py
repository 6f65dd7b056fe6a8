import os
from pathlib import Path

import pytest
import torch


@pytest.fixture(scope="session")
def data():
    if "DETMAP_DATA" not in os.environ:
        pytest.skip("set DETMAP_DATA to the folder of recorded data sets")
    return Path(os.environ["DETMAP_DATA"])


@pytest.fixture(params=["cpu", "torch-only", "cuda"])
def device(request, monkeypatch):
    """ "torch-only" is the CPU running exactly the operations that a GPU runs."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if request.param == "torch-only":
        monkeypatch.setattr("lightning_detmap.engine.primitives.numpy_can_read", lambda _: False)
        return "cpu"
    return request.param
