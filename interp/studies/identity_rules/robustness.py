"""A study's `[robustness]`: a grid of whole studies on other prompts, of which it keeps the summaries."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from interp.engine.experiment import Experiment
from interp.errors import InterpError
from interp.models.text import bos_prefix
from interp.results.cells import Cells
from interp.results.grid import Cell, Grid, column_names, join_cells
from interp.results.reasons import with_reasons_joined
from interp.results.result import Result
from interp.results.session import Session
from interp.results.tables import Tables, with_labels
from interp.results.workplace import InGrid
from interp.studies.identity_rules.plan import Plan

KEPT_TABLES = ("verdicts", "behaviour", "mediation")
_ALWAYS_NAMED = ("bos", "separator", "tokens")  # these have a column even where they do not vary

# Runs the study of some of the models, by label, with these other values of its keys and options.
StudyOfCell = Callable[[Sequence[str], Mapping[str, Any], InGrid], Result]


class RobustnessGrid:
    """The grid of one study. Making it checks every cell, and notes the models that cannot take part in one."""

    def __init__(self, session: Session, experiments: Sequence[Experiment], plan: Plan, study: StudyOfCell) -> None:
        self._session = session
        self._plan = plan
        self._study = study
        self._grid = Grid.of(plan.robustness.axes, lambda _, value: value)
        self._models: dict[str, list[str]] = {}  # by a cell's text, for the cells that are run
        self._repeats: list[Cell] = []  # the cells that have the main study's own prompts
        to_run = []
        for cell in self._grid.cells() if self._grid.axes else ():
            if all(_has_same_prompts(experiment, plan, cell) for experiment in experiments):
                self._repeats.append(cell)
                continue
            labels = [experiment.name for experiment in experiments if _can_take_part(experiment, plan, cell)]
            if labels:
                self._models[str(cell)] = labels
                to_run.append(cell)
        self._cells = Cells(to_run, self._call, session.options, session.workplace)
        self._cells.rehearse()

    def tables(self, main: Tables) -> Tables:
        """Run the cells, and join their summaries. `main` holds the tables of the main study."""
        session = self._session
        tables_by_folder = {cell.folder: main for cell in self._repeats}
        for cell, result in self._cells.run(session.run) if self._cells.cells else ():
            tables_by_folder[cell.folder] = result.tables
            session.notes += result.manifest["notes"]
        session.notes += self._cells.notes
        if not tables_by_folder:
            return {}

        cells = [cell for cell in self._grid.cells() if cell.folder in tables_by_folder]
        summaries = [(cell, self._summaries(tables_by_folder[cell.folder])) for cell in cells]
        columns = column_names(summaries)
        session.run.manifest["robustness"] = {columns[key]: labels for key, labels in self._grid.labels.items()}
        return join_cells(summaries, columns)

    def _summaries(self, tables: Tables) -> Tables:
        fixed = {name: getattr(self._plan, name) for name in _ALWAYS_NAMED if name not in self._grid.axes}
        return {f"robustness_{name}": with_labels(with_reasons_joined(tables[name]), **fixed) for name in KEPT_TABLES}

    def _call(self, of_cell: dict[str, Any], in_grid: InGrid) -> Result:
        labels = self._models[in_grid.cell]
        if self._session.cell:  # the whole study is itself one cell of a grid
            in_grid = replace(in_grid, cell=f"{self._session.cell}, {in_grid.cell}")
        return self._study(labels, of_cell, in_grid)


def _can_take_part(experiment: Experiment, plan: Plan, cell: Cell) -> bool:
    """Say whether a model can be given a cell's prompts, and note the reason if it cannot."""
    options = {key: value for key, value in cell.values.items() if key != "shots"}
    varied = replace(experiment.varied(**options), variation=f"{experiment.variation} ({cell})")
    try:
        varied.sampler(cell.values.get("shots", plan.shots))
    except InterpError as error:
        varied.note(f"left out of this cell of the robustness grid. {error}")
        return False
    return True


def _has_same_prompts(experiment: Experiment, plan: Plan, cell: Cell) -> bool:
    """Say whether a cell gives a model the main study's prompts. The default `bos` acts as one of its two values."""
    tokenizer = experiment.model.tokenizer
    if bos_prefix(tokenizer, cell.values.get("bos", plan.bos)) != bos_prefix(tokenizer, plan.bos):
        return False
    return all(value == getattr(plan, key) for key, value in cell.values.items() if key != "bos")
