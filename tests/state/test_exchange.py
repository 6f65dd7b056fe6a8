"""The same score on any number of ranks, in real processes."""

import json
import subprocess
import sys
import threading
import warnings
import weakref
from itertools import chain
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_detmap import MeanAP, MeanAPCallback, MeanAPMonitor, mean_ap, read_record
from lightning_detmap.state.exchange import gather_bytes
from tests.processes import free_port, on_ranks
from tests.scenes import add_masks, convert, fed, pred, random_images, target
from tests.training import Replay, columns, events, fit, loader, make_trainer, weight_in

IMAGES = random_images(0, images=22)


def alone(preds, targets, **options):
    return mean_ap(preds, targets, confusion_matrix=True, error_analysis=True, **options).to_dict()


def validate(folder, data, model=None, callback=None, **options):
    callback = callback or MeanAPMonitor(figures_every=0)
    options = {"devices": dist.get_world_size(), "strategy": "ddp", "logger": False} | options
    make_trainer(folder, callback, **options).validate(model or Replay(), data, verbose=False)
    return callback.report.to_dict()


def with_each_loader(folder):
    shuffled = DistributedSampler(range(22), shuffle=True)
    loaders = [loader(*IMAGES, size) for size in (1, 4, 50)]
    loaders += [loader(*IMAGES, sampler=order) for order in (shuffled, list(range(21, -1, -1)))]
    loaders += [loader(*IMAGES, shuffle=True)]
    reports = [validate(folder, data) for data in loaders]
    yolo = validate(folder, loaders[0], callback=MeanAPMonitor(MeanAP(protocol="yolov5")))
    return reports, yolo, validate(folder, loader(*(side[:1] for side in IMAGES)))


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_results_are_bit_identical(ranks, tmp_path):
    one_image = alone(*(side[:1] for side in IMAGES))
    expected = [alone(*IMAGES)] * 6, alone(*IMAGES, protocol="yolov5"), one_image
    assert on_ranks(ranks, tmp_path, with_each_loader) == [expected] * ranks


class Stream(IterableDataset):
    """Uneven and overlapping shards, and none for rank 2."""

    def __iter__(self):
        for index in [range(5, 22), range(8), ()][dist.get_rank()]:
            yield IMAGES[0][index], IMAGES[1][index], index


class WithIds(Replay):
    def validation_step(self, batch, batch_idx):
        return dict(zip(["preds", "targets", "sample_ids"], batch, strict=True))


def streamed(folder):
    data = DataLoader(Stream(), batch_size=2, collate_fn=columns)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        images = validate(folder, data)["images"]
    return (
        validate(folder, data, WithIds()),
        images,
        any("sample_ids" in str(w.message) for w in caught),
    )


def test_iterable_data_with_and_without_ids(tmp_path):
    assert on_ranks(3, tmp_path, streamed) == [(alone(*IMAGES), 25, rank == 0) for rank in range(3)]


ODD = {"iou_type": ("bbox", "segm"), "extended_summary": True, "confusion_matrix": True}


def odd_shards():
    """Ordinary; only background, in float64; no detections, with huge labels; nothing."""
    found, truth = pred([[0, 0, 9, 9]], [0.5]), target([[0, 0, 9, 9]], [2**40])
    background = convert([found], torch.Tensor.double), [target([])]
    shards = [random_images(1, images=4), background, ([pred([], [])], [truth]), ([], [])]
    return [[add_masks(side) for side in shard] for shard in shards]


def on_odd_shards(folder, device, options):
    rank, metric = dist.get_rank(), MeanAP(**ODD, **options)
    preds, targets = (convert(side, lambda x: x.to(device)) for side in odd_shards()[rank])
    if preds:
        metric.update(preds, targets, sample_ids=[10 * rank + i for i in range(len(preds))])
    with (
        torch.inference_mode(),
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as spy,
    ):
        return metric.compute(), spy.call_count


def assert_odd_shards_add_up(ranks, results):
    everything = [[*chain(*side)] for side in zip(*odd_shards()[:ranks], strict=True)]
    expected = fed(*everything, **ODD).compute()
    for result, collectives in results:
        torch.testing.assert_close(result, expected, rtol=0, atol=1e-12)
        assert collectives == 2


def test_odd_ranks(tmp_path):
    assert_odd_shards_add_up(4, on_ranks(4, tmp_path, on_odd_shards, "cpu", {}))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("device", "options"), [("cuda", {}), ("cpu", {}), ("cuda", {"compute_on_cpu": True})]
)
def test_nccl(device, options, tmp_path):
    ranks = min(4, torch.cuda.device_count())
    results = on_ranks(ranks, tmp_path, on_odd_shards, device, options, backend="nccl")
    assert_odd_shards_add_up(ranks, results)


@pytest.mark.parametrize(
    ("config", "kind"),
    [("cuda:nccl", "cuda"), ("cpu:gloo,cuda:nccl", "cuda"), ("cpu:gloo,cuda:gloo", "cpu")],
)
def test_state_on_the_cpu_travels_on_the_backends_device(config, kind, monkeypatch):
    from lightning_detmap.state.exchange import _transport_device

    monkeypatch.setattr(dist, "get_backend_config", lambda group: config)
    assert _transport_device(torch.device("cpu"), None).type == kind


