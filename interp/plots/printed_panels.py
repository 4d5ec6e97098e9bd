"""Drawing one panel into Matplotlib's axes, with vector cells."""

import functools
import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Rectangle
from matplotlib.textpath import text_to_path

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
)

AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # users' text stays text
LISTED = " "  # before a series's name, since Matplotlib leaves one that starts with _ out of the legend

_MARKERS = {"circle": "o", "square": "s", "diamond": "D", "triangle": "^", "ring": "o", "cross": "X", "none": ""}
_LINES = {"solid": "-", "dashed": "--", "none": ""}
_RULE: dict[str, Any] = {"color": "#ccc", "linewidth": 0.6, "zorder": 0}
_LINE, _CHARACTER = 0.2, 0.07  # of running text, in inches
_SMALLEST_TYPE, _LEADING = 4.5, 1.15  # of a map's labels: points, and the room that one takes as a multiple of that


def font_size(kind: str = "font.size") -> float:
    """One of Matplotlib's current sizes, in points."""
    return FontProperties(size=mpl.rcParams[kind]).get_size_in_points()  # type: ignore[index]


def text_width(text: str, size: float) -> float:
    """Of its longest line, in inches."""
    return max(sum(map(_character_width, line)) for line in text.split("\n")) * size / 72


@functools.cache
def _character_width(character: str) -> float:
    """As a share of the font's size. It is measured between two bars, because a space alone has no ink."""
    font = FontProperties(family="DejaVu Sans", size=100)
    between, bars = (
        text_to_path.get_text_width_height_descent(f"|{each}|", font, False)[0] for each in (character, "")
    )
    return (between - bars) / 100


def wrap(text: str, inches: float, size: float) -> str:
    """The text, broken into lines that fit."""

    def fill(line: str) -> str:
        """An equation, such as n = 32, stays on one line."""
        most = int(1.3 * len(line) * inches / text_width(line, size))
        tries = (
            textwrap.fill(line.replace(" = ", "\0=\0"), characters).replace("\0", " ")
            for characters in range(most, 3, -1)
        )
        return next((each for each in tries if text_width(each, size) <= inches), line)

    return "\n".join(fill(line) if text_width(line, size) > inches else line for line in text.split("\n"))


def colour_map(scale: ColourScale) -> ScalarMappable:
    return ScalarMappable(
        Normalize(scale.low, scale.high), LinearSegmentedColormap.from_list("interp", scale.colours())
    )


def row_names(panel: Intervals, inches: float) -> list[str]:
    return [wrap(name, inches, font_size("ytick.labelsize")) for name in panel.names]


def height_of(panel: Panel, width: float, names_width: float) -> float:
    """In inches, for a panel of this width whose rows' names, if it has any, take at most `names_width`."""
    if isinstance(panel, Text):
        return max(0.5, _LINE * (panel.layout(int(width / _CHARACTER))[2][-1] + 1))
    if isinstance(panel, Network):
        return max(2, (0.25 if width > 1.8 else 0.19) * panel.rows)
    if isinstance(panel, Intervals):
        lines = 1 + max((name.count("\n") for name in row_names(panel, names_width)), default=0)
        return max(0.5, (0.03 + 0.1 * lines) * len(panel.names))
    if not isinstance(panel, Heatmap):
        return float(np.clip(0.68 * width, 0.75, 1.8))
    rows, columns = panel.values.shape
    square_cells = width * rows / columns
    if isinstance(panel, Overlay):
        return square_cells
    if panel.has_names("y"):
        return float(
            np.clip(square_cells, 0.3 if panel.by_position else min(6, 0.08 * rows + 0.15), min(6, 0.5 + 0.17 * rows))
        )
    return float(np.clip(square_cells, min(0.7, 0.1 + 0.1 * rows), min(3, 0.3 + 0.17 * rows)))


def draw_panel(axes: Axes, cell: Cell, width: float, height: float, names_width: float) -> None:
    """The sizes, in inches, decide how many labels fit."""
    panel = cell.panel
    if cell.title:
        axes.set_title(wrap(cell.title, width + 0.05, font_size("axes.titlesize")), **AS_TEXT)
    if cell.x_label:
        axes.set_xlabel(wrap(cell.x_label, width + 0.05, font_size("axes.labelsize")), **AS_TEXT)
    if cell.y_label:
        axes.set_ylabel(wrap(cell.y_label, height + 0.05, font_size("axes.labelsize")), **AS_TEXT)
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
    if not cell.x_ticks:
        axes.tick_params("x", which="both", labelbottom=False, bottom=not isinstance(panel, Heatmap))
    if not cell.y_ticks:
        axes.tick_params("y", labelleft=False, left=not isinstance(panel, Heatmap))


