"""Showing which step of a job is under way: by a bar, or in a log by an occasional line."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
_BETWEEN_LINES = 30  # seconds


class Progress:
    def __init__(self, show: bool) -> None:
        self._show = show
        self._started = self._last_line = time.monotonic()

    def track(self, parts: Iterable[T], total: int, what: str = "") -> Iterator[T]:
        """Pass on `parts`, showing how many are done and how long the rest will take. A short job shows nothing."""
        if not self._show:
            return iter(parts)
        can_redraw = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        return self._bar(parts, total, what) if can_redraw else self._lines(parts, total, what)

    def _bar(self, parts: Iterable[T], total: int, what: str) -> Iterator[T]:
        yield from tqdm(
            parts,
            what,
            total,
            leave=False,
            delay=max(0.0, 1 - (time.monotonic() - self._started)),
            mininterval=0.5,
            smoothing=0,
            bar_format="{percentage:3.0f}%|{bar:20}| {elapsed} gone, about {remaining} left  {desc}",
        )

    def _lines(self, parts: Iterable[T], total: int, what: str) -> Iterator[T]:
        began, stream = time.monotonic(), sys.stderr
        for done, part in enumerate(parts, 1):
            if (now := time.monotonic()) - self._last_line >= _BETWEEN_LINES:
                self._last_line, left = now, tqdm.format_interval((now - began) * (total - done) / done)
                gone = tqdm.format_interval(now - self._started)
                print(f"{gone}  {what}: {done} of {total}" + f", about {left} left" * (done < total), file=stream)
            yield part
