"""Reading a user's file within the limits."""

import codecs
import functools
import hashlib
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

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_CODE_PAGES = tuple(f"cp{page}" for page in (*range(1250, 1259), 874, 932, 949, 950))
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


def detect_encoding(raw: bytes, source: object) -> str:
    """The encoding of a file that starts with these bytes. A Windows code page can only be guessed, so that warns."""
    import chardet

    known = ("ascii", *_UNICODE, *_CODE_PAGES, "gb18030")
    found = chardet.detect(raw, max_bytes=max(1, len(raw)), include_encodings=known)["encoding"]
    if found is None:
        raise InterpError(f"{source} is not text in a known encoding. Save it in UTF-8.")
    encoding = "utf-8" if found == "ascii" else codecs.lookup(found).name  # the file may go on in more than ASCII
    if encoding not in _UNICODE:
        word = "".join(re.findall(r"\w{0,15}[^\x00-\x7f]\w{0,15}", raw.decode(encoding, "ignore"))[:1])
        warn(f"{source} is not UTF-8, and was read as {encoding}, giving {word!r}. If that is wrong, save it in UTF-8.")
    return encoding


def as_text(raw: bytes, path: Path) -> str:
    try:
        text = raw.decode(detect_encoding(raw, path))
    except UnicodeDecodeError as error:
        raise InterpError(f"{path} is not valid {error.encoding} at byte {error.start:,}. Save it in UTF-8.") from None
    # A line end inside a quoted prompt is a token, and must not depend on where the file was saved.
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    fenced = _FENCE.fullmatch(text)  # as copied from Markdown; the blank line keeps the lines' numbers
    return f"\n{fenced[1]}" if fenced else text


def read_pieces(path: Path) -> Iterator[str]:
    """A text file of any size, a few lines at a time."""
    try:
        with path.open("rb") as file:
            encoding = detect_encoding(file.read(2**22), path)
        with path.open(encoding=encoding) as text:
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
