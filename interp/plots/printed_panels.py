"""Drawing one panel into Matplotlib's axes, with vector cells. Lengths are in inches."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.patches import Rectangle

from interp.plots.grid import Cell
from interp.plots.panels import (
    BLACK,
    GREEN,
    Bars,
    ColourScale,
    Heatmap,
    Intervals,
    Network,
    Overlay,
    Panel,
    Plot,
    Series,
    Text,
    Threshold,
)
from interp.plots.printed_text import AS_TEXT, POINTS_PER_INCH, font_size, text_width, wrap

LISTED = " "  # before a series's name, since Matplotlib leaves one that starts with _ out of the legend

_MARKERS = {"circle": "o", "square": "s", "diamond": "D", "triangle": "^", "ring": "o", "cross": "X", "none": ""}
_LINES = {"solid": "-", "dashed": "--", "dotted": ":", "dashdot": "-.", "none": ""}
_ZERO_LINE: dict[str, Any] = {"color": "#ccc", "linewidth": 0.6, "zorder": 0}
_THRESHOLD: dict[str, Any] = {"color": BLACK, "linewidth": 0.6, "linestyle": (0, (3, 2)), "zorder": 1.5}
_LINE_HEIGHT = 0.2  # of running text
_CHARACTER_WIDTH = 0.07  # of running text
_SMALLEST_TYPE = 4.5  # of a map's labels, in points
_LEADING = 1.15  # the room that one of a map's labels takes, as a multiple of its size


def colour_map(scale: ColourScale) -> ScalarMappable:
    colours = LinearSegmentedColormap.from_list("interp", scale.colours())
    return ScalarMappable(Normalize(scale.low, scale.high), colours)


def row_names(panel: Intervals, inches: float) -> list[str]:
    return [wrap(name, inches, font_size("ytick.labelsize")) for name in panel.names]


def height_of(panel: Panel, width: float, names_width: float) -> float:
    """Choose the height of a panel of this width, whose rows' names, if it has any, take at most `names_width`."""
    if isinstance(panel, Text):
        return max(0.5, _LINE_HEIGHT * panel.count_lines(int(width / _CHARACTER_WIDTH)))
    if isinstance(panel, Network):
        row_height = 0.25 if width > 1.8 else 0.19
        return max(2, row_height * panel.rows)
    if isinstance(panel, Intervals):
        lines = 1 + max((name.count("\n") for name in row_names(panel, names_width)), default=0)
        row_height = max(0.03 + 0.1 * lines, 0.08 * panel.most_in_a_row)
        return max(0.5, row_height * len(panel.names))
    if isinstance(panel, Heatmap):
        return _map_height(panel, width)
    return float(np.clip(0.68 * width, 0.75, 1.8))


def _map_height(panel: Heatmap, width: float) -> float:
    rows, columns = panel.values.shape
    with_square_cells = width * rows / columns
    if isinstance(panel, Overlay):
        return with_square_cells
    if panel.texts is not None:
        return float(np.clip(0.16 * rows, 0.3, 8))
    if panel.has_names("y"):
        least = 0.3 if panel.by_position else min(6, 0.08 * rows + 0.15)
        most = min(6, 0.5 + 0.17 * rows)
    else:
        least = min(0.7, 0.1 + 0.1 * rows)
        most = min(3, 0.3 + 0.17 * rows)
    return float(np.clip(with_square_cells, least, most))


def draw_panel(axes: Axes, cell: Cell, width: float, height: float, names_width: float) -> None:
    """Draw a panel with its labels. The sizes decide how many of those fit."""
    panel = cell.panel
    _add_title_and_labels(axes, cell, width, height)
    if isinstance(panel, Plot | Bars | Intervals):
        axes.spines[["top", "right"]].set_visible(False)
    if isinstance(panel, Heatmap):
        _heatmap(axes, panel, width, height)
    elif isinstance(panel, Text):
        _running_text(axes, panel, width)
    elif isinstance(panel, Network):
        _network(axes, panel, width)
    elif isinstance(panel, Bars):
        _bars(axes, panel, width)
    elif isinstance(panel, Intervals):
        _intervals(axes, panel, width, names_width)
    elif isinstance(panel, Plot):
        _plot(axes, panel, width)
    _hide_shared_ticks(axes, cell)


