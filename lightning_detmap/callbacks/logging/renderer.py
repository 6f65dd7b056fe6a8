"""Has figures drawn by a helper process while training goes on.

A thread would hold the interpreter's lock for a second per epoch, and share matplotlib's settings.
`multiprocessing` would run the user's script again.
"""

import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from lightning_detmap.callbacks.failures import optional_work

_BACKLOG = 20  # figures. With epochs faster than the drawing, training waits.


class Painter:
    def __init__(self) -> None:
        self._courier = ThreadPoolExecutor(1)
        self._jobs: deque[Future] = deque()
        self._process: Any = None

    def __reduce__(self) -> tuple:
        return Painter, ()

    def warm_up(self) -> None:
        """Let the process import matplotlib while the model validates."""
        self._courier.submit(self._running_process)

    def paint(self, name: str, draw: Callable[[], Any], deliver: Callable[[bytes], None]) -> None:
        """`draw` must pickle and return a figure. `deliver` gets its PNG, in another thread."""
        if len(self._jobs) >= _BACKLOG:
            self._jobs.popleft().result()
        self._jobs.append(self._courier.submit(self._paint, name, draw, deliver))

    def finish(self) -> None:
        """Deliver what is left, and end the process."""
        self._courier.shutdown()
        self._stop_process()
        self._courier, self._jobs = ThreadPoolExecutor(1), deque()

    def _paint(self, name: str, draw: Callable[[], Any], deliver: Callable[[bytes], None]) -> None:
        with optional_work(f"draw {name}"):
            process = self._running_process()
            try:
                process.stdin.write(pickle.dumps(draw))
                process.stdin.flush()
                answer = pickle.load(process.stdout)
            except BaseException:
                self._stop_process()  # the next figure starts another
                raise
            if isinstance(answer, str):
                raise RuntimeError(answer)
            deliver(answer)

    def _running_process(self) -> Any:
        self._process = self._process or subprocess.Popen(
            [sys.executable, "-m", "lightning_detmap.figures.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )
        return self._process

    def _stop_process(self) -> None:
        process, self._process = self._process, None
        if process:
            # Closing its input is not enough: forked data loader workers hold that pipe open too.
            with suppress(BrokenPipeError), process:
                process.kill()
