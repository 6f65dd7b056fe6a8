"""The helpers that take another way off the CPU."""

import numpy as np
import pytest
import torch

from lightning_detmap.ops.indexing import count_reached
from lightning_detmap.ops.runs import position_in_run, running_argmax
from lightning_detmap.ops.sorting import falling_keys, sort_order


@pytest.mark.parametrize("count", [0, 5, 1024, 1025, 1_100_000])
def test_running_argmax(count, device):
    values = torch.from_numpy(
        np.random.default_rng(0).integers(9, size=count) + np.arange(count) // 3000
    )
    assert running_argmax(values.double().to(device)).cpu().equal(values.cummax(0).indices)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sort_order(dtype, device):
    rng = np.random.default_rng(0)
    first, last = rng.choice([-(2**31), 0, 2**31 - 1], (2, 2000))
    values = rng.choice([-np.inf, -1.5, 0, 0.5, 0.5 + 1e-12, 1e30, np.inf], 2000).astype(dtype)
    keys = [torch.from_numpy(one).to(device) for one in (first, values, last)]
    order = sort_order(keys[0], *falling_keys(keys[1]), keys[2])
    assert order.tolist() == np.lexsort((last, -values, first)).tolist()


@pytest.mark.parametrize("count", [0, 3, 100])
def test_count_reached(count, device):
    edges = np.arange(count) / 2
    values = np.array([-np.inf, -1, 0, 0.4, 0.5, 1, 7.3, 1e9, np.inf, np.nan])
    reached = count_reached(*(torch.from_numpy(one).to(device) for one in (values, edges)))
    assert reached.tolist() == [sum(value >= edge for edge in edges) for value in values]


def test_position_in_run(device):
    lengths = np.random.default_rng(0).choice([1, 2, 1500], 40)
    values = torch.from_numpy(np.repeat(np.arange(40) % 3, lengths)).to(device)
    assert position_in_run(values).tolist() == [i for length in lengths for i in range(length)]
