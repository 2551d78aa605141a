"""Progress on standard error: a live bar on a terminal, and now and then a plain line when piped."""

import math
from time import monotonic
from types import TracebackType

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

_TERMINAL_SECONDS = 0.1
_PIPED_SECONDS = 10.0


class ProgressBar:
    def __init__(self, title: str, total: float = math.inf) -> None:
        self._title, self._total = title, total
        self._console = Console(stderr=True, soft_wrap=True)
        columns = (
            TextColumn("{task.fields[title]}", markup=False),
            BarColumn(bar_width=16),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
        )
        # With standard output redirected to the bar's console, `command > file` would leave the file empty.
        self._bar = Progress(
            *columns, console=self._console, transient=True, redirect_stdout=Console().is_terminal
        )
        self._task = self._bar.add_task("", total=total if total < math.inf else None, title=title)
        self._interval = _TERMINAL_SECONDS if self._console.is_terminal else _PIPED_SECONDS
        self._shown_at = monotonic()

    def __enter__(self) -> "ProgressBar":
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    @property
    def is_due(self) -> bool:
        return monotonic() - self._shown_at >= self._interval

    def show(self, completed: float, text: str) -> None:
        self._shown_at = monotonic()
        if self._console.is_terminal:
            self._bar.update(self._task, completed=completed, description=text)
        else:
            share = f" {min(completed / self._total, 1):.0%}" if 0 < self._total < math.inf else ""
            self._console.out(f"{self._title}{share}: {text}", highlight=False)
