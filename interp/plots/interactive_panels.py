"""Drawing one panel into a plotly figure. Lengths are in pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import plotly.graph_objects as go
from PIL import Image

from interp.plots import hover
from interp.plots.grid import Cell
from interp.plots.interactive_layout import (
    CHARACTER_WIDTH,
    LINE_HEIGHT,
    SIDE_NAMES_ROOM,
    as_markup,
    has_upright_ticks,
    height_of,
)
from interp.plots.panels import BLACK, GREEN, Bars, Heatmap, Intervals, Network, Overlay, Plot, Series, Text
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
_DASHES = {"dashed": "dash", "dotted": "dot", "dashdot": "dashdot"}
_THRESHOLD_LINE = {"color": BLACK, "width": 1, "dash": "dash"}
_NO_SIDE_BOX = "<extra></extra>"  # empties the box beside a hover text, where plotly would cut the trace's name short


@dataclass(frozen=True)
class Subplot:
    """A subplot is the part of a figure in which one panel is drawn."""

    drawing: go.Figure
    place: dict[str, int]  # its `row` and `col`, from 1, as plotly's methods take them
    width: float
    colour_axis: str  # plotly's name for the panel's colour scale, if it has one
    describes_cells: bool  # whether each cell of a map can have a hover text of its own

    def add(self, trace: Any) -> None:
        self.drawing.add_trace(trace, **self.place)

    @property
    def x_axis(self) -> Any:
        return self.drawing.get_subplot(**self.place).xaxis

    @property
    def y_axis(self) -> Any:
        return self.drawing.get_subplot(**self.place).yaxis


def draw_panel(subplot: Subplot, cell: Cell) -> None:
    panel = cell.panel
    if isinstance(panel, Heatmap):
        _heatmap(subplot, panel)
        if cell.x_ticks:
            _side_names(subplot, panel)
    elif isinstance(panel, Text):
        _running_text(subplot, panel)
    elif isinstance(panel, Network):
        _network(subplot, panel)
    elif isinstance(panel, Intervals):
        _intervals(subplot, panel)
    elif isinstance(panel, Bars):
        _bars(subplot, panel)
    elif isinstance(panel, Plot):
        _plot(subplot, panel)
    if isinstance(panel, Plot | Bars | Intervals):
        _thresholds(subplot, panel)

    standoff = 6
    x_standoff = standoff + SIDE_NAMES_ROOM if isinstance(panel, Heatmap) and panel.sides else standoff
    subplot.x_axis.update(title={"text": as_markup(cell.x_label), "standoff": x_standoff}, showticklabels=cell.x_ticks)
    subplot.y_axis.update(title={"text": as_markup(cell.y_label), "standoff": standoff}, showticklabels=cell.y_ticks)


def _thresholds(subplot: Subplot, panel: Plot | Bars | Intervals) -> None:
    """Draw each threshold. A line across the whole panel is a shape, which an empty trace puts in the legend."""
    add_line = subplot.drawing.add_vline if isinstance(panel, Intervals) else subplot.drawing.add_hline
    for threshold in panel.thresholds:
        ends: dict[str, Any] = {"x": [None], "y": [None]}
        if threshold.row is not None:
            ends = {"x": [threshold.value] * 2, "y": [threshold.row - 0.5, threshold.row + 0.5]}
        name = as_markup(threshold.name)
        subplot.add(go.Scatter(**ends, mode="lines", line=_THRESHOLD_LINE, name=name, hoverinfo="skip"))
        if threshold.row is None:
            add_line(threshold.value, line=_THRESHOLD_LINE, opacity=1, **subplot.place)


def _plot(subplot: Subplot, panel: Plot) -> None:
    for series in panel.series:
        _series(subplot, series, _hover_options(hover.of_points(panel, series)))
    zero_line = {"zeroline": panel.zero_lines, "zerolinecolor": "#ccc", "zerolinewidth": 1}
    subplot.x_axis.update(
        type="log" if panel.log_x else "linear",
        range=panel.x_range,
        tickvals=list(panel.x_ticks) or None,
        ticktext=_tick_texts(panel.tick_labels) or None,
    )
    if not panel.x_ticks:  # where x is a layer or a unit, its zero is like any other
        subplot.x_axis.update(**zero_line)
    subplot.y_axis.update(range=panel.y_range, **zero_line)


def _bars(subplot: Subplot, panel: Bars) -> None:
    for series in panel.crosses:
        _series(subplot, series, _hover_options(hover.of_points(panel, series)))
    for index, series in enumerate(panel.bars):
        bars = go.Bar(
            x=series.x,
            y=series.y,
            marker_color=series.colour,
            offsetgroup=str(index),
            error_y=_error_bars(series),
            **_hover_options(hover.of_points(panel, series)),
            **_legend_options(series),
        )
        subplot.add(bars)
    places = list(range(len(panel.categories)))
    subplot.x_axis.update(tickvals=places, ticktext=_tick_texts(panel.categories), tickangle=0)
    subplot.y_axis.update(range=panel.y_range)


def _intervals(subplot: Subplot, panel: Intervals) -> None:
    for series, places in zip(panel.series, panel.places(), strict=True):
        points = go.Scatter(
            x=series.y,
            y=places,
            error_x=_error_bars(series),
            mode="markers",
            marker={"color": series.colour, "symbol": _SYMBOLS[series.marker], "size": 7},
            **_hover_options(hover.of_points(panel, series)),
            **_legend_options(series),
        )
        subplot.add(points)
    rows = len(panel.names)
    subplot.y_axis.update(tickvals=list(range(rows)), ticktext=_tick_texts(panel.names), range=(rows - 0.5, -0.5))
    subplot.x_axis.update(range=panel.x_range)
    if panel.zero_line:
        subplot.x_axis.update(zeroline=True, zerolinecolor="#ccc", zerolinewidth=1, rangemode="tozero")


def _series(subplot: Subplot, series: Series, hover_options: dict[str, Any], **marker_style: Any) -> None:
    if series.band and series.low is not None and series.high is not None:
        subplot.add(_band(series))
    modes = []
    if series.line != "none":
        modes.append("lines")
    if series.marker != "none":
        modes.append("markers")
    marker = {"color": series.colour, "symbol": _SYMBOLS[series.marker], "size": 11 if series.marker == "ring" else 6}
    trace = go.Scatter(
        x=series.x,
        y=series.y,
        mode="+".join(modes),
        marker=marker | marker_style,
        line={"color": series.colour, "dash": _DASHES.get(series.line, "solid"), "width": 1.5},
        cliponaxis=False,
        error_y=_error_bars(series),
        **_legend_options(series),
        **hover_options,
    )
    subplot.add(trace)


def _band(series: Series) -> go.Scatter:
    """Make an interval's band, whose outline runs out along the low ends and back along the high ones."""
    x = np.asarray(series.x)
    low = np.asarray(series.low)
    high = np.asarray(series.high)
    return go.Scatter(
        x=np.concatenate([x, x[::-1]]),
        y=np.concatenate([low, high[::-1]]),
        fill="toself",
        fillcolor=series.colour,
        opacity=0.18,
        mode="none",
        hoverinfo="skip",
        showlegend=False,
        legendgroup=as_markup(series.name),
    )


