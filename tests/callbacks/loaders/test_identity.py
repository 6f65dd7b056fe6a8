"""Each image counts once, in dataset order, whatever the loader and the number of ranks."""

import warnings

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import EarlyStopping
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    SequentialSampler,
    SubsetRandomSampler,
)
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_detmap import MeanAPMonitor, mean_ap
from tests.callbacks.checkpoints.test_weights import Ema, WithBuffer
from tests.processes import on_ranks
from tests.scenes import pred, random_images, target
from tests.training import (
    OUT_OF_ORDER,
    Replay,
    columns,
    events,
    make_trainer,
    ours,
    train_loader,
    weight_in,
)

COUNT = 21
SAMPLES = list(zip(*random_images(0, images=COUNT), strict=True))
FILLED = [i for i, (_, truth) in enumerate(SAMPLES) if len(truth["labels"])]


def expected(indices=range(COUNT), by_index=True):
    chosen = columns([SAMPLES[i] for i in indices])
    return mean_ap(
        *chosen,
        sample_ids=indices if by_index else None,
        confusion_matrix=True,
        error_analysis=True,
    ).to_dict()


def validate(folder, data, model=None, **options):
    """The report, and our warnings."""
    callback = MeanAPMonitor(figures_every=0)
    options = {"devices": dist.get_world_size(), "strategy": "ddp", "logger": False} | options
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        make_trainer(folder, callback, **options).validate(model or Replay(), data, verbose=False)
    said = [str(w.message) for w in caught if "/lightning_detmap/" in w.filename]
    return callback.report.to_dict(), said


def batched(samples=SAMPLES, kind=DataLoader, **options):
    size = {} if "batch_sampler" in options else {"batch_size": 3}
    return kind(samples, **size | {"collate_fn": columns} | options)


def sorting(samples):
    samples.sort(key=lambda sample: -len(sample[0]["labels"]))
    return columns(samples)


def dropping(samples):
    return columns([one for one in samples if len(one[1]["labels"])]) or ([], [])


def padding(samples):
    """Sorts, and leaves no object of a sample as it was."""

    def stacked(images):
        pad = torch.nn.utils.rnn.pad_sequence
        fill = {"labels": -1}
        return {k: pad([i[k] for i in images], True, fill.get(k, 0)) for k in images[0]}

    return [stacked(side) for side in sorting(samples)]


class Unpads(Replay):
    def validation_step(self, batch, batch_idx):
        rows = range(len(batch[0]["labels"]))
        return [[{key: value[i] for key, value in side.items()} for i in rows] for side in batch]


class Chunks(DistributedSampler):
    """A run of indices for each rank, padded with its own last one."""

    def __iter__(self):
        first = self.rank * self.num_samples
        return iter([min(i, COUNT - 1) for i in range(first, first + self.num_samples)])


class Backward(BatchSampler):
    def __iter__(self):
        return reversed([*super().__iter__()])


class Filling(BatchSampler):
    """Repeats samples to fill its last batch, as torchvision's `GroupedBatchSampler` does."""

    def __iter__(self):
        return ((batch * self.batch_size)[: self.batch_size] for batch in super().__iter__())


class Prefetching(DataLoader):
    def __iter__(self):
        yield from [(list(preds), targets) for preds, targets in super().__iter__()]


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return (list(batch) for batch in self.loader)

    def __len__(self):
        return len(self.loader)


class Keyed(Dataset):
    def __getitem__(self, key):
        if isinstance(key, list):
            return columns([SAMPLES[i] for i in key])
        return SAMPLES[int(key.removeprefix("image "))]

    def __len__(self):
        return COUNT


class Peeks(Replay):
    def on_validation_start(self):
        if self.global_rank == 0:
            preds, targets = next(iter(self.trainer.val_dataloaders))
            assert len(preds) == len(targets) == 3


