"""A drawing process: reads the names of pickled drawing calls, and answers each in a file."""

import gc
import pickle
import shutil
import signal
import sys
from pathlib import Path

from lightning_detmap.figures.canvas import render
from lightning_detmap.figures.encoding import EncodedFigure, encode


def _answer(request: Path, own_name: str) -> None:
    """Draw it, unless another process has begun to."""
    try:
        claimed = request.rename(request.with_suffix(f".{own_name}"))
    except FileNotFoundError:
        return
    result: EncodedFigure | str
    try:
        with claimed.open("rb") as file:
            figure = pickle.load(file)()
        result = encode(render(figure), any(axes.images for axes in figure.axes))
    except Exception as error:
        result = f"{type(error).__name__}: {error}"
    claimed.write_bytes(pickle.dumps(result))
    claimed.rename(request.with_suffix(".answer"))


def main(folder: Path, own_name: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the Trainer's to handle
    gc.freeze()  # or each collection walks all of matplotlib
    for name in sys.stdin:
        _answer(folder / name.strip(), own_name)
    shutil.rmtree(folder, ignore_errors=True)  # the training process has gone


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
