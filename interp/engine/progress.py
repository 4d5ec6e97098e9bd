"""Showing which step of a job is under way: by a bar, or in a log by an occasional line."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
_BETWEEN_LINES = 30  # seconds


class Progress:
    """Shows the progress of one job, which may have several stages."""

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
        job_seconds = time.monotonic() - self._started
        yield from tqdm(
            parts,
            desc=what,
            total=total,
            leave=False,
            delay=max(0.0, 1 - job_seconds),  # nothing shows in the job's first second
            mininterval=0.5,
            smoothing=0,
            bar_format="{percentage:3.0f}%|{bar:20}| {elapsed} gone, about {remaining} left  {desc}",
        )

    def _lines(self, parts: Iterable[T], total: int, what: str) -> Iterator[T]:
        stage_started = time.monotonic()
        stream = sys.stderr
        for done, part in enumerate(parts, 1):
            now = time.monotonic()
            if now - self._last_line >= _BETWEEN_LINES:
                self._last_line = now
                line = f"{tqdm.format_interval(now - self._started)}  {what}: {done} of {total}"
                if done < total:
                    seconds_left = (now - stage_started) * (total - done) / done
                    line += f", about {tqdm.format_interval(seconds_left)} left"
                print(line, file=stream)
            yield part