def _error_bars(series: Series) -> dict[str, Any] | None:
    errors = series.errors()
    if errors is None or series.band:
        return None
    below, above = errors
    colour = BLACK if series.marker == "none" else series.colour
    return {"array": above, "arrayminus": below, "color": colour, "thickness": 1, "width": 2}


def _legend_options(series: Series) -> dict[str, Any]:
    return {"name": as_markup(series.name), "legendgroup": as_markup(series.name)}


def _hover_options(texts: Any) -> dict[str, Any]:
    """Give the options of a trace whose marks show these texts, which are [point] or [row, column]."""
    wrap_all = np.vectorize(lambda text: as_markup(text, 60), otypes=[object])
    markup = wrap_all(np.asarray(texts, dtype=object))
    return {"hovertext": markup.tolist(), "hovertemplate": "%{hovertext}" + _NO_SIDE_BOX}


def _tick_texts(labels: Sequence[str]) -> list[str]:
    return [as_markup(label) for label in labels]


def _network(subplot: Subplot, panel: Network) -> None:
    for link, x, y in panel.paths():
        curve = go.Scatter(
            x=x,
            y=y,
            mode="lines",
            line={"color": link.colour, "width": 6 * link.strength, "dash": "dash" if link.dashed else "solid"},
            name=link.kind,
            legendgroup=link.kind,
            hovertemplate=as_markup(link.label or link.kind) + _NO_SIDE_BOX,
        )
        subplot.add(curve)
    for node in panel.nodes:
        box = {"bgcolor": node.colour, "font": {"color": "white"}, "borderpad": 2, "showarrow": False}
        subplot.drawing.add_annotation(x=node.at[0], y=node.at[1], text=as_markup(node.text), **box, **subplot.place)

    # An empty trace puts each kind of node in the legend.
    node_colours = {node.kind: node.colour for node in panel.nodes if node.kind}
    for kind, colour in node_colours.items():
        marker = {"color": colour, "symbol": "square", "size": 10}
        subplot.add(go.Scatter(x=[None], y=[None], mode="markers", marker=marker, name=kind))
    subplot.x_axis.update(visible=False, range=(0, 1))
    subplot.y_axis.update(visible=False, range=(-0.4, panel.rows - 0.6))


def _heatmap(subplot: Subplot, panel: Heatmap) -> None:
    if subplot.describes_cells or panel.descriptions is not None:
        hover_options = _hover_options(hover.of_cells(panel))
    else:
        hover_options = {"hovertemplate": _cell_template(panel)}
    values = panel.values.astype(np.float32)
    subplot.add(go.Heatmap(z=values, coloraxis=subplot.colour_axis, hoverongaps=False, **hover_options))
    for series in panel.marks:
        _series(subplot, series, {"hoverinfo": "skip"}, size=7, line={"color": "white", "width": 1})
    if panel.divider is not None:
        subplot.drawing.add_vline(panel.divider - 0.5, line={"color": BLACK, "width": 1}, opacity=1, **subplot.place)
    if isinstance(panel, Overlay):
        _tiles(subplot, panel)
    _cell_texts(subplot, panel)

    rows, columns = panel.values.shape
    _map_axis(subplot.x_axis, panel, "x", subplot.width, span=(-0.5, columns - 0.5))
    _map_axis(subplot.y_axis, panel, "y", height_of(panel, subplot.width), span=(rows - 0.5, -0.5))
    subplot.x_axis.tickangle = -90 if has_upright_ticks(panel, subplot.width) else 0


