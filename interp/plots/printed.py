"""Drawing a figure for print, with matplotlib: vector cells and embedded fonts."""

import io
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure as Drawing

from interp.errors import require_choice
from interp.plots.panels import BLACK, GREY, Bars, Heatmap, Panel, Plot, Series, shown_ticks
from interp.runs import write_file

if TYPE_CHECKING:
    from interp.plots.figure import Figure

FORMATS = ("pdf", "svg", "png")
WIDTHS = {"single": 3.3, "double": 6.9}  # inches

_MARKERS = {"circle": "o", "square": "s", "diamond": "D", "ring": "o", "none": ""}
_LINES = {"solid": "-", "dashed": "--", "none": ""}
_STYLE: dict[Any, Any] = {
    "font.size": 7,
    "axes.titlesize": 7,
    "axes.linewidth": 0.6,
    "xtick.major.size": 2,
    "ytick.major.size": 2,
    "text.parse_math": False,  # users' text stays text
    "text.usetex": False,
    "pdf.fonttype": 42,
    "svg.fonttype": "path",
    "svg.hashsalt": "interp",
}
_CHARACTERS_PER_INCH = 17


def save(figure: "Figure", path: Path, width: str | float) -> Path:
    kind = path.suffix.lower().lstrip(".")
    require_choice("A figure's file ending", kind, FORMATS)
    content = io.BytesIO()
    undated = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}.get(kind)
    with mpl.rc_context(_STYLE):
        draw(figure, width).savefig(content, format=kind, dpi=200, metadata=undated)
    return write_file(path, content.getvalue())


