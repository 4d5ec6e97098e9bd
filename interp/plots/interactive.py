"""Drawing a figure with plotly: the page around its panels. Lengths are in pixels."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from interp.plots.grid import Grid, arrange
from interp.plots.interactive_layout import COLOUR_BAR_ROOM, Sizes, as_markup
from interp.plots.interactive_panels import Subplot, draw_panel
from interp.plots.panels import BLACK, Coloured, ColourScale, Heatmap, Layout

_WIDTH_OF_SEVERAL_COLUMNS = 960
_WIDTH_OF_ONE_COLUMN = 690
_MOST_DESCRIBED = 20_000  # cells of a figure; beyond that, a hover text for each would run to megabytes
_AXIS = {
    "showgrid": False,
    "zeroline": False,
    "showline": True,
    "linecolor": BLACK,
    "ticks": "outside",
    "automargin": True,
    "exponentformat": "e",
}
# Our own, because a built-in template adds kilobytes to every figure in a notebook.
_TEMPLATE = {"layout": {"xaxis": _AXIS, "yaxis": _AXIS, "font": {"size": 12, "color": BLACK}, "plot_bgcolor": "white"}}


def draw(figure: Layout, width: int | None = None) -> go.Figure:
    grid = arrange(figure.panels, figure.columns)
    if not width:
        width = _WIDTH_OF_SEVERAL_COLUMNS if len(grid.columns) > 1 else _WIDTH_OF_ONE_COLUMN
    sizes = Sizes(grid, width, len(figure.scales))
    drawing = _empty_subplots(grid, sizes)
    _draw_panels(drawing, figure, grid, sizes)

    # Each of these parts goes under the one before.
    below = sizes.under_rows[-1]
    below += _add_shared_labels(drawing, grid, sizes, below)
    below += _add_legend(drawing, sizes, below)
    note_and_caption = "\n".join(filter(None, [figure.note_under(figure.title), figure.caption]))
    below += _add_caption(drawing, note_and_caption, sizes, below)

    _set_up_page(drawing, figure.title, sizes, below)
    _add_colour_bars(drawing, figure.scales, sizes)
    return drawing


def _empty_subplots(grid: Grid, sizes: Sizes) -> go.Figure:
    n_rows = len(grid.rows)
    n_columns = len(grid.columns)
    drawing = make_subplots(
        n_rows,
        n_columns,
        subplot_titles=[title for row in sizes.titles for title in row],
        row_heights=sizes.row_heights,
        column_widths=grid.shares,
        vertical_spacing=sizes.row_gap / sizes.inner_height if n_rows > 1 else 0,
        horizontal_spacing=sizes.column_gap / sizes.inner_width if n_columns > 1 else 0,
    )
    drawing.update_annotations(font_size=12)
    return drawing


def _draw_panels(drawing: go.Figure, figure: Layout, grid: Grid, sizes: Sizes) -> None:
    """Draw every panel, and the heading of each row that has one."""
    scales = figure.scales
    n_map_cells = sum(panel.values.size for panel in figure.panels if isinstance(panel, Heatmap))
    for row, cells in enumerate(grid.rows):
        for column, cell in enumerate(cells):
            panel = cell.panel
            subplot = Subplot(
                drawing,
                place={"row": row + 1, "col": column + 1},
                width=sizes.column_widths[column],
                colour_axis=_colour_axis(scales.index(panel.scale)) if isinstance(panel, Coloured) else "",
                describes_cells=n_map_cells <= _MOST_DESCRIBED,
            )
            draw_panel(subplot, cell)
        if cells[0].heading:
            heading = f"<b>{as_markup(cells[0].heading)}</b>"
            top = drawing.get_subplot(row + 1, 1).yaxis.domain[1]
            _add_note(drawing, heading, 0, top, yanchor="bottom", yshift=sizes.title_heights[row] + 2)


def _add_shared_labels(drawing: go.Figure, grid: Grid, sizes: Sizes, below: int) -> int:
    """Add the axis labels that all panels share, and return the height that they take under the panels."""
    if grid.y_label:
        anchor = {"xanchor": "right", "yanchor": "middle", "xshift": -sizes.beside_columns[0] - 2}
        _add_note(drawing, as_markup(grid.y_label), 0, 0.5, textangle=-90, font_size=14, **anchor)
    if not grid.x_label:
        return 0
    _add_note(drawing, as_markup(grid.x_label), 0.5, 0, xanchor="center", yshift=-below, font_size=14)
    return 24


def _add_legend(drawing: go.Figure, sizes: Sizes, below: int) -> int:
    """Add one legend for all panels, which lists each name once, and return its height."""
    names: set[str] = set()
    for trace in drawing.data:
        if trace.type == "heatmap":
            continue
        has_new_name = trace.name != "" and trace.name not in names
        trace.showlegend = trace.showlegend is not False and has_new_name
        if trace.showlegend:
            names.add(trace.name)
    legend = {
        "orientation": "h",
        "x": 0.5,
        "xanchor": "center",
        "y": -below / sizes.inner_height,
        "yanchor": "top",
        "tracegroupgap": 0,
    }
    drawing.update_layout(legend=legend, showlegend=bool(names))
    if not names:
        return 0
    entry_width = 50 + 7 * max(map(len, names))
    entries_per_line = max(1, sizes.inner_width // entry_width)
    return 10 + 20 * math.ceil(len(names) / entries_per_line)


def _add_caption(drawing: go.Figure, caption: str, sizes: Sizes, below: int) -> int:
    """Add the caption, if there is one, and return its height."""
    markup = as_markup(caption, int((sizes.width - 30) / 6))
    if not markup:
        return 0
    font = {"size": 11, "color": "#555"}
    _add_note(drawing, markup, 0, 0, xshift=10 - sizes.left_margin, yshift=-below - 6, align="left", font=font)
    return 25 + 15 * markup.count("<br>")


def _set_up_page(drawing: go.Figure, title: str, sizes: Sizes, below: int) -> None:
    """Set the figure's title, its size and margins, and how it answers the pointer."""
    markup = as_markup(title, int(sizes.width / 9))
    top_margin = 45 + 22 * markup.count("<br>") + sizes.above_rows[0]
    bottom_margin = below + 10
    title_padding = 28 if "<br>" in markup else 14
    drawing.update_layout(
        template=_TEMPLATE,
        title={"text": markup, "x": 0.01, "y": 1, "yanchor": "top", "pad": {"t": title_padding}, "font_size": 16},
        width=sizes.width,
        height=sizes.inner_height + top_margin + bottom_margin,
        margin={"t": top_margin, "b": bottom_margin, "l": sizes.left_margin, "r": sizes.right_margin},
        hovermode="closest",
        hoverlabel={"align": "left", "bgcolor": "white", "namelength": -1, "font_color": BLACK},
        # In the layout, and not in a page's settings, so that it goes wherever the figure does.
        modebar_remove=["sendChartToCloud", "sendDataToCloud", "editInChartStudio"],
    )


