from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lightning_detmap.ops import threads
from tests.scenes import add_masks, fed, random_images

CPU = torch.device("cpu")


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    assert torch.get_num_threads() == 3
    torch.set_num_threads(before)


@pytest.mark.usefixtures("three_threads")
def test_threads_change_nothing(monkeypatch):
    images = [add_masks(side) for side in random_images(3, images=12)]
    options = {"iou_type": "segm", "confusion_matrix": True}
    expected = fed(*images, **options).report().to_dict()
    monkeypatch.setattr(threads, "_WORTH_A_THREAD", 1)
    assert fed(*images, **options).report().to_dict() == expected


@pytest.mark.usefixtures("three_threads")
def test_a_thread_that_first_uses_torch_meanwhile_is_not_limited():
    with threads.engine_mode(CPU), ThreadPoolExecutor(1) as other:
        assert (torch.get_num_threads(), other.submit(torch.get_num_threads).result()) == (1, 3)


@pytest.mark.usefixtures("three_threads")
def test_the_helpers_use_no_pool_of_torchs():
    assert threads.in_parallel(lambda _: torch.get_num_threads(), range(50), CPU, 10**9) == [1] * 50
