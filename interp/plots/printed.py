"""Drawing a figure for print, with Matplotlib: the page around its panels. Lengths are in inches."""

import io
import math
from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colorbar import Colorbar
from matplotlib.figure import Figure as Drawing
from matplotlib.legend import Legend

from interp.errors import InterpError
from interp.plots.grid import Cell, Grid, arrange
from interp.plots.panels import Coloured, ColourScale, Heatmap, Intervals, Layout, Network, Panel, Text
from interp.plots.printed_layout import COLOUR_BAR_THICKNESS, LONGEST_COLOUR_BAR, Page
from interp.plots.printed_panels import LISTED, colour_map, draw_panel, height_of
from interp.plots.printed_style import SMALL, STYLE, TEXT, TITLE, PaperAxes, PaperFigure
from interp.plots.printed_text import AS_TEXT, text_width, wrap

WIDTHS = {"single": 3.3, "double": 6.9}

_LEGEND: dict[str, Any] = {
    "frameon": False,
    "borderpad": 0,
    "borderaxespad": 0,
    "handlelength": 1.3,
    "handletextpad": 0.4,
    "columnspacing": 1.2,
    "labelspacing": 0.3,
}
_UNDATED = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


@mpl.rc_context(STYLE)
def export(drawing: Drawing, kind: str, dpi: int) -> bytes:
    content = io.BytesIO()
    drawing.savefig(content, format=kind, dpi=dpi, metadata=_UNDATED.get(kind))
    return content.getvalue()


@mpl.rc_context(STYLE)
def draw(figure: Layout, width: str | float, captions: bool) -> Drawing:
    inches = _inches(width)
    grid = _fitting_grid(figure, inches)
    # How many labels fit depends on the panels' widths, and those on the labels. So a first drawing is measured.
    guessed_widths = np.multiply(grid.shares, 0.8 * inches).tolist()
    _, page = _draw(figure, grid, inches, captions, guessed_widths)
    measured_widths = [inches * axes.get_position().width for axes in page.rows[0]]
    drawing, page = _draw(figure, grid, inches, captions, measured_widths)
    page.execute(drawing)
    drawing.set_layout_engine(page)
    return drawing


def _draw(figure: Layout, grid: Grid, inches: float, captions: bool, widths: Sequence[float]) -> tuple[Drawing, Page]:
    """Draw the whole figure, with labels that suit columns of these widths."""
    names_width = _room_for_row_names(grid, inches)
    heights = [_row_height(row, widths, names_width) for row in grid.rows]
    page_height = sum(heights) + 1  # until everything is placed
    drawing = PaperFigure(figsize=(inches, page_height), layout="none")  # type: ignore[arg-type]
    FigureCanvasAgg(drawing)
    rows = []
    for cells, height in zip(grid.rows, heights, strict=True):
        boxes = [(0, 0, width / inches, height / page_height) for width in widths[: len(cells)]]
        row = [drawing.add_axes(box, axes_class=PaperAxes) for box in boxes]
        for axes, cell, width in zip(row, cells, widths, strict=False):
            draw_panel(axes, cell, width, height, names_width)
        rows.append(row)

    page = Page(rows, _widest_columns(grid), heights)
    _add_shared_labels(drawing, page, grid, sum(widths))
    title = figure.title if captions or figure.keeps_title else ""
    page.title = _add_text(drawing, title, inches - 0.06, TITLE, weight="bold")
    page.note = _add_text(drawing, figure.note_under(title), inches - 0.06, SMALL, ha="center")
    if captions:
        page.caption = _add_text(drawing, figure.caption, inches - 0.06, SMALL, color="#444")
    all_axes = [axes for row in rows for axes in row]
    spare_width = sum(widths[len(rows[-1]) :])
    page.legend = _add_legend(drawing, figure, legend_entries(figure, all_axes), spare_width, inches)
    _add_colour_bars(drawing, page, figure, all_axes, inches)
    drawing.set_figheight(page.place(drawing, heights))
    return drawing, page


