"""What an analysis returns."""

import html
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import pandas as pd
from annotated_types import Interval
from torch import Tensor

from interp.arguments import checked
from interp.edits import Edit
from interp.errors import InterpError, NotApplicableError, require_choice
from interp.io.files import PathLike, as_path
from interp.io.ownership import FIGURES, OutputFolder, require_replaceable, save_drawing
from interp.plots.estimates import estimated_column
from interp.plots.evidence import is_estimated
from interp.plots.figure import FORMATS, Figure
from interp.plots.latex import to_latex
from interp.plots.renaming import checked_labels
from interp.results import graphs
from interp.results.catalogue import Figures, catalogue
from interp.results.directions import directions_of
from interp.results.entries import Entry
from interp.results.figure_options import FigureOptions, report_unknown
from interp.results.learned import learned_edits
from interp.results.migration import upgrade_folder, upgrade_manifest
from interp.results.overview import Overview
from interp.results.reasons import missing_intervals
from interp.results.selection import grid_axes, select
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
    def edits(self) -> dict[str, list[Edit]]:
        """What `interp.fit` learned, as ordinary edits by each variant's name, to give to `interp.sweep`.

        If several runs, models or cells of a grid were fitted, a name starts with those.
        """
        return learned_edits(self.tables, self.manifest)

    @property
    def directions(self) -> dict[Any, Tensor]:
        """A probe's own direction in each layer, for `Add` and `Project`.

        The keys are the layers. If several runs, models or places were probed, a key is a tuple that starts with those.
        """
        return directions_of(self.tables, "direction")

    @property
    def mean_differences(self) -> dict[Any, Tensor]:
        """The difference between a probe's classes in their mean activation, in the same form as `directions`."""
        return directions_of(self.tables, "mean_difference")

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

    @property
    def figures(self) -> Mapping[str, Figure]:
        """Every figure of these tables, by name, the main one first."""
        return Figures(self._catalogue)

    @property
    def _catalogue(self) -> dict[str, Entry]:
        return catalogue(self.tables, self.manifest)  # never kept, since a user may edit a table

    @checked
    def figure(
        self,
        name: str | None = None,
        *,
        column: str | None = None,
        where: str | None = None,
        overlay: str | Sequence[str] | None = None,
        labels: Mapping[str, str] | None = None,
        title: str | None = None,
        limits: Sequence[float] | None = None,
        colours: Mapping[str, Any] | str | None = None,
    ) -> Figure:
        """Give one figure, to show, save, or draw into axes of your own.

        Args:
            name: Its name in `figures`. By default the main one.
            column: The column of its table to show in place of the usual one, such as `effect` or `p_fwer`.
            where: Which rows of its table to show, as for `DataFrame.query`. The figure's note says what was chosen.
            overlay: The column whose values share a panel, such as `model`, or a list of such columns.
            labels: A new name for any column, value or text, wherever it is shown.
            title: The figure's title. It is printed even with `captions=False`.
            limits: The lowest and the highest value of the value axis, or of the colour scale.
            colours: A Matplotlib colour for any name in the legend. For a map, the name of a Matplotlib colour map.

        Example:
            >>> import interp
            >>> result = interp.evaluate(["dat-tiny", "transformer-tiny"], shots=[1, 2], prompts=4)
            >>> result.figure("accuracy", overlay="model", labels={"dat-tiny": "DAT"}, title="Two models")
            Figure('Two models')
        """
        options = FigureOptions.of(
            column=column, where=where, overlay=overlay, labels=labels, title=title, limits=limits, colours=colours
        )
        return self._figure(name, options)

    def _figure(self, name: str | None, options: FigureOptions) -> Figure:
        entries = self._entries(name)
        figure = next(iter(entries.values())).figure(options)
        options.report_unused(self.tables.values())
        return figure

    def _entries(self, name: str | None) -> dict[str, Entry]:
        """Give the entry of this name or, without a name, all of them."""
        entries = self._catalogue
        if not entries:
            raise InterpError("This result has no figures.")
        if name is None:
            return entries
        require_choice("The figure's name", name, entries)
        return {name: entries[name]}

    def plot(
        self,
        name: str | None = None,
        *,
        column: str | None = None,
        where: str | None = None,
        overlay: str | Sequence[str] | None = None,
        labels: Mapping[str, str] | None = None,
        title: str | None = None,
        limits: Sequence[float] | None = None,
        colours: Mapping[str, Any] | str | None = None,
    ) -> "plotly.graph_objects.Figure":
        """Give one figure as an editable plotly figure.

        Args:
            name: Its name in `figures`. By default the main one.
            column: The column to show, as in `figure`, which explains the other options too.
            where: Which rows to show.
            overlay: The column whose values share a panel.
            labels: New names for columns, values and texts.
            title: The figure's title.
            limits: The range of the values.
            colours: Colours by name, or a colour map.
        """
        figure = self.figure(
            name,
            column=column,
            where=where,
            overlay=overlay,
            labels=labels,
            title=title,
            limits=limits,
            colours=colours,
        )
        return figure.plotly()

    @checked
    def save(
        self,
        path: PathLike,
        *,
        figure: str | None = None,
        format: str | None = None,
        width: str | float = "double",
        captions: bool = True,
        column: str | None = None,
        where: str | None = None,
        overlay: str | Sequence[str] | None = None,
        labels: Mapping[str, str] | None = None,
        title: str | None = None,
        limits: Sequence[float] | None = None,
        colours: Mapping[str, Any] | str | None = None,
    ) -> list[Path]:
        """Write figures for print: one to a file that ends in .pdf, .svg or .png, or else all of them to a folder.

        Args:
            path: The file or the folder.
            figure: Which one, by its name in `figures`. For a file, the default is the main one.
            format: For a folder: `pdf` (the default), `svg` or `png`.
            width: `single` or `double` column, or inches.
            captions: Whether to print each figure's title and caption.
            column: The column to show, as in `figure`, which explains the other options too.
            where: Which rows to show.
            overlay: The column whose values share a panel. In a folder, figures that cannot, such as maps, stay apart.
            labels: New names for columns, values and texts.
            title: The figure's title.
            limits: The range of the values.
            colours: Colours by name, or a colour map. In a folder, they go to the figures that can take them.
        """
        options = FigureOptions.of(
            column=column, where=where, overlay=overlay, labels=labels, title=title, limits=limits, colours=colours
        )
        drawings = self._figures_by_file(as_path(path), figure, format, options)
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

    def _figures_by_file(
        self, path: Path, figure: str | None, format: str | None, options: FigureOptions
    ) -> dict[Path, Figure]:
        """Decide from the arguments of `save` which figures are written, and to which files."""
        ending = path.suffix.lower().lstrip(".")
        if ending in FORMATS:
            if format not in (None, ending):
                raise InterpError(f"{path.name} is not a {format} file. Leave format out, or name a folder.")
            return {path: self._figure(figure, options)}
        if path.suffix[1:].isalpha() and not path.is_dir():
            raise InterpError(f"Cannot write {path.suffix} files. Use .pdf, .svg or .png, or name a folder.")
        format = format or "pdf"
        require_choice("format", format, FORMATS)
        figures = _as_far_as_each_can(self._entries(figure), options)
        options.report_unused(self.tables.values())
        return {path / f"{name}.{format}": drawing for name, drawing in figures.items()}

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
        labels: Mapping[str, str] | None = None,
        pivot: str | None = None,
        digits: Annotated[int, Interval(ge=0, le=20)] = 2,
        caption: str | None = None,
        label: str | None = None,
    ) -> str:
        """Write a table as LaTeX for `booktabs`, with intervals beside estimates, and special characters escaped.

        Args:
            table: Its name in `tables`. By default the main one.
            columns: Which to keep. Their intervals come along.
            where: Which rows to keep, as for `DataFrame.query`.
            labels: A new name for any column or value, as in `figure`.
            pivot: The column whose values go across the table, such as `model`.
            digits: After the point. A p value has at least three, and reads `< 0.001` below that.
            caption: Plain text, which is escaped. With a caption or a label, you get a whole `table` environment.
            label: For `\\ref`, such as `tab:heads`.
        """
        if table is not None:
            require_choice("table", table, self.tables)
        name = next(iter(self.tables)) if table is None else table
        rows = self.tables[name]
        labels = {} if labels is None else checked_labels(labels)
        report_unknown("labels", labels, (), list(self.tables.values()))
        named = [*(columns or rows), *([] if pivot is None else [pivot])]
        kept = []
        for column in named:
            if column not in rows:
                require_choice("A column", column, list(map(str, rows)))
            kept += [part for part in (column, f"{column}_low", f"{column}_high") if part in rows]
        if where:
            rows = select(rows, where)
        if "effect" in kept and is_estimated(rows).any():
            kept.append("method")  # or a reader would take an estimate for a measurement
        keys = [*self.manifest.get("keys", {}).get(name, ()), *grid_axes(self.manifest)]
        shown = rows[list(dict.fromkeys(kept))]
        return to_latex(shown, digits, caption, label, labels=labels, pivot=pivot, keys=keys)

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
        examples = f"<pre>{html.escape(overview.examples)}</pre>" if overview.examples else ""
        return question + _paragraphs(overview.lines) + table + examples + _paragraphs(self._closing_lines())

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display({"text/html": self._repr_html_(), "text/plain": repr(self)}, raw=True)
        if self.figures:
            display(self.figure())

    def _closing_lines(self) -> list[str]:
        return [*self.remarks, f"Tables: {', '.join(self.tables)}.", f"Figures: {', '.join(self._catalogue)}."]


def _paragraphs(lines: Sequence[str]) -> str:
    return "".join(f"<p>{html.escape(line)}</p>" for line in lines if line)


def _as_far_as_each_can(entries: Mapping[str, Entry], options: FigureOptions) -> dict[str, Figure]:
    """Make every figure. One that cannot be overlaid or coloured as asked goes without, if some other figure can."""
    plain = replace(options, overlay=None, colours={})
    figures = {}
    for name, entry in entries.items():
        try:
            figures[name] = entry.figure(plain)
        except InterpError as error:
            raise InterpError(f"The figure {name} cannot be saved with these options. {error}") from None

    taken = dict.fromkeys(entries, plain)  # the options that each figure has taken so far
    for option in ("overlay", "colours"):  # in this order, since colours can name what was overlaid
        value = getattr(options, option)
        if value == getattr(plain, option):
            continue
        refusals = []
        for name, entry in entries.items():
            with_option = replace(taken[name], **{option: value})
            try:
                figures[name] = entry.figure(with_option)
                taken[name] = with_option
            except NotApplicableError as error:
                refusals.append(error)
        if len(refusals) == len(entries):
            raise refusals[0]
    return figures
