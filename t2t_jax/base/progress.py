"""A progress bar, in a terminal or a notebook. Where standard error is a file or a pipe, there is none."""

import contextlib
import datetime
import io
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import TextIO

Update = Callable[..., None]  # update(done, status="")
BAR_WIDTH, SECONDS_BETWEEN_DRAWS = 20, 1.0  # in a notebook


def progress_bar(title: str, total: int | None, done: int = 0) -> contextlib.AbstractContextManager[Update]:
    """Yields `update(done, status="")`."""
    if type(sys.stderr).__module__.startswith("ipykernel."):
        return _in_notebook_cell(title, total)
    if not sys.stderr.isatty():
        return contextlib.nullcontext(lambda done, status="": None)
    if "JPY_PARENT_PID" in os.environ:  # Jupyter sets it for a kernel, whose `!command` gets a pseudo-terminal
        return _in_notebook_command(title, total)
    return _in_terminal(title, total, done)


@contextlib.contextmanager
def _in_terminal(title: str, total: int | None, done: int) -> Iterator[Update]:
    from rich import console, progress

    columns = (
        progress.TextColumn(title, markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(
        *columns, console=console.Console(stderr=True), transient=True, redirect_stdout=False, refresh_per_second=2
    ) as bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda done, status="": bar.update(task, completed=done, description=status)


@contextlib.contextmanager
def _in_notebook_cell(title: str, total: int | None) -> Iterator[Update]:
    """An output of its own, which log lines do not disturb. It needs no widgets."""
    from IPython.display import display

    output = display({"text/plain": title}, raw=True, display_id=True)
    yield _text_bar(title, total, draw=lambda text: output.update({"text/plain": text}, raw=True))


@contextlib.contextmanager
def _in_notebook_command(title: str, total: int | None) -> Iterator[Update]:
    """A notebook obeys a carriage return, but would print the escape codes with which `rich` moves the cursor."""
    line = _RedrawnLine(sys.stderr)
    try:
        with contextlib.redirect_stderr(line):
            yield _text_bar(title, total, line.draw)
    finally:
        line.keep()


class _RedrawnLine(io.TextIOBase):
    """Stands in for standard error, so that a log line replaces the bar and does not run on from it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._width = stream, 0

    def draw(self, text: str) -> None:
        print("\r" + text.ljust(self._width), end="", file=self._stream, flush=True)
        self._width = len(text)

    def write(self, text: str) -> int:
        erase, self._width = f"\r{' ' * self._width}\r" if self._width else "", 0
        print(erase + text, end="", file=self._stream, flush=True)
        return len(text)

    def keep(self) -> None:
        if self._width:
            print(file=self._stream, flush=True)

    def isatty(self) -> bool:
        return True


def _text_bar(title: str, total: int | None, draw: Callable[[str], None]) -> Update:
    """Such as "training ━━━━━─────────────── 850/3,400 loss 3.461, 0:06:20 left"."""
    started, first, drawn = 0.0, 0, -SECONDS_BETWEEN_DRAWS

    def update(done: int, status: str = "") -> None:
        nonlocal started, first, drawn
        now = time.monotonic()
        if not started:  # The first update may have waited for a compilation, so the speed is timed from its end.
            started, first = now, done
        if now - drawn < SECONDS_BETWEEN_DRAWS and done != total:
            return
        drawn, text = now, f"{title} {done:,} {status}".rstrip()
        if total:
            bar = ("━" * (BAR_WIDTH * min(done, total) // total)).ljust(BAR_WIDTH, "─")
            text = f"{title} {bar} {done:,}/{total:,} {status}".rstrip()
        if total and first < done < total:
            text += f", {datetime.timedelta(seconds=round((now - started) * (total - done) / (done - first)))} left"
        draw(text)

    return update
