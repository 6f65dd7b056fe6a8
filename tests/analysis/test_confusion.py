import pytest

from lightning_detmap import mean_ap
from tests import oracles
from tests.scenes import fed, pred, random_images, target


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("protocol", ["coco", "ultralytics"])
def test_confusion_matrix(protocol, seed, device):
    preds, targets = random_images(seed, labels=(2, 10**12, 4), most=4 + 6 * seed, flags=False)
    report = fed(
        preds,
        targets,
        device=device,
        protocol=protocol,
        confusion_matrix=True,
        error_analysis=seed % 2 == 0,
    ).report()
    cells = report.to_dict()["confusion_matrix"]
    cut = {
        "coco": lambda score: score >= report.confidence,
        "ultralytics": lambda score: score > 0.25,
    }
    expected = oracles.confusion(preds, targets, cut[protocol])
    assert {(cell["actual"], cell["predicted"]): cell["count"] for cell in cells} == expected
    assert report.confusion_matrix.dense().sum(1)[:-1].tolist() == report.instances.tolist()


def test_confusion_matrix_leaves_out_crowds_and_is_off_by_default():
    images = [pred([[0, 0, 9, 9]] * 2, [0.9, 0.8])], [target([[0, 0, 99, 99]], iscrowd=[1])]
    assert not mean_ap(*images, confusion_matrix=True).confusion_matrix.dense().any()
    assert mean_ap(*images).confusion_matrix is None
