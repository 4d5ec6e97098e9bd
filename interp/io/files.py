"""Reading a user's file within the limits."""

import functools
import hashlib
import io
import json
import os
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Annotated, Any

import chardet
from pydantic import AfterValidator

from interp import limits
from interp.errors import InterpError, first_line, warn

PathLike = str | os.PathLike[str]

_ENCODINGS = (
    *"ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be".split(),
    *(f"cp{page}" for page in (874, 932, 949, *range(1250, 1259))),  # those that Excel on Windows writes
    *"gb18030 big5hkscs".split(),
)
# Added to the detector's confidence. It lists UTF-8 only where that is valid, and then it wins. A few letters fit many
# code pages about equally well, as the ñ of Mañana does, and then the commonest page wins.
_HEAD_STARTS = {"utf-8": 1.0, "cp1252": 0.02}
_code_page_notes: ContextVar[list[str] | None] = ContextVar("code_page_notes", default=None)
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


@contextmanager
def noting_code_pages(notes: list[str]) -> Iterator[None]:
    """Add a sentence to `notes` for each file that is read in a guessed code page meanwhile."""
    token = _code_page_notes.set(notes)
    try:
        yield
    finally:
        _code_page_notes.reset(token)


def _encoding_of(raw: bytes) -> str:
    sample = raw + raw[:64]  # with nothing after it, a last é in cp1252 would pass for a cut character of UTF-8
    guesses = chardet.detect_all(
        sample, ignore_threshold=True, max_bytes=len(sample) + 1, compat_names=False, include_encodings=_ENCODINGS
    )
    best = max(guesses, key=lambda guess: guess["confidence"] + _HEAD_STARTS.get(str(guess["encoding"]), 0))
    return "utf-8" if best["encoding"] in (None, "ascii") else str(best["encoding"])


def _decoded(raw: bytes, encoding: str, path: Path) -> str:
    """Return the text. A Windows code page can only be guessed, so that warns, and is noted."""
    refusal = InterpError(f"{path} is not text in a known encoding. Save it in UTF-8.")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError:
        raise refusal from None
    if "\0" in text[:16]:
        raise refusal
    if not encoding.startswith("utf"):
        word = "".join(re.findall(r"\w{0,15}[^\x00-\x7f]\w{0,15}", text)[:1])
        note = f"{path} is not UTF-8, and was read as {encoding}, giving {word!r}. If that is wrong, save it in UTF-8."
        warn(note)
        notes = _code_page_notes.get()
        if notes is not None and note not in notes:
            notes.append(note)
    return text


def as_text(raw: bytes, path: Path) -> str:
    text = _decoded(raw, _encoding_of(raw), path)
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
            encoding = _encoding_of(bytes(start))
            _decoded(bytes(start), encoding, path)  # for its refusal and its warning
            file.seek(0)
            text = io.TextIOWrapper(file, encoding)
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
