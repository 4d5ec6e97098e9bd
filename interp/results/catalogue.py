"""Which figures a set of tables gives."""

import importlib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import pandas as pd

from interp.errors import InterpError, require_choice
from interp.plots import estimates
from interp.plots.figure import Figure
from interp.results.reasons import missing_intervals
from interp.results.statements import statement
from interp.results.tables import DECLARED_KEYS, Tables

Draw = TypeVar("Draw", bound=Callable[..., Figure])
Keys = Mapping[str, Sequence[str]]  # for each table, the columns that tell its rows apart


@dataclass(frozen=True)
class _Chart:
    """A declared figure. `chart` explains the fields."""

    name: str
    table: str
    draw: Callable[..., Figure]
    when: Callable[[pd.DataFrame], object]
    of_column: Callable[[pd.DataFrame, str], Figure] | None
    each_model: bool
    shows: Sequence[str]


_CHARTS: list[_Chart] = []


def chart(
    name: str,
    table: str,
    when: Callable[[pd.DataFrame], object] = len,
    of_column: Callable[[pd.DataFrame, str], Figure] | None = None,
    each_model: bool = False,
    shows: Sequence[str] = (),
) -> Callable[[Draw], Draw]:
    """Make a decorator that declares a figure of any result that has this table, in the file that makes the table.

    The function takes that table or, if it calls its first argument `tables`, all of them. If it has an argument
    `column`, users can choose one. A main table that has no figure gets one of its estimates, row by row.

    Args:
        name: The figure's, which also serves as its file's.
        when: Says from the table whether there is such a figure.
        of_column: Draws a chosen column, where the function itself does not.
        each_model: Also draw each of several models alone, on a colour scale of its own.
        shows: The estimates that it draws, where those are only some. The caption says which lack an interval.
    """

    def declare(draw: Draw) -> Draw:
        _CHARTS.append(_Chart(name, table, draw, when, of_column, each_model, shows))
        return draw

    return declare


@dataclass(frozen=True)
class Entry:
    """A figure that has yet to be made, and the rows that it shows."""

    rows: pd.DataFrame
    draw: Callable[[], Figure]
    of_column: Callable[[str], Figure] | None
    shows: Sequence[str] = ()
    setup: str = ""  # the sentences that say what was edited and scored

    def usual(self) -> Figure:
        """Make the figure of its usual column."""
        by_default = ["effect"] if "effect_low" in self.rows else []
        return self._with_remarks(self.draw(), self.shows or by_default)

    def with_column(self, column: str) -> Figure:
        """Make the figure of a column that the user chose."""
        if self.of_column is None:
            raise InterpError("This figure has no choice of column. To draw other numbers, see interp.heatmap.")
        numbers = self.rows.select_dtypes(["number", "bool"]).dropna(axis=1, how="all")
        choices = [name for name in numbers if name not in ("layer", "head", "relation", "position")]
        require_choice("column", column, choices)
        return self._with_remarks(self.of_column(column), [column])

    def _with_remarks(self, figure: Figure, columns: Sequence[str]) -> Figure:
        """Add to the caption what was edited and scored, and why any of these columns lacks an interval."""
        sentences = [figure.caption, self.setup, missing_intervals(self.rows, *columns)]
        return replace(figure, caption=" ".join(filter(None, sentences)).strip())


def catalogue(tables: Mapping[str, pd.DataFrame], manifest: Mapping[str, Any]) -> dict[str, Entry]:
    """List the figures in the order of their tables, each by a name that can serve as a file's."""
    keys = manifest.get("keys", {})
    titles = manifest.get("titles", {})
    tables = {name: _entries_apart(_titled(table, titles)) for name, table in tables.items()}
    entries = _over_training(tables, keys, manifest.get("models", {}))
    charts_by_file = _charts_by_file(tables)
    for name in tables:
        charts = _charts_beside(name, charts_by_file)
        for declared in charts:
            entries.update(_entries(declared, tables, _row_by_row(declared.table, tables, keys)))
        if not charts:
            entries |= _default_entry(name, tables, keys)
    return entries


def _over_training(tables: Tables, keys: Keys, models: Mapping[str, Mapping[str, Any]]) -> dict[str, Entry]:
    """Give the figure of the main table over training, if its models are checkpoints."""
    main = next(iter(tables), "")
    if main not in keys or not _are_checkpoints(tables[main], models):
        return {}
    table = tables[main]
    column = estimates.estimated_column(table)
    if not column:
        return {}
    draw = partial(estimates.over_training, table, keys[main])
    return {"over-training": Entry(table, partial(draw, column), draw, setup=statement(tables, main, table))}


