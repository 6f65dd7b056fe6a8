"""Small stand-ins for the code bases in docs/recipes.md."""

import copy
import json
import pickle
import warnings

import pytest
import pytorch_lightning as pl
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from torchmetrics import MetricCollection
from torchmetrics.detection import MeanAveragePrecision
from torchvision.ops import box_convert

from lightning_detmap import MeanAP, MeanAPCallback, MeanAPMonitor, mean_ap, read_record
from tests.processes import on_ranks
from tests.scenes import convert, pred, random_images, target, with_masks
from tests.training import Replay, columns, loader, make_trainer, ours, said, train_loader

IMAGES = random_images(0, images=21)
EXPECTED = mean_ap(*IMAGES).scores


def scores(folder, model, data=None, callback=None, **options):
    callback = callback or MeanAPMonitor(figures_every=0)
    make_trainer(folder, callback, **options).validate(
        model, data or loader(*IMAGES), verbose=False
    )
    return callback.report.scores


class Feeds(Replay):
    """As torchgeo does, it calls a collection and returns nothing."""

    def __init__(self, *metrics):
        super().__init__()
        self.metrics = MetricCollection(list(metrics) or [MeanAveragePrecision()])

    def validation_step(self, batch, batch_idx):
        self.feed(list(batch[0]), list(batch[1]))

    def feed(self, preds, targets):
        self.metrics(preds, targets)


@pytest.mark.parametrize("kind", [MeanAveragePrecision, MeanAP])
def test_it_reads_what_the_modules_metric_gets(kind, tmp_path):
    xywh = [convert(side, lambda x: box_convert(x, "xyxy", "xywh"), ["boxes"]) for side in IMAGES]
    model, alone, callback = Feeds(kind("xywh")), Feeds(kind("xywh")), ours()
    [metric] = model.metrics.values()
    update = metric.update
    options = {"max_epochs": 1, "num_sanity_val_steps": 0}
    make_trainer(tmp_path, callback, **options).fit(model, train_loader(), loader(*xywh))
    make_trainer(tmp_path, **options).fit(alone, train_loader(), loader(*xywh))
    assert callback.best_report.scores == EXPECTED
    torch.testing.assert_close(model.metrics.compute(), alone.metrics.compute(), rtol=0, atol=0)
    assert (metric.update, set(vars(model))) == (update, set(vars(alone)))
    assert list(torch.load(callback.best_model_path)["state_dict"]) == ["weight"]


def one_by_one(self, preds, targets):
    for pair in zip(preds, targets, strict=True):
        self.metrics.update([pair[0]], target=[pair[1]])


def then_overwrites(self, preds, targets):
    preds = copy.deepcopy(preds)
    self.metrics.update(preds, targets)
    convert(preds, torch.Tensor.zero_)


def and_copies_itself(self, preds, targets):
    self.metrics.update(preds, targets)
    pickle.loads(pickle.dumps(self.metrics)).update(preds[:1], targets[:1])


@pytest.mark.parametrize("feed", [one_by_one, then_overwrites, and_copies_itself])
def test_each_image_is_read_once(feed, tmp_path):
    assert scores(tmp_path, type("Model", (Feeds,), {"feed": feed})()) == EXPECTED


@pytest.mark.parametrize("place", ["module", "callback"])
def test_a_metric_that_a_later_hook_updates(place, tmp_path):
    """As in rf-detr, whose step returns what only its own callback can read."""

    class Scores(pl.Callback):
        def on_validation_epoch_start(self, trainer, model):
            self.metric = MeanAveragePrecision()

        def on_validation_batch_end(self, trainer, model, outputs, batch, batch_idx):
            self.metric.update(outputs["results"], batch[1])

    model, callback = Feeds(), MeanAPMonitor(figures_every=0)
    model.validation_step = lambda batch, batch_idx: {"results": batch[0], "targets": batch[1]}
    if place == "module":
        model.on_validation_batch_end = lambda outputs, batch, batch_idx: model.feed(*batch)
    trainer = make_trainer(tmp_path, callback, *[Scores()] * (place == "callback"))
    trainer.validate(model, loader(*IMAGES), verbose=False)
    assert callback.report.scores == EXPECTED