@mpl.rc_context(_STYLE)
def draw(figure: "Figure", width: str | float) -> Drawing:
    if isinstance(width, str):
        require_choice("width", width, WIDTHS)
    inches = WIDTHS[width] if isinstance(width, str) else width
    columns = min(figure.columns, max(1, int(inches / 1.5)))
    if figure.columns % columns:  # keep each row's panels together
        columns = next(count for count in range(columns, 0, -1) if figure.columns % count == 0)
    panel_width = (inches - 0.5 * bool(figure.scale)) / columns
    rows = [figure.panels[start : start + columns] for start in range(0, len(figure.panels), columns)]
    heights = [max(_height(panel, panel_width) for panel in row) for row in rows]
    caption = textwrap.fill(figure.caption, int(inches * (_CHARACTERS_PER_INCH + 3)))
    title = textwrap.fill(figure.title, int(inches * 12))
    footer = 0.115 * (caption.count("\n") + 1) + 0.06
    total = sum(heights) + 0.6 * len(rows) + 0.5 + footer

    drawing = Drawing(figsize=(inches, total), layout="constrained")
    header = 0.16 * (title.count("\n") + 1) + 0.06
    drawing.text(0.01, 1 - 0.04 / total, title, va="top", size=9, weight="bold")
    drawing.text(0.01, 0.04 / total, caption, va="bottom", size=6, color="#444")
    grid = drawing.subplots(len(rows), columns, squeeze=False, height_ratios=heights)
    colours = _colours(figure)
    for axes, panel in zip(grid.flat, figure.panels, strict=False):
        _panel(axes, panel, colours, panel_width)
    for axes in grid.flat[len(figure.panels) :]:
        axes.set_axis_off()

    if figure.scale and colours:
        bar = drawing.colorbar(
            colours, ax=grid, label=figure.scale.label, shrink=min(1, 2 / sum(heights)), aspect=25, pad=0.02
        )
        if bar.solids:
            bar.solids.set(rasterized=False, edgecolor="face")
    entries = {
        label: handle for axes in grid.flat for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if entries:
        across = max(1, int(inches * _CHARACTERS_PER_INCH / (max(map(len, entries)) + 7)))
        drawing.legend(
            entries.values(), entries.keys(), loc="upper left", bbox_to_anchor=(0, 1 - header / total),
            ncols=across, frameon=False, borderaxespad=0.1, columnspacing=1.2, handletextpad=0.4,
        )  # fmt: skip
        header += 0.15 * -(-len(entries) // across) + 0.06
    drawing.set_layout_engine("constrained", rect=(0, footer / total, 1, 1 - (footer + header) / total))
    return drawing


def _colours(figure: "Figure") -> ScalarMappable | None:
    if figure.scale is None:
        return None
    scale = LinearSegmentedColormap.from_list("interp", figure.scale.colours())
    return ScalarMappable(Normalize(figure.scale.low, figure.scale.high), scale)


def _height(panel: Panel, width: float) -> float:
    if not isinstance(panel, Heatmap):
        return float(np.clip(0.62 * width, 1.05, 1.8))
    rows, columns = panel.values.shape
    return float(np.clip((width - 0.45) * rows / columns, 0.6, 6))


def _panel(axes: Axes, panel: Panel, colours: ScalarMappable | None, width: float) -> None:
    lines = (textwrap.fill(line, int(width * (_CHARACTERS_PER_INCH - 2))) for line in panel.title.split("\n"))
    axes.set(title="\n".join(lines), xlabel=panel.x_label, ylabel=panel.y_label)
    if isinstance(panel, Heatmap) and colours:
        _heatmap(axes, panel, colours, width)
        return
    axes.spines[["top", "right"]].set_visible(False)
    if isinstance(panel, Bars):
        step = 0.8 / len(panel.series)
        for index, series in enumerate(panel.series):
            x = np.asarray(series.x) - 0.4 + step * (index + 0.5)
            whiskers = {"ecolor": BLACK, "elinewidth": 0.6}
            axes.bar(x, series.y, step, yerr=series.errors(), color=series.colour, label=series.name, error_kw=whiskers)
        axes.set_xticks(range(len(panel.categories)), panel.categories)
        axes.set_ylim(panel.y_range)
    elif isinstance(panel, Plot):
        if panel.zero_lines:
            axes.axhline(0, color="#ccc", linewidth=0.6, zorder=0)
            axes.axvline(0, color="#ccc", linewidth=0.6, zorder=0)
        for series in panel.series:
            _series(axes, series)
        if panel.x_ticks:
            axes.set_xticks(panel.x_ticks, [f"{tick:g}" for tick in panel.x_ticks])
        axes.set_ylim(panel.y_range)


def _series(axes: Axes, series: Series, **style: Any) -> None:
    x, y = np.asarray(series.x), np.asarray(series.y)
    if series.band and series.low is not None and series.high is not None:
        axes.fill_between(x, series.low, series.high, color=series.colour, alpha=0.18, linewidth=0)
    elif series.errors() is not None:
        axes.errorbar(x, y, series.errors(), fmt="none", ecolor=series.colour, elinewidth=0.6)
    ring = {"markersize": 6, "markerfacecolor": "none", "markeredgewidth": 0.6} if series.marker == "ring" else {}
    look: dict[str, Any] = {
        "marker": _MARKERS[series.marker],
        "linestyle": _LINES[series.line],
        "markersize": 2.5,
        "linewidth": 1,
    }
    axes.plot(x, y, color=series.colour, label=series.name, **(look | ring | style))
    for label, point in zip(series.labels if series.annotate else (), zip(x, y, strict=True), strict=False):
        axes.annotate(label, point, (-4, 0), textcoords="offset points", size=6, ha="right", va="center")


def _heatmap(axes: Axes, panel: Heatmap, colours: ScalarMappable, width: float) -> None:
    rows, columns = panel.values.shape
    edges = np.arange(columns + 1) - 0.5, np.arange(rows + 1) - 0.5
    # Edges in the cells' own colour hide the hairlines that PDF viewers draw between neighbours.
    axes.pcolormesh(
        *edges,
        np.ma.masked_invalid(panel.values),
        cmap=colours.cmap,
        norm=cast(Normalize, colours.norm),
        edgecolors="face",
        linewidth=0.1,
    )
    for series in panel.marks:
        _series(axes, series, markersize=3.5, markeredgecolor="white", markeredgewidth=0.5)
    if panel.divider is not None:
        axes.axvline(panel.divider - 0.5, color=GREY, linewidth=1.2)
    axes.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5))
    for set_ticks, ticks in ((axes.set_xticks, panel.x_ticks), (axes.set_yticks, panel.y_ticks)):
        shown = shown_ticks(panel, ticks, max(4, int(width * 6)))
        set_ticks(shown, [ticks[index] for index in shown])
    if panel.tokens:
        axes.tick_params(labelsize=min(7, 0.85 * 72 * (width - 0.5) / max(rows, columns)))
        axes.tick_params("x", labelrotation=90)
