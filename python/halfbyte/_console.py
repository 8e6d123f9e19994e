"""What the user sees: notices through `logging`, and progress on standard error."""

from __future__ import annotations

import sys
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import logging

_BAR_WIDTH = 30
_REDRAW_SECONDS = 0.1
# How often a log that is not a terminal hears of progress.
_LOG_SECONDS = 20
_QUICK_SECONDS = 1


def logger() -> logging.Logger:
    # Importing it would take a fifth of `import halfbyte`.
    import logging

    return logging.getLogger("halfbyte")


def notice(line: str) -> None:
    logger().warning("halfbyte: %s", line)


def write(text: str) -> None:
    if sys.stderr is not None:
        print(text, end="", file=sys.stderr, flush=True)


class Progress:
    """One task at a time: a bar in a terminal or a notebook, and a line now and then elsewhere."""

    def __init__(self, shows: bool | None) -> None:
        """`None` shows only a task that is not over quickly."""
        self._shows = shows
        self._task = ""
        self._line = ""
        self._done = 0
        self._total = 0
        self._done_at_start = 0
        self._start = 0.0
        self._next_draw = 0.0

    def update(self, task: str, done: int, total: int) -> None:
        if self._shows is False:
            return
        now = time.monotonic()
        if task != self._task:
            self.end()
            self._task = task
            self._start = now
            self._done_at_start = done
            self._next_draw = now if self._shows else now + _QUICK_SECONDS
        self._done = done
        self._total = total
        if now >= self._next_draw:
            self._draw()
            self._next_draw = now + (_REDRAW_SECONDS if _can_redraw() else _LOG_SECONDS)

    def end(self) -> None:
        """Leaves the task's last state on its line, if any was shown."""
        if self._line:
            self._draw()
            write("\n" if _can_redraw() else "")
        self._task = ""
        self._line = ""

    def _draw(self) -> None:
        share = self._done / max(self._total, 1)
        filled = int(share * _BAR_WIDTH)
        line = f"{self._task} [{'#' * filled:{_BAR_WIDTH}}] {self._done:,}/{self._total:,}"
        gained = self._done - self._done_at_start
        if gained > 0 and share < 1:
            line += f", {(time.monotonic() - self._start) * (self._total - self._done) / gained:.0f} s left"
        if line != self._line:
            write(f"\r{line:{len(self._line)}}" if _can_redraw() else f"{line}\n")
        self._line = line


def _can_redraw() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
