"""Has figures drawn by helper processes while training goes on.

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
_PROCESSES = 2  # the second draws only while training waits, to leave it the other cores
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
        self._processes: dict[str, Any] = {}
        self._folder: Path | None = None

    def __reduce__(self) -> tuple:
        return FigureRenderer, ()

    def start(self) -> None:
        """Call it early, and the processes import matplotlib while the model validates."""
        if not (self._folder and self._folder.exists()):  # a cleaner may remove it in a long run
            self._stop(list(self._processes))
            self._folder = Path(tempfile.mkdtemp(prefix="lightning-detmap-"))
        while len(self._processes) < _PROCESSES:
            name = f"process-{next(self._numbers)}"
            self._processes[name] = subprocess.Popen(
                [sys.executable, "-m", "lightning_detmap.figures.worker", self._folder, name],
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
            with job.request.open("wb") as file:
                pickle.dump(draw, file, protocol=5)  # which writes arrays without copying them
            self._jobs.append(job)
            _offer(job, next(iter(self._processes.values())))

    def collect(self, wait_down_to: int = _BACKLOG) -> None:
        """Deliver the figures that are ready, and wait until no more than so many are left."""
        asked: set[str] = set()
        while self._jobs:
            if self._is_lost(self._jobs[0]) or self._jobs[0].answer.exists():
                self._deliver(self._jobs.popleft())
            elif len(self._jobs) > wait_down_to:
                for name, job in itertools.product(self._processes.keys() - asked, self._jobs):
                    _offer(job, self._processes[name])
                asked.update(self._processes)
                time.sleep(_POLL_SECONDS)
            else:
                break

    def finish(self) -> None:
        """Deliver what is left, and end the processes."""
        try:
            self.collect(wait_down_to=0)
        finally:
            self._stop(list(self._processes))
            if self._folder:
                shutil.rmtree(self._folder, ignore_errors=True)
            self._folder, self._jobs = None, deque()

    def _ended(self) -> list[str]:
        return [name for name, process in self._processes.items() if process.poll() is not None]

    def _is_lost(self, job: _Job) -> bool:
        """Whether no living process has this job or will take it, and it has no answer."""
        living = self._processes.keys() - self._ended()
        # In the order in which the file is renamed, so that a rename meanwhile can't hide it.
        stages = [
            job.request,
            *(job.request.with_suffix(f".{name}") for name in living),
            job.answer,
        ]
        return not living or not any(path.exists() for path in stages)

    def _deliver(self, job: _Job) -> None:
        with optional_work(f"draw {job.name}"):
            if not job.answer.exists():
                self._stop(self._ended())
                self.start()
                raise RuntimeError("the drawing process ended")
            answer = pickle.loads(job.answer.read_bytes())
            job.answer.unlink()
            if isinstance(answer, str):
                raise RuntimeError(answer)
            job.deliver(answer)

    def _stop(self, names: list[str]) -> None:
        for name in names:
            # Closing its input is not enough: forked data loader workers hold that pipe open too.
            with self._processes.pop(name) as process:
                process.kill()


def _offer(job: _Job, process: Any) -> None:
    with suppress(OSError):  # `collect` notices that the process has ended
        process.stdin.write(f"{job.request.name}\n".encode())
