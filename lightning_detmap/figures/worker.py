"""The drawing process: reads the names of pickled drawing calls, and answers each in a file."""

import pickle
import shutil
import signal
import sys
from pathlib import Path

from lightning_detmap.figures.canvas import render
from lightning_detmap.figures.encoding import EncodedFigure, encode


def main(folder: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the Trainer's to handle
    for name in sys.stdin:
        request = folder / name.strip()
        answer: EncodedFigure | str
        try:
            figure = pickle.loads(request.read_bytes())()
            answer = encode(render(figure), any(axes.images for axes in figure.axes))
        except Exception as error:
            answer = f"{type(error).__name__}: {error}"
        request.write_bytes(pickle.dumps(answer))
        request.rename(request.with_suffix(".answer"))
    shutil.rmtree(folder, ignore_errors=True)  # the training process has gone


if __name__ == "__main__":
    main(Path(sys.argv[1]))
