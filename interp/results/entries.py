"""Making one figure of a result: from a chart, the rows that are chosen, and a user's options."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from interp.data.prompts import POOLED
from interp.errors import InterpError, NotApplicableError, first_line, require_choice, suggest
from interp.plots import estimates
from interp.plots.facets import joined_notes
from interp.plots.figure import Figure
from interp.plots.overlays import Sheet, overlaid
from interp.plots.renaming import Renamer
from interp.plots.scales import with_shared_scales
from interp.results.figure_options import FigureOptions
from interp.results.reasons import missing_intervals
from interp.results.selection import Selection, columns_in, grid_axes, phrase, select, what_was_chosen, what_was_pooled
from interp.results.statements import statement

_MOST_OVERLAID = 24
_MOST_ACROSS = 6  # panels of a grid


@dataclass(frozen=True)
class Chart:
    """A chart is a way to draw a table. `catalogue.chart` explains the fields."""

    name: str
    table: str
    draw: Callable[..., Figure]
    when: Callable[[pd.DataFrame], object] = len
    of_column: Callable[[pd.DataFrame, str], Figure] | None = None
    each_model: bool = False
    shows: Sequence[str] = ()
    separates: Sequence[str] = ()
    overlay: Sequence[str] = ()
    ignores_grid: bool = False

    def fits(self, rows: pd.DataFrame, manifest: Mapping[str, Any]) -> bool:
        """Say whether these rows have such a figure."""
        if self.ignores_grid:
            rows = rows.drop(columns=grid_axes(manifest), errors="ignore")
        return bool(len(rows) and self.when(rows))

    @property
    def column_parameter(self) -> inspect.Parameter | None:
        return inspect.signature(self.draw).parameters.get("column")

    @property
    def takes_all_tables(self) -> bool:
        return next(iter(inspect.signature(self.draw).parameters)) == "tables"


@dataclass(frozen=True)
class Entry:
    """An entry is a figure that has yet to be made."""

    chart: Chart
    selection: Selection  # all the rows that it can show

    @property
    def table(self) -> str:
        """The name of the table that the figure draws."""
        return self.chart.table

    @property
    def rows(self) -> pd.DataFrame:
        return self.selection.rows

    def figure(self, options: FigureOptions) -> Figure:
        selection = self._with_names(self._chosen(options.where))
        column = options.column
        if column is not None:
            self._require_column(column, selection.rows)
            if pd.api.types.is_extension_array_dtype(selection.rows[column]):  # its missing values are not NaN
                selection = replace(selection, rows=selection.rows.astype({column: float}))
        overlay = self.chart.overlay if options.overlay is None else options.overlay
        try:
            figure = self._drawn(selection, column)
            if overlay and not _has_models_together(figure, selection, overlay):
                figure = overlaid(figure, self._sheets(selection, overlay, column))
        except (LookupError, ValueError) as error:
            if isinstance(error, InterpError) or not (options.where or options.overlay):
                raise
            raise NotApplicableError(
                f"The figure {self.chart.name} needs rows that where or overlay takes from it ({first_line(error)})."
            ) from error

        figure = _in_rows(with_shared_scales(figure), selection, overlay)
        note = joined_notes(figure.note, *self._notes(figure, selection, options.where, overlay))
        figure = replace(figure, caption=self._caption(figure, selection, column), note=note)
        if column is None and self.chart.column_parameter:
            column = self.chart.column_parameter.default
        return options.restyled(figure, _renamer(options, selection), column)

    def _chosen(self, where: str | None) -> Selection:
        if not where:
            return self.selection
        rows = select(self.rows, where)
        if not self.chart.fits(rows, self.selection.manifest):
            raise InterpError(f"where={where!r} leaves no rows that the figure {self.chart.name} can show.")
        return self.selection.narrowed(rows, columns_in(where, rows))

    def _with_names(self, selection: Selection) -> Selection:
        """Decide what goes into the models' names: all that differs between rows, and that the chart would pool."""
        rows = selection.rows
        columns = [axis for axis in grid_axes(selection.manifest) if axis in rows and axis not in self.chart.separates]
        as_pooled = self._draws_pooled_rows and not (rows.rule == POOLED).any()
        if as_pooled:
            columns.append("rule")
        varying = [name for name in columns if rows[name].nunique(dropna=False) > 1]
        return replace(selection, in_names=varying, as_pooled=as_pooled)

    @property
    def _has_pooled_rows(self) -> bool:
        return "rule" in self.rows and bool((self.rows.rule == POOLED).any())

    @property
    def _draws_pooled_rows(self) -> bool:
        return "rule" not in self.chart.separates and self._has_pooled_rows

    def _require_column(self, column: str, rows: pd.DataFrame) -> None:
        if not (self.chart.column_parameter or self.chart.of_column or "model" in self.selection.row_keys):
            raise InterpError("This figure has no choice of column. To draw other numbers, see interp.heatmap.")
        numbers = rows.select_dtypes(["number", "bool"]).dropna(axis=1, how="all")
        places = ("layer", "head", "relation", "position", *grid_axes(self.selection.manifest))
        require_choice("column", column, [name for name in numbers if name not in places])

    def _drawn(self, selection: Selection, column: str | None) -> Figure:
        chart = self.chart
        if chart.ignores_grid:
            selection = replace(selection, hidden=grid_axes(selection.manifest))
        if column is None or chart.column_parameter:
            chosen = {} if column is None else {"column": column}
            figure = chart.draw(selection if chart.takes_all_tables else selection[chart.table], **chosen)
        elif chart.of_column:
            figure = chart.of_column(selection[chart.table], column)
        else:
            figure = row_by_row(selection, column)
        if not figure.panels:
            raise ValueError("it has no panel")
        return figure

    def _sheets(self, selection: Selection, overlay: Sequence[str], column: str | None) -> list[Sheet]:
        """Draw a figure for each value of the columns that are overlaid."""
        rows = selection.rows
        parts, shared = self._parts(rows, overlay)
        # Beside another column, seeds are repeats of one condition, and share its colour.
        replicates = ["seed"] if "seed" in overlay and len(overlay) > 1 else []
        as_pooled = selection.as_pooled or ("rule" in overlay and self._draws_pooled_rows)
        sheets = []
        for is_in_part in parts:
            (row,) = rows[is_in_part].head(1).to_dict("records")
            names = {name: _legend_name(name, row, selection) for name in overlay}
            replicate = "".join(names.pop(name) for name in replicates)
            of_part = selection.narrowed(rows[is_in_part | shared], overlay)
            figure = self._drawn(replace(of_part, overlaid=overlay, as_pooled=as_pooled), column)
            sheets.append(Sheet(", ".join(names.values()), figure, replicate))
        return sheets

    def _parts(self, rows: pd.DataFrame, overlay: Sequence[str]) -> tuple[list[pd.Series], pd.Series]:
        """Give a mask of the rows of each overlaid figure, and one of the rows, such as baselines, that all need."""
        for name in overlay:
            if name not in rows:
                raise NotApplicableError(
                    f"overlay must name a column of the table {self.table}, not {name!r}.{suggest(name, rows.columns)}"
                )
        group_numbers = rows.groupby(list(dict.fromkeys(overlay)), sort=False, observed=True, dropna=False).ngroup()
        if group_numbers.nunique() > _MOST_OVERLAID:
            raise NotApplicableError(
                f"overlay would put {group_numbers.nunique():,} figures in one panel, and the limit is "
                f"{_MOST_OVERLAID}. Choose some with where."
            )
        masks = [group_numbers == number for number in group_numbers.unique()]
        parts = [mask for mask in masks if self.chart.fits(rows[mask], self.selection.manifest)]
        if not parts:
            raise NotApplicableError(f"The figure {self.chart.name} already has {', '.join(overlay)} in one panel.")
        if {"model", "run", *grid_axes(self.selection.manifest)} & set(overlay):
            return parts, pd.Series(False, rows.index)
        return parts, ~pd.concat(parts, axis=1).any(axis=1)

    def _notes(self, figure: Figure, selection: Selection, where: str | None, overlay: Sequence[str]) -> list[str]:
        """Say what was selected or pooled."""
        rows = selection.rows
        axes = [axis for axis in grid_axes(selection.manifest) if axis in rows]
        notes = [phrase(axis, rows[axis].iloc[0]) for axis in axes if rows[axis].nunique(dropna=False) == 1]
        if where:
            notes += what_was_chosen(where, self.rows, selection, figure)
        if "seed" in overlay and len(overlay) > 1:
            notes.append(f"{rows.seed.nunique()} seeds, drawn separately")
        if self._has_pooled_rows and "rule" not in overlay:
            rules = set(rows.rule)
            if rules == {POOLED} or (POOLED in rules and self._draws_pooled_rows):
                notes.append(what_was_pooled(self.rows))
            elif len(rules) == 1:
                notes.append(f"only {phrase('rule', *rules)}")
        return notes

    def _caption(self, figure: Figure, selection: Selection, column: str | None) -> str:
        """Add to the caption what was edited and scored, and why any estimate that is shown lacks an interval."""
        rows = selection[self.table]
        by_default = ["effect"] if "effect_low" in rows else []
        shown = [column] if column else self.chart.shows or by_default
        sentences = [figure.caption, statement(selection, self.table, rows), missing_intervals(rows, *shown)]
        return " ".join(filter(None, sentences)).strip()


