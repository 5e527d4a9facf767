"""Messages and progress, on stderr: a bar at a terminal, a line now and then in a log."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Self, TypeVar

from rich import progress
from rich.console import Console

Item = TypeVar("Item")

_LOG_INTERVAL = 15  # seconds


class _StderrHandler(logging.Handler):
    """Writes to whatever `sys.stderr` is at the time, since a progress bar replaces it while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        print(level + self.format(record), file=sys.stderr, flush=True)


# Long work must show progress with no set-up, so this logger has its own handler.
# Its level is the package's, so that setting that one quiets everything.
logger = logging.getLogger(__name__)
logger.addHandler(_StderrHandler())
logger.propagate = False
_package_logger = logging.getLogger(__package__)
_package_logger.setLevel(_package_logger.level or logging.INFO)


class Progress:
    """How far a long job is. Use it as a context manager."""

    def __init__(self, title: str, total: int | None = None) -> None:
        self._title, self._total = title, total
        self._logged = time.monotonic()
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=16),
            progress.TextColumn("{task.fields[status]}", markup=False),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            disable=not sys.stderr.isatty(),
        )
        self._task = self._bar.add_task(title, total=total, status="")

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def update(self, done: int, detail: str = "", total: int | None = None, log: bool = False) -> None:
        """`log` writes the line to a log now, however recent the last one is."""
        self._total = total or self._total
        status = (
            f"{done:,}" + (f"/{self._total:,}" if self._total else "") + (f"  {detail}" if detail else "")
        )
        self._bar.update(self._task, completed=done, total=self._total, status=status)
        if self._bar.disable and (log or time.monotonic() - self._logged >= _LOG_INTERVAL):
            logger.info(f"{self._title} {status}")
            self._logged = time.monotonic()


def tracked(items: Iterable[Item], title: str, total: int | None = None) -> Iterator[Item]:
    """`items`, which may be millions, with their count shown."""
    with Progress(title, total) as shown:
        for count, item in enumerate(items):
            if count % 2048 == 0:
                shown.update(count)
            yield item


def counted(number: float, noun: str) -> str:
    return f"{number:,.15g} {noun}{'s' * (number != 1)}"


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(max(seconds, 0))))
