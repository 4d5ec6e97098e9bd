"""Running a grid. Each cell is a call of its own, which is saved as an ordinary run in the folder `cells`."""

import logging
import re
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from interp.data.options import Options
from interp.data.sampler import Sampler
from interp.engine.progress import Progress
from interp.errors import InterpError, InterpWarning, NotApplicableError, warn
from interp.io.outputs import read_manifest
from interp.io.ownership import OutputFolder
from interp.results import storage
from interp.results.grid import CELL_FOLDER, Cell, Grid, after_model, column_names, join_cells
from interp.results.inputs import contents_checksum
from interp.results.result import Result
from interp.results.run import Run
from interp.results.workplace import InGrid, RehearsalOver, Workplace

# Makes one cell's call, with these further arguments: the cell's values, and where it is saved.
CallOfCell = Callable[[dict[str, Any], InGrid], Any]

_CELLS = "cells"
_KEEPING_PROMPTS = 32  # cells whose prompts stay in memory from their rehearsal. Later ones draw theirs again
_CLEARED = "cleared"  # marks unfinished work whose `overwrite` has already removed the earlier cells


class Cells:
    """The cells of one grid. First `rehearse` them, and then `run` them inside the run that they belong to."""

    def __init__(self, cells: Sequence[Cell], call: CallOfCell, options: Options, workplace: Workplace) -> None:
        self.cells = list(cells)
        self.notes: list[str] = []  # on the cells that are left out
        self._call = call
        self._options = options
        self._workplace = workplace
        self._opened: dict[str, Result] = {}  # the cells that were already finished, by folder
        self._warned: dict[str, list[str]] = {}  # what each cell's rehearsal warned of, by folder
        self._samplers: dict[str, dict[Hashable, Sampler]] = {cell.folder: {} for cell in cells[:_KEEPING_PROMPTS]}

    def rehearse(self) -> list[Run]:
        """Refuse the grid if any cell would be refused before its work. Return each cell's run, which has not begun."""
        runs = []
        shown = set()
        for cell in self.cells:
            with warnings.catch_warnings(record=True) as caught:
                runs.append(self._rehearse(cell, self._options.overwrite))
            self._warned[cell.folder] = [str(warning.message) for warning in caught]
            for warning in caught:
                if str(warning.message) not in shown:
                    shown.add(str(warning.message))
                    warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
        return runs

    def run(self, whole: Run) -> list[tuple[Cell, Result]]:
        """Do the cells that are not finished. One that proves not to apply is noted and left out, unless all do."""
        is_resumed = self._prepare_folder(whole)
        if self._opened:
            logging.getLogger("interp").warning(
                f"{self._options.out} already holds {len(self._opened)} of these {len(self.cells)} cells."
            )
        finished = []
        errors = []
        with self._workplace.held():
            for cell in Progress(self._options.progress).track(self.cells, len(self.cells), "cells"):
                try:
                    with _without_warnings(self._warned[cell.folder]):
                        finished.append((cell, self._result(cell, is_resumed)))
                except NotApplicableError as error:
                    errors.append(error)
        if not finished:
            raise errors[0]
        for left_out in errors:
            self.notes.append(f"{left_out} That cell is left out.")
            warn(self.notes[-1])
        return finished

    def _rehearse(self, cell: Cell, overwrite: bool) -> Run:
        context = InGrid(self._workplace, str(cell), is_rehearsal=True, samplers=self._samplers.get(cell.folder, {}))
        with _naming(cell), suppress(RehearsalOver):
            self._opened[cell.folder] = self._called(cell, context, overwrite)
        return context.runs[0]

    def _result(self, cell: Cell, is_resumed: bool) -> Result:
        overwrite = self._options.overwrite
        if is_resumed:  # what the stopped attempt finished is kept, if it can still be opened
            with suppress(InterpError):
                self._rehearse(cell, overwrite=False)
                overwrite = False
        if cell.folder in self._opened:
            return self._opened.pop(cell.folder)
        context = InGrid(self._workplace, str(cell), is_rehearsal=False, samplers=self._samplers.pop(cell.folder, {}))
        with _naming(cell):
            return self._called(cell, context, overwrite)

    def _called(self, cell: Cell, context: InGrid, overwrite: bool) -> Result:
        if self._options.out is None:
            return self._call(cell.values, context)
        folder = self._options.out / _CELLS / cell.folder
        returned = self._call(cell.values | {"out": folder, "overwrite": overwrite}, context)
        if isinstance(returned, Result):
            return returned
        manifest, tables = storage.read_run(folder)  # it is a dictionary, say, which stays in its folder
        return Result(tables, manifest)

    def _prepare_folder(self, whole: Run) -> bool:
        """Claim the folder and, with `overwrite`, remove its earlier cells. Say whether a stopped attempt did that."""
        if whole.folder is None:
            return False
        whole.claim()
        if not whole.overwrite:
            return False
        if _CLEARED in whole.scratch.names:
            return True
        for folder in sorted((whole.folder.path / _CELLS).glob("*")):
            if CELL_FOLDER.fullmatch(folder.name):
                OutputFolder(folder).remove_run()
        whole.save(_CLEARED, "")
        return False