def sync_options(folder):
    rank, pair = dist.get_rank(), dist.new_group([0, 1])
    shard = [side[rank : rank + 1] for side in IMAGES]
    seen = [fed(*shard, sync_on_compute=False).report().images, mean_ap(*shard).images]
    seen.append(fed(*shard, process_group=pair).report().images if rank < 2 else 2)
    metric = fed(*shard)
    seen.append(metric.report().images)
    if rank == 0:  # the others must not answer from a cache
        metric.update(*shard)
    seen.append(metric.report().images)
    with metric.sync_context():
        seen.append(metric.report().images)
    seen.append(metric.report().images)
    return seen, MeanAP(dist_sync_on_step=True)(*shard)["map"]


def test_sync_options(tmp_path):
    step = fed(*(side[:3] for side in IMAGES)).compute()["map"]
    assert on_ranks(3, tmp_path, sync_options) == [([1, 1, 2, 3, 4, 4, 4], step)] * 3


def with_a_bad_image(folder, field):
    targets = list(IMAGES[1])
    targets[13] = target([[0, 0, 9, 9]]) | field
    return validate(folder, loader(IMAGES[0], targets))


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ({"labels": [1, 2]}, "On rank 1, in batch 1: Expected target[1]['boxes']"),
        ({"boxes": [[9, 9, 0, 0]]}, "sample 13. They were read with box_format"),
    ],
)
def test_an_input_error_on_one_rank_ends_all(field, message, tmp_path):
    for error in on_ranks(3, tmp_path, with_a_bad_image, field):
        assert isinstance(error, ValueError)
        assert message in str(error)


def fit_and_resume(folder):
    first, second = MeanAPCallback(figures_every=0), MeanAPCallback(figures_every=0)
    options = {"devices": 2, "strategy": "ddp", "batches": 4}
    fit(folder, first, max_epochs=3, **options)
    fit(folder, second, ckpt_path=first.last_model_path, **options)
    return weight_in(second.best_model_path), weight_in(second.last_model_path)


def test_a_resume_under_ddp(tmp_path):
    assert on_ranks(2, tmp_path, fit_and_resume) == [(4, 8)] * 2


@pytest.mark.parametrize("launcher", ["ddp", "ddp_spawn", "torchrun"])
def test_launchers(launcher, tmp_path):
    script = ["-m", "tests.launched", str(tmp_path)]
    commands = [[*script, launcher, "2", "1"]]
    if launcher == "torchrun":
        run = "-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1"
        run += f" --master-port {free_port()}"
        commands = [
            [*run.split(), f"--node-rank={node}", *script, "ddp", "1", "2"] for node in (0, 1)
        ]
    root = Path(__file__).parents[2]
    nodes = [subprocess.Popen([sys.executable, *command], cwd=root) for command in commands]
    assert [node.wait() for node in nodes] == [0] * len(nodes)

    expected = mean_ap(*random_images(0, images=21)).fitness
    result = json.loads((tmp_path / "result.json").read_text())
    assert read_record(result["best"])["scores"]["fitness"] == expected
    assert result["test/fitness"] == torch.tensor(expected).item()
    assert len(list(tmp_path.rglob("*.ckpt"))) == 2
    assert len(events(tmp_path / "lightning_logs/version_0").Images("val/pr_curve")) == 2


def on_one_device_each(folder):
    shard = (side[: dist.get_rank() + 1] for side in IMAGES)
    return validate(folder, loader(*shard), devices=1, strategy="auto")["images"]


def test_a_one_device_trainer_ignores_a_live_process_group(tmp_path):
    assert on_ranks(2, tmp_path, on_one_device_each) == [1, 2]


def with_no_output(folder):
    model, calls = Replay(), []
    model.validation_step = lambda batch, batch_idx: calls.append(batch_idx) or {"loss": 1}
    with pytest.raises(ValueError, match="Can't find the predictions"):
        validate(folder, loader(*IMAGES), model)
    return calls


def test_an_unreadable_output_fails_on_the_first_batch(tmp_path):
    assert on_ranks(2, tmp_path, with_no_output) == [[0], [0]]


def threads_that_free(folder):
    threads, all_gather = [], dist.all_gather

    def watched(parts, own, **options):
        weakref.finalize(own, lambda: threads.append(threading.get_ident()))
        return all_gather(parts, own, **options)

    with mock.patch.object(dist, "all_gather", watched):
        for _ in range(300):
            gather_bytes(torch.zeros(3, dtype=torch.uint8))
    return [thread == threading.get_ident() for thread in threads]


def test_gloos_thread_frees_no_tensor(tmp_path):
    """It would take Python's locks, and a loader worker forked just then would never start."""
    for by_the_caller in on_ranks(2, tmp_path, threads_that_free):
        assert len(by_the_caller) > 500
        assert all(by_the_caller)