def test_the_metrics_iou_types_hold_also_after_a_resume(tmp_path, recwarn):
    images, both = with_masks(0), ("bbox", "segm")
    first, second = (ours(monitor="val/segm_map") for _ in range(2))
    for callback, epochs in [(first, 1), (second, 2)]:
        make_trainer(tmp_path, callback, max_epochs=epochs).fit(
            Feeds(MeanAP(iou_type=both)),
            train_loader(),
            loader(*images),
            ckpt_path=first.last_model_path or None,
        )
    assert (first.mode, second.best_model_path, said(recwarn)) == ("max", first.best_model_path, [])
    expected = mean_ap(*images, iou_type="segm").map
    assert read_record(second.best_model_path)["scores"]["segm_map"] == expected


class Two(Replay):
    def __init__(self, differ):
        super().__init__()
        self.raw, self.ema, self.differ = MeanAP(), MeanAveragePrecision(), differ

    def validation_step(self, batch, batch_idx):
        self.raw.update(convert(batch[0], lambda x: x + self.differ, ["boxes"]), batch[1])
        self.ema.update(*batch)
        return torch.zeros(())


def test_metrics_with_different_input_need_a_choice(tmp_path):
    assert scores(tmp_path, Two(differ=0)) == EXPECTED
    with pytest.raises(ValueError, match=r"\['raw', 'ema'\] got different input.*read_from='raw'"):
        scores(tmp_path, Two(differ=5))
    assert scores(tmp_path, Two(differ=5), callback=ours(read_from="ema")) == EXPECTED
    with pytest.raises(ValueError, match=r"the metrics are \['raw', 'ema'\]"):
        scores(tmp_path, Two(differ=5), callback=ours(read_from="other"))


@pytest.mark.parametrize("other", ["extract", "predict"])
def test_two_sources_are_refused(other):
    with pytest.raises(ValueError, match=f"`read_from`.*`{other}`"):
        ours(read_from="ema", **{other: print})


class Filters(Feeds):
    """As DeepForest does, it leaves out the images without targets."""

    def feed(self, preds, targets):
        kept = [pair for pair in zip(preds, targets, strict=True) if len(pair[1]["labels"])]
        self.metrics.update(*columns(kept) or ([], []))


def with_fewer_images(folder):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = scores(folder, Filters(), devices=2, strategy="ddp")
    return result, said(caught)


def test_fewer_images_than_the_loader_holds(tmp_path):
    (result, [sentence]), _ = on_ranks(2, tmp_path, with_fewer_images)
    kept = [pair for pair in zip(*IMAGES, strict=True) if len(pair[1]["labels"])]
    assert result == mean_ap(*columns(kept)).scores
    assert "The module passed on only" in sentence


def test_predict_serves_a_step_that_only_computes_a_loss(tmp_path):
    def predict(module, batch):
        assert module is model
        assert torch.is_autocast_enabled("cpu")
        return batch[0]

    model = Replay()
    model.validation_step = lambda batch, batch_idx: torch.zeros(())
    data = DataLoader([(*one, "a.jpg") for one in zip(*IMAGES, strict=True)], 3, collate_fn=columns)
    assert scores(tmp_path, model, data, ours(predict=predict), precision="bf16-mixed") == EXPECTED


@pytest.mark.parametrize("fill", [0, -1])
@pytest.mark.parametrize("size", [2, 3])
def test_batched_tensors_with_y_first_in_the_targets(size, fill, tmp_path):
    """As effdet has them."""

    def step(batch, batch_idx):
        preds, targets = (
            {k: pad_sequence([one[k] for one in side], True, fill) for k in side[0]}
            for side in batch
        )
        return preds, targets | {"boxes": targets["boxes"][..., [1, 0, 3, 2]]}

    model, callback = Replay(), ours(metric=MeanAP(target_box_format="yxyx"))
    model.validation_step = step
    assert scores(tmp_path, model, loader(*IMAGES, size), callback) == EXPECTED