def _listed(series: Series) -> str:
    return series.name and LISTED + series.name


def _fit(labels: Sequence[str], places: Sequence[float], size: float) -> bool:
    """Whether labels that are centred on these places, in inches, keep clear of each other."""
    halves = np.array([text_width(label, size) for label in labels]) / 2
    return bool((np.diff(places) >= halves[1:] + halves[:-1] + 0.03).all())


def _few_ticks(axes: Axes, width: float) -> None:
    """Matplotlib leaves room for numbers of three or four characters, and ours can be longer."""
    longest = max(len(f"{tick:g}") for tick in axes.get_xticks())
    room = int(width / text_width("0" * (longest + 2), font_size("xtick.labelsize")))
    axes.locator_params("x", nbins=int(np.clip(room, 1, 7)))


def _plot(axes: Axes, panel: Plot, width: float) -> None:
    if panel.zero_lines:
        axes.axhline(0, **_RULE)
    if panel.zero_lines and not panel.x_ticks:  # where x is a layer or a unit, its zero is like any other
        axes.axvline(0, **_RULE)
    for series in panel.series:
        _series(axes, series)
    axes.set_ylim(panel.y_range)
    if panel.log_x:
        axes.set_xscale("log")
        axes.minorticks_off()
    if panel.x_ticks:
        axes.set_xticks(panel.x_ticks)
        axes.get_xlim()  # which settles the limits
        places = width * (axes.transScale + axes.transLimits).transform([(tick, 0) for tick in panel.x_ticks])[:, 0]
        labels, last = list(panel.tick_labels), 0
        for at in range(1, len(labels)):
            if _fit([labels[last], labels[at]], [places[last], places[at]], font_size("xtick.labelsize")):
                last = at
            else:
                labels[at] = ""
        axes.set_xticklabels(labels, **AS_TEXT)
    elif not panel.log_x:
        _few_ticks(axes, width)


def _bars(axes: Axes, panel: Bars, width: float) -> None:
    for series in panel.crosses:
        _series(axes, series, markersize=4)
    step = 0.8 / max(1, len(panel.bars))
    whiskers = {"ecolor": BLACK, "elinewidth": 0.6}
    for index, series in enumerate(panel.bars):
        x = np.asarray(series.x) - 0.4 + step * (index + 0.5)
        axes.bar(x, series.y, step, yerr=series.errors(), color=series.colour, label=_listed(series), error_kw=whiskers)
    names, places = list(panel.categories), range(len(panel.categories))
    upright = not _fit(names, [width * place / len(names) for place in places], font_size("xtick.labelsize"))
    if upright and width / len(names) < 0.11 * max(len(name.splitlines()) for name in names):
        names = [name.replace("\n", " ") for name in names]
    axes.set_xticks(places, names, rotation=90 * upright, **AS_TEXT)
    axes.set(xlim=(-0.55, len(names) - 0.45), ylim=panel.y_range)


def _intervals(axes: Axes, panel: Intervals, width: float, names_width: float) -> None:
    axes.axvline(0, **_RULE)
    for series in panel.series:
        face = "white" if series.marker == "ring" else series.colour
        look: dict[str, Any] = {"markersize": 3, "markerfacecolor": face, "markeredgewidth": 0.6, "elinewidth": 0.7}
        axes.errorbar(
            series.y, series.x, xerr=series.errors(), fmt=_MARKERS[series.marker], color=series.colour,
            label=_listed(series), **look,
        )  # fmt: skip
    axes.set_yticks(range(len(panel.names)), row_names(panel, names_width), **AS_TEXT)
    axes.set_ylim(len(panel.names) - 0.5, -0.5)
    _few_ticks(axes, width)


def _series(axes: Axes, series: Series, **style: Any) -> None:
    x, y = np.asarray(series.x), np.asarray(series.y)
    if series.band and series.low is not None and series.high is not None:
        axes.fill_between(x, series.low, series.high, color=series.colour, alpha=0.18, linewidth=0)
    elif series.errors() is not None:
        axes.errorbar(x, y, series.errors(), fmt="none", ecolor=series.colour, elinewidth=0.6)
    ring: dict[str, Any] = (
        {"markersize": 6, "markerfacecolor": "none", "markeredgewidth": 0.6} if series.marker == "ring" else {}
    )
    look: dict[str, Any] = {
        "marker": _MARKERS[series.marker],
        "linestyle": _LINES[series.line],
        "markersize": 2.5,
        "linewidth": 1,
    }
    axes.plot(x, y, color=series.colour, label=_listed(series), **(look | ring | style))


