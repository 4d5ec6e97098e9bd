"""One run of a command, from its manifest to its saved tables. It holds the output folder while it is under way."""

import functools
import json
import logging
import os
import platform
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from importlib.metadata import version
from types import TracebackType
from typing import Any, Self

import pandas as pd

from interp.errors import InterpError, NotApplicableError, first_line, warn
from interp.io.files import PathLike, as_path, checksum
from interp.io.locks import held_for_work
from interp.io.outputs import MANIFEST, Content, read_manifest
from interp.io.ownership import OutputFolder, role_of, save_files
from interp.io.scratch import TRAINING_STATE, Scratch
from interp.results import inputs, storage
from interp.results.identity import difference, goes_on_with, is_same, is_same_grid, why_not_reusable
from interp.results.migration import unfinished_run, upgrade_folder, upgrade_manifest
from interp.results.reasons import with_reasons_joined
from interp.results.result import Result

Report = Callable[[Result], str]

_LIBRARIES = ("interp", "torch", "transformers", "transformer-lens", "numpy", "pandas", "scipy")
REPORT = "report.html"
_WAYS_OUT = "Choose another folder, or pass --overwrite to replace it."
_version = functools.cache(version)


class Run:
    """A run is a piece of work that may be saved. Without a folder, nothing is locked, opened or saved.

    Return `run.stored()` if there is one. Otherwise work inside `with run`, and end there with `run.finish`.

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
        paths = [path for path in map(as_path, files) if os.path.isfile(path)]
        self.folder = OutputFolder(as_path(out), paths, overwrite) if out else None
        self.overwrite = overwrite
        self.is_cell = False  # of a grid, which says itself how many of its cells were opened
        self._writes = [*writes, MANIFEST]
        self._held = ExitStack()
        self.manifest: dict[str, Any] = {
            "format_version": storage.FORMAT_VERSION,
            "command": command,
            "arguments": json.loads(storage.to_json(arguments)),
            "inputs": {str(path): checksum(path) for path in paths},
            "seed": int(arguments["seed"]) if "seed" in arguments else None,  # a grid may vary it
            "versions": {"python": platform.python_version(), **{name: _version(name) for name in _LIBRARIES}},
            "source": inputs.SOURCE,
        }
        # Such as a generator of heads, which prints as its address alone. A later one may get the same address.
        if inputs.ADDRESS.search(json.dumps(self.manifest["arguments"])):
            self.depends_on("an argument that cannot be written down")

    def depends_on(self, unrecorded: str) -> None:
        """Name something that decides the numbers and that no manifest can hold. No other run then equals this."""
        self.manifest["unrecorded"] = sorted({*self.manifest.get("unrecorded", ()), unrecorded})

    @property
    def is_finished(self) -> bool:
        """Say whether the folder holds this very run with all its files, whichever version of interp saved it."""
        return self._was_finished and not self._missing_files()

    def stored(self, report: Report | None = None) -> Result | None:
        """Give this run's result if the folder already holds it, or None if the work is to be done.

        Call it once the manifest has all its inputs. Finished work that cannot be vouched for is refused.

        Args:
            report: Draws the run's report, if that alone is missing.
        """
        if self.folder is None or self.overwrite:
            return None
        if not self._was_finished:
            self.check_folder()
            return None
        earlier = self._earlier
        if obstacle := self._obstacle_to_opening():
            self.folder.require_room(self._writes)  # first, since `overwrite` is no answer to what this refuses
            if self._is_being_redone:
                return None
            raise InterpError(f"{self.folder.path} holds a finished run that {obstacle}. {_WAYS_OUT}")
        manifest, tables = storage.read_run(self.folder.path)
        if self._earlier != earlier:
            raise InterpError(f"Another run is in progress in {self.folder.path}. Wait for it, and try again.")
        result = Result(tables, manifest)
        if report and REPORT in self._missing_files():
            save_files(self.folder.path, {REPORT: self._draw_report(result, report)}, "run")
        if not self.is_cell:
            logging.getLogger("interp").warning(
                f"{self.folder.path} already holds this run, so it was opened. Pass --overwrite to do it again."
            )
        for note in manifest.get("notes", ()):
            warn(note)
        return result

    def check_folder(self, writes: Iterable[str] = ()) -> None:
        """Before any work, make sure that its results, these files too, can be saved with nothing being lost."""
        self._writes += writes
        if self.folder is None:
            return
        if self.overwrite or not self._was_finished:  # a run that will only be opened needs no room
            self._require_room(self.folder)

    def __enter__(self) -> Self:
        if self.folder is None:
            return self
        self.folder.require_room(self._writes)
        with ExitStack() as held:
            held.enter_context(held_for_work(self.folder.path))
            self._require_room(self.folder)  # again, since another process may have been here in the meantime
            self._require_not_finished(self.folder)
            self.scratch = Scratch(self.folder.path)
            self._prepare_scratch()
            self._held = held.pop_all()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, _: TracebackType | None) -> None:
        if self.folder is None:
            return
        with self._held:
            saved = self.scratch.names
            if error is None or isinstance(error, NotApplicableError) or not saved:
                self.scratch.clear()
                return
            # A call that was refused must not stand in the way of its correction. Its shards stay, and are safe to:
            # each is filed under a checksum of its work.
            is_system_failure = isinstance(error.__context__, OSError)  # such as a full disk
            was_refused = isinstance(error, InterpError) and not is_system_failure
            if was_refused and all(name == MANIFEST or name.startswith("shards/") for name in saved):
                self.scratch.remove(MANIFEST)

    def claim(self) -> None:
        """Mark the folder as having work to lose, so that only the same run may go on here unasked."""
        if not self.scratch.is_whole(MANIFEST):
            self.scratch.save(MANIFEST, json.dumps(self.manifest))

    def save(self, name: str, content: Content) -> None:
        """Keep a piece of unfinished work."""
        self.claim()
        self.scratch.save(name, content)

    def finish(
        self,
        tables: dict[str, pd.DataFrame],
        facts: Mapping[str, Any] | None = None,
        files: Mapping[str, Content] | None = None,
        report: Report | None = None,
    ) -> Result:
        """Make the result, and save it if there is a folder. `files` go beside the tables.

        `facts` join the manifest. With the fact `incomplete`, the same call later goes on with what is left to do.
        """
        tables = {name: with_reasons_joined(table) for name, table in tables.items()}
        result = Result(tables, self.manifest | dict(facts or {}))
        if self.folder is None:
            return result
        contents: dict[str, Content] = {**storage.table_files(tables), **(files or {})}
        failure = None
        if report:
            try:
                contents[REPORT] = self._draw_report(result, report)
            except InterpError as error:  # raised only below, so that a fault in a figure cannot cost the tables
                failure = error
        upgrade_folder(self.folder.path)
        manifest = json.loads(storage.to_json(result.manifest)) | {"tables": storage.describe_tables(tables)}
        keep_figures = self._was_finished and not why_not_reusable(self._earlier, self.manifest)
        self.folder.replace_run(manifest, contents, keep_figures, to_come=[REPORT] if failure else [])
        if failure:
            raise failure
        return result

    @property
    def _earlier(self) -> dict[str, Any]:
        """Give the manifest that the folder holds now. It is empty if there is none."""
        if self.folder is None:
            return {}
        return upgrade_manifest(self.folder.run or {})

    @property
    def _was_finished(self) -> bool:
        """Say whether this run was once finished in the folder, whatever has become of its files."""
        earlier = self._earlier
        if earlier.get("tables") is None or earlier.get("incomplete"):
            return False
        return is_same(earlier, self.manifest)

    @property
    def _is_being_redone(self) -> bool:
        """Say whether an attempt at this run stopped here. Beside a finished run, it was begun with `overwrite`."""
        if self.folder is None:
            return False
        unfinished = unfinished_run(self.folder.unfinished)
        return unfinished is not None and goes_on_with(unfinished, self.manifest)

    def _missing_files(self) -> list[str]:
        assert self.folder is not None
        return [name for name in self._earlier.get("files", ()) if not (self.folder.path / name).is_file()]

    def _obstacle_to_opening(self) -> str:
        """Say why the finished run in the folder is no answer to this request, or nothing if it is one."""
        assert self.folder is not None
        if reason := why_not_reusable(self._earlier, self.manifest):
            return f"{reason}, so its numbers may not be those that you ask for"
        for name in (MANIFEST, *self._earlier.get("files", ())):
            path = self.folder.path / name
            if name != REPORT and role_of(path) != "run":
                return f"has had its {name} changed" if path.exists() else f"has lost its {name}"
        return ""

    def _require_room(self, folder: OutputFolder) -> None:
        folder.require_room(self._writes)  # first, since `overwrite` is no answer to what this refuses
        if self.overwrite:
            return
        unfinished = unfinished_run(folder.unfinished)
        earlier = unfinished or self._earlier
        is_this_run = is_same(earlier, self.manifest) or self._is_being_redone
        if earlier and not is_this_run and not is_same_grid(earlier, self.manifest):
            state = ", which is unfinished: its own command goes on with it" if unfinished else ""
            raise InterpError(
                f"{folder.path} holds a different run{state}{difference(earlier, self.manifest)}. {_WAYS_OUT}"
            )
        writes_weights = any(name.endswith(".safetensors") for name in self._writes)
        if writes_weights and folder.holds_saved_model and not unfinished:
            raise InterpError(f"{folder.path} holds another model or dictionary. {_WAYS_OUT}")

    def _require_not_finished(self, folder: OutputFolder) -> None:
        """Refuse to start work that has been done here already, whether or not the caller asked for `stored`."""
        if self.overwrite or not self._was_finished or self._is_being_redone:
            return
        missing = self._missing_files()
        if not missing:
            raise InterpError(f"Another process has just finished this run in {folder.path}. Ask again to open it.")
        if folder.holds_trained_weights:
            raise InterpError(f"{folder.path} holds a finished run that has lost its {missing[0]}. {_WAYS_OUT}")

    def _prepare_scratch(self) -> None:
        """Keep the unfinished work that this run can go on from, and clear away that of any other."""
        scratch = self.scratch
        for name in (MANIFEST, TRAINING_STATE):
            scratch.require_free(name)
        # A shard is checked when it is read, and is computed again if need be.
        saved = {name for name in scratch.names if not name.startswith("shards/")}
        damaged = [name for name in sorted(saved) if not scratch.is_whole(name)]
        if saved and MANIFEST not in saved:
            damaged.append(MANIFEST)
        if damaged and saved != {MANIFEST} and not self.overwrite:
            raise damaged_work(scratch, damaged[0])
        is_other_run = read_manifest(scratch.path) is not None and not self._is_being_redone
        if damaged or is_other_run:
            scratch.clear()

    def _draw_report(self, result: Result, report: Report) -> str:
        assert self.folder is not None
        try:
            return report(result)
        except Exception as error:  # whatever the fault in a figure, the user must hear that the tables are safe
            problem = f"its report could not be drawn ({first_line(error)})"
            raise InterpError(f"The run's tables are saved in {self.folder.path}, but {problem}.") from error


def damaged_work(scratch: Scratch, name: str) -> InterpError:
    return InterpError(
        f"{scratch.path / name} is damaged, so the run cannot go on from where it stopped. "
        "Restore that file from a copy, or pass --overwrite to start again from the beginning."
    )