@contextmanager
def _naming(cell: Cell) -> Iterator[None]:
    """Say in any error that is meant for users which cell it is about."""
    try:
        yield
    except InterpError as error:
        error.args = (f"In the cell {cell}: {error}",)
        raise


@contextmanager
def _without_warnings(texts: Iterable[str]) -> Iterator[None]:
    with warnings.catch_warnings():
        for text in texts:
            warnings.filterwarnings("ignore", f"{re.escape(text)}$", InterpWarning)
        yield


def run_grid(grid: Grid, call: CallOfCell, options: Options, tables: Iterable[str]) -> Result:
    """Run a call in every cell, and join the results. `tables` names those that a cell is known to write."""
    cells = Cells(grid.cells(), call, options, Workplace())
    whole = _run_of_grid(grid, cells.cells, cells.rehearse(), options, [f"{name}.csv" for name in tables])
    stored = whole.stored()
    if stored is not None:
        return stored
    with whole:
        if whole.folder and not whole.overwrite:
            _require_nothing_lost(whole.folder.path, cells.cells)
        finished = cells.run(whole)
        tables_by_cell = [(cell, result.tables) for cell, result in finished]
        columns = column_names(tables_by_cell)
        facts = _joined_facts([result.manifest for _, result in finished], list(columns.values()))
        facts["notes"] += cells.notes
        facts["vary"] = {columns[key]: labels for key, labels in grid.labels.items()}
        facts["cells"] = {cell.folder: cell.labels for cell, _ in finished}
        return whole.finish(join_cells(tables_by_cell, columns), facts)


def _run_of_grid(grid: Grid, cells: Sequence[Cell], runs: Sequence[Run], options: Options, writes: list[str]) -> Run:
    """Describe the run of a whole grid, which depends on everything that its cells do."""
    first = runs[0].manifest
    arguments = {name: value for name, value in first["arguments"].items() if name not in grid.axes}
    files = dict.fromkeys(file for run in runs if run.folder for file in run.folder.inputs)
    whole = Run(first["command"], arguments | {"vary": grid.labels}, options.out, options.overwrite, files, writes)
    whole.manifest = first | whole.manifest | {"versions": first["versions"]}
    whole.manifest["cells"] = {cell.folder: cell.labels for cell in cells}
    for cell, run in zip(cells, runs, strict=True):
        contents = sorted(run.manifest["inputs"].values())  # without their names, since a path has many spellings
        whole.manifest["inputs"][f"the cell {cell.folder}"] = contents_checksum(contents)
        for unrecorded in run.manifest.get("unrecorded", ()):
            whole.depends_on(unrecorded)
    whole.check_folder()
    return whole


def _require_nothing_lost(folder: Path, cells: Sequence[Cell]) -> None:
    """Refuse to replace the tables of an earlier grid if they hold the only copy of a cell that this grid lacks."""
    earlier = read_manifest(folder) or {}
    wanted = {cell.folder for cell in cells}
    for name in earlier.get("cells", ()):
        if name not in wanted and read_manifest(folder / _CELLS / name) is None:
            raise InterpError(
                f"The tables in {folder} hold the only copy of the cell {name}, which this grid lacks. "
                "Add its values to vary, choose another folder, or pass --overwrite to replace it."
            )


def _joined_facts(manifests: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> dict[str, Any]:
    """Join what the cells' manifests say of their models, their tables and their notes."""
    models: dict[str, dict[str, Any]] = {}
    keys: dict[str, list[str]] = {}
    notes: list[str] = []
    for manifest in manifests:
        for name, model in manifest["models"].items():
            earlier_lines = models.get(name, {}).get("reading", [])
            models[name] = model | {"reading": list(dict.fromkeys([*earlier_lines, *model["reading"]]))}
        for table, of_table in manifest["keys"].items():
            keys[table] = after_model(columns, [*keys.get(table, ()), *of_table])
        notes += manifest["notes"]
    machine = {name: manifests[-1][name] for name in ("cpu_kernel", "threads", "cluster")}
    return {"models": models, "keys": keys, **machine, "notes": list(dict.fromkeys(notes))}
