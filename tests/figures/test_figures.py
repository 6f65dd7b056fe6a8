import gc
import io
import os
import pickle
import subprocess
import sys
import threading
import weakref
from functools import partial
from pathlib import Path
from unittest import mock

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib.text import Text
from PIL import Image
from pytorch_lightning.loggers import MLFlowLogger, WandbLogger
from tensorboard import plugin_util
from tensorboard.util.tensor_util import make_ndarray

from benchmarks.workloads import generated
from lightning_detmap import MeanAP, MeanAPCallback, MeanAPMonitor, figures, mean_ap
from lightning_detmap.callbacks.loaders.step_output import StepOutput
from lightning_detmap.callbacks.logging import figures as logged_figures
from lightning_detmap.callbacks.logging.gallery import Gallery
from lightning_detmap.figures.canvas import render
from lightning_detmap.figures.data import PlotData
from tests.scenes import add_masks, pred, random_images, target
from tests.training import Peaked, Replay, events, fit, loader, make_trainer, train_loader

NAMES = ["$5_$10", "__background__", "a|b", "<b>x</b>", "same", "same", "猫", "狗", "../up"]
IMAGES = random_images(0, images=20, labels=range(len(NAMES)))
DRAWINGS = [getattr(figures, name) for name in figures.__all__]


def texts(figure):
    return [text.get_text() for text in figure.findobj(Text) if text.get_text()]


def validate(folder, model=None, **options):
    trainer = make_trainer(folder, MeanAPMonitor(class_names=NAMES), **options)
    trainer.validate(model or Replay(), loader(*IMAGES), verbose=False)
    return trainer


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("draw", DRAWINGS)
def test_names_stay_text_under_any_settings(draw):
    report = mean_ap(*IMAGES, class_names=NAMES, confusion_matrix=True, error_analysis=True)
    plain = np.asarray(render(draw(report)))
    with matplotlib.rc_context({"text.usetex": True, "font.size": 40, "axes.facecolor": "red"}):
        before = matplotlib.rcParams.copy()
        figure = draw(report)
        figure.savefig(io.BytesIO())
        assert np.array_equal(render(figure), plain)
        assert dict.items(matplotlib.rcParams) == dict.items(before)
    if draw is not figures.f1_curve:
        shown = " ".join(texts(figure))
        assert all(name in shown for name in [*NAMES[:4], "same (4)", "same (5)"])
        assert "猫" in shown or "\\u732b" in shown


@pytest.mark.parametrize("classes", [1, 80, 1203])
def test_any_number_of_classes_fits(classes):
    work = generated(300, classes, 30, seed=0)
    report = mean_ap(work.preds, work.targets, confusion_matrix=True, error_analysis=True)
    for draw in DRAWINGS:
        figure = draw(report)
        assert max(render(figure).size) < 1500
        assert len(texts(figure)) < 200
    legend = figures.pr_curve(report).axes[0].get_legend()
    assert len(legend.texts) == (2 if classes == 1 else 12)
    assert legend.texts[0].get_text() == f"{report.map_50:.3f}  mean"


@pytest.mark.parametrize("images", [([], []), ([pred([], [])], [target([[0, 0, 5, 5]])])])
@pytest.mark.parametrize("draw", DRAWINGS)
def test_empty_reports_can_be_drawn(draw, images):
    assert (
        draw(mean_ap(*images, confusion_matrix=True, error_analysis=True))
        ._repr_png_()
        .startswith(b"\x89PNG")
    )


def test_the_curves_are_drawn_where_the_numbers_say():
    """Of four targets it finds one, errs once, then finds a second."""
    boxes = [[20 * i, 0, 20 * i + 10, 10] for i in range(5)]
    report = mean_ap([pred([boxes[0], boxes[4], boxes[1]], [0.9, 0.6, 0.3])], [target(boxes[:4])])
    recall = np.linspace(0, 1, 101)
    precision = np.select([recall <= 0.25, recall <= 0.5], [1, 2 / 3], 0)
    for axes in figures.pr_curve(report).axes:
        for line in axes.lines:
            np.testing.assert_allclose(line.get_xydata(), np.column_stack([recall, precision]))
    lines = {line.get_label().split()[0]: line for line in figures.f1_curve(report).axes[0].lines}
    at = [0.2, 0.5, 0.8]
    expected = {
        "Precision": [2 / 3, 1 / 2, 1],
        "Recall": [0.5, 0.25, 0.25],
        "F1": [4 / 7, 1 / 3, 0.4],
    }
    for name, values in expected.items():
        np.testing.assert_allclose(np.interp(at, *lines[name].get_data()), values)
    assert lines["Threshold"].get_xdata()[0] == pytest.approx(0.3)