def _network(axes: Axes, panel: Network, width: float) -> None:
    size = 6.5 if width > 1.8 else 5
    for link, x, y in panel.paths():
        axes.plot(
            x, y, "--" if link.dashed else "-", color=link.colour, linewidth=0.4 * size * link.strength, alpha=0.85
        )
    for node in panel.nodes:
        box = {"boxstyle": "round,pad=0.25", "facecolor": node.colour, "edgecolor": "white", "linewidth": 0.5}
        axes.text(*node.at, node.text, color="white", size=size, weight="bold", ha="center", va="center", bbox=box)
    for kind, colour in {link.kind: link.colour for link in panel.links}.items():
        axes.plot([], [], color=colour, label=kind)
    for kind, colour in {node.kind: node.colour for node in panel.nodes if node.kind}.items():
        axes.plot([], [], "s", color=colour, label=kind)
    axes.set(xlim=(0, 1), ylim=(-0.4, panel.rows - 0.6), xticks=[], yticks=[])
    axes.set_axis_off()


def _heatmap(axes: Axes, panel: Heatmap, width: float, height: float) -> None:
    rows, columns = panel.values.shape
    edges = np.arange(columns + 1) - 0.5, np.arange(rows + 1) - 0.5
    colours = colour_map(panel.scale)
    norm = Normalize(*colours.get_clim())
    # Edges in the cells' own colour hide the hairlines that PDF viewers draw between neighbours.
    values = np.ma.masked_invalid(panel.values)
    axes.pcolormesh(*edges, values, cmap=colours.cmap, norm=norm, edgecolors="face", linewidth=0.1)
    dot = min(3.5, 0.48 * 72 * min(width / columns, height / rows))
    for series in panel.marks:
        _series(axes, series, markersize=dot, markeredgecolor="white", markeredgewidth=dot / 7)
    if panel.divider is not None:
        axes.axvline(panel.divider - 0.5, color=BLACK, linewidth=0.6)
    if isinstance(panel, Overlay):
        axes.imshow(panel.tiles(), extent=(-0.5, columns - 0.5, rows - 0.5, -0.5), interpolation="none", zorder=2)
        if panel.focus:
            corner = panel.focus[1] - 0.5, panel.focus[0] - 0.5
            axes.add_patch(Rectangle(corner, 1, 1, fill=False, color=GREEN, linewidth=2, zorder=4, clip_on=False))
    axes.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5))
    for name, axis, length, cells in (("x", axes.xaxis, width, columns), ("y", axes.yaxis, height, rows)):
        shown, labels, size = map_ticks(panel, name, length)
        upright = name == "x" and not _fit(labels, [length * at / cells for at in shown], size)
        axis.set_ticks(shown, labels, size=size, rotation=90 * upright, **AS_TEXT)
    if panel.sides:
        _sides(axes, panel, width)


def map_ticks(panel: Heatmap, axis: str, inches: float) -> tuple[list[int], list[str], float]:
    """The cells that are labelled along an axis of this length, their labels, and the size of those in points."""
    usual = font_size(f"{axis}tick.labelsize")
    room = int(72 * inches / _LEADING / (_SMALLEST_TYPE if panel.has_names(axis) else 0.7 * usual))
    shown, labels = panel.ticks(axis, room)
    return shown, labels, min(usual, 72 * inches / _LEADING / len(shown))


def _sides(axes: Axes, panel: Heatmap, width: float) -> None:
    """As a second row of tick labels."""
    usual, centres = font_size("xtick.labelsize"), panel.side_centres()
    size = min(usual, (width - 0.12) / text_width("".join(panel.sides), 1))
    axes.xaxis.remove_overlapping_locs = False
    axes.tick_params("x", which="minor", length=0, pad=usual + 5.5)
    axes.set_xticks(centres, panel.sides, minor=True, size=size, **AS_TEXT)


def _running_text(axes: Axes, panel: Text, width: float) -> None:
    characters = int(width / _CHARACTER)
    lefts, widths, lines = panel.layout(characters)
    outlines = [0.9 * (index in panel.focus) for index in range(len(lines))]
    fills = colour_map(panel.scale).to_rgba(np.ma.masked_invalid(panel.values))
    axes.barh(lines, widths, 0.85, lefts, color=fills, edgecolor=BLACK, linewidth=outlines)
    font: dict[str, Any] = {"family": "DejaVu Sans Mono", "size": 8, **AS_TEXT}
    for token, left, span, line, ink in zip(panel.tokens, lefts, widths, lines, panel.inks(), strict=True):
        axes.text(left + span / 2, line, token, color=ink, ha="center", va="center", **font)
    axes.set(xlim=(-0.3, characters), ylim=(max(lines[-1] + 0.5, 2), -0.6), xticks=[], yticks=[])
    axes.set_axis_off()
