"""Reading a user's file within the limits."""

import json
import os
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from interp import limits
from interp.charsets import detect_encoding
from interp.errors import InterpError, first_line

_FENCE = re.compile(r"\s*```[\w-]*[ \t]*\n(.*\n)```\s*", re.DOTALL)
# The parser's time grows with the square of a dotted key's length.
_LONG_KEY = re.compile(rf"(?:^|[{{,])(?:[^.=,#{{\n]{{1,200}}+\.){{{limits.NESTING}}}[^=\n]*[=\]]", re.MULTILINE)


def read_bytes(path: Path, most: int) -> bytes:
    try:
        with path.expanduser().open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe or a device, which may never end
            content = file.read(size or most + 1) if size <= most else None
    except OSError as error:
        raise InterpError(f"Cannot read {path}: {error.strerror}.") from None
    if content is None or len(content) > most:
        raise InterpError(
            f"{path} is larger than the limit of {most // limits.MB} MB. Check that it is the right file."
        )
    return content


def as_text(raw: bytes, path: Path) -> str:
    # A line end inside a quoted prompt is a token, and must not depend on where the file was saved.
    text = raw.decode(detect_encoding(raw, path)).lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    fenced = _FENCE.fullmatch(text)  # as copied from Markdown; the blank line keeps the lines' numbers
    return f"\n{fenced[1]}" if fenced else text


def read_toml(path: Path) -> dict[str, Any]:
    text = as_text(read_bytes(path, limits.SETTINGS_BYTES), path)
    try:
        with nesting_guard(path):
            if _LONG_KEY.search(text):
                raise RecursionError
            return require_shallow(tomllib.loads(text), path)
    except InterpError:
        raise
    except ValueError as error:
        raise InterpError(f"{path} is not valid TOML: {first_line(error)}.") from None


def read_json(path: Path) -> dict[str, Any]:
    """A file that a program wrote, such as a model's configuration."""
    raw = read_bytes(path, limits.SETTINGS_BYTES)
    with nesting_guard(path):
        try:
            values = json.loads(raw)
        except ValueError as error:
            raise InterpError(f"{path} is corrupt ({first_line(error)}). Download or copy it again.") from None
    if not isinstance(values, dict):
        raise InterpError(f"{path} is corrupt (it holds no JSON object). Download or copy it again.")
    return require_shallow(values, path)


def require_shallow(document: Any, source: object) -> Any:
    level = [document]
    for _ in range(limits.NESTING + 1):
        parts = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := [inner for part in parts for inner in part if isinstance(inner, dict | list)]):
            return document
    raise _too_deep(source)


@contextmanager
def nesting_guard(source: object) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise _too_deep(source) from None


def _too_deep(source: object) -> InterpError:
    return InterpError(
        f"{source} is nested deeper than the limit of {limits.NESTING}. Check that it is the right file."
    )
