"""What an analysis returns."""

import html
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import pandas as pd
from annotated_types import Interval

from interp.arguments import checked
from interp.errors import InterpError, first_line, require_choice
from interp.io.files import PathLike, as_path
from interp.io.ownership import FIGURES, OutputFolder, require_replaceable, save_drawing
from interp.plots.estimates import estimated_column
from interp.plots.figure import FORMATS, Figure
from interp.plots.latex import to_latex
from interp.results import graphs
from interp.results.catalogue import Entry, catalogue
from interp.results.migration import upgrade_folder, upgrade_manifest
from interp.results.overview import Overview
from interp.results.reasons import missing_intervals
from interp.results.tables import Tables

if TYPE_CHECKING:
    import networkx
    import plotly.graph_objects

_MOST_ROWS = 15


@dataclass(frozen=True, repr=False, eq=False)
class Result:
    """Tidy tables, the main one first, and a manifest that says how they were made.

    Attributes:
        tables: Each DataFrame, by name.
        manifest: The arguments, models and versions, as in `run.json`. Its `notes` say what was left out or limited.
    """

    tables: Tables
    manifest: dict[str, Any]

    @property
    def table(self) -> pd.DataFrame:
        """The main table."""
        return next(iter(self.tables.values()))

    @property
    def reading(self) -> list[str]:
        """Lines on how your data was read: its first row, any code page, and any BOS that a dictionary changed."""
        return [
            f"{name}: {line}"
            for name, each in self.manifest.get("models", {}).items()
            for line in each.get("reading", ())
        ]

    @property
    def remarks(self) -> list[str]:
        """The lines that are printed under the main table: `reading`, and why any interval is missing."""
        return [*self.reading, *filter(None, [missing_intervals(self.table, estimated_column(self.table))])]

    @cached_property
    def figures(self) -> dict[str, Figure]:
        """Every figure of these tables, by name, the main one first."""
        return {name: entry.usual() for name, entry in self._catalogue.items()}

    @cached_property
    def _catalogue(self) -> dict[str, Entry]:
        return catalogue(self.tables, self.manifest)

    @checked
    def figure(self, name: str | None = None, *, column: str | None = None) -> Figure:
        """One figure, to show, save, or draw into axes of your own.

        Args:
            name: Its name in `figures`. By default the main one.
            column: The column of its table to show in place of the usual one, such as `effect` or `p_fwer`.
        """
        if not self._catalogue:
            raise InterpError("This result has no figures.")
        name = next(iter(self._catalogue)) if name is None else name
        require_choice("The figure's name", name, self._catalogue)
        return self.figures[name] if column is None else self._catalogue[name].with_column(column)

    def plot(self, name: str | None = None, *, column: str | None = None) -> "plotly.graph_objects.Figure":
        """One figure, as an editable plotly figure.

        Args:
            name: Its name in `figures`. By default the main one.
            column: The column of its table to show in place of the usual one, such as `effect` or `p_fwer`.
        """
        return self.figure(name, column=column).plotly()

    @checked
    def save(
        self,
        path: PathLike,
        *,
        figure: str | None = None,
        format: str | None = None,
        width: str | float = "double",
        captions: bool = True,
    ) -> list[Path]:
        """Write figures for print: one to a file that ends in .pdf, .svg or .png, or else all of them to a folder.

        Args:
            path: The file or the folder.
            figure: Which one, by its name in `figures`. For a file, the default is the main one.
            format: For a folder: `pdf` (the default), `svg` or `png`.
            width: `single` or `double` column, or inches.
            captions: Whether to print each figure's title and caption.
        """
        path = as_path(path)
        if path.suffix.lower().lstrip(".") in FORMATS:
            if format not in (None, path.suffix.lower().lstrip(".")):
                raise InterpError(f"{path.name} is not a {format} file. Leave format out, or name a folder.")
            chosen = {path: self.figure(figure)}
        elif path.suffix[1:].isalpha() and not path.is_dir():
            raise InterpError(f"Cannot write {path.suffix} files. Use .pdf, .svg or .png, or name a folder.")
        else:
            require_choice("format", format := format or "pdf", FORMATS)
            self.figure(figure)
            chosen = {path / f"{name}.{format}": self.figures[name] for name in ([figure] if figure else self.figures)}
        folder = next(iter(chosen)).parent.resolve()
        if of_the_run := folder.name == FIGURES and self._is_saved_in(OutputFolder(folder.parent)):
            upgrade_folder(folder.parent)
        for file in chosen:  # before any is drawn
            require_replaceable(file)
        return [
            save_drawing(file, each.printed(file, width, captions), of_the_run=of_the_run)
            for file, each in chosen.items()
        ]

    def _is_saved_in(self, folder: OutputFolder) -> bool:
        saved = upgrade_manifest(folder.run or {})
        return bool(saved) and all(saved.get(key) == self.manifest.get(key) for key in ("arguments", "inputs"))

    @checked
    def to_latex(
        self,
        table: str | None = None,
        *,
        columns: Sequence[str] | None = None,
        where: str | None = None,
        digits: Annotated[int, Interval(ge=0, le=20)] = 2,
        caption: str | None = None,
        label: str | None = None,
    ) -> str:
        """A table as LaTeX for `booktabs`, with each interval beside its estimate, and special characters escaped.

        Args:
            table: Its name in `tables`. By default the main one.
            columns: Which to keep. Their intervals come along.
            where: Which rows to keep, as for `DataFrame.query`.
            digits: After the point. A p value has at least three, and reads `< 0.001` below that.
            caption: Plain text, which is escaped. With a caption or a label, you get a whole `table` environment.
            label: For `\\ref`, such as `tab:heads`.
        """
        if table is not None:
            require_choice("table", table, self.tables)
        rows = self.table if table is None else self.tables[table]
        for column in columns or ():
            require_choice("A column", column, list(rows))
        kept = [
            name for column in columns or rows for name in (column, f"{column}_low", f"{column}_high") if name in rows
        ]
        return to_latex((_select(rows, where) if where else rows)[list(dict.fromkeys(kept))], digits, caption, label)

    def to_networkx(self, model: str | None = None) -> "networkx.MultiDiGraph":
        """A circuit as a graph. An edge's key is the input that it reaches (`q`, `k`, `v`, or empty).

        Args:
            model: Whose, if the result has several.
        """
        return graphs.to_networkx(self.tables, model)

    def to_mib(self, path: PathLike, model: str | None = None) -> Path:
        """Write a circuit, with every edge's score, as the JSON that the MIB benchmark reads.

        A score is the fall in the metric when the edge is patched (for KL, the rise), so needed edges score highest.
        A learned circuit gives its own scores. A DAT's circuit is refused, since MIB has no relations or symbols.

        Args:
            path: The file.
            model: Whose, if the result has several.
        """
        return save_drawing(as_path(path), graphs.to_mib(self.tables, model))

    def __repr__(self) -> str:
        return "\n".join([str(Overview.of(self, _MOST_ROWS)), *self._lines()])

    def _repr_html_(self) -> str:
        shown = Overview.of(self, _MOST_ROWS)
        above, below = ("".join(f"<p>{html.escape(x)}</p>" for x in each if x) for each in (shown.lines, self._lines()))
        table = "" if shown.rows is None else shown.rows.to_html(index=False)
        return f"<p><code>{html.escape(shown.question)}</code></p>" * bool(shown.question) + above + table + below

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display({"text/html": self._repr_html_(), "text/plain": repr(self)}, raw=True)
        if self.figures:
            display(self.figure())

    def _lines(self) -> list[str]:
        return [*self.remarks, f"Tables: {', '.join(self.tables)}.", f"Figures: {', '.join(self._catalogue)}."]


def _select(rows: pd.DataFrame, where: str) -> pd.DataFrame:
    try:
        chosen = rows.eval(where)
        if not pd.api.types.is_bool_dtype(chosen):  # `query` would take numbers for the labels of rows
            raise ValueError("it is not true or false of each row")
        return rows[chosen]
    except Exception as error:  # pandas has many ways to refuse an expression
        raise InterpError(
            f"where={where!r} does not select rows ({first_line(error)}). "
            f"Write a condition such as \"rule == 'all'\", on the columns {', '.join(map(str, rows))}."
        ) from None
