import pytest

from lightning_detmap import mean_ap
from tests import oracles
from tests.scenes import fed, pred, random_images, target


@pytest.mark.parametrize("seed", range(6))
def test_confusion_matrix(seed, device):
    preds, targets = random_images(seed, labels=(2, 10**12, 4), most=4 + 6 * seed, flags=False)
    report = fed(preds, targets, device=device, confusion_matrix=True).report()
    cells = report.to_dict()["confusion_matrix"]
    expected = oracles.confusion(preds, targets)
    assert {(cell["actual"], cell["predicted"]): cell["count"] for cell in cells} == expected
    assert report.confusion_matrix.dense().sum(1)[:-1].tolist() == report.instances.tolist()


def test_confusion_matrix_leaves_out_crowds_and_is_off_by_default():
    images = [pred([[0, 0, 9, 9]] * 2, [0.9, 0.8])], [target([[0, 0, 99, 99]], iscrowd=[1])]
    assert not mean_ap(*images, confusion_matrix=True).confusion_matrix.dense().any()
    assert mean_ap(*images).confusion_matrix is None