def _add_title_and_labels(axes: Axes, cell: Cell, width: float, height: float) -> None:
    if cell.title:
        axes.set_title(wrap(cell.title, width + 0.05, font_size("axes.titlesize")), **AS_TEXT)
    if cell.x_label:
        axes.set_xlabel(wrap(cell.x_label, width + 0.05, font_size("axes.labelsize")), **AS_TEXT)
    if cell.y_label:
        axes.set_ylabel(wrap(cell.y_label, height + 0.05, font_size("axes.labelsize")), **AS_TEXT)


def _hide_shared_ticks(axes: Axes, cell: Cell) -> None:
    """Hide the tick labels that a neighbour shows. A map loses the ticks themselves too."""
    keeps_ticks = not isinstance(cell.panel, Heatmap)
    if not cell.x_ticks:
        axes.tick_params("x", which="both", labelbottom=False, bottom=keeps_ticks)
    if not cell.y_ticks:
        axes.tick_params("y", labelleft=False, left=keeps_ticks)


def _legend_label(series: Series | Threshold) -> str:
    return LISTED + series.name if series.name else ""


def _labels_fit(labels: Sequence[str], places: Sequence[float], size: float) -> bool:
    """Say whether labels that are centred on these places keep clear of each other."""
    halves = np.array([text_width(label, size) for label in labels]) / 2
    return bool((np.diff(places) >= halves[1:] + halves[:-1] + 0.03).all())


def _few_ticks(axes: Axes, width: float) -> None:
    """Thin out the x ticks. Matplotlib leaves room for numbers of three or four characters, and ours can be longer."""
    longest = max(len(f"{tick:g}") for tick in axes.get_xticks())
    room = int(width / text_width("0" * (longest + 2), font_size("xtick.labelsize")))
    axes.locator_params("x", nbins=int(np.clip(room, 1, 7)))


def _plot(axes: Axes, panel: Plot, width: float) -> None:
    if panel.zero_lines:
        axes.axhline(0, **_ZERO_LINE)
    if panel.zero_lines and not panel.x_ticks:  # where x is a layer or a unit, its zero is like any other
        axes.axvline(0, **_ZERO_LINE)
    for series in panel.series:
        _series(axes, series)
    _level_thresholds(axes, panel)
    axes.set_ylim(panel.y_range)
    if panel.x_range:
        axes.set_xlim(panel.x_range)
    if panel.log_x:
        axes.set_xscale("log")
        axes.minorticks_off()
    if panel.x_ticks:
        _set_chosen_ticks(axes, panel, width)
    elif not panel.log_x:
        _few_ticks(axes, width)


def _level_thresholds(axes: Axes, panel: Plot | Bars) -> None:
    for threshold in panel.thresholds:
        axes.axhline(threshold.value, label=_legend_label(threshold), **_THRESHOLD)


def _set_chosen_ticks(axes: Axes, panel: Plot, width: float) -> None:
    """Set a plot's own x ticks, and leave out each label that would run into the one before."""
    axes.set_xticks(panel.x_ticks)
    axes.get_xlim()  # which settles the limits
    to_share_of_axes = axes.transScale + axes.transLimits
    places = width * to_share_of_axes.transform([(tick, 0) for tick in panel.x_ticks])[:, 0]
    size = font_size("xtick.labelsize")
    labels = list(panel.tick_labels)
    last_shown = 0
    for index in range(1, len(labels)):
        if _labels_fit([labels[last_shown], labels[index]], [places[last_shown], places[index]], size):
            last_shown = index
        else:
            labels[index] = ""
    axes.set_xticklabels(labels, **AS_TEXT)


def _bars(axes: Axes, panel: Bars, width: float) -> None:
    for series in panel.crosses:
        _series(axes, series, markersize=4)
    bar_width = 0.8 / max(1, len(panel.bars))
    whiskers = {"ecolor": BLACK, "elinewidth": 0.6}
    for index, series in enumerate(panel.bars):
        x = np.asarray(series.x) - 0.4 + bar_width * (index + 0.5)
        label = _legend_label(series)
        axes.bar(x, series.y, bar_width, yerr=series.errors(), color=series.colour, label=label, error_kw=whiskers)
    _level_thresholds(axes, panel)

    names = list(panel.categories)
    ticks = range(len(names))
    places = [width * tick / len(names) for tick in ticks]
    are_upright = not _labels_fit(names, places, font_size("xtick.labelsize"))
    if are_upright and width / len(names) < 0.11 * max(len(name.splitlines()) for name in names):
        names = [name.replace("\n", " ") for name in names]
    axes.set_xticks(ticks, names, rotation=90 if are_upright else 0, **AS_TEXT)
    axes.set(xlim=(-0.55, len(names) - 0.45), ylim=panel.y_range)


