"""Drawing a figure with plotly."""

import html
import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from interp.plots.panels import BLACK, GREY, Bars, Heatmap, Panel, Plot, Series, shown_ticks

if TYPE_CHECKING:
    from interp.plots.figure import Figure

_SYMBOLS = {"circle": "circle", "square": "square", "diamond": "diamond", "ring": "circle-open", "none": "circle"}
_WIDTH, _TOP, _ROW_GAP = 960, 110, 115


def draw(figure: "Figure") -> go.Figure:
    rows, columns = figure.rows, figure.columns
    width = min(_WIDTH, 300 + 360 * columns)
    panel_width = (width - 200) / columns
    heights = [
        max(_height(panel, panel_width) for panel in figure.panels[row * columns : (row + 1) * columns])
        for row in range(rows)
    ]
    inner = sum(heights) + _ROW_GAP * (rows - 1)
    drawing = make_subplots(
        rows,
        columns,
        subplot_titles=[_text(panel.title, int(panel_width / 7)) for panel in figure.panels],
        row_heights=heights,
        vertical_spacing=_ROW_GAP / inner if rows > 1 else 0,
        horizontal_spacing=min(0.085, 0.4 / columns),
    )
    drawing.update_annotations(font_size=12)
    for index, panel in enumerate(figure.panels):
        _panel(drawing, panel, {"row": index // columns + 1, "col": index % columns + 1})
    seen: set[str] = set()
    for trace in drawing.data:
        if trace.type != "heatmap":
            trace.showlegend = trace.showlegend is not False and trace.name not in seen
            seen |= {trace.name} if trace.showlegend else set()

    caption = _text(figure.caption, int((width - 90) / 6))
    below = 95 + 15 * caption.count("<br>")
    drawing.add_annotation(
        text=caption, xref="paper", yref="paper", x=0, y=0, xanchor="left", yanchor="top", yshift=-70,
        align="left", showarrow=False, font={"size": 11, "color": "#555"},
    )  # fmt: skip
    drawing.update_layout(
        template="simple_white",
        title={"text": _text(figure.title), "x": 0.01, "y": 1, "yanchor": "top", "pad": {"t": 14}, "font_size": 16},
        legend={"orientation": "h", "x": 0, "y": 1 + 42 / inner, "yanchor": "bottom"},
        showlegend=bool(seen),
        width=width,
        height=inner + _TOP + below,
        margin={"t": _TOP, "b": below, "l": 70, "r": 30},
        font={"size": 12},
    )
    if figure.scale:
        bar = {
            "title": {"text": _text(figure.scale.label), "side": "right"},
            "thickness": 12,
            "len": min(1, 320 / inner),
        }
        scale = {"colorscale": figure.scale.colours(), "cmin": figure.scale.low, "cmax": figure.scale.high}
        drawing.update_layout(coloraxis=scale | {"colorbar": bar})
    return drawing


def _text(text: str, wrap: int = 10**6) -> str:
    """Plotly reads a subset of HTML, and TeX between dollar signs. Users' text must stay text."""
    lines = [
        part for line in text.split("\n") for part in textwrap.wrap(line, wrap, drop_whitespace=wrap < 10**6) or [""]
    ]
    return "<br>".join(html.escape(line, quote=False).replace("$", "&#36;") for line in lines)


def _height(panel: Panel, width: float) -> int:
    if not isinstance(panel, Heatmap):
        return 220
    rows, columns = panel.values.shape
    return int(np.clip((width - 50) * rows / columns, 90, 640))


def _panel(drawing: go.Figure, panel: Panel, at: dict[str, int]) -> None:
    drawing.update_xaxes(title={"text": _text(panel.x_label), "standoff": 6}, **at)
    drawing.update_yaxes(title={"text": _text(panel.y_label), "standoff": 6}, **at)
    if isinstance(panel, Heatmap):
        _heatmap(drawing, panel, at)
    elif isinstance(panel, Bars):
        for series in panel.series:
            bar = go.Bar(x=series.x, y=series.y, marker_color=series.colour, offsetgroup=series.name, **_shared(series))
            drawing.add_trace(bar, **at)
        drawing.update_xaxes(
            tickvals=list(range(len(panel.categories))), ticktext=list(map(_text, panel.categories)), tickangle=0, **at
        )
        drawing.update_yaxes(range=panel.y_range, **at)
    elif isinstance(panel, Plot):
        for series in panel.series:
            _series(drawing, series, at)
        zero = {"zeroline": panel.zero_lines, "zerolinecolor": "#ccc", "zerolinewidth": 1}
        drawing.update_xaxes(tickvals=list(panel.x_ticks) or None, **zero, **at)
        drawing.update_yaxes(range=panel.y_range, **zero, **at)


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
    modes = {"lines": series.line != "none", "markers": series.marker != "none", "text": series.annotate}
    marker = {"color": series.colour, "symbol": _SYMBOLS[series.marker], "size": 11 if series.marker == "ring" else 6}
    trace = go.Scatter(
        x=series.x,
        y=series.y,
        mode="+".join(mode for mode, wanted in modes.items() if wanted),
        marker=marker | extra.pop("marker", {}),
        line={"color": series.colour, "dash": "dash" if series.line == "dashed" else "solid", "width": 1.5},
        text=list(map(_text, series.labels)) or None,
        textposition="middle left",
        textfont={"size": 10},
        cliponaxis=False,
        **_shared(series),
        **extra,
    )
    drawing.add_trace(trace, **at)


def _heatmap(drawing: go.Figure, panel: Heatmap, at: dict[str, int]) -> None:
    x_text, y_text = list(map(_text, panel.x_ticks)), list(map(_text, panel.y_ticks))
    hover = (
        f"{_text(panel.y_label) or 'row'} %{{y}}, {_text(panel.x_label) or 'column'} %{{x}}: %{{z:.3g}}<extra></extra>"
    )
    drawing.add_trace(go.Heatmap(z=panel.values, coloraxis="coloraxis", hovertemplate=hover, hoverongaps=False), **at)
    for series in panel.marks:
        _series(drawing, series, at, hoverinfo="skip", marker={"size": 7, "line": {"color": "white", "width": 1}})
    if panel.divider is not None:
        drawing.add_vline(panel.divider - 0.5, line={"color": GREY, "width": 2}, opacity=1, **at)
    rows, columns = panel.values.shape
    for update, text, span in (
        (drawing.update_xaxes, x_text, (-0.5, columns - 0.5)),
        (drawing.update_yaxes, y_text, (rows - 0.5, -0.5)),
    ):
        shown = shown_ticks(panel, text, 12)
        update(tickvals=shown, ticktext=[text[index] for index in shown], range=span, mirror=True, ticklen=3, **at)
    drawing.update_xaxes(tickangle=-90 if panel.tokens else 0, **at)