def whole_loaders():
    """By name: the loader, and other arguments of `validate`."""
    own = {"use_distributed_sampler": False}
    shard = DistributedSampler(SAMPLES, shuffle=False)
    workers = {"num_workers": 2, "multiprocessing_context": "fork"}
    used = batched(sampler=shard, persistent_workers=True, **workers)
    next(iter(used))
    return {
        "random": (batched(sampler=SubsetRandomSampler(range(COUNT))), {}),
        "random tensor": (batched(sampler=SubsetRandomSampler(torch.arange(COUNT))), {}),
        "peeked at": (batched(sampler=SubsetRandomSampler(range(COUNT))), {"model": Peeks()}),
        "sorting": (batched(collate_fn=sorting), {}),
        "sorting in workers": (batched(collate_fn=sorting, **workers), {}),
        "sorting and padding": (batched(collate_fn=padding), {"model": Unpads()}),
        "no batches": (DataLoader([([p], [t]) for p, t in SAMPLES], batch_size=None), {}),
        "ready batches": (DataLoader([*batched(batch_size=4)], batch_size=None), {}),
        "lists of indices": (DataLoader(Keyed(), None, sampler=BatchSampler(shard, 3, False)), own),
        "text indices": (batched(Keyed(), sampler=[f"image {i}" for i in range(COUNT)]), {}),
        "stateful": (batched(kind=StatefulDataLoader), {}),
        "stateful workers": (batched(kind=StatefulDataLoader, **workers), {}),
        "wrapper": (Wrapper(batched(sampler=shard)), {}),
        "subclass": (batched(kind=Prefetching), {}),
        "batch sampler": (
            batched(batch_sampler=Backward(SequentialSampler(SAMPLES), 3, False)),
            {},
        ),
        "filling": (batched(batch_sampler=Filling(shard, 4, False)), own),
        "distributed sampler": (batched(sampler=Chunks(SAMPLES)), {}),
        "plain shards": (batched(sampler=list(shard)), own),
        "out of order": (batched(**OUT_OF_ORDER, **workers), {}),
        "used workers": (used, {}),
        "no sampler": (batched(), own),
        "no sampler, shuffled": (batched(shuffle=True, **workers), own),
    }


def with_every_loader(folder):
    torch.manual_seed(dist.get_rank())  # as generators drift apart in training
    results = {
        name: validate(folder, data, **more) for name, (data, more) in whole_loaders().items()
    }
    results["dropping"] = validate(folder, batched(collate_fn=dropping))
    results["subset"] = validate(folder, batched(sampler=SubsetRandomSampler(FILLED)))
    repeats = batched(sampler=[0, 0, 1, 2, 2])
    return results, [
        validate(folder, repeats, use_distributed_sampler=injected) for injected in (True, False)
    ]


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_every_map_style_loader_gives_the_one_process_result(ranks, tmp_path):
    assert len(FILLED) < COUNT
    for results, repeats in on_ranks(ranks, tmp_path, with_every_loader):
        for name, result in results.items():
            wanted = expected(FILLED if name in ("dropping", "subset") else range(COUNT))
            assert result == (wanted, []), name
        assert repeats == [(expected([0, 0, 1, 2, 2], by_index=False), [])] * 2


class Noisy(Dataset):
    """Draws new pixels each time, as random augmentation does."""

    def __init__(self, samples):
        self.samples = samples

    def __getitem__(self, index):
        return *self.samples[index], torch.rand(3, 8, 8)

    def __len__(self):
        return len(self.samples)


def with_lookalikes(folder):
    rank, own = dist.get_rank(), {"use_distributed_sampler": False}
    torch.manual_seed(rank)
    twin = pred([[0, 0, 9, 9]], [0.5]), target([[0, 0, 9, 9]])
    relabelled = [(*sample, torch.full((3, 8, 8), rank)) for sample in SAMPLES]
    results = [
        validate(folder, batched([twin] * 5)),
        validate(folder, batched([twin] * 5), **own),
        validate(folder, batched(SAMPLES[:20][rank::2]), **own),
        validate(folder, batched(relabelled), **own),
        validate(folder, batched(Noisy(SAMPLES)), **own),
        validate(folder, batched(Noisy([twin] * 5)), **own),
    ]
    return [(report["images"], len(said)) for report, said in results], results[2][0]