def test_what_was_under_the_key_is_named(tmp_path):
    model = Replay()
    model.validation_step = lambda batch, batch_idx: {
        "preds": torch.zeros(3, 9, 6),
        "targets": batch[1],
    }
    with pytest.raises(ValueError, match=r"in 'preds', which is a Tensor of shape \(3, 9, 6\)"):
        scores(tmp_path, model)


def with_saved_predictions(folder):
    targets = [one | {"image_id": torch.tensor([6818 + i])} for i, one in enumerate(IMAGES[1])]
    callback = MeanAPCallback(figures_every=0, save_predictions=True)
    trainer = make_trainer(folder, callback, devices=2, strategy="ddp", max_epochs=1)
    trainer.fit(Replay(), train_loader(), loader(IMAGES[0], targets))
    for _ in range(2):
        trainer.test(Replay(), loader(IMAGES[0], targets), verbose=False)
    MeanAP().tm_to_coco(folder / f"rank{trainer.global_rank}", IMAGES[0], targets)
    return callback.prediction_files


def test_saved_predictions_hold_each_image_once(tmp_path):
    [path], nothing = on_ranks(2, tmp_path, with_saved_predictions)
    written = sorted(one.name for one in tmp_path.rglob("*_predictions*"))
    assert (written, nothing) == (["test_predictions-v1.json", "test_predictions.json"], [])
    with open(path) as file:
        results = json.load(file)
    assert len(results) == sum(len(one["labels"]) for one in IMAGES[0])
    assert min(one["image_id"] for one in results) == 6818
    assert (
        mean_ap(*MeanAP.coco_to_tm(path, tmp_path / "rank0_target.json"), box_format="xywh").scores
        == EXPECTED
    )


@pytest.mark.parametrize(
    ("image_ids", "sampler", "expected"),
    [
        ([100, 101, 102], [0, 2, 2], [100, 102]),
        ([None] * 3, [0, 0, 2], [0, 2]),
        ([2, None, None], [0, 2], [0, 2]),
        ([7, 7, 7], [0, 2], [0, 2]),
    ],
)
def test_saved_predictions_neither_repeat_nor_merge_images(
    image_ids, sampler, expected, tmp_path, recwarn
):
    preds = [pred([[i, 0, 9, 9]], [0.5]) for i in range(3)]
    targets = [target([[0, 0, 9, 9]]) | {"image_id": one} for one in image_ids]
    callback, data = ours(save_predictions=True), loader(preds, targets, sampler=sampler)
    make_trainer(tmp_path, callback).test(Replay(), data, verbose=False)
    with open(callback.prediction_files[0]) as file:
        saved = [(one["image_id"], one["bbox"][0]) for one in json.load(file)]
    assert saved == [*zip(expected, [0, 2], strict=True)]
    has_warned = any("lack or share an `image_id`" in str(one.message) for one in recwarn)
    assert has_warned == (image_ids[0] in (2, 7))


def test_saved_predictions_lose_no_image_if_only_some_have_sample_ids(tmp_path):
    class FirstHasAnId(pl.LightningModule):
        def test_step(self, batch, batch_idx):
            return {
                "preds": batch[0],
                "targets": batch[1],
                "sample_ids": None if batch_idx else [1],
            }

    samples = [(pred([[i, 0, 9, 9]], [0.5]), target([[0, 0, 9, 9]])) for i in range(2)]
    callback, data = ours(save_predictions=True), DataLoader(samples, collate_fn=columns)
    make_trainer(tmp_path, callback).test(FirstHasAnId(), data, verbose=False)
    with open(callback.prediction_files[0]) as file:
        assert [one["image_id"] for one in json.load(file)] == [0, 1]


def test_each_run_has_its_own_predictions(tmp_path, offline_wandb):
    logger = pl.loggers.WandbLogger(save_dir=tmp_path, project="boxes", id="one", offline=True)
    callback = ours(save_predictions=True)
    make_trainer(tmp_path, callback, logger=logger).test(Replay(), loader(*IMAGES), verbose=False)
    logger.experiment.finish()
    assert callback.prediction_files == [f"{tmp_path}/boxes/one/test_predictions.json"]