def _intervals(axes: Axes, panel: Intervals, width: float, names_width: float) -> None:
    if panel.zero_line:
        axes.axvline(0, **_ZERO_LINE)
    for threshold in panel.thresholds:
        label = _legend_label(threshold)
        if threshold.row is None:
            axes.axvline(threshold.value, label=label, **_THRESHOLD)
        else:
            axes.plot([threshold.value] * 2, [threshold.row - 0.5, threshold.row + 0.5], label=label, **_THRESHOLD)
    for series, places in zip(panel.series, panel.places(), strict=True):
        axes.errorbar(
            series.y,
            places,
            xerr=series.errors(),
            fmt=_MARKERS[series.marker],
            color=series.colour,
            label=_legend_label(series),
            markersize=3,
            markerfacecolor="white" if series.marker == "ring" else series.colour,
            markeredgewidth=0.6,
            elinewidth=0.7,
        )
    axes.set_yticks(range(len(panel.names)), row_names(panel, names_width), **AS_TEXT)
    axes.set_ylim(len(panel.names) - 0.5, -0.5)
    if panel.x_range:
        axes.set_xlim(panel.x_range)
    _few_ticks(axes, width)


def _series(axes: Axes, series: Series, **style: Any) -> None:
    x = np.asarray(series.x)
    y = np.asarray(series.y)
    if series.band and series.low is not None and series.high is not None:
        axes.fill_between(x, series.low, series.high, color=series.colour, alpha=0.18, linewidth=0)
    elif series.errors() is not None:
        axes.errorbar(x, y, series.errors(), fmt="none", ecolor=series.colour, elinewidth=0.6)
    look: dict[str, Any] = {
        "marker": _MARKERS[series.marker],
        "linestyle": _LINES[series.line],
        "markersize": 2.5,
        "linewidth": 1,
    }
    if series.marker == "ring":
        look |= {"markersize": 6, "markerfacecolor": "none", "markeredgewidth": 0.6}
    axes.plot(x, y, color=series.colour, label=_legend_label(series), **(look | style))


def _network(axes: Axes, panel: Network, width: float) -> None:
    size = 6.5 if width > 1.8 else 5
    for link, x, y in panel.paths():
        line_style = "--" if link.dashed else "-"
        axes.plot(x, y, line_style, color=link.colour, linewidth=0.4 * size * link.strength, alpha=0.85)
    for node in panel.nodes:
        box = {"boxstyle": "round,pad=0.25", "facecolor": node.colour, "edgecolor": "white", "linewidth": 0.5}
        axes.text(*node.at, node.text, color="white", size=size, weight="bold", ha="center", va="center", bbox=box)

    # An empty line puts each kind of link and node in the legend.
    link_colours = {link.kind: link.colour for link in panel.links}
    for kind, colour in link_colours.items():
        axes.plot([], [], color=colour, label=kind)
    node_colours = {node.kind: node.colour for node in panel.nodes if node.kind}
    for kind, colour in node_colours.items():
        axes.plot([], [], "s", color=colour, label=kind)
    axes.set(xlim=(0, 1), ylim=(-0.4, panel.rows - 0.6), xticks=[], yticks=[])
    axes.set_axis_off()


