import math

import numpy as np
import pytest

from lightning_detmap import mean_ap
from tests.scenes import assert_close, fed, pred, random_images, target


@pytest.mark.parametrize("seed", range(5))
def test_filtering_at_the_reported_confidence_gives_the_best_f1(seed, device):
    preds, targets = random_images(seed, flags=False)
    report = fed(preds, targets, device=device).report()
    f1 = {}
    for confidence in np.arange(1, 16) / 16:
        kept = [{k: v[image["scores"] >= confidence] for k, v in image.items()} for image in preds]
        rerun = mean_ap(kept, targets)
        hits = rerun.ar[:, 0] * rerun.instances
        point = report.at(confidence)
        assert_close(
            point.precision_per_class, hits / np.where(rerun.detections, rerun.detections, np.nan)
        )
        assert_close(point.recall_per_class, rerun.ar[:, 0])
        f1[confidence] = 2 * hits / (rerun.detections + rerun.instances)
        assert_close(point.f1_per_class, f1[confidence])
    assert_close(report.f1, max(values.mean() for values in f1.values()))
    assert_close(report.f1, f1[report.confidence].mean())
    assert_close(report.best_f1, np.max(list(f1.values()), axis=0))
    own = [0 if math.isnan(at) else f1[at][i] for i, at in enumerate(report.best_confidence)]
    assert_close(report.best_f1, own)


def test_a_named_threshold_is_compared_as_torch_does():
    report = mean_ap([pred([[0, 0, 9, 9]], [0.7])], [target([[0, 0, 9, 9]])])
    assert (report.at(0.7).recall, report.at(0.71).recall) == (1, 0)