def _charts_by_file(tables: Tables) -> list[list[_Chart]]:
    """Collect the charts that these tables can fill, grouped by the file that declares them."""
    if not tables.keys() <= DECLARED_KEYS.keys():  # a saved run can come before the file that declares its figures
        package = importlib.import_module("interp")
        for public in package.__all__:
            getattr(package, public)
    by_file: dict[str, list[_Chart]] = {}
    for declared in _CHARTS:
        if len(tables.get(declared.table, ())) and declared.when(tables[declared.table]):
            by_file.setdefault(declared.draw.__module__, []).append(declared)
    return list(by_file.values())


def _charts_beside(name: str, charts_by_file: Sequence[Sequence[_Chart]]) -> list[_Chart]:
    """Give all the charts of every file that draws this table, so that a file's figures stay together, in its order."""
    charts: list[_Chart] = []
    for of_file in charts_by_file:
        if any(declared.table == name for declared in of_file):
            charts += of_file
    return charts


def _row_by_row(name: str, tables: Tables, keys: Keys) -> Callable[[str], Figure] | None:
    """Give the function that draws any column of a table row by row, if the table's keys are known."""
    if "model" not in keys.get(name, ()):
        return None
    return partial(estimates.estimates, name, tables[name], keys[name])


def _default_entry(name: str, tables: Tables, keys: Keys) -> dict[str, Entry]:
    """Give a main table that has no chart a figure of its estimates."""
    table = tables[name]
    # A table named like `sweep_prompts` belongs to a main table, and needs no figure.
    if not len(table) or any(name.startswith(f"{other}_") for other in tables):
        return {}
    draw = _row_by_row(name, tables, keys)
    if draw is None:
        return {}
    column = estimates.estimated_column(table)
    if not column:
        return {}
    return {name: Entry(table, partial(draw, column), draw, setup=statement(tables, name, table))}


def _titled(table: pd.DataFrame, titles: Mapping[str, Mapping[str, str]]) -> pd.DataFrame:
    """Give each model its title in place of its name. `titles` are by run, and then by model."""
    if not titles or not {"run", "model"} <= set(table):
        return table
    groups = table.groupby(["run", "model"], sort=False, observed=True, dropna=False)
    names = pd.Series([titles.get(run, {}).get(model, model) for run, model in groups.size().index])
    return table.assign(model=names.to_numpy()[groups.ngroup()])


def _are_checkpoints(table: pd.DataFrame, models: Mapping[str, Mapping[str, Any]]) -> bool:
    """Say whether the table is of one shape of model, at several steps of training."""
    facts = ("family", "parameters", "relational_heads")
    shapes = {tuple(map(model.get, facts)) for model in models.values()}
    return "step" in table and len(shapes) == 1 and 1 < table.step.nunique() == table.model.nunique()


def _entries_apart(table: pd.DataFrame) -> pd.DataFrame:
    """Where a study names an analysis twice, give each entry its own panels, as if it were another model."""
    if "entry" not in table:
        return table
    return table.assign(model=table.model.astype(str) + " (entry " + table.entry.astype(str) + ")")


def _entries(chart: _Chart, tables: Tables, by_row: Callable[[str], Figure] | None) -> Iterator[tuple[str, Entry]]:
    """Yield a chart's figures by name. `by_row` draws a chosen column, if the chart has no way of its own."""
    parameters = list(inspect.signature(chart.draw).parameters)
    for name, rows in _rows_by_figure(chart, tables[chart.table]).items():
        draw = partial(chart.draw, tables if parameters[0] == "tables" else rows)
        of_column = by_row
        if "column" in parameters:
            of_column = draw
        elif chart.of_column:
            of_column = partial(chart.of_column, rows)
        yield name, Entry(rows, draw, of_column, chart.shows, statement(tables, chart.table, rows))


def _rows_by_figure(chart: _Chart, table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Give the whole table under the chart's name, and each model's rows too if the chart draws them alone."""
    parts = {chart.name: table}
    if not chart.each_model or table.model.nunique() <= 1:
        return parts
    for model, rows in table.groupby("model", sort=False):
        safe_name = re.sub(r"[^A-Za-z0-9]+", "-", model).strip("-")
        name = f"{chart.name}-{safe_name[-60:]}"
        while name in parts:
            name += "_"
        parts[name] = rows
    return parts
