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
from interp.results.tables import DECLARED_KEYS

Draw = TypeVar("Draw", bound=Callable[..., Figure])


@dataclass(frozen=True)
class _Chart:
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
    """A decorator that declares a figure of any result that has this table, in the file that makes the table.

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

    def usual(self) -> Figure:
        by_default = ["effect"] if "effect_low" in self.rows else []
        return self._with_reasons(self.draw(), self.shows or by_default)

    def _with_reasons(self, figure: Figure, columns: Sequence[str]) -> Figure:
        return replace(figure, caption=f"{figure.caption} {missing_intervals(self.rows, *columns)}".strip())

    def with_column(self, column: str) -> Figure:
        if self.of_column is None:
            raise InterpError("This figure has no choice of column. To draw other numbers, see interp.heatmap.")
        numbers = self.rows.select_dtypes(["number", "bool"]).dropna(axis=1, how="all")
        require_choice(
            "column", column, [name for name in numbers if name not in ("layer", "head", "relation", "position")]
        )
        return self._with_reasons(self.of_column(column), [column])


def catalogue(tables: Mapping[str, pd.DataFrame], manifest: Mapping[str, Any]) -> dict[str, Entry]:
    """Figures by a name that can serve as a file's, in the order of their tables."""
    keys, titles = manifest.get("keys", {}), manifest.get("titles", {})
    tables = {name: _entries_apart(_titled(table, titles)) for name, table in tables.items()}
    entries: dict[str, Entry] = {}
    main = next(iter(tables), "")
    over_steps = main in keys and _are_checkpoints(tables[main], manifest.get("models", {}))
    if over_steps and (column := estimates.estimated_column(tables[main])):
        draw = partial(estimates.over_training, tables[main], keys[main])
        entries["over-training"] = Entry(tables[main], partial(draw, column), draw)
    if not tables.keys() <= DECLARED_KEYS.keys():  # a saved run can come before the file that declares its figures
        package = importlib.import_module("interp")
        for public in package.__all__:
            getattr(package, public)
    by_file: dict[str, list[_Chart]] = {}
    for each in _CHARTS:
        if len(tables.get(each.table, ())) and each.when(tables[each.table]):
            by_file.setdefault(each.draw.__module__, []).append(each)

    def by_row(name: str) -> Callable[[str], Figure] | None:
        return partial(estimates.estimates, name, tables[name], keys[name]) if "model" in keys.get(name, ()) else None

    for name, table in tables.items():
        charts = [each for own in by_file.values() if any(each.table == name for each in own) for each in own]
        entries |= {title: entry for each in charts for title, entry in _entries(each, tables, by_row(each.table))}
        # A table named like `sweep_prompts` belongs to a main table, and needs no figure.
        is_main = len(table) and not any(name.startswith(f"{other}_") for other in tables)
        if not charts and is_main and (draw_rows := by_row(name)) and (column := estimates.estimated_column(table)):
            entries[name] = Entry(table, partial(draw_rows, column), draw_rows)
    return entries


def _titled(table: pd.DataFrame, titles: Mapping[str, Mapping[str, str]]) -> pd.DataFrame:
    """The table with each model under its title. `titles` are by run, and then by model."""
    if not titles or not {"run", "model"} <= set(table):
        return table
    groups = table.groupby(["run", "model"], sort=False, observed=True, dropna=False)
    names = pd.Series([titles.get(run, {}).get(model, model) for run, model in groups.size().index])
    return table.assign(model=names.to_numpy()[groups.ngroup()])


def _are_checkpoints(table: pd.DataFrame, models: Mapping[str, Mapping[str, Any]]) -> bool:
    """Whether the table is of one shape of model, at several steps of training."""
    shapes = {(each.get("family"), each.get("parameters"), each.get("relational_heads")) for each in models.values()}
    return "step" in table and len(shapes) == 1 and 1 < table.step.nunique() == table.model.nunique()


def _entries_apart(table: pd.DataFrame) -> pd.DataFrame:
    """A study can name an analysis twice. Each entry then gets its own panels, as a model would."""
    if "entry" not in table:
        return table
    return table.assign(model=table.model.astype(str) + " (entry " + table.entry.astype(str) + ")")


def _entries(
    chart: _Chart, tables: Mapping[str, pd.DataFrame], by_row: Callable[[str], Figure] | None
) -> Iterator[tuple[str, Entry]]:
    table, takes = tables[chart.table], list(inspect.signature(chart.draw).parameters)
    parts = {chart.name: table}
    for model, rows in table.groupby("model", sort=False) if chart.each_model and table.model.nunique() > 1 else ():
        title = f"{chart.name}-{re.sub(r'[^A-Za-z0-9]+', '-', model).strip('-')[-60:]}"
        while title in parts:
            title += "_"
        parts[title] = rows
    for title, rows in parts.items():
        draw = partial(chart.draw, tables if takes[0] == "tables" else rows)
        of_column = draw if "column" in takes else partial(chart.of_column, rows) if chart.of_column else by_row
        yield title, Entry(rows, draw, of_column, chart.shows)
