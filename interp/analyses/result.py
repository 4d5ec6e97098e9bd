"""What an analysis returns."""

import html
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from interp.errors import InterpError, require_choice
from interp.plots.catalogue import figures_of
from interp.plots.figure import Figure

if TYPE_CHECKING:
    import plotly.graph_objects

Tables = dict[str, pd.DataFrame]


@dataclass(frozen=True, repr=False, eq=False)
class Result:
    """Tidy tables, the main one first, and a manifest that says how they were made."""

    tables: Tables
    manifest: dict[str, Any]

    @property
    def table(self) -> pd.DataFrame:
        return next(iter(self.tables.values()))

    @cached_property
    def figures(self) -> dict[str, Figure]:
        return figures_of(self.tables)

    def plot(self, name: str | None = None) -> "plotly.graph_objects.Figure":
        """The main figure, or another of `figures` by name, as an editable plotly figure."""
        return self._figure(name).plotly()

    def _figure(self, name: str | None) -> Figure:
        if not self.figures:
            raise InterpError("This result has no figures.")
        if name is None:
            return next(iter(self.figures.values()))
        require_choice("The figure's name", name, self.figures)
        return self.figures[name]

    def __repr__(self) -> str:
        return f"{self.table!r}\n{self._contents()}"

    def _repr_html_(self) -> str:
        table = self.table.to_html(max_rows=12, index=False, float_format="{:.3g}".format, na_rep="")
        return f"{table}<p>{html.escape(self._contents())}</p>"

    def _contents(self) -> str:
        return f"Tables: {', '.join(self.tables)}. Figures: {', '.join(self.figures)}."


def join_tables(parts: Iterable[Mapping[str, pd.DataFrame]]) -> Tables:
    by_name: dict[str, list[pd.DataFrame]] = {}
    for part in parts:
        for name, table in part.items():
            by_name.setdefault(name, []).append(table)
    return {name: pd.concat(tables, ignore_index=True) for name, tables in by_name.items()}
