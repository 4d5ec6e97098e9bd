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
from typing import Annotated, Any, BinaryIO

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
_ENCODING_SAMPLE = 2**22  # bytes at the start of a long file, from which its encoding is guessed
_MARKDOWN_FENCE = re.compile(r"\s*```[\w-]*[ \t]*\n(.*\n)```\s*", re.DOTALL)
# A TOML key with more dots than the limit of nesting. The parser's time grows with the square of such a key's length.
_LONG_KEY = re.compile(rf"(?:^|[{{,])(?:[^.=,#{{\n]{{1,200}}+\.){{{limits.NESTING}}}[^=\n]*[=\]]", re.MULTILINE)


def as_path(given: object, folder: Path | None = None) -> Path:
    """Return a user's path, with `~` expanded. A path that is written in a file is relative to that file's `folder`.

    Every path passes through here on its way in, so that readers, checksums and writers mean the same file.
    """
    if not isinstance(given, str | os.PathLike) or "\0" in os.fsdecode(given):
        raise InterpError(f"Expected a path, not {given!r:.60}.")
    path = Path(os.path.expanduser(os.fsdecode(given)))
    return path if folder is None else folder / path


UserPath = Annotated[Path, AfterValidator(lambda path: as_path(path))]  # the same, as a field of a schema


def read_bytes(path: Path, most: int) -> bytes:
    """Read a whole file, and refuse one of more than `most` bytes."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe or a device, which may never end
            if size > most:
                raise _too_large(path, most)
            content = file.read(size or most + 1)
    except OSError as error:
        raise _unreadable(path, error) from None
    if len(content) > most:
        raise _too_large(path, most)
    return content


def _too_large(path: Path, most: int) -> InterpError:
    return InterpError(f"{path} is larger than the limit of {most // limits.MB} MB. Check that it is the right file.")


def _unreadable(path: Path, error: OSError) -> InterpError:
    return InterpError(f"Cannot read {path}: {error.strerror}.")


def checksum(path: Path) -> str:
    """Return the first 16 digits of a file's SHA-256. They are remembered for as long as the file is unchanged."""
    try:
        status = path.stat()
        return _checksum(path.absolute(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    except OSError as error:
        raise _unreadable(path, error) from None


@functools.lru_cache(maxsize=256)
def _checksum(path: Path, *state: int) -> str:
    """Hash a file. `state` changes when the file does, so that the cache never gives a stale checksum."""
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
    if best["encoding"] in (None, "ascii"):
        return "utf-8"
    return str(best["encoding"])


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
        first_beyond_ascii = re.search(r"\w{0,15}[^\x00-\x7f]\w{0,15}", text)
        word = first_beyond_ascii[0] if first_beyond_ascii else ""
        note = f"{path} is not UTF-8, and was read as {encoding}, giving {word!r}. If that is wrong, save it in UTF-8."
        warn(note)
        notes = _code_page_notes.get()
        if notes is not None and note not in notes:
            notes.append(note)
    return text


def as_text(raw: bytes, path: Path) -> str:
    """Decode a file's bytes, with one kind of line end, and without any Markdown fence around the whole."""
    text = _decoded(raw, _encoding_of(raw), path)
    # A line end inside a quoted prompt is a token, and must not depend on where the file was saved.
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    fenced = _MARKDOWN_FENCE.fullmatch(text)
    if fenced:
        return f"\n{fenced[1]}"  # the blank line keeps the lines' numbers
    return text


def read_pieces(path: Path) -> Iterator[str]:
    """Yield a text file of any size, a few lines at a time."""
    try:
        with path.open("rb") as file:
            sample = _read_sample(file)
            encoding = _encoding_of(sample)
            _decoded(sample, encoding, path)  # for its refusal and its warning
            file.seek(0)
            text = io.TextIOWrapper(file, encoding)
            while piece := text.read(_PIECE):
                yield piece + text.readline(_PIECE)
    except OSError as error:
        raise _unreadable(path, error) from None
    except UnicodeDecodeError:
        raise InterpError(f"{path} starts as {encoding}, and goes on in another encoding. Save it in UTF-8.") from None


def _read_sample(file: BinaryIO) -> bytes:
    """Read the start of a file, up to the end of a whole character."""
    sample = bytearray(file.read(_ENCODING_SAMPLE))
    while not sample[-1:].isascii():
        more = file.read(4)
        if not more:
            break
        sample += more
    return bytes(sample)


def read_toml(path: Path) -> dict[str, Any]:
    """Read a file of settings that a user wrote, such as a study file or a recipe."""
    text = as_text(read_bytes(path, limits.SETTINGS_BYTES), path)
    if not text.strip():
        warn(f"{path} is empty, so it sets nothing.")
    if _LONG_KEY.search(text):
        raise _too_deep(path)
    with nesting_guard(path):
        try:
            values = tomllib.loads(text)
        except ValueError as error:
            raise InterpError(f"{path} is not valid TOML: {first_line(error)}.") from None
    return require_shallow(values, path)


def read_json(path: Path, most: int = limits.SETTINGS_BYTES) -> dict[str, Any]:
    """Read a JSON object that a program wrote, such as a model's configuration."""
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
    """Return the document, unless its dictionaries and lists are nested deeper than the limit."""
    containers = [document] if isinstance(document, dict | list) else []
    for _ in range(limits.NESTING + 1):
        inner_containers = []
        for container in containers:
            values = container.values() if isinstance(container, dict) else container
            inner_containers += [value for value in values if isinstance(value, dict | list)]
        if not inner_containers:
            return document
        containers = inner_containers
    raise _too_deep(source)


@contextmanager
def nesting_guard(source: object) -> Iterator[None]:
    """Refuse a document whose nesting makes a parser run out of stack."""
    try:
        yield
    except RecursionError:
        raise _too_deep(source) from None


def _too_deep(source: object) -> InterpError:
    return InterpError(
        f"{source} is nested deeper than the limit of {limits.NESTING}. Check that it is the right file."
    )