def _heatmap(axes: Axes, panel: Heatmap, width: float, height: float) -> None:
    rows, columns = panel.values.shape
    x_edges = np.arange(columns + 1) - 0.5
    y_edges = np.arange(rows + 1) - 0.5
    colours = colour_map(panel.scale)
    norm = Normalize(*colours.get_clim())
    values = np.ma.masked_invalid(panel.values)
    # Edges in the cells' own colour hide the hairlines that PDF viewers draw between neighbours.
    axes.pcolormesh(x_edges, y_edges, values, cmap=colours.cmap, norm=norm, edgecolors="face", linewidth=0.1)

    cell_size = min(width / columns, height / rows)
    mark_size = min(3.5, 0.48 * POINTS_PER_INCH * cell_size)
    for series in panel.marks:
        _series(axes, series, markersize=mark_size, markeredgecolor="white", markeredgewidth=mark_size / 7)
    if panel.divider is not None:
        axes.axvline(panel.divider - 0.5, color=BLACK, linewidth=0.6)
    if isinstance(panel, Overlay):
        _tiles(axes, panel)
    _cell_texts(axes, panel, width / columns, height / rows)
    axes.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5))

    shown, labels, size = map_ticks(panel, "x", width)
    places = [width * column / columns for column in shown]
    rotation = 0 if _labels_fit(labels, places, size) else 90
    axes.xaxis.set_ticks(shown, labels, size=size, rotation=rotation, **AS_TEXT)
    shown, labels, size = map_ticks(panel, "y", height)
    axes.yaxis.set_ticks(shown, labels, size=size, rotation=0, **AS_TEXT)
    if panel.sides:
        _side_names(axes, panel, width)


def _cell_texts(axes: Axes, panel: Heatmap, cell_width: float, cell_height: float) -> None:
    """Write a map's texts in its cells. A long one is set smaller, and then cut short. Tiny cells have none."""
    room = 0.92 * cell_width
    largest_size = min(font_size("xtick.labelsize"), POINTS_PER_INCH * cell_height / _LEADING)
    characters = int(room / text_width("n", _SMALLEST_TYPE))
    if largest_size < _SMALLEST_TYPE or characters < 3:
        return
    for row, column, text, ink in panel.cell_texts(characters):
        size = min(largest_size, room / text_width(text, 1))
        axes.text(column, row, text, size=size, color=ink, ha="center", va="center", in_layout=False, **AS_TEXT)


def _tiles(axes: Axes, panel: Overlay) -> None:
    rows, columns = panel.values.shape
    axes.imshow(panel.tiles(), extent=(-0.5, columns - 0.5, rows - 0.5, -0.5), interpolation="none", zorder=2)
    if panel.focus:
        row, column = panel.focus
        corner = column - 0.5, row - 0.5
        axes.add_patch(Rectangle(corner, 1, 1, fill=False, color=GREEN, linewidth=2, zorder=4, clip_on=False))


def map_ticks(panel: Heatmap, axis: str, inches: float) -> tuple[list[int], list[str], float]:
    """Choose the cells to label along an axis of this length. Give them, their labels, and the size of the font."""
    usual_size = font_size(f"{axis}tick.labelsize")
    smallest_size = _SMALLEST_TYPE if panel.has_names(axis) else 0.7 * usual_size
    points_for_labels = POINTS_PER_INCH * inches / _LEADING
    shown, labels = panel.ticks(axis, int(points_for_labels / smallest_size))
    return shown, labels, min(usual_size, points_for_labels / len(shown))


def _side_names(axes: Axes, panel: Heatmap, width: float) -> None:
    """Name what lies on each side of a map's divider, in a second row of tick labels."""
    usual_size = font_size("xtick.labelsize")
    size = min(usual_size, (width - 0.12) / text_width("".join(panel.sides), 1))
    axes.xaxis.remove_overlapping_locs = False
    axes.tick_params("x", which="minor", length=0, pad=usual_size + 5.5)
    axes.set_xticks(panel.side_centres(), panel.sides, minor=True, size=size, **AS_TEXT)


def _running_text(axes: Axes, panel: Text, width: float) -> None:
    characters = int(width / _CHARACTER_WIDTH)
    lefts, widths, lines = panel.layout(characters)
    outlines = [0.9 if index in panel.focus else 0.0 for index in range(len(lines))]
    fills = colour_map(panel.scale).to_rgba(np.ma.masked_invalid(panel.values))
    axes.barh(lines, widths, 0.85, lefts, color=fills, edgecolor=BLACK, linewidth=outlines)
    font: dict[str, Any] = {"family": "DejaVu Sans Mono", "size": 8, **AS_TEXT}
    for token, left, span, line, ink in zip(panel.tokens, lefts, widths, lines, panel.inks(), strict=True):
        axes.text(left + span / 2, line, token, color=ink, ha="center", va="center", **font)
    axes.set(xlim=(-0.3, characters), ylim=(max(lines[-1] + 0.5, 2), -0.6), xticks=[], yticks=[])
    axes.set_axis_off()
