"""Has figures drawn by a helper process while training goes on.

It uses no thread, since a loader worker that is forked while a thread holds a lock waits for that
lock for ever. `multiprocessing` would run the user's script again.
"""

import itertools
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from lightning_detmap.callbacks.failures import optional_work
from lightning_detmap.figures.encoding import EncodedFigure

_BACKLOG = 20  # figures. With epochs faster than the drawing, training waits.
_POLL_SECONDS = 0.005


class _Job(NamedTuple):
    name: str
    request: Path  # a file, since writing to a full pipe would wait for the process
    deliver: Callable[[EncodedFigure], None]

    @property
    def answer(self) -> Path:
        return self.request.with_suffix(".answer")


class FigureRenderer:
    def __init__(self) -> None:
        self._jobs: deque[_Job] = deque()
        self._numbers = itertools.count()
        self._process: Any = None
        self._folder: Path | None = None

    def __reduce__(self) -> tuple:
        return FigureRenderer, ()

    def start(self) -> None:
        """Call it early, and the process imports matplotlib while the model validates."""
        self._folder = self._folder or Path(tempfile.mkdtemp(prefix="lightning-detmap-"))
        self._process = self._process or subprocess.Popen(
            [sys.executable, "-m", "lightning_detmap.figures.worker", self._folder],
            stdin=subprocess.PIPE,
            bufsize=0,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )

    def submit(self, name: str, draw: Callable[[], Any], deliver: Callable) -> None:
        """`draw` must pickle and return a figure. `deliver` gets it in a later `collect`."""
        self.collect(wait_down_to=_BACKLOG - 1)
        with optional_work(f"draw {name}"):
            self.start()
            assert self._folder
            job = _Job(name, self._folder / str(next(self._numbers)), deliver)
            job.request.write_bytes(pickle.dumps(draw))
            self._jobs.append(job)
            self._send(job)

    def collect(self, wait_down_to: int = _BACKLOG) -> None:
        """Deliver the figures that are ready, and wait until no more than so many are left."""
        while self._jobs:
            has_ended = self._process is None or self._process.poll() is not None
            if has_ended or self._jobs[0].answer.exists():
                self._deliver(self._jobs.popleft())
            elif len(self._jobs) > wait_down_to:
                time.sleep(_POLL_SECONDS)
            else:
                break

    def finish(self) -> None:
        """Deliver what is left, and end the process."""
        try:
            self.collect(wait_down_to=0)
        finally:
            self._stop_process()
            if self._folder:
                shutil.rmtree(self._folder, ignore_errors=True)
            self._folder, self._jobs = None, deque()

    def _send(self, job: _Job) -> None:
        with suppress(OSError):  # `collect` notices that the process has ended
            self._process.stdin.write(f"{job.request.name}\n".encode())

    def _deliver(self, job: _Job) -> None:
        with optional_work(f"draw {job.name}"):
            if not job.answer.exists():
                self._stop_process()
                self.start()
                for later in self._jobs:
                    self._send(later)
                raise RuntimeError("the drawing process ended")
            answer = pickle.loads(job.answer.read_bytes())
            job.answer.unlink()
            if isinstance(answer, str):
                raise RuntimeError(answer)
            job.deliver(answer)

    def _stop_process(self) -> None:
        process, self._process = self._process, None
        if process:
            # Closing its input is not enough: forked data loader workers hold that pipe open too.
            with process:
                process.kill()
