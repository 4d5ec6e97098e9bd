"""Drawing a figure with plotly."""

import html
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
from PIL import Image
from plotly.subplots import make_subplots

from interp.plots import hover
from interp.plots.grid import Cell, Grid, arrange
from interp.plots.panels import (
    BLACK,
    GREEN,
    Bars,
    Coloured,
    Heatmap,
    Intervals,
    Layout,
    Network,
    Overlay,
    Panel,
    Plot,
    Series,
    Text,
)
from interp.plots.wording import are_tiny

_SYMBOLS = {
    "circle": "circle",
    "square": "square",
    "diamond": "diamond",
    "triangle": "triangle-up",
    "ring": "circle-open",
    "cross": "x",
    "none": "circle",
}
_WIDTH, _BAR, _LINE, _CHARACTER = 960, 85, 26, 8.0  # pixels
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
    grid, scales = arrange(figure.panels, figure.columns), figure.scales
    rows, columns = len(grid.rows), len(grid.columns)
    width = width or (_WIDTH if columns > 1 else 690)
    beside = [max(map(_room_beside, column)) for column in grid.columns]
    left = 15 + beside[0] + 22 * bool(grid.y_label)
    right = 20 + _BAR * len(scales)
    column_gap = 16 + max(beside[1:] or [0])
    across = width - left - right
    widths = np.multiply(grid.shares, across - column_gap * (columns - 1))
    titles = [
        [_text(cell.title, int(room / 6.2)) for cell, room in zip(row, widths, strict=False)] for row in grid.rows
    ]
    titled = [max(17 * (title.count("<br>") + 1) if title else 0 for title in row) for row in titles]
    above = [room + 22 * bool(row[0].heading) for room, row in zip(titled, grid.rows, strict=True)]
    under = [max(_room_under(cell, room) for cell, room in zip(row, widths, strict=False)) for row in grid.rows]
    row_gap = 18 + max(map(sum, zip(under, above[1:], strict=False)), default=0)
    heights = [max(_height(cell.panel, room) for cell, room in zip(row, widths, strict=False)) for row in grid.rows]
    inner = sum(heights) + row_gap * (rows - 1)
    drawing = make_subplots(
        rows,
        columns,
        subplot_titles=[title for row in titles for title in row],
        row_heights=heights,
        column_widths=grid.shares,
        vertical_spacing=row_gap / inner if rows > 1 else 0,
        horizontal_spacing=column_gap / across if columns > 1 else 0,
    )
    drawing.update_annotations(font_size=12)
    described = sum(panel.values.size for panel in figure.panels if isinstance(panel, Heatmap)) <= _MOST_DESCRIBED
    for row, cells in enumerate(grid.rows):
        for column, cell in enumerate(cells):
            colours = _colour_axis(scales.index(cell.panel.scale)) if isinstance(cell.panel, Coloured) else ""
            _panel(drawing, cell, {"row": row + 1, "col": column + 1}, colours, widths[column], described)
        top = drawing.get_subplot(row + 1, 1).yaxis.domain[1]
        if cells[0].heading:
            _note(drawing, f"<b>{_text(cells[0].heading)}</b>", 0, top, yanchor="bottom", yshift=titled[row] + 2)

    below = _shared_parts(drawing, grid, beside[0], under[-1], inner, across)
    if caption := _text(figure.caption, int((width - 30) / 6)):
        look = {"align": "left", "font": {"size": 11, "color": "#555"}}
        _note(drawing, caption, 0, 0, xshift=10 - left, yshift=-below - 6, **look)
        below += 25 + 15 * caption.count("<br>")
    title = _text(figure.title, int(width / 9))
    header = 45 + 22 * title.count("<br>") + above[0]
    drawing.update_layout(
        template=_TEMPLATE,
        title={
            "text": title,
            "x": 0.01,
            "y": 1,
            "yanchor": "top",
            "pad": {"t": 14 + 14 * ("<br>" in title)},
            "font_size": 16,
        },
        width=width,
        height=inner + header + below + 10,
        margin={"t": header, "b": below + 10, "l": left, "r": right},
        hovermode="closest",
        hoverlabel={"align": "left", "bgcolor": "white", "namelength": -1, "font_color": BLACK},
        # In the layout, and not in a page's settings, so that it goes wherever the figure does.
        modebar_remove=["sendChartToCloud", "sendDataToCloud", "editInChartStudio"],
    )
    for index, scale in enumerate(scales):
        bar = {"title": {"text": _text(scale.label, 36), "side": "right"}, "thickness": 12, "outlinewidth": 0.5}
        bar |= {"x": 1 + (6 + _BAR * index) / across, "y": 1, "yanchor": "top", "ypad": 0, "exponentformat": "e"}
        bar |= {"lenmode": "pixels", "len": np.clip(inner, 120, 320)}
        axis = {"colorscale": scale.colours(), "cmin": scale.low, "cmax": scale.high, "colorbar": bar}
        drawing.update_layout({_colour_axis(index): axis})
    return drawing