def test_distinct_images_each_count(tmp_path):
    (counts, shards), _ = on_ranks(2, tmp_path, with_lookalikes)
    assert counts == [(5, 0), (5, 0), (20, 0), (42, 0), (21, 0), (10, 1)]
    assert shards == expected(range(20))


class Grouped(BatchSampler):
    def __iter__(self):
        return (batch for batch in super().__iter__() if len(batch) == self.batch_size)


def with_images_left_out(folder):
    return [
        validate(folder, batched(batch_sampler=Grouped(SequentialSampler(SAMPLES), 4, False))),
        validate(folder, batched(batch_size=4, drop_last=True)),
        validate(folder, batched(sampler=DistributedSampler(SAMPLES, drop_last=True))),
        validate(folder, batched(), limit_val_batches=1),
    ]


def test_a_loader_that_leaves_images_out_is_pointed_out(tmp_path):
    (*short, (limited, silence)), _ = on_ranks(2, tmp_path, with_images_left_out)
    for report, [sentence] in short:
        assert f"leaves out {COUNT - report['images']} of its samples" in sentence
    assert (limited["images"], silence) == (6, [])


def tiles(samples):
    return columns([sample for sample in samples for _ in range(2)])


def with_tiles(folder):
    return [validate(folder, batched(collate_fn=tiles, batch_size=size)) for size in (1, 3)]


def test_tiles_are_told_apart_or_pointed_out(tmp_path):
    ((single, silence), (several, [sentence])), _ = on_ranks(2, tmp_path, with_tiles)
    assert (single["images"], silence, several["images"]) == (2 * COUNT, [], 2 * COUNT + 2)
    assert "sample_ids" in sentence


class ReadsInOrder(Noisy):
    """It reorders the samples before any collate function can see them."""

    def __getitems__(self, indices):
        return [self.samples[index] for index in sorted(indices)]


def with_a_hidden_order(folder):
    return validate(folder, batched(ReadsInOrder(SAMPLES)))[1]


def test_an_order_that_was_misjudged_is_pointed_out(tmp_path):
    [sentence], _ = on_ranks(2, tmp_path, with_a_hidden_order)
    assert "sample_ids" in sentence


class NotBroadcast(WithBuffer):
    """DDP would wait for the idle rank to broadcast a buffer."""

    _ddp_params_and_buffers_to_ignore = ("statistic",)

    def on_validation_epoch_end(self):
        assert len(self.trainer.val_dataloaders), "Lightning calls no hook on an idle rank"


def with_an_idle_rank(folder, idle):
    callback, model = ours(), NotBroadcast()
    model.allow_zero_length_dataloader_with_multiple_devices = True
    stopper = EarlyStopping("val/fitness", mode="max", patience=2)
    options = {"devices": 2, "strategy": "ddp", "use_distributed_sampler": False, "max_epochs": 9}
    trainer = make_trainer(folder, callback, Ema(), stopper, **options)
    data = train_loader(int(dist.get_rank() != idle))
    trainer.fit(model, train_loader(), data)
    stopped_epoch = stopper.stopped_epoch
    trainer.test(model, data, ckpt_path="best", verbose=False)
    return weight_in(callback.best_model_path), stopped_epoch, callback.report.map


@pytest.mark.parametrize("idle", [0, 1])
def test_a_rank_with_an_empty_loader(idle, tmp_path):
    assert on_ranks(2, tmp_path, with_an_idle_rank, idle) == [(4, 5, 1)] * 2
    assert len(events(tmp_path / "lightning_logs/version_0").Scalars("val/fitness")) == 6
