"""`MeanAP` in place of `MeanAveragePrecision`: its results, and the `Metric` contract."""

import io
import pickle

import numpy as np
import pytest
import torch
import torchmetrics
from matplotlib import pyplot
from torch.utils._pytree import tree_leaves
from torchmetrics import MetricCollection, MetricTracker, wrappers
from torchmetrics.detection import MeanAveragePrecision
from torchmetrics.utilities.exceptions import TorchMetricsUserError
from torchvision.ops import box_convert

from lightning_detmap import MeanAP, mean_ap, scalars
from tests.scenes import (
    assert_same,
    convert,
    fed,
    pred,
    random_images,
    target,
    with_masks,
)
from tests.training import Replay, loader, make_trainer

BOTH = ("bbox", "segm")
GRIDS = {
    "iou_thresholds": np.linspace(0.5, 0.95, 10).tolist(),
    "rec_thresholds": np.linspace(0, 1, 101).tolist(),
}


@pytest.mark.parametrize("iou_type", ["bbox", "segm", BOTH, BOTH[::-1]])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"class_metrics": True, "extended_summary": True},
        {"average": "micro", "class_metrics": True, "extended_summary": True},
        {"box_format": "xywh", "backend": "faster_coco_eval"},
        {"box_format": "cxcywh", "iou_thresholds": [0.75, 0.2]},
        {"iou_thresholds": np.linspace(0, 1, 21).tolist(), "extended_summary": True},
        {"rec_thresholds": [0.1, 0.35, 1.0], "extended_summary": True},
        {"max_detection_thresholds": [100, 2, 3], "extended_summary": True},
        {
            "max_detection_thresholds": [1, 2, 4],
            "extended_summary": True,
            "backend": "faster_coco_eval",
        },
    ],
    ids="-".join,
)
def test_equals_torchmetrics(iou_type, options, device):
    if options.get("average") and torchmetrics.__version__.startswith("1.6."):
        pytest.skip('torchmetrics 1.6 gives the `ious` of average="micro" other keys')
    if options.get("average") and not isinstance(iou_type, str):
        # With class_metrics, torchmetrics forgets "micro" for the second type.
        options = options | {"class_metrics": False}
    box_format = options.get("box_format", "xyxy")
    images = with_masks(len(str(options)))
    images = [
        convert(side, lambda x: box_convert(x, "xyxy", box_format), ["boxes"]) for side in images
    ]
    reference = MeanAveragePrecision(iou_type=iou_type, **GRIDS | options)
    reference.warn_on_many_detections = False
    reference.update(*images)
    theirs = reference.compute()
    ours = fed(*images, device=device, iou_type=iou_type, **options).compute()
    assert {key for key in ours if not key.endswith("fitness")} == theirs.keys()
    for key, expected in theirs.items():
        if key.endswith("ious"):
            filled = {k: torch.atleast_2d(v) for k, v in expected.items() if torch.is_tensor(v)}
            assert ours[key].keys() >= expected.keys()
            torch.testing.assert_close({k: v for k, v in ours[key].items() if len(v)}, filled)
        else:
            tolerance = 1e-12 if expected.dtype == torch.float64 else 1e-7
            torch.testing.assert_close(ours[key], expected, rtol=0, atol=tolerance, msg=key)


def test_fitness_of_both_types_is_their_mean():
    result = fed(*with_masks(0), iou_type=BOTH).compute()
    assert result["bbox_fitness"] != result["segm_fitness"]
    assert result["fitness"] == pytest.approx((result["bbox_fitness"] + result["segm_fitness"]) / 2)


def test_one_class_stays_a_vector():
    result = fed(*random_images(0, labels=[4]), class_metrics=True).compute()
    assert result["map_per_class"].shape == result["mar_100_per_class"].shape == (1,)
    assert result["classes"].tolist() == [4]


def test_warn_on_many_detections(recwarn):
    images = [pred([[0, 0, 1, 1]] * 101, [0.5] * 101)], [target([])]
    silent = MeanAP()
    silent.warn_on_many_detections = False
    silent.update(*images)
    assert not recwarn
    with pytest.warns(UserWarning, match="more than 100 detections"):
        MeanAP().update(*images)


