"""Keeping two processes from writing to one folder at once. The system frees a lock however its process dies."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from interp.errors import InterpError
from interp.io.outputs import write_error

RUN_LOCK = ".interp-running"
_WRITE_LOCK = ".interp-writing"


def held_for_work(folder: Path) -> AbstractContextManager[None]:
    """Hold a folder for as long as a run or a model is being made in it. Other such work is refused meanwhile."""
    return _locked(folder, RUN_LOCK, wait=False)


def held_for_writing(folder: Path) -> AbstractContextManager[None]:
    """Hold a folder while finished files are put into it. Others wait, so several jobs can save figures there."""
    return _locked(folder, _WRITE_LOCK, wait=True)


@contextmanager
def _locked(folder: Path, name: str, wait: bool) -> Iterator[None]:
    """Lock a folder. It is made if need be, and then removed again if nothing is put into it."""
    new_folders = [path for path in (folder, *folder.parents) if not path.exists()]
    lock = FileLock(folder / name, blocking=wait)
    try:
        lock.acquire()
    except Timeout:
        raise InterpError(
            f"Another run is in progress in {folder}. Wait for it, stop it, or choose another folder."
        ) from None
    except OSError as error:
        raise write_error(folder, error) from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows cannot remove an open file
            (folder / name).unlink()
        lock.release()
        with suppress(OSError):  # stops at the first folder that holds anything
            for path in new_folders:
                path.rmdir()
