"""Reading a user's file within the limits."""

import codecs
import functools
import hashlib
import io
import json
import os
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator

from interp import limits
from interp.errors import InterpError, first_line, warn

PathLike = str | os.PathLike[str]

# Guesses that Excel on Windows never writes. They would win on English text with one curly quote or degree sign.
_UNLIKELY = (
    *"macroman maciceland macturkish maclatin2 hp-roman8 cp1006 cp1125".split(),
    *(f"cp{page}" for page in range(437, 870)),
    *(f"iso8859-{part}" for part in (3, 4, 10, 14, 15)),
)
_PIECE = 2**16  # characters, and then the rest of the line
_FENCE = re.compile(r"\s*```[\w-]*[ \t]*\n(.*\n)```\s*", re.DOTALL)
# The parser's time grows with the square of a dotted key's length.
_LONG_KEY = re.compile(rf"(?:^|[{{,])(?:[^.=,#{{\n]{{1,200}}+\.){{{limits.NESTING}}}[^=\n]*[=\]]", re.MULTILINE)


def as_path(given: object, folder: Path | None = None) -> Path:
    """A path as a user typed it, with `~` expanded. One that is written in a file is relative to that file's `folder`.

    Every path passes through here on its way in, so that readers, checksums and writers mean the same file.
    """
    if not isinstance(given, str | os.PathLike) or "\0" in os.fsdecode(given):
        raise InterpError(f"Expected a path, not {given!r:.60}.")
    path = Path(os.path.expanduser(os.fsdecode(given)))
    return path if folder is None else folder / path


UserPath = Annotated[Path, AfterValidator(lambda path: as_path(path))]  # the same, as a field of a schema


def read_bytes(path: Path, most: int) -> bytes:
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe or a device, which may never end
            content = file.read(size or most + 1) if size <= most else None
    except OSError as error:
        raise InterpError(f"Cannot read {path}: {error.strerror}.") from None
    if content is None or len(content) > most:
        raise InterpError(
            f"{path} is larger than the limit of {most // limits.MB} MB. Check that it is the right file."
        )
    return content


def checksum(path: Path) -> str:
    try:
        status = path.stat()
        return _checksum(path.absolute(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    except OSError as error:
        raise InterpError(f"Cannot read {path}: {error.strerror}.") from None


@functools.lru_cache(maxsize=256)
def _checksum(path: Path, *state: int) -> str:
    """`state` changes when the file does, so that a remembered checksum is not used then."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _decoded(raw: bytes, path: Path) -> Any:
    """By its byte-order mark, or as UTF-8 if it is valid. A Windows code page can only be guessed, so that warns."""
    from bs4 import UnicodeDammit  # slow to import

    found = UnicodeDammit(raw or b"\n", user_encodings=["utf-8"], exclude_encodings=_UNLIKELY)  # b"" logs an error
    text, encoding = found.unicode_markup or "", codecs.lookup(str(found.original_encoding)).name
    if (text and found.contains_replacement_characters) or "\0" in text[:16]:
        raise InterpError(f"{path} is not text in a known encoding. Save it in UTF-8.")
    if not encoding.startswith("utf"):
        word = "".join(re.findall(r"\w{0,15}[^\x00-\x7f]\w{0,15}", text)[:1])
        warn(f"{path} is not UTF-8, and was read as {encoding}, giving {word!r}. If that is wrong, save it in UTF-8.")
    return found


def as_text(raw: bytes, path: Path) -> str:
    text = _decoded(raw, path).unicode_markup if raw else ""
    # A line end inside a quoted prompt is a token, and must not depend on where the file was saved.
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    fenced = _FENCE.fullmatch(text)  # as copied from Markdown; the blank line keeps the lines' numbers
    return f"\n{fenced[1]}" if fenced else text


def read_pieces(path: Path) -> Iterator[str]:
    """A text file of any size, a few lines at a time."""
    try:
        with path.open("rb") as file:
            start = bytearray(file.read(2**22))
            while not start[-1:].isascii() and (more := file.read(4)):  # so as to end on a whole character
                start += more
            found = _decoded(bytes(start), path)
            file.seek(max(0, len(start) - len(found.markup)))  # past any byte-order mark
            text = io.TextIOWrapper(file, encoding := found.original_encoding)
            while piece := text.read(_PIECE):
                yield piece + text.readline(_PIECE)
    except OSError as error:
        raise InterpError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InterpError(f"{path} starts as {encoding}, and goes on in another encoding. Save it in UTF-8.") from None


def read_toml(path: Path) -> dict[str, Any]:
    text = as_text(read_bytes(path, limits.SETTINGS_BYTES), path)
    if not text.strip():
        warn(f"{path} is empty, so it sets nothing.")
    try:
        with nesting_guard(path):
            if _LONG_KEY.search(text):
                raise RecursionError
            return require_shallow(tomllib.loads(text), path)
    except InterpError:
        raise
    except ValueError as error:
        raise InterpError(f"{path} is not valid TOML: {first_line(error)}.") from None


def read_json(path: Path, most: int = limits.SETTINGS_BYTES) -> dict[str, Any]:
    """A file that a program wrote, such as a model's configuration."""
    raw = read_bytes(path, most)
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