def test_tensorboard_text_and_interactive_curves(tmp_path):
    logged, report = events(validate(tmp_path).log_dir), mean_ap(*IMAGES, class_names=NAMES)
    assert {f"val_ap/{name}" for name in report.names} <= {*logged.Tags()["scalars"]}
    [table] = logged.Tensors("val/classes/text_summary")
    html = plugin_util.markdown_to_safe_html(table.tensor_proto.string_val[0])
    assert html.count("<tr>") == len(NAMES) + 2
    assert "<b>" not in html
    assert "<strong>" not in html
    [curve] = logged.Tensors("val_pr_by_class/a|b")
    hits, false, _, misses, _, recall = make_ndarray(curve.tensor_proto)
    assert (hits + misses == report.instances[2]).all()
    assert recall[50] == pytest.approx(report.at(0.5).recall_per_class[2])
    assert false[50] == report.counts(np.array([0.5]))[1][2, 0]


def test_the_best_fitness_reaches_hparams(tmp_path):
    class Tuned(Peaked):
        def __init__(self, size=3):
            super().__init__()
            self.save_hyperparameters()

    trainer = fit(tmp_path, MeanAPCallback(figures_every=0), model=Tuned())
    trainer.test(trainer.lightning_module, train_loader(1), verbose=False)
    logged = events(trainer.log_dir)
    declared = logged.PluginTagToContent("hparams")
    assert b"best/fitness" in declared["_hparams_/experiment"]
    assert b"size" in declared["_hparams_/session_start_info"]
    assert logged.Scalars("best/fitness")[-1].value == 1
    assert "hp_metric" not in logged.Tags()["scalars"]


PICTURE = torch.linspace(0, 1, 60).expand(3, 40, 60)


@pytest.mark.parametrize("iou_type", ["bbox", "segm"])
@pytest.mark.parametrize(
    "images",
    [
        [PICTURE] * 6,
        torch.stack([(PICTURE - 0.45) / 0.22] * 6),
        [(PICTURE * 255).byte().permute(1, 2, 0).numpy()] * 6,
        [PICTURE[:1].bfloat16()] * 6,
        [PICTURE[0]] * 6,
        [(PICTURE[:1] * 9000).expand(13, -1, -1)] * 6,
    ],
)
def test_the_gallery_keeps_and_marks_the_first_images(images, iou_type):
    boxes = [[0, 0, 30, 20], [40, 0, 60, 20], [0, 20, 30, 40], [30, 20, 60, 40]]
    found = add_masks([pred([boxes[i] for i in (0, 1, 2, 3)], [0.9, 0.8, 0.1, 0.9])])
    truth = add_masks([target([boxes[i] for i in (0, 2, 3)], iscrowd=[0, 0, 1])])
    gallery, step = Gallery(True, []), StepOutput(found * 6, truth * 6, [9, 2, 7, 0, 1, 3], images)
    gallery.offer(step, None, MeanAP(iou_type=iou_type).settings)
    drawn = gallery.drawn(iou_type, confidence=0.5)["images"]
    assert [image.title for image in drawn] == [f"Image {i}" for i in range(4)]
    _, pixels, objects = drawn[0]
    np.testing.assert_allclose(pixels[0, [0, 240, -1], 1], [0, 128, 255], atol=4)
    outcomes = {
        "true_positives": 0,
        "matched_targets": 0,
        "false_positives": 1,
        "missed_targets": 2,
    }
    for outcome, index in outcomes.items():
        [((paths, region), _, _)] = objects[outcome]
        points = paths[0] * [60, 40] if paths else np.argwhere(region)[:, ::-1]
        bounds = [*points.min(0), *(points.max(0) + (not paths))]
        np.testing.assert_allclose(bounds, boxes[index], atol=1e-4)