def _room_for_row_names(grid: Grid, inches: float) -> float:
    labelled_columns = [column for column in grid.columns if any(cell.y_ticks for cell in column)]
    return min(1.7, 0.4 * inches / max(1, len(labelled_columns)))


def _row_height(cells: Sequence[Cell], widths: Sequence[float], names_width: float) -> float:
    return max(height_of(cell.panel, width, names_width) for cell, width in zip(cells, widths, strict=False))


def _widest_columns(grid: Grid) -> list[float]:
    """Give the widths that the columns would have, if there were room."""
    useful_totals = [_widest(cell.panel) / share for cell, share in zip(grid.rows[0], grid.shares, strict=True)]
    total = min(50, *useful_totals)
    return np.multiply(grid.shares, total).tolist()


def _add_text(drawing: Drawing, text: str, room: float, size: float, **style: Any) -> Any:
    """Add a text, wrapped to `room`, for the page to place. Return None if it is empty."""
    if not text:
        return None
    room *= 0.85 if "weight" in style else 0.9  # bold letters, and hinted ones, are wider than `wrap` reckons
    style = {"va": "top", **style}
    return drawing.text(0, 0, wrap(text, room, size), size=size, **style)


def _add_shared_labels(drawing: Drawing, page: Page, grid: Grid, width: float) -> None:
    """Add the rows' headings, and the axis labels that all panels share."""
    for row, cells in enumerate(grid.rows):
        if cells[0].heading:
            page.headings[row] = _add_text(drawing, cells[0].heading, width, TEXT, weight="bold")
    page.x_label = _add_text(drawing, grid.x_label, width, TEXT, ha="center")
    height = sum(page.heights) + 0.2 * len(page.heights)
    page.y_label = _add_text(drawing, grid.y_label, height, TEXT, rotation=90, ha="right", va="center", ma="center")


def _add_colour_bars(drawing: Drawing, page: Page, figure: Layout, all_axes: Sequence[Axes], inches: float) -> None:
    """Add a bar for each colour scale. A single one goes beside the panels if there is room, and others below."""
    scales = figure.scales
    panels_height = sum(page.heights)
    has_room_beside = inches > 4.5 or len(page.widths) == 1
    page.bars_beside = len(scales) == 1 and has_room_beside and panels_height > 0.6
    for scale in scales:
        if page.bars_beside:
            orientation = "vertical"
            label_room = panels_height + 0.2
            width = COLOUR_BAR_THICKNESS
            height = min(LONGEST_COLOUR_BAR, panels_height)
        else:
            orientation = "horizontal"
            label_room = 0.8 * inches / len(scales)
            width = min(LONGEST_COLOUR_BAR, 0.7 * label_room)
            height = COLOUR_BAR_THICKNESS
        axes = drawing.add_axes((0, 0, width / inches, height / drawing.get_figheight()))
        bar = drawing.colorbar(colour_map(scale), cax=axes, orientation=orientation)
        finish_colour_bar(bar, wrap(scale.label, label_room, TEXT))
        served = axes_on_scale(scale, all_axes, figure.panels)
        page.bars = [*page.bars, (axes, served)]


def _inches(width: str | float) -> float:
    try:
        inches = float(WIDTHS.get(str(width), width))
    except (TypeError, ValueError):
        inches = 0
    if not 2 <= inches <= 50:
        raise InterpError(f"width must be single, double, or 2 to 50 inches, not {width!r}.")
    return inches


