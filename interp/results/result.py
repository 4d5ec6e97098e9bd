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
from interp.plots.evidence import is_estimated
from interp.plots.figure import FORMATS, Figure
from interp.plots.latex import to_latex
from interp.results import graphs
from interp.results.catalogue import Entry, catalogue
from interp.results.migration import upgrade_folder, upgrade_manifest
from interp.results.overview import Overview
from interp.results.reasons import missing_intervals
from interp.results.statements import statement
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
        lines = []
        for name, model in self.manifest.get("models", {}).items():
            lines += [f"{name}: {line}" for line in model.get("reading", ())]
        return lines

    @property
    def remarks(self) -> list[str]:
        """The lines that are printed under the main table.

        They say what was edited and scored, how your data was read, and why any interval is missing.
        """
        main = next(iter(self.tables))
        lines = [
            statement(self.tables, main, self.table),
            *self.reading,
            missing_intervals(self.table, estimated_column(self.table)),
        ]
        return [line for line in lines if line]

    @cached_property
    def figures(self) -> dict[str, Figure]:
        """Every figure of these tables, by name, the main one first."""
        return {name: entry.usual() for name, entry in self._catalogue.items()}

    @cached_property
    def _catalogue(self) -> dict[str, Entry]:
        return catalogue(self.tables, self.manifest)

    @checked
    def figure(self, name: str | None = None, *, column: str | None = None) -> Figure:
        """Give one figure, to show, save, or draw into axes of your own.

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
        """Give one figure as an editable plotly figure.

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
        drawings = self._figures_by_file(as_path(path), figure, format)
        folder = next(iter(drawings)).parent.resolve()
        of_the_run = folder.name == FIGURES and self._is_saved_in(OutputFolder(folder.parent))
        if of_the_run:
            upgrade_folder(folder.parent)
        for file in drawings:  # before any is drawn
            require_replaceable(file)
        return [
            save_drawing(file, drawing.printed(file, width, captions), of_the_run=of_the_run)
            for file, drawing in drawings.items()
        ]

    def _figures_by_file(self, path: Path, figure: str | None, format: str | None) -> dict[Path, Figure]:
        """Decide from the arguments of `save` which figures are written, and to which files."""
        ending = path.suffix.lower().lstrip(".")
        if ending in FORMATS:
            if format not in (None, ending):
                raise InterpError(f"{path.name} is not a {format} file. Leave format out, or name a folder.")
            return {path: self.figure(figure)}
        if path.suffix[1:].isalpha() and not path.is_dir():
            raise InterpError(f"Cannot write {path.suffix} files. Use .pdf, .svg or .png, or name a folder.")
        format = format or "pdf"
        require_choice("format", format, FORMATS)
        self.figure(figure)  # which refuses an unknown name, and a result with no figures
        names = [figure] if figure else list(self.figures)
        return {path / f"{name}.{format}": self.figures[name] for name in names}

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
        """Write a table as LaTeX for `booktabs`, with intervals beside estimates, and special characters escaped.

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
        kept = []
        for column in columns or rows:
            kept += [name for name in (column, f"{column}_low", f"{column}_high") if name in rows]
        if where:
            rows = _select(rows, where)
        if "effect" in kept and is_estimated(rows).any():
            kept.append("method")  # or a reader would take an estimate for a measurement
        return to_latex(rows[list(dict.fromkeys(kept))], digits, caption, label)

    def to_networkx(self, model: str | None = None) -> "networkx.MultiDiGraph":
        """Give a circuit as a graph. An edge's key is the input that it reaches (`q`, `k`, `v`, or empty).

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
        return "\n".join([str(Overview.of(self, _MOST_ROWS)), *self._closing_lines()])

    def _repr_html_(self) -> str:
        overview = Overview.of(self, _MOST_ROWS)
        question = f"<p><code>{html.escape(overview.question)}</code></p>" if overview.question else ""
        table = "" if overview.rows is None else overview.rows.to_html(index=False)
        return question + _paragraphs(overview.lines) + table + _paragraphs(self._closing_lines())

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display({"text/html": self._repr_html_(), "text/plain": repr(self)}, raw=True)
        if self.figures:
            display(self.figure())

    def _closing_lines(self) -> list[str]:
        return [*self.remarks, f"Tables: {', '.join(self.tables)}.", f"Figures: {', '.join(self._catalogue)}."]


def _paragraphs(lines: Sequence[str]) -> str:
    return "".join(f"<p>{html.escape(line)}</p>" for line in lines if line)


def _select(rows: pd.DataFrame, where: str) -> pd.DataFrame:
    try:
        chosen = rows.eval(where)
        if not pd.api.types.is_bool_dtype(chosen):  # `query` would take numbers for the labels of rows
            raise ValueError("it is not true or false of each row")
        return rows[chosen]
    except Exception as error:  # noqa: BLE001  pandas has many ways to refuse an expression
        raise InterpError(
            f"where={where!r} does not select rows ({first_line(error)}). "
            f"Write a condition such as \"rule == 'all'\", on the columns {', '.join(map(str, rows))}."
        ) from None
