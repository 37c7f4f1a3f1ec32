"""The progress bar, on standard error and only when that is a terminal."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import rich.console
import rich.progress

_REDRAW_INTERVAL = 0.2


class Progress:
    """Drawn only on `tick`: a thread of its own would disturb what this process times."""

    def __init__(self, steps: int, seconds_a_step: float) -> None:
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(),
            rich.progress.TaskProgressColumn(),
            rich.progress.TimeElapsedColumn(),
            rich.progress.TextColumn("{task.description}"),
            console=rich.console.Console(stderr=True),
            auto_refresh=False,
            transient=True,
        )
        self._task = self._bar.add_task("", total=steps)
        self._seconds_a_step = seconds_a_step
        self._done = 0
        self._step_began = self._drawn = 0.0

    def __enter__(self) -> "Progress":
        if sys.stderr.isatty():
            self._bar.start()
        return self

    def __exit__(self, *details: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    @contextmanager
    def step(self, label: str) -> Iterator[None]:
        self._bar.update(self._task, description=label)
        self._step_began, self._drawn = time.monotonic(), 0.0
        self.tick()
        yield
        self._done += 1

    def tick(self) -> None:
        now = time.monotonic()
        if self._bar.live.is_started and now - self._drawn >= _REDRAW_INTERVAL:
            self._drawn = now
            part = min(0.99, (now - self._step_began) / self._seconds_a_step)
            self._bar.update(self._task, completed=self._done + part, refresh=True)
