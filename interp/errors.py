"""The errors and warnings that users are meant to read."""

import difflib
import numbers
import warnings
from collections.abc import Collection, Iterable
from typing import Any

from interp import limits


class InterpError(ValueError):
    """The input has a problem. The message names the cause and says what to do."""


class UnavailableError(InterpError):
    """Something must be downloaded, and the hub does not answer."""


class NotApplicableError(InterpError):
    """This model or task cannot give this analysis. A study notes that, and goes on."""


class NotNativeError(InterpError):
    """Our own block cannot run this model. The bridge may."""


class DivergedError(InterpError):
    """Training reached a non-finite loss. A comparison goes on with its other models."""


class ScoreError(InterpError):
    """The score of generated texts failed, or returned what it must not.

    Attributes:
        texts: The table `sweep_texts`, without its scores.
    """

    def __init__(self, message: str, texts: Any = None) -> None:
        super().__init__(message)
        self.texts = texts


class InterpWarning(UserWarning):
    """The work goes on, but its result needs care."""


def warn(message: str) -> None:
    warnings.warn(message, InterpWarning, stacklevel=3)


def first_line(error: BaseException) -> str:
    """Shorten another library's error so that a message can quote it."""
    lines = str(error).strip().splitlines()
    summary = lines[0] if lines else type(error).__name__
    return summary[:200]


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the known names nearest to `name`, or empty text if none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=3)
    if not nearest:
        return ""
    return f" Did you mean {' or '.join(map(repr, nearest))}?"


def require_choice(option: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InterpError(f"{option} must be one of {', '.join(choices)}, not {value!r}.")


def require_count(option: str, value: object, least: int = 1, most: int = limits.ROWS) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InterpError(f"{option} must be a whole number of at least {least}, not {value!r}.")
    if int(value) > most:
        raise InterpError(f"{option} is {value:,}, above the limit of {most:,}.")
