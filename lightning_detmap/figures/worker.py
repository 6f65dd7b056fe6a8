"""The drawing process: reads pickled drawing calls, and answers each with a PNG or an error."""

import pickle
import signal
import sys
from contextlib import suppress

from lightning_detmap.figures.canvas import render, to_png


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the Trainer's to handle
    requests, answers = sys.stdin.buffer, sys.stdout.buffer
    sys.stdout = sys.stderr
    while True:
        draw = pickle.load(requests)
        answer: bytes | str
        try:
            answer = to_png(render(draw()))
        except Exception as error:
            answer = f"{type(error).__name__}: {error}"
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError):  # the training process has gone
        main()
