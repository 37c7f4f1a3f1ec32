"""What the commands that may run for long share: progress bars, and a tidy end on a signal."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

from onewriter_broker.printable import printable


class Display:
    """Where long work reports. This one is for pipes and logs, and draws nothing."""

    draws = False

    def show_bytes(self, activity: str, done: int, total: int | None) -> None:
        """Progress within one file."""

    def show_files(self, done: int, total: int) -> None:
        """Progress among files."""

    def say(self, message: str) -> None:
        click.echo(f"onewriter: {printable(message)}", err=True)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For printing to standard output."""
        yield


class _Bars(Display):
    draws = True

    def __init__(self) -> None:
        from rich import console, progress  # Slow to import, and only a terminal needs it.

        self.bars = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            console=console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        self._files = self.bars.add_task("", visible=False)
        self._bytes = self.bars.add_task("", visible=False)
        self._activity = ""

    def show_bytes(self, activity: str, done: int, total: int | None) -> None:
        if activity != self._activity:
            # A task can't go back to having no total.
            self.bars.remove_task(self._bytes)
            self._bytes = self.bars.add_task(activity, total=total)
            self._activity = activity
        self.bars.update(self._bytes, completed=done, total=total)

    def show_files(self, done: int, total: int) -> None:
        if self._activity:
            self.bars.update(self._bytes, visible=False)
            self._activity = ""
        description = f"{done:,} files"
        self.bars.update(
            self._files, description=description, completed=done, total=total, visible=True
        )

    def say(self, message: str) -> None:
        self.bars.console.out(f"onewriter: {printable(message)}", highlight=False)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.bars.stop()
        yield
        self.bars.start()


def _ending_signals() -> list[int]:
    """The signals that end the work as Ctrl-C does. Under `nohup`, SIGHUP stays ignored."""
    hang_up = getattr(signal, "SIGHUP", None)
    heeded = [hang_up] if hang_up and signal.getsignal(hang_up) != signal.SIG_IGN else []
    return [signal.SIGTERM, *heeded]


@contextmanager
def long_work(*, bars: bool = True) -> Iterator[Display]:
    previous = {each: signal.signal(each, signal.default_int_handler) for each in _ending_signals()}
    try:
        if bars and sys.stderr.isatty():
            display = _Bars()
            with display.bars:
                yield display
        else:
            yield Display()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