def _cell_texts(subplot: Subplot, panel: Heatmap) -> None:
    """Write a map's texts in its cells, cut short to fit. Tiny cells have none."""
    rows, columns = panel.values.shape
    characters = int(subplot.width / columns / 6.2)
    cells = panel.cell_texts(characters) if characters >= 3 and height_of(panel, subplot.width) >= 11 * rows else []
    if cells:
        y, x, texts, inks = zip(*cells, strict=True)
        style = {"mode": "text", "textfont": {"size": 10, "color": inks}, "hoverinfo": "skip", "showlegend": False}
        subplot.add(go.Scatter(x=x, y=y, text=_tick_texts(texts), name="", **style))


def _cell_template(panel: Heatmap) -> str:
    """Write one hover text for all of a map's cells, which plotly fills in."""

    def escaped(label: str) -> str:
        return as_markup(label).replace("%", "&#37;")

    row = escaped(panel.y_label or "row")
    column = escaped(panel.x_label or "column")
    quantity = escaped(panel.scale.label)
    form = ".2e" if are_tiny(panel.values) else ",.3f"
    return f"{row}: %{{y}}<br>{column}: %{{x}}<br>{quantity}: %{{z:{form}}}{_NO_SIDE_BOX}"


def _map_axis(axis: Any, panel: Heatmap, name: str, length: float, span: tuple[float, float]) -> None:
    room_per_label = 8 if panel.has_names(name) else 10
    shown, labels = panel.ticks(name, int(length / room_per_label))
    axis.update(tickvals=shown, ticktext=_tick_texts(labels), range=span, mirror=True, ticklen=3)
    axis.tickfont.size = int(np.clip(length / len(shown), 8, 12))


def _side_names(subplot: Subplot, panel: Heatmap) -> None:
    bottom = len(panel.values) - 0.5
    for centre, side in zip(panel.side_centres(), panel.sides, strict=False):
        anchor = {"x": centre, "y": bottom, "yanchor": "top", "yshift": -20}
        subplot.drawing.add_annotation(text=as_markup(side), showarrow=False, **anchor, **subplot.place)


def _tiles(subplot: Subplot, panel: Overlay) -> None:
    tiles = panel.tiles()
    zoom = max(1, 300 // max(tiles.shape))  # a browser would blur a few pixels as it enlarged them
    picture = Image.fromarray(tiles.repeat(zoom, 0).repeat(zoom, 1))
    rows, columns = panel.values.shape
    extent = {"x": -0.5, "y": -0.5, "sizex": columns, "sizey": rows}
    subplot.drawing.add_layout_image(source=picture, sizing="stretch", **extent, **subplot.place)
    if panel.focus:
        row, column = panel.focus
        box = {"x0": column - 0.48, "x1": column + 0.48, "y0": row - 0.48, "y1": row + 0.48}
        outline = {"color": GREEN, "width": 4}
        subplot.drawing.add_shape(type="rect", line=outline, fillcolor="rgba(0,0,0,0)", **box, **subplot.place)


def _running_text(subplot: Subplot, panel: Text) -> None:
    """Draw each token as a bar. Those that have a value make one trace, and the blank ones another."""
    characters = int(subplot.width / CHARACTER_WIDTH)
    lefts, widths, lines = panel.layout(characters)
    outline = {"color": BLACK, "width": [2 if index in panel.focus else 0 for index in range(len(lines))]}
    for is_shown in (np.isfinite(panel.values), np.isnan(panel.values)):
        have_values = np.isfinite(panel.values[is_shown]).all()
        fill = {"color": panel.values, "coloraxis": subplot.colour_axis} if have_values else {"color": "white"}
        boxes = go.Bar(
            orientation="h",
            base=lefts,
            x=np.where(is_shown, widths, np.nan),
            y=lines,
            width=0.85,
            offset=-0.425,
            marker=fill | {"line": outline},
            text=[as_markup(token) for token in panel.tokens],
            textposition="inside",
            insidetextanchor="middle",
            constraintext="none",
            textangle=0,
            textfont={"family": "DejaVu Sans Mono, monospace", "size": 13, "color": panel.inks()},
            showlegend=False,
            **_hover_options(hover.of_tokens(panel)),
        )
        subplot.add(boxes)
    room_for_lines = height_of(panel, subplot.width) / LINE_HEIGHT
    subplot.x_axis.update(visible=False, range=(-0.3, characters))
    subplot.y_axis.update(visible=False, range=(room_for_lines - 0.5, -0.5))