def test_forward_gives_the_batch_and_keeps_the_epoch():
    preds, targets = random_images(0)
    metric = MeanAP()
    metric.update(preds[:2], targets[:2])
    assert_same(metric(preds[2:5], targets[2:5]), fed(preds[2:5], targets[2:5]).compute())
    metric.compute()["map"].zero_()
    assert metric.compute()["map"] > 0
    metric.update(preds[5:], targets[5:])
    assert_same(metric.compute(), fed(preds, targets).compute())
    assert metric.update_count == 3
    metric.reset()
    assert metric.compute()["map"] == -1
    assert not metric.update_called


def through_state_dict(metric):
    metric.persistent(True)
    file = io.BytesIO()
    torch.save(torch.nn.ModuleDict({"metric": metric}).state_dict(), file)
    file.seek(0)
    fresh = torch.nn.ModuleDict({"metric": fed(*random_images(9))})
    fresh["metric"].compute()
    fresh.load_state_dict(torch.load(file, weights_only=True))
    return fresh["metric"]


@pytest.mark.parametrize("computed", [False, True])
@pytest.mark.parametrize(
    "copy",
    [
        MeanAP.clone,
        lambda metric: pickle.loads(pickle.dumps(metric)),
        through_state_dict,
        lambda metric: torch.nn.Sequential(metric.clone()).to(torch.bfloat16).half().cpu()[0],
    ],
)
def test_a_copy_carries_on_alone(copy, computed):
    preds, targets = random_images(1)
    preds = convert(preds, lambda x: 0.9 + x / 1000, ["scores"])
    original = fed(preds[:5], targets[:5])
    if computed:
        original.compute()
    twin = copy(original)
    assert_same(twin.compute(), fed(preds[:5], targets[:5]).compute())
    twin.update(preds[5:], targets[5:])
    assert_same(twin.compute(), fed(preds, targets).compute())
    assert original.report().images == 5


def test_state_is_not_saved_by_default():
    assert not fed(*random_images(0)).state_dict()


@pytest.mark.parametrize("form", [lambda metric: metric, lambda metric: metric.metric_state])
def test_merge_state(form):
    preds, targets = random_images(2)
    metric = fed(preds[:3], targets[:3])
    metric.compute()
    metric.merge_state(form(fed(preds[3:], targets[3:])))
    assert_same(metric.compute(), fed(preds, targets).compute())
    with pytest.raises(ValueError, match="protocol=voc12 where protocol=coco"):
        metric.merge_state(form(MeanAP(protocol="voc12")))


def test_a_collection_keeps_unlike_instances_apart():
    preds, targets = random_images(3)
    both = MetricCollection({name: MeanAP(protocol=name) for name in ("coco", "yolov5")})
    both.update(preds[:2], targets[:2])
    both(preds[2:4], targets[2:4])
    both.update(preds[4:], targets[4:], sample_ids=None)
    for name in both:
        assert both.compute()[f"{name}_map"] == fed(preds, targets, protocol=name).compute()["map"]


def test_tracker():
    tracker = MetricTracker(MeanAP(), maximize=True)
    for seed in range(3):
        tracker.increment()
        tracker.update(*random_images(seed))
    expected = torch.stack([fed(*random_images(seed)).compute()["map"] for seed in range(3)])
    assert_same(tracker.compute_all()["map"], expected)


def test_plot():
    metric = fed(*random_images(0), class_metrics=True, extended_summary=True)
    for values in (None, [metric.compute()] * 2):
        figure, axes = metric.plot(values)
        assert "fitness" in axes.get_legend_handles_labels()[1]
        pyplot.close(figure)


def test_a_model_that_holds_it_can_be_scripted():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.metric = fed(*random_images(0))
            self.both = MetricCollection([MeanAP(iou_type=BOTH)])

        def forward(self, x):
            return x + 1

    model = Model()
    model.metric.compute()
    assert torch.jit.script(model)(torch.ones(())) == 2


class Confident(MeanAP):
    """Drops the detections below a score, and counts the images in a state of its own."""

    def __init__(self):
        super().__init__()
        self.add_state("seen", torch.tensor(0), "sum")

    def update(self, preds, target, lowest=0.5):
        self.seen += len(preds)
        super().update(
            [{k: v[one["scores"] >= lowest] for k, v in one.items()} for one in preds], target
        )

    def compute(self):
        return {"map": super().compute()["map"], "seen": self.seen}


