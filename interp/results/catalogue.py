"""Which figures a set of tables gives."""

import importlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import pandas as pd

from interp.plots import estimates
from interp.plots.figure import Figure
from interp.results.entries import Chart, Entry, row_by_row
from interp.results.figure_options import FigureOptions
from interp.results.selection import Selection, grid_axes
from interp.results.tables import DECLARED_KEYS

Draw = TypeVar("Draw", bound=Callable[..., Figure])
Tables = Mapping[str, pd.DataFrame]
Manifest = Mapping[str, Any]

_CHARTS: list[Chart] = []


def chart(
    name: str,
    table: str,
    when: Callable[[pd.DataFrame], object] = len,
    of_column: Callable[[pd.DataFrame, str], Figure] | None = None,
    each_model: bool = False,
    shows: Sequence[str] = (),
    separates: Sequence[str] = (),
    overlay: str | None = None,
    ignores_grid: bool = False,
) -> Callable[[Draw], Draw]:
    """Make a decorator that declares a figure of any result that has this table, in the file that makes the table.

    The function takes that table or, if it calls its first argument `tables`, all of them. If it has an argument
    `column`, users can choose one. A main table that has no figure gets one of its estimates, row by row.

    The function must give each value of the column `model` its own panels or lines, and begin their titles with it. It
    must draw whichever rows it is given. Its figure then takes every option of `Result.figure`, and follows a grid.

    Args:
        name: The figure's, which also serves as its file's.
        when: Says from the table whether there is such a figure.
        of_column: Draws a chosen column, where the function itself does not.
        each_model: Also draw each of several models alone, on a colour scale of its own.
        shows: The estimates that it draws, where those are only some. The caption says which lack an interval.
        separates: Which of `rule` and a grid's axes it tells apart by itself. Without `rule`, it draws the pooled rows.
        overlay: The column whose values share a panel, unless the user chooses otherwise.
        ignores_grid: Keep a grid's columns from the function and from `when`, which would take them for its own.
    """

    def declare(draw: Draw) -> Draw:
        overlaid = [overlay] if overlay else []
        _CHARTS.append(Chart(name, table, draw, when, of_column, each_model, shows, separates, overlaid, ignores_grid))
        return draw

    return declare


class Figures(Mapping[str, Figure]):
    """A result's figures, by name. Each is made when it is looked up, from the tables as they are then."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self._entries = entries

    def __getitem__(self, name: str) -> Figure:
        return self._entries[name].figure(FigureOptions())

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"Figures({', '.join(self)})"


def catalogue(tables: Tables, manifest: Manifest) -> dict[str, Entry]:
    """List the figures in the order of their tables, each by a name that can serve as a file's."""
    charts = _over_training(tables, manifest)
    charts_by_file = _charts_by_file(tables, manifest)
    for name in tables:
        charts += _charts_beside(name, charts_by_file) or _default_chart(name, tables, manifest)
    charts += _along_the_grid(tables, manifest)

    entries = {}
    for declared in charts:
        selection = Selection(tables, manifest, declared.table, tables[declared.table])
        entries[declared.name] = Entry(declared, selection)
        if declared.each_model:
            entries |= _entries_by_model(declared, selection)
    return entries


def _main_estimate(tables: Tables, manifest: Manifest) -> tuple[str, list[str], str | None]:
    """Give the main table's name, its keys, and its column of estimates. Without known keys, it has no such column."""
    main = next(iter(tables), "")
    keys = list(manifest.get("keys", {}).get(main, ()))
    return main, keys, estimates.estimated_column(tables[main]) if "model" in keys else None


def _over_training(tables: Tables, manifest: Manifest) -> list[Chart]:
    """Give the chart of the main table over training, if its models are checkpoints."""
    main, keys, usual_column = _main_estimate(tables, manifest)
    if not usual_column or not _are_checkpoints(tables[main], manifest.get("models", {})):
        return []
    axes = grid_axes(manifest)

    def draw(table: pd.DataFrame, column: str = usual_column) -> Figure:
        return estimates.over_training(table, list(dict.fromkeys([*keys, *axes])), column)

    return [Chart("over-training", main, draw, separates=["rule", *axes])]


def _along_the_grid(tables: Tables, manifest: Manifest) -> list[Chart]:
    """Give a chart of the main table against each number that was varied. Seeds have no order, and so no curve."""
    main, keys, usual_column = _main_estimate(tables, manifest)
    if not usual_column:
        return []
    axes = grid_axes(manifest)
    own_keys = [key for key in keys if key not in axes]

    def chart_along(axis: str) -> Chart:
        def draw(table: pd.DataFrame, column: str = usual_column) -> Figure:
            return estimates.along(table, own_keys, column, axis)

        name = f"along-{_as_file_name(axis)}"
        return Chart(name, main, draw, when=lambda rows: rows[axis].nunique() > 1, separates=["rule", axis])

    numbers = tables[main].select_dtypes("number")
    return [chart_along(axis) for axis in axes if axis != "seed" and axis in numbers and numbers[axis].nunique() > 1]


def _charts_by_file(tables: Tables, manifest: Manifest) -> list[list[Chart]]:
    """Collect the charts that these tables can fill, grouped by the file that declares them."""
    if not tables.keys() <= DECLARED_KEYS.keys():  # a saved run can come before the file that declares its figures
        package = importlib.import_module("interp")
        for public in package.__all__:
            getattr(package, public)
    by_file: dict[str, list[Chart]] = {}
    for declared in _CHARTS:
        if declared.table in tables and declared.fits(tables[declared.table], manifest):
            by_file.setdefault(declared.draw.__module__, []).append(declared)
    return list(by_file.values())


def _charts_beside(name: str, charts_by_file: Sequence[Sequence[Chart]]) -> list[Chart]:
    """Give all the charts of every file that draws this table, so that a file's figures stay together, in its order."""
    charts: list[Chart] = []
    for of_file in charts_by_file:
        if any(declared.table == name for declared in of_file):
            charts += of_file
    return charts


def _default_chart(name: str, tables: Tables, manifest: Manifest) -> list[Chart]:
    """Give a main table that has no chart a figure of its estimates."""
    table = tables[name]
    # A table named like `sweep_prompts` belongs to a main table, and needs no figure.
    if not len(table) or any(name.startswith(f"{other}_") for other in tables):
        return []
    column = estimates.estimated_column(table)
    if not column or "model" not in manifest.get("keys", {}).get(name, ()):
        return []
    return [Chart(name, name, partial(row_by_row, column=column))]


def _are_checkpoints(table: pd.DataFrame, models: Mapping[str, Mapping[str, Any]]) -> bool:
    """Say whether the table is of one shape of model, at several steps of training."""
    facts = ("family", "parameters", "relational_heads")
    shapes = {tuple(map(model.get, facts)) for model in models.values()}
    return "step" in table and len(shapes) == 1 and 1 < table.step.nunique() == table.model.nunique()


def _entries_by_model(declared: Chart, selection: Selection) -> dict[str, Entry]:
    """Give each of several models a figure of its own, named after the chart and the model."""
    table = selection.rows
    groups = table.groupby(list(table.filter(["run", "model", "entry"])), sort=False, observed=True, dropna=False)
    entries: dict[str, Entry] = {}
    if groups.ngroups <= 1:
        return entries
    for _, rows in groups:
        of_model = selection.narrowed(rows, [])
        name = f"{declared.name}-{_as_file_name(of_model[declared.table].model.iloc[0])}"
        while name in entries:
            name += "_"
        entries[name] = Entry(declared, of_model)
    return entries


def _as_file_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "-", text).strip("-")[-60:]