def drawn_target(shapes, **options):
    """The lines of one missed target on `PICTURE`, in its pixels."""
    truth = {"labels": torch.tensor([0]), **{k: torch.tensor([v]) for k, v in shapes.items()}}
    nothing = {key: value[:0] for key, value in truth.items()} | {"scores": torch.zeros(0)}
    gallery, metric = Gallery(True, []), MeanAP(**options)
    gallery.offer(StepOutput([nothing], [truth], [0], [PICTURE]), None, metric.settings)
    [image] = gallery.drawn(metric.iou_type[0], confidence=0.5)["images"]
    [missed] = image.objects["missed_targets"]
    return [(path * [60, 40]).round(3).tolist() for path in missed.outline.paths]


def test_a_rotated_box_is_drawn_turned_anticlockwise():
    box = [10, 20, 10, 5, np.degrees(np.arctan2(3, 4))]
    lines = drawn_target({"boxes": box}, box_format="xywhr")
    assert lines == [[[10, 20], [18, 14], [21, 18], [13, 24], [10, 20]]]


def test_a_skeleton_joins_only_labelled_points():
    points = [[3.0 * i + 5, 2.0 * i + 3, 0] for i in range(17)]
    shoulder, elbow, wrist, other_wrist = 5, 7, 9, 10
    for i in (shoulder, elbow, wrist, other_wrist):
        points[i][2] = 2
    lines = drawn_target({"keypoints": points}, iou_type="keypoints")
    bones = sorted(sorted(line) for line in lines if len(line) == 2)
    assert bones == [[points[i][:2] for i in bone] for bone in [(shoulder, elbow), (elbow, wrist)]]
    marks = [np.mean(line[:4], 0) for line in lines if len(line) > 2]
    np.testing.assert_allclose(marks, [one[:2] for one in points if one[2]], atol=1e-3)


def test_images_are_drawn_and_nothing_is_left_running(tmp_path):
    class Shows(Replay):
        def validation_step(self, batch, batch_idx):
            return {"preds": batch[0], "images": torch.rand(len(batch[0]), 3, 300, 300)}

    threads = threading.active_count()
    with mock.patch.object(subprocess, "Popen", wraps=started(processes := [])):
        [event] = events(validate(tmp_path, Shows()).log_dir).Images("val/images")
    assert Image.open(io.BytesIO(event.encoded_image_string)).width == event.width > 900
    assert [process.poll() is not None for process in processes] == [True, True]
    assert threading.active_count() <= threads


def started(processes, popen=subprocess.Popen):
    return lambda *args, **kwargs: processes.append(popen(*args, **kwargs)) or processes[-1]


def test_figures_are_freed():
    report = mean_ap(*IMAGES, confusion_matrix=True, error_analysis=True)
    references = [weakref.ref(draw(report)) for draw in DRAWINGS]
    gc.collect()
    assert not any(reference() for reference in references)


def test_the_drawing_process_draws_without_torch():
    job = partial(
        figures.pr_curve, PlotData.of(mean_ap(*IMAGES, confusion_matrix=True, error_analysis=True))
    )
    code = "import sys, pickle, lightning_detmap.figures.worker, lightning_detmap.figures.images;"
    code += "pickle.load(sys.stdin.buffer)(); exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], input=pickle.dumps(job)).returncode == 0


@pytest.mark.parametrize("broken", [partial(divmod, 1, 0), partial(os._exit, 1)])
def test_a_failure_to_draw_ends_nothing(broken, tmp_path, monkeypatch):
    def drawings(*args, original=logged_figures._drawings):
        return [("broken", broken), next(original(*args))]

    monkeypatch.setattr(logged_figures, "_drawings", drawings)
    with pytest.warns(UserWarning, match="Could not draw val/broken"):
        trainer = fit(tmp_path, MeanAPCallback(), max_epochs=2)
    assert len(events(trainer.log_dir).Images("val/pr_curve")) == 2


def test_wandb(tmp_path, offline_wandb):
    logger = WandbLogger(save_dir=tmp_path, offline=True)
    validate(tmp_path, logger=logger)
    logger.experiment.finish()
    assert len(list(Path(logger.experiment.dir).rglob("*.png"))) == len(DRAWINGS)


def test_mlflow(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    logger = MLFlowLogger(save_dir=str(tmp_path))
    validate(tmp_path, logger=logger)
    metrics = logger.experiment.get_run(logger.run_id).data.metrics
    assert sum(key.startswith("val_ap/") for key in metrics) == len(NAMES)
    assert len(logger.experiment.list_artifacts(logger.run_id, "val")) == len(DRAWINGS)
