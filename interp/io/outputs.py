"""Writing a file, and recognising the folders that a run has written. `ownership.py` says what may be replaced."""

import errno
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from interp.errors import InterpError
from interp.io.files import read_json
from interp.limits import MB

MANIFEST = "run.json"
UNFINISHED = ".unfinished"  # the folder of what a run saves on its way
NEEDS_GUARD = r"[=+\-@\t\r']"  # text that starts so is saved behind an apostrophe
# A large file comes in pieces, as another file to copy, or as a function that writes it.
Content = str | bytes | Iterable[str] | Path | Callable[[BinaryIO], None]
_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT)


def partial_path(path: Path) -> Path:
    """Return the path to which a file is written until it is complete."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def staged(files: Mapping[Path, Content]) -> Iterator[None]:
    """Write each file to its `partial_path`, from where the block moves it into place.

    All are complete before the block starts, so a full disk leaves every earlier file as it was.
    """
    new_folders = {path.parent for path in files if not path.parent.exists()}
    try:
        for path, content in files.items():
            write_in_place(partial_path(path), content)
        yield
    except OSError as error:
        raise write_error(path, error) from None
    finally:
        for path in files:
            with suppress(OSError):  # it has been moved
                partial_path(path).unlink()
        for folder in new_folders:
            with suppress(OSError):  # it holds something
                folder.rmdir()


def write_error(path: Path, error: OSError) -> InterpError:
    """Return the error for a failed write, with advice if the disk is full."""
    message = f"Cannot write {path}: {error.strerror}."
    if error.errno in _DISK_IS_FULL:
        message += " What was saved earlier is unchanged. Free some space, and run the same command again."
    return InterpError(message)


def write_in_place(path: Path, content: Content) -> None:
    """Write straight to `path`, and wait until the contents are on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        _write_content(file, content)
        file.flush()
        os.fsync(file.fileno())  # or a power cut could leave the new name with no contents


def _write_content(file: BinaryIO, content: Content) -> None:
    if isinstance(content, Path):
        with content.open("rb") as source:
            shutil.copyfileobj(source, file)
    elif callable(content):
        content(file)
    else:
        pieces = [content] if isinstance(content, str | bytes) else content
        for piece in pieces:
            file.write(piece.encode() if isinstance(piece, str) else piece)


def require_disk_space(folder: Path, needed: int, what: str) -> None:
    """Refuse work whose result, of at least `needed` bytes, could not be saved."""
    free = shutil.disk_usage(nearest_existing(folder)).free
    if needed > free:
        raise InterpError(
            f"{what} needs {needed / MB:,.1f} MB in {folder}, and that disk has {free / MB:,.1f} MB free. "
            "Free some space, or choose another folder."
        )


def nearest_existing(folder: Path) -> Path:
    """Return the folder if it exists, and otherwise the nearest folder above it that does."""
    return next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """Return the folder's manifest, or None unless interp wrote it. Other tools have files of the same name."""
    try:
        manifest = read_json(folder / MANIFEST)
    except InterpError:
        return None
    versions = manifest.get("versions")
    is_ours = "command" in manifest and isinstance(versions, dict) and "interp" in versions
    return manifest if is_ours else None


def unescape(text: str) -> str:
    """Remove the apostrophe that was put before a saved value to keep a spreadsheet from running it."""
    is_guarded = text.startswith("'") and re.match(NEEDS_GUARD, text[1:])
    return text[1:] if is_guarded else text
