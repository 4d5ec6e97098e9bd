"""Writing a file, and recognising the folders that a run has written. `ownership.py` says what may be replaced."""

import errno
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from interp.errors import InterpError
from interp.io.files import read_json

MANIFEST = "run.json"
UNFINISHED = ".unfinished"  # the folder of what a run saves on its way
NEEDS_GUARD = r"[=+\-@\t\r']"  # text that starts so is saved behind an apostrophe
Content = str | bytes | Iterable[str]  # a large file comes in pieces


def write_file(path: Path, content: str | bytes, before: Callable[[Path], object] = id) -> Path:
    """Replace `path` in one step, so that it is never seen half written. `before` is shown the complete new file."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        write_in_place(partial, content)
        before(partial)
        partial.replace(path)
    except OSError as error:
        if partial.is_file():
            partial.unlink()
        raise write_error(path, error) from None
    return path


def write_error(path: Path, error: OSError) -> InterpError:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    advice = " Free some space, and run the same command again: it goes on from where it stopped." * full
    return InterpError(f"Cannot write {path}: {error.strerror}.{advice}")


def write_in_place(path: Path, content: Content) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for piece in [content] if isinstance(content, str | bytes) else content:
            file.write(piece.encode() if isinstance(piece, str) else piece)


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """None unless the folder has a manifest that interp wrote. Other tools have files of the same name."""
    try:
        manifest = read_json(folder / MANIFEST)
    except InterpError:
        return None
    is_ours = "command" in manifest and isinstance(manifest.get("versions"), dict) and "interp" in manifest["versions"]
    return manifest if is_ours else None


def unescape(text: str) -> str:
    """The inverse of what keeps a spreadsheet from running a saved value."""
    return text[1:] if text.startswith("'") and re.match(NEEDS_GUARD, text[1:]) else text