def _shared_parts(drawing: go.Figure, grid: Grid, beside: int, below: int, inner: int, across: int) -> int:
    """The axis labels of all panels, and their legend. Returns the pixels that are then taken below the panels."""
    if grid.y_label:
        at = {"xanchor": "right", "yanchor": "middle", "xshift": -beside - 2}
        _note(drawing, _text(grid.y_label), 0, 0.5, textangle=-90, font_size=14, **at)
    if grid.x_label:
        _note(drawing, _text(grid.x_label), 0.5, 0, xanchor="center", yshift=-below, font_size=14)
        below += 24
    seen: set[str] = set()
    for trace in drawing.data:
        if trace.type != "heatmap":
            trace.showlegend = trace.showlegend is not False and trace.name not in {"", *seen}
            seen |= {trace.name} if trace.showlegend else set()
    legend = {
        "orientation": "h",
        "x": 0.5,
        "xanchor": "center",
        "y": -below / inner,
        "yanchor": "top",
        "tracegroupgap": 0,
    }
    drawing.update_layout(legend=legend, showlegend=bool(seen))
    in_a_line = max(1, across // (50 + 7 * max(map(len, seen), default=0)))
    return below + (10 + 20 * -(-len(seen) // in_a_line) if seen else 0)


def _note(drawing: go.Figure, text: str, x: float, y: float, **style: Any) -> None:
    style = {"xref": "paper", "yref": "paper", "xanchor": "left", "yanchor": "top", "showarrow": False} | style
    drawing.add_annotation(text=text, x=x, y=y, **style)


def _colour_axis(index: int) -> str:
    return f"coloraxis{index + 1 if index else ''}"


def _longest(labels: Sequence[str]) -> int:
    """In pixels."""
    return 7 * min(30, max((len(line) for label in labels for line in label.split("\n")), default=0))


def _room_beside(cell: Cell) -> int:
    """The pixels to the left of a panel that its tick labels and axis title take."""
    panel = cell.panel
    labels = panel.names if isinstance(panel, Intervals) else panel.y_ticks if isinstance(panel, Heatmap) else ["−0.00"]
    return (10 + _longest(labels)) * (cell.y_ticks and not isinstance(panel, Text | Network)) + 26 * bool(cell.y_label)


def _room_under(cell: Cell, width: float) -> int:
    """The same, below it."""
    panel, ticks = cell.panel, 26
    if isinstance(panel, Heatmap):
        ticks = 12 + _longest(panel.x_ticks) if _upright(panel, width) else ticks + 16 * bool(panel.sides)
    elif isinstance(panel, Bars):
        ticks += 15 * max(name.count("\n") for name in panel.categories)
    return ticks * (cell.x_ticks and not isinstance(panel, Text | Network)) + 26 * bool(cell.x_label)


def _upright(panel: Heatmap, width: float) -> bool:
    return panel.has_names("x") and (_longest(panel.x_ticks) + 4) * len(panel.x_ticks) > width


def _hover(texts: Any) -> dict[str, Any]:
    """With nothing in the box beside it, where plotly would cut the trace's name short."""
    lines = np.vectorize(lambda text: _text(text, 60), otypes=[object])(np.asarray(texts, dtype=object))
    return {"hovertext": lines.tolist(), "hovertemplate": "%{hovertext}<extra></extra>"}


def _text(text: str, wrap: int = 10**6) -> str:
    """Plotly reads a subset of HTML, and TeX between dollar signs. Users' text must stay text."""
    lines = [
        part for line in text.split("\n") for part in textwrap.wrap(line, wrap, drop_whitespace=wrap < 10**6) or [""]
    ]
    return "<br>".join(html.escape(line, quote=False).replace("$", "&#36;") for line in lines)


def _height(panel: Panel, width: float) -> int:
    if isinstance(panel, Text):
        return max(80, _LINE * (panel.layout(int(width / _CHARACTER))[2][-1] + 1))
    if isinstance(panel, Network):
        return max(300, 40 * panel.rows)
    if isinstance(panel, Intervals):
        return max(90, (34 if "\n" in "".join(panel.names) else 24) * len(panel.names))
    if not isinstance(panel, Heatmap):
        return 220
    rows, columns = panel.values.shape
    if isinstance(panel, Overlay):
        return int(width * rows / columns)
    least, most = (
        (max(80, 14 * min(rows, 40) * bool(panel.named)), 640)
        if panel.has_names("y")
        else (110, min(400, 130 + 15 * rows))
    )
    return int(np.clip(width * rows / columns, least, most))


def _panel(drawing: go.Figure, cell: Cell, at: dict[str, int], colours: str, width: float, described: bool) -> None:
    panel = cell.panel
    if isinstance(panel, Heatmap):
        _heatmap(drawing, panel, at, colours, width, described)
        for centre, side in zip(panel.side_centres(), panel.sides if cell.x_ticks else (), strict=False):
            place = {"x": centre, "y": len(panel.values) - 0.5, "yanchor": "top", "yshift": -20}
            drawing.add_annotation(text=_text(side), showarrow=False, **place, **at)
    elif isinstance(panel, Text):
        _running_text(drawing, panel, at, colours, width)
    elif isinstance(panel, Network):
        _network(drawing, panel, at)
    elif isinstance(panel, Intervals):
        _intervals(drawing, panel, at)
    elif isinstance(panel, Bars):
        for series in panel.crosses:
            _series(drawing, series, at, **_hover(hover.of_points(panel, series)))
        for series in panel.bars:
            look = {"marker_color": series.colour, "offsetgroup": series.name, **_hover(hover.of_points(panel, series))}
            drawing.add_trace(go.Bar(x=series.x, y=series.y, **look, **_shared(series)), **at)
        drawing.update_xaxes(
            tickvals=list(range(len(panel.categories))), ticktext=list(map(_text, panel.categories)), tickangle=0, **at
        )
        drawing.update_yaxes(range=panel.y_range, **at)
    elif isinstance(panel, Plot):
        for series in panel.series:
            _series(drawing, series, at, **_hover(hover.of_points(panel, series)))
        zero = {"zeroline": panel.zero_lines, "zerolinecolor": "#ccc", "zerolinewidth": 1}
        ticks = {"tickvals": list(panel.x_ticks) or None, "ticktext": list(map(_text, panel.tick_labels)) or None}
        drawing.update_xaxes(type="log" if panel.log_x else "linear", **ticks, **{} if panel.x_ticks else zero, **at)
        drawing.update_yaxes(range=panel.y_range, **zero, **at)
    x_axis, y_axis = drawing.get_subplot(**at)
    sides = 16 * bool(isinstance(panel, Heatmap) and panel.sides)
    x_axis.update(title={"text": _text(cell.x_label), "standoff": 6 + sides}, showticklabels=cell.x_ticks)
    y_axis.update(title={"text": _text(cell.y_label), "standoff": 6}, showticklabels=cell.y_ticks)


def _shared(series: Series) -> dict[str, Any]:
    shared: dict[str, Any] = {"name": _text(series.name), "legendgroup": series.name}
    errors = series.errors()
    if errors is not None and not series.band:
        colour = BLACK if series.marker == "none" else series.colour
        shared["error_y"] = {"array": errors[1], "arrayminus": errors[0], "color": colour, "thickness": 1, "width": 2}
    return shared


def _series(drawing: go.Figure, series: Series, at: dict[str, int], **extra: Any) -> None:
    if series.band and series.low is not None and series.high is not None:
        x, low, high = map(np.asarray, (series.x, series.low, series.high))
        band = go.Scatter(
            x=np.r_[x, x[::-1]], y=np.r_[low, high[::-1]], fill="toself", fillcolor=series.colour, opacity=0.18,
            mode="none", hoverinfo="skip", showlegend=False, legendgroup=series.name,
        )  # fmt: skip
        drawing.add_trace(band, **at)
    modes = {"lines": series.line != "none", "markers": series.marker != "none"}
    marker = {"color": series.colour, "symbol": _SYMBOLS[series.marker], "size": 11 if series.marker == "ring" else 6}
    trace = go.Scatter(
        x=series.x,
        y=series.y,
        mode="+".join(mode for mode, wanted in modes.items() if wanted),
        marker=marker | extra.pop("marker", {}),
        line={"color": series.colour, "dash": "dash" if series.line == "dashed" else "solid", "width": 1.5},
        cliponaxis=False,
        **_shared(series),
        **extra,
    )
    drawing.add_trace(trace, **at)


def _network(drawing: go.Figure, panel: Network, at: dict[str, int]) -> None:
    for link, x, y in panel.paths():
        line = {"color": link.colour, "width": 6 * link.strength, "dash": "dash" if link.dashed else "solid"}
        said = {"hovertemplate": f"{_text(link.label or link.kind)}<extra></extra>"}
        drawing.add_trace(
            go.Scatter(x=x, y=y, mode="lines", line=line, name=link.kind, legendgroup=link.kind, **said), **at
        )
    for node in panel.nodes:
        box = {"bgcolor": node.colour, "font": {"color": "white"}, "borderpad": 2, "showarrow": False}
        drawing.add_annotation(x=node.at[0], y=node.at[1], text=_text(node.text), **box, **at)
    for kind, colour in {node.kind: node.colour for node in panel.nodes if node.kind}.items():
        marker = {"color": colour, "symbol": "square", "size": 10}
        drawing.add_trace(go.Scatter(x=[None], y=[None], mode="markers", marker=marker, name=kind), **at)
    drawing.update_xaxes(visible=False, range=(0, 1), **at)
    drawing.update_yaxes(visible=False, range=(-0.4, panel.rows - 0.6), **at)


def _intervals(drawing: go.Figure, panel: Intervals, at: dict[str, int]) -> None:
    for series in panel.series:
        shared = _shared(series)
        points = go.Scatter(
            x=series.y, y=series.x, error_x=shared.pop("error_y", None), mode="markers",
            marker={"color": series.colour, "symbol": _SYMBOLS[series.marker], "size": 7},
            **_hover(hover.of_points(panel, series)), **shared,
        )  # fmt: skip
        drawing.add_trace(points, **at)
    rows = len(panel.names)
    drawing.update_yaxes(
        tickvals=list(range(rows)), ticktext=list(map(_text, panel.names)), range=(rows - 0.5, -0.5), **at
    )
    drawing.update_xaxes(zeroline=True, zerolinecolor="#ccc", zerolinewidth=1, rangemode="tozero", **at)


def _heatmap(
    drawing: go.Figure, panel: Heatmap, at: dict[str, int], colours: str, width: float, described: bool
) -> None:
    if described or panel.descriptions is not None:
        said = _hover(hover.of_cells(panel))
    else:
        row, column, value = (
            _text(each).replace("%", "&#37;")
            for each in (panel.y_label or "row", panel.x_label or "column", panel.scale.label)
        )
        form = ".2e" if are_tiny(panel.values) else ",.3f"
        said = {"hovertemplate": f"{row}: %{{y}}<br>{column}: %{{x}}<br>{value}: %{{z:{form}}}<extra></extra>"}
    cells = go.Heatmap(z=panel.values.astype(np.float32), coloraxis=colours, hoverongaps=False, **said)
    drawing.add_trace(cells, **at)
    for series in panel.marks:
        _series(drawing, series, at, hoverinfo="skip", marker={"size": 7, "line": {"color": "white", "width": 1}})
    if panel.divider is not None:
        drawing.add_vline(panel.divider - 0.5, line={"color": BLACK, "width": 1}, opacity=1, **at)
    rows, columns = panel.values.shape
    if isinstance(panel, Overlay):
        _tiles(drawing, panel, at)
    x_axis, y_axis = drawing.get_subplot(**at)
    for name, axis, span in (("x", x_axis, (-0.5, columns - 0.5)), ("y", y_axis, (rows - 0.5, -0.5))):
        length = width if name == "x" else _height(panel, width)
        shown, text = panel.ticks(name, int(length / (8 if panel.has_names(name) else 10)))
        axis.update(tickvals=shown, ticktext=list(map(_text, text)), range=span, mirror=True, ticklen=3)
        axis.tickfont.size = int(np.clip(length / len(shown), 8, 12))
    x_axis.tickangle = -90 if _upright(panel, width) else 0


def _tiles(drawing: go.Figure, panel: Overlay, at: dict[str, int]) -> None:
    tiles, (rows, columns) = panel.tiles(), panel.values.shape
    times = max(1, 300 // max(tiles.shape))  # a browser would blur a few pixels as it enlarged them
    picture = Image.fromarray(tiles.repeat(times, 0).repeat(times, 1))
    drawing.add_layout_image(source=picture, x=-0.5, y=-0.5, sizex=columns, sizey=rows, sizing="stretch", **at)
    if panel.focus:
        row, column = panel.focus
        box = {"x0": column - 0.48, "x1": column + 0.48, "y0": row - 0.48, "y1": row + 0.48}
        drawing.add_shape(type="rect", line={"color": GREEN, "width": 4}, fillcolor="rgba(0,0,0,0)", **box, **at)


def _running_text(drawing: go.Figure, panel: Text, at: dict[str, int], colours: str, width: float) -> None:
    characters = int(width / _CHARACTER)
    lefts, widths, lines = panel.layout(characters)
    outline = {"color": BLACK, "width": [2 * (index in panel.focus) for index in range(len(lines))]}
    for shown in (np.isfinite(panel.values), np.isnan(panel.values)):
        fill = (
            {"color": panel.values, "coloraxis": colours}
            if np.isfinite(panel.values[shown]).all()
            else {"color": "white"}
        )
        boxes = go.Bar(
            orientation="h", base=lefts, x=np.where(shown, widths, np.nan), y=lines, width=0.85, offset=-0.425,
            marker=fill | {"line": outline}, text=list(map(_text, panel.tokens)), textposition="inside",
            insidetextanchor="middle", constraintext="none", textangle=0,
            textfont={"family": "DejaVu Sans Mono, monospace", "size": 13, "color": panel.inks()},
            showlegend=False, **_hover(hover.of_tokens(panel)),
        )  # fmt: skip
        drawing.add_trace(boxes, **at)
    drawing.update_xaxes(visible=False, range=(-0.3, characters), **at)
    drawing.update_yaxes(visible=False, range=(_height(panel, width) / _LINE - 0.5, -0.5), **at)