def test_a_subclasss_methods_run_in_forward():
    preds, targets = random_images(0)
    called, updated, batch = Confident(), Confident(), Confident()
    called(preds[:5], targets[:5])
    updated.update(preds[:5], targets[:5])
    for metric in (updated, batch):
        metric.update(preds[5:], targets[5:], lowest=0.8)
    assert_same(called(preds[5:], targets[5:], lowest=0.8), batch.compute())
    assert_same(called.compute(), updated.compute())
    assert called.compute()["map"] < fed(preds, targets).compute()["map"]
    called.merge_state(batch)
    assert called.compute()["seen"] == called.report().images == 11


def test_sharing_its_state_is_refused():
    with pytest.raises(ValueError, match="full_state_update"):
        wrappers.Running(MeanAP())
    group = MetricCollection({"a": MeanAP(), "b": MeanAP()}, compute_groups=[["a", "b"]])
    group.update(*random_images(0))
    with pytest.raises(TorchMetricsUserError, match="compute_groups"):
        group.compute()


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda one: one["map"], lambda result: result),
        (lambda one: wrappers.MinMaxMetric(one["map"]), lambda result: result["raw"]),
        (
            lambda one: wrappers.ClasswiseWrapper(one["map_per_class"]),
            lambda result: torch.stack([*result.values()]).mean(),
        ),
        (lambda one: wrappers.LambdaInputTransformer(one, list), lambda result: result["map"]),
    ],
)
def test_wrappers_that_apply(wrap, unwrap):
    preds, targets = random_images(0)
    wrapped = wrap(MeanAP(class_metrics=True))
    wrapped.update(preds[:3], targets[:3])
    wrapped.update(preds[3:], targets[3:])
    assert unwrap(wrapped.compute()) == pytest.approx(mean_ap(preds, targets).map)


def test_multitask_wrapper():
    wrapped, images = wrappers.MultitaskWrapper({"task": MeanAP()}), random_images(0)
    wrapped({"task": images[0]}, {"task": images[1]})
    assert_same(wrapped.compute()["task"], fed(*images).compute())


@pytest.mark.parametrize(
    "wrap",
    [
        wrappers.BootStrapper,
        wrappers.MinMaxMetric,
        wrappers.BinaryTargetTransformer,
        lambda one: wrappers.MultioutputWrapper(one, 2),
        lambda one: wrappers.FeatureShare([one]),
    ],
)
@pytest.mark.parametrize("kind", [MeanAP, MeanAveragePrecision])
def test_wrappers_that_need_plain_tensors_raise_as_with_torchmetrics(kind, wrap):
    def use():
        wrapped = wrap(kind())
        wrapped.update(*random_images(0))
        wrapped.compute()

    with pytest.raises((TypeError, RuntimeError, AttributeError, IndexError)):
        use()


def test_results_are_on_the_metrics_device(device):
    metric = MeanAP(class_metrics=True, extended_summary=True).to(device)
    batch = metric(*random_images(0))
    for result in (batch, metric.compute()):
        tensors = [one for one in tree_leaves(result) if torch.is_tensor(one)]
        assert {one.device.type for one in tensors} == {device}
    assert metric.cpu().compute()["map"] == batch["map"].item()


@pytest.mark.parametrize("collect", [False, True])
def test_one_line_logs_the_defined_scalars(collect, tmp_path):
    class Model(Replay):
        def validation_step(self, batch, batch_idx):
            self.metric.update(*batch)

        def on_validation_epoch_end(self):
            self.log_dict(scalars(self.metric.compute()))

    model, images = Model(), random_images(0, labels=[1])
    metric = MeanAP(protocol="voc12", class_metrics=True)
    model.metric = MetricCollection([metric], prefix="val_") if collect else metric
    [logged] = make_trainer(tmp_path).validate(model, loader(*images), verbose=False)
    names = ["map", "map_50", "map_75", "fitness"]
    assert list(logged) == ["val_" * collect + name for name in names]
