import shutil
from functools import partial

import pytest
from matplotlib.figure import Figure

from lightning_detmap.callbacks.logging.renderer import FigureRenderer

SMALL = partial(Figure, figsize=(1, 2))


@pytest.fixture
def renderer():
    renderer = FigureRenderer()
    yield renderer
    renderer.finish()


@pytest.mark.timeout(60)
def test_a_removed_folder_loses_only_the_figures_in_it(renderer):
    delivered = []
    renderer.submit("lost", SMALL, delivered.append)
    shutil.rmtree(renderer._folder)
    with pytest.warns(UserWarning, match="Could not draw lost"):
        renderer.collect(wait_down_to=0)
    renderer.submit("later", SMALL, delivered.append)
    renderer.finish()
    assert [figure.size for figure in delivered] == [(100, 200)]
