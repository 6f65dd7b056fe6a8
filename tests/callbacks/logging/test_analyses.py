import pytest
import torch

from lightning_detmap import MeanAP, MeanAPCallback, figures, mean_ap
from lightning_detmap.callbacks.logging.gallery import Gallery
from tests.processes import on_ranks
from tests.scenes import pred, random_images, target
from tests.training import Peaked, Replay, events, fit, loader, make_trainer, ours, train_loader

IMAGES = random_images(0, images=21)
NIGHT = "night/<b>"


def subsets_of(targets):
    return [NIGHT if len(one["labels"]) % 2 else None for one in targets]


class Shows(Replay):
    def validation_step(self, batch, batch_idx):
        images = torch.zeros(len(batch[0]), 3, 256, 256)
        return {"preds": batch[0], "images": images, "subsets": subsets_of(batch[1])}


def two_epochs(folder, ranks):
    def drawn(self, *args, original=Gallery.drawn):
        groups = original(self, *args)
        titles.append([image.title for image in groups.get("worst_images", [])])
        return groups

    titles, Gallery.drawn = [], drawn  # in a process of its own
    callback = MeanAPCallback(monitor=f"val_fitness/{NIGHT}")
    trainer = make_trainer(folder, callback, max_epochs=2, devices=ranks, strategy="ddp")
    trainer.fit(Shows(), train_loader(), loader(*IMAGES))
    return callback.report.to_dict(), titles, trainer.log_dir, callback.mode


@pytest.mark.parametrize("ranks", [1, 2])
def test_everything_is_logged_and_the_same_on_any_number_of_ranks(ranks, tmp_path):
    options = {"confusion_matrix": True, "error_analysis": True}
    expected = mean_ap(*IMAGES, subsets=subsets_of(IMAGES[1]), **options)
    results = on_ranks(ranks, tmp_path, two_epochs, ranks)
    assert [data for data, *_ in results] == [expected.to_dict()] * ranks
    _, titles, folder, mode = results[0]
    assert titles == [[], [f"Image {one.sample_id}" for one in expected.worst_images[:4]]]
    logged = events(folder)
    assert {"val/errors", "val/worst_images"} <= {*logged.Tags()["images"]}
    assert "val/suspect_labels/text_summary" in logged.Tags()["tensors"]
    for key, value in [
        ("val/fitness_error", expected.fitness_error),
        ("val_errors/missed", expected.errors.gains["missed"]),
        (f"val_fitness/{NIGHT}", expected.subsets[NIGHT].fitness),
    ]:
        assert [one.value for one in logged.Scalars(key)] == pytest.approx([value] * 2)
    assert mode == "max"


@pytest.mark.parametrize(
    "options", [{"error_analysis": False}, {"metric": MeanAP(error_analysis=False)}]
)
def test_error_types_can_be_turned_off(options, tmp_path):
    trainer = fit(tmp_path, ours(**options), max_epochs=1)
    assert not [key for key in trainer.callback_metrics if "errors" in key]


def test_the_pr_figure_names_classes_that_have_enough_targets():
    labels = [*range(20), *[*range(100, 112)] * 10]
    boxes = [[20 * i, 0, 20 * i + 10, 10] for i in range(len(labels))]
    kept = [i for i in range(len(labels)) if i % 2 and i < 100]
    found = pred([boxes[i] for i in kept], [0.9] * len(kept), [labels[i] for i in kept])
    legend = figures.pr_curve(mean_ap([found], [target(boxes, labels)])).axes[0].get_legend()
    names = [text.get_text().split()[-1] for text in legend.get_texts()]
    assert sum(name.isdigit() and int(name) >= 100 for name in names) == 10


def test_a_last_epoch_without_a_fitness_is_not_blamed_on_the_targets(tmp_path, capsys):
    metric = MeanAP(fitness_weights={"precision": 1})
    fit(tmp_path, ours(metric=metric), model=Peaked(peak=-2))  # it ends with no detections
    assert "or the last has no fitness" in capsys.readouterr().out
