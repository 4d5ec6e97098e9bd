"""One run of a command, from its manifest to its saved tables. It holds the output folder while it is under way."""

import contextlib
import functools
import json
import os
import platform
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from importlib.metadata import version
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import pandas as pd
from filelock import FileLock, Timeout

from interp.errors import InterpError, NotApplicableError, first_line
from interp.io.files import PathLike, as_path, checksum
from interp.io.outputs import MANIFEST, write_error, write_file
from interp.io.ownership import WEIGHTS, OutputFolder, require_replaceable, save_file
from interp.results import storage
from interp.results.identity import difference, is_same
from interp.results.migration import unfinished_run, upgrade_folder, upgrade_manifest
from interp.results.reasons import with_reasons_joined
from interp.results.result import Result

_LIBRARIES = ("interp", "torch", "transformers", "transformer-lens", "numpy", "pandas", "scipy")
REPORT = "report.html"
_version = functools.cache(version)


class Run:
    """Use it as `with Run(...) as run`, and end with `run.finish`. Without a folder, nothing is locked or saved.

    What the run saves on its way, with `save`, is removed when it ends. If it fails, that is kept, and a second attempt
    at the same run can go on from there.

    Args:
        files: What the run reads. They are never replaced, and their checksums tell it from a run on other contents.
        writes: The files that it is known to write, so that one in their way is reported before the work is done.
    """

    def __init__(
        self,
        command: str,
        arguments: Mapping[str, Any],
        out: PathLike | None = None,
        overwrite: bool = False,
        files: Iterable[PathLike] = (),
        writes: Iterable[str] = (),
    ) -> None:
        if overwrite and not out:
            raise InterpError("overwrite has no effect without out, since nothing is saved. Name a folder.")
        inputs = [path for path in map(as_path, files) if os.path.isfile(path)]
        self.folder = OutputFolder(as_path(out), inputs, overwrite) if out else None
        self._overwrite, self._writes, self._holds = overwrite, [*writes, MANIFEST], False
        self.manifest: dict[str, Any] = {
            "format_version": storage.FORMAT_VERSION,
            "command": command,
            "arguments": json.loads(storage.to_json(arguments)),
            "inputs": {str(path): checksum(path) for path in inputs},
            "seed": int(arguments["seed"]),
            "versions": {"python": platform.python_version(), **{name: _version(name) for name in _LIBRARIES}},
        }
        # Such as a generator of heads, which prints as its address alone. A later one may get the same address.
        if re.search(r" at 0x[0-9a-fA-F]+>", json.dumps(self.manifest["arguments"])):
            self.depends_on("an argument that cannot be written down")

    @property
    def scratch(self) -> Path:
        assert self.folder is not None
        return self.folder.scratch

    @property
    def _earlier(self) -> dict[str, Any]:
        return upgrade_manifest((self.folder and self.folder.run) or {})

    @property
    def is_finished(self) -> bool:
        """Whether the folder already holds this very run, whole."""
        earlier = self._earlier
        if not earlier or not earlier.get("tables") or not self._is_same(earlier):
            return False
        return all((self.scratch.parent / name).is_file() for name in earlier["files"])

    def depends_on(self, unrecorded: str) -> None:
        """Name something that decides the numbers and that no manifest can hold. No other run then equals this."""
        self.manifest["unrecorded"] = sorted({*self.manifest.get("unrecorded", ()), unrecorded})

    def check_folder(self, writes: Iterable[str] = ()) -> None:
        """Before any work, make sure that its results, these files too, can be saved with nothing being lost."""
        self._writes += writes
        if self.folder is None:
            return
        self.folder.require_room(self._writes)  # first, since `overwrite` is no answer to what this refuses
        if self._overwrite:
            return
        unfinished, advice = unfinished_run(self.scratch), "Choose another folder, or pass --overwrite to replace it."
        earlier = unfinished or self._earlier
        if earlier and not self._is_same(earlier):
            state = ", which is unfinished: its own command goes on with it" if unfinished else ""
            raise InterpError(
                f"{self.folder.path} holds a different run{state}{difference(earlier, self.manifest)}. {advice}"
            )
        if WEIGHTS in self._writes and self.folder.holds_saved_model and not unfinished:
            raise InterpError(f"{self.folder.path} holds another model. {advice}")

    def __enter__(self) -> Self:
        if self.folder is None:
            return self
        folder = self.folder.path
        self.folder.require_room(self._writes)
        self._created = [path for path in (folder, *folder.parents) if not path.exists()]
        self._lock = FileLock(self.scratch / "lock", blocking=False)  # the system frees it however the process dies
        try:
            self._lock.acquire()
        except Timeout:
            raise InterpError(
                f"Another run is in progress in {folder}. Wait for it, stop it, or choose another folder."
            ) from None
        except OSError as error:
            raise write_error(folder, error) from None
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self.check_folder()
            self._holds = True
            if (unfinished := unfinished_run(self.scratch)) and not self._is_same(unfinished):
                for entry in set(self.scratch.iterdir()) - {self.scratch / "lock"}:
                    shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
            on_failure.pop_all()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, _: TracebackType | None) -> None:
        if self.folder is None:
            return
        saved = {each.name for each in self.scratch.iterdir()} - {"lock"}
        resumable = error and not isinstance(error, NotApplicableError) and saved
        # A call that was refused must not stand in the way of its correction. Its shards stay, and are safe to: each
        # is filed under a checksum of its work.
        refused = isinstance(error, InterpError) and not isinstance(error.__context__, OSError)  # unlike a full disk
        if self._holds and refused and saved <= {MANIFEST, "shards"}:
            (self.scratch / MANIFEST).unlink(missing_ok=True)
        if not resumable:
            shutil.rmtree(self.scratch, ignore_errors=True)
            with contextlib.suppress(OSError):  # stops at the first folder that holds anything
                for path in self._created:
                    path.rmdir()
        self._lock.release()

    def claim(self) -> None:
        """From now on there is work to lose, so only the same run may go on here unasked."""
        if not (self.scratch / MANIFEST).exists():
            write_file(self.scratch / MANIFEST, json.dumps(self.manifest))

    def save(self, name: str, content: str | bytes) -> Path:
        """Keep a piece of unfinished work."""
        self.claim()
        return write_file(self.scratch / name, content)

    def finish(
        self,
        tables: dict[str, pd.DataFrame],
        facts: Mapping[str, Any] | None = None,
        files: Mapping[str, str | bytes | Path] | None = None,
        report: Callable[[Result], str] | None = None,
    ) -> Result:
        """The result, saved if there is a folder. `facts` join the manifest, and `files` go beside the tables."""
        tables = {name: with_reasons_joined(table) for name, table in tables.items()}
        result = Result(tables, self.manifest | dict(facts or {}))
        if self.folder is None:
            return result
        upgrade_folder(self.folder.path)
        self.folder.replace_run(
            json.loads(storage.to_json(result.manifest)) | {"tables": storage.describe_tables(tables)},
            {**storage.table_files(tables), **(files or {})},
            keep_figures=self._is_same(self._earlier),
            to_come=[REPORT] if report else [],
        )
        if report:  # only now, so that a fault in a figure cannot cost the tables
            try:
                page = report(result)
            except Exception as error:
                problem = f"its report could not be drawn ({first_line(error)})"
                raise InterpError(f"The run's tables are saved in {self.folder.path}, but {problem}.") from error
            require_replaceable(self.folder.path / REPORT)
            save_file(self.folder.path / REPORT, page, "run")
        return result

    def _is_same(self, earlier: Mapping[str, Any]) -> bool:
        return is_same(earlier, self.manifest)