def _fitting_grid(figure: Layout, inches: float) -> Grid:
    """Arrange the panels in the figure's own columns, or in as many as can be read."""
    preferred = arrange(figure.panels, figure.columns)
    has_headings = bool(preferred.rows[0][0].heading)
    has_inner_labels = any(cell.y_label for row in preferred.rows for cell in row[1:])
    column_width = max(map(_narrowest, figure.panels))
    if has_inner_labels and not has_headings:
        column_width += 0.3
    if any(isinstance(cell.panel, Intervals) and cell.y_ticks for row in preferred.rows for cell in row[1:]):
        column_width += 0.8  # for the rows' names, which each panel then has
    fitting_columns = max(1, int((inches - 0.3) / column_width))
    columns = min(fitting_columns, figure.columns)
    while has_headings and figure.columns % columns != 0:  # the panels under one heading stay together
        columns -= 1
    return arrange(figure.panels, columns)


def _narrowest(panel: Panel) -> float:
    """Give the least width at which a panel, with its labels, can be read."""
    if isinstance(panel, Network | Intervals | Text):
        return 1.4
    if not isinstance(panel, Heatmap):
        return 0.95
    return 0.65 if panel.texts is None else 0.3 * panel.values.shape[1]


def _widest(panel: Panel) -> float:
    """Give the most width that a panel can use. A map of a few cells gains nothing from a whole page."""
    if not isinstance(panel, Heatmap):
        return np.inf
    cell_width = 0.3 if panel.texts is None else 0.6
    return max(2.4, cell_width * panel.values.shape[1])


def axes_on_scale(scale: ColourScale, slots: Sequence[Any], panels: Sequence[Panel]) -> list[Any]:
    pairs = zip(slots, panels, strict=True)
    return [axes for axes, panel in pairs if axes is not None and isinstance(panel, Coloured) and panel.scale == scale]


def finish_colour_bar(bar: Colorbar, label: str) -> None:
    bar.set_label(label, **AS_TEXT)
    if bar.solids:
        bar.solids.set(rasterized=False, edgecolor="face")


def legend_entries(figure: Layout, all_axes: Sequence[Axes]) -> dict[str, Artist]:
    """Collect what the axes name: first the series of each overlaid group, and then the rest."""
    entries = {}
    for axes in all_axes:
        handles, labels = axes.get_legend_handles_labels()
        for handle, label in zip(handles, labels, strict=True):
            entries[label.removeprefix(LISTED)] = handle
    grouped = [name for names in _names_by_group(figure) for name in names if name in entries]
    return {name: entries[name] for name in [*grouped, *entries]}


def _names_by_group(figure: Layout) -> list[list[str]]:
    names: dict[str, dict[str, None]] = {}
    for panel in figure.panels:
        for series in getattr(panel, "series", ()):
            names.setdefault(series.group, {})[series.name] = None
    return [list(of_group) for group, of_group in names.items() if group]


def _add_legend(
    drawing: Drawing, figure: Layout, entries: dict[str, Artist], spare_width: float, inches: float
) -> Legend | None:
    """Add one legend for all panels. It is a single column if that fits in the spare width of the last row."""
    if not entries:
        return None
    labels = [wrap(label, inches - 0.4, TEXT) for label in entries]
    widths = np.array([text_width(label, TEXT) + 0.29 for label in labels])
    groups = _names_by_group(figure)
    has_equal_groups = bool(groups) and all(len(names) * len(groups) == len(entries) for names in groups)
    if widths.max() < spare_width:
        columns = 1
    elif has_equal_groups and _legend_width(widths, len(groups)) <= inches:
        columns = len(groups)
    else:
        columns = legend_columns(widths, inches)
    return drawing.legend(list(entries.values()), labels, loc="upper center", ncols=columns, **_LEGEND)


def _legend_width(entry_widths: np.ndarray, columns: int) -> float:
    return float(sum(column.max() for column in np.array_split(entry_widths, columns)))


def legend_columns(entry_widths: np.ndarray, inches: float) -> int:
    """Choose the number of columns that fits the page and takes the fewest lines."""
    counts = range(1, len(entry_widths) + 1)
    fitting_counts = [count for count in counts if _legend_width(entry_widths, count) <= inches]
    return min(fitting_counts, key=lambda count: math.ceil(len(entry_widths) / count), default=1)