def row_by_row(tables: Selection, column: str) -> Figure:
    """Draw any column of a table whose keys are known, as a list of its estimates."""
    axes = grid_axes(tables.manifest)
    keys = [key for key in tables.row_keys if key not in axes]
    return estimates.estimates(tables.main, tables[tables.main], keys, column)


def _has_models_together(figure: Figure, selection: Selection, overlay: Sequence[str]) -> bool:
    """Say whether only the models are to be overlaid, in a figure whose chart has already done so."""
    if list(overlay) != ["model"] or selection.in_names or "model" not in selection.rows or figure.scales:
        return False
    names = tuple(map(str, selection[selection.main].model.unique()))
    return not any(panel.title.startswith(names) for panel in figure.panels)


def _legend_name(column: str, row: dict[str, Any], selection: Selection) -> str:
    if column == "model":
        return selection.title_of_model(row)
    speaks_for_itself = isinstance(row[column], str) and column not in ("rule", *grid_axes(selection.manifest))
    return row[column] if speaks_for_itself else phrase(column, row[column])


def _renamer(options: FigureOptions, selection: Selection) -> Renamer:
    proper_names: list[str] = []
    if options.labels:
        for _, values in selection.rows.filter(["model", "run", "stage"]).items():
            proper_names += map(str, values.dropna().unique())
    return Renamer(options.labels, map(str, selection.rows.columns), proper_names)


def _in_rows(figure: Figure, selection: Selection, overlay: Sequence[str]) -> Figure:
    """Where each cell of a grid has one panel, lay the last axis across the page, under a heading of the others."""
    axes = [name for name in selection.in_names if name not in overlay]
    if not axes:
        return figure
    across = [phrase(axes[-1], value) for value in selection.rows[axes[-1]].unique()]
    if len(across) > _MOST_ACROSS or len(figure.panels) % len(across):
        return figure
    panels = []
    for index, panel in enumerate(figure.panels):
        cell = across[index % len(across)]
        name, _, details = panel.title.partition("\n")
        if not f", {name}".endswith(f", {cell}"):
            return figure
        heading = name.removesuffix(cell).removesuffix(", ")
        panels.append(replace(panel, title="\n".join(filter(None, [heading, cell, details]))))
    return replace(figure, panels=panels, columns=len(across))