def _add_colour_bars(drawing: go.Figure, scales: Sequence[ColourScale], sizes: Sizes) -> None:
    for index, scale in enumerate(scales):
        bar = {
            "title": {"text": as_markup(scale.label, 36), "side": "right"},
            "thickness": 12,
            "outlinewidth": 0.5,
            "x": 1 + (6 + COLOUR_BAR_ROOM * index) / sizes.inner_width,
            "y": 1,
            "yanchor": "top",
            "ypad": 0,
            "exponentformat": "e",
            "lenmode": "pixels",
            "len": np.clip(sizes.inner_height, 120, 320),
        }
        axis = {"colorscale": scale.colours(), "cmin": scale.low, "cmax": scale.high, "colorbar": bar}
        drawing.update_layout({_colour_axis(index): axis})


def _add_note(drawing: go.Figure, markup: str, x: float, y: float, **style: Any) -> None:
    """Add a text at `x` and `y`, which run from 0 to 1 across all the panels together."""
    defaults = {"xref": "paper", "yref": "paper", "xanchor": "left", "yanchor": "top", "showarrow": False}
    drawing.add_annotation(text=markup, x=x, y=y, **(defaults | style))


def _colour_axis(index: int) -> str:
    """Give plotly's name for a figure's colour scale, counted from 0."""
    return f"coloraxis{index + 1}" if index else "coloraxis"
