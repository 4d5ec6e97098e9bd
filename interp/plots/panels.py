"""The kinds of panel. They hold data alone, and each renderer draws all of them."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

# Okabe and Ito's palette, which readers with colour blindness can tell apart.
BLUE = "#0072B2"
VERMILION = "#D55E00"
GREEN = "#009E73"
ORANGE = "#E69F00"
SKY = "#56B4E9"
PURPLE = "#CC79A7"
BLACK = "#222222"
GREY = "#8A8A8A"

Marker = Literal["circle", "square", "diamond", "triangle", "ring", "cross", "none"]
Line = Literal["solid", "dashed", "dotted", "dashdot", "none"]
Range = tuple[float, float]


@dataclass(frozen=True)
class Series:
    """A series is some points, with an interval on y. Series of one name share a legend entry."""

    name: str
    x: ArrayLike
    y: ArrayLike
    colour: str
    low: ArrayLike | None = None
    high: ArrayLike | None = None
    marker: Marker = "circle"
    line: Line = "none"
    band: bool = False  # draw the interval as a band, not as bars
    labels: Sequence[str] = ()  # each point's own name on hover, such as "head 9.6" or "seed 3"
    group: str = ""  # where figures were overlaid, the one that it came from, such as a model
    tint: float = 0  # how much lighter than its group's colour it is, from 0 to 1

    def errors(self) -> NDArray[np.float64] | None:
        """Give the interval's reach below and above y, as [2, point]."""
        if self.low is None or self.high is None:
            return None
        y = np.asarray(self.y, dtype=float)
        low = np.asarray(self.low, dtype=float)
        high = np.asarray(self.high, dtype=float)
        return np.nan_to_num(np.stack([y - low, high - y])).clip(min=0)


@dataclass(frozen=True)
class Threshold:
    """A threshold is a dashed line at one value. Thresholds of one name share a legend entry."""

    value: float
    name: str = "threshold"
    row: int | None = None  # in a panel of intervals, the only row that it crosses


@dataclass(frozen=True, kw_only=True)
class Panel:
    title: str = ""
    x_label: str = ""
    y_label: str = ""


@dataclass(frozen=True, kw_only=True)
class Plot(Panel):
    """A plot has lines or a scatter, as its series say."""

    series: Sequence[Series]
    x_ticks: Sequence[float] = ()
    x_names: Sequence[str] = ()  # of those ticks; by default, their values
    log_x: bool = False
    x_range: Range | None = None
    y_range: Range | None = None
    zero_lines: bool = False
    thresholds: Sequence[Threshold] = ()

    @property
    def tick_labels(self) -> Sequence[str]:
        return self.x_names or [f"{tick:g}" for tick in self.x_ticks]


@dataclass(frozen=True, kw_only=True)
class Bars(Panel):
    """Bars stand in groups. A series's x indexes the categories. One whose marker is a cross is drawn as crosses."""

    series: Sequence[Series]
    categories: Sequence[str]
    y_range: Range | None = None
    thresholds: Sequence[Threshold] = ()

    @property
    def bars(self) -> list[Series]:
        return [series for series in self.series if series.marker != "cross"]

    @property
    def crosses(self) -> list[Series]:
        return [series for series in self.series if series.marker == "cross"]


@dataclass(frozen=True, kw_only=True)
class Intervals(Panel):
    """Estimates lie across the page, one named row each. A series's x is its row, from the top, and y its value."""

    series: Sequence[Series]
    names: Sequence[str]
    x_range: Range | None = None
    zero_line: bool = True
    thresholds: Sequence[Threshold] = ()

    @property
    def most_in_a_row(self) -> int:
        return max(self._points_by_row().values(), default=1)

    def _points_by_row(self) -> Counter[int]:
        return Counter(round(row) for series in self.series for row in np.asarray(series.x, dtype=float))

    def places(self) -> list[list[float]]:
        """Give each series's places down the panel. Points that share a row lie one under another within it."""
        totals = self._points_by_row()
        placed: Counter[int] = Counter()
        places = []
        for series in self.series:
            of_series = []
            for row in map(round, np.asarray(series.x, dtype=float)):
                of_series.append(row + 0.7 * ((placed[row] + 0.5) / totals[row] - 0.5))
                placed[row] += 1
            places.append(of_series)
        return places


@dataclass(frozen=True)
class Node:
    text: str
    at: tuple[float, float]  # across the panel from 0 to 1, and its row from the bottom
    kind: str  # for the legend, unless it is empty
    colour: str


_BENDS = sorted((0.03 * step for step in range(-8, 9)), key=abs)  # the straightest first


@dataclass(frozen=True)
class Link:
    start: tuple[float, float]
    end: tuple[float, float]
    kind: str
    colour: str
    strength: float  # from 0 to 1
    dashed: bool = False
    label: str = ""  # shown on hover

    def path(self, bend: float) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Give the x and y of points along the link, when its middle is moved sideways by `bend`."""
        along = np.linspace(0, 1, 49)
        x = self.start[0] + (self.end[0] - self.start[0]) * along
        y = self.start[1] + (self.end[1] - self.start[1]) * along
        return x + bend * np.sin(np.pi * along), y


@dataclass(frozen=True, kw_only=True)
class Network(Panel):
    """A network is a graph whose nodes lie in rows."""

    nodes: Sequence[Node]
    links: Sequence[Link]

    @property
    def rows(self) -> int:
        return 1 + int(max((node.at[1] for node in self.nodes), default=0))

    def paths(self) -> list[tuple[Link, NDArray[np.float64], NDArray[np.float64]]]:
        """Give each link's curve, bent no more than it takes to miss other nodes and links between the same two."""
        bends_by_ends: dict[tuple[tuple[float, float], ...], list[float]] = {}
        paths = []
        for link in self.links:
            taken_bends = bends_by_ends.setdefault((link.start, link.end), [])
            free_bends = [bend for bend in _BENDS if bend not in taken_bends]
            best_bend = min(free_bends, key=lambda bend: self._nodes_hit(link, bend))
            taken_bends.append(best_bend)
            x, y = link.path(best_bend)
            paths.append((link, x, y))
        return paths

    def _nodes_hit(self, link: Link, bend: float) -> float:
        """Count the other nodes that a link would cross. Leaving the panel is worse than any number of those."""
        x, y = link.path(bend)
        if x.min() < 0 or x.max() > 1:
            return np.inf
        others = np.array([node.at for node in self.nodes if node.at not in (link.start, link.end)]).reshape(-1, 2)
        is_near_across = np.abs(x - others[:, :1]) < 0.055  # [node, point of the path]
        is_near_in_height = np.abs(y - others[:, 1:]) < 0.3
        is_hit = (is_near_across & is_near_in_height).any(1)
        return float(is_hit.sum())


@dataclass(frozen=True)
class ColourScale:
    """Panels with equal scales share one colour bar."""

    label: str
    low: float
    high: float
    palette: str = ""  # the name of a Matplotlib colour map, in place of the usual one

    @classmethod
    def fitted(cls, label: str, arrays: Sequence[NDArray[np.float64]], signed: bool) -> "ColourScale":
        """Make a scale that holds every value. It is centred on zero if they are `signed`, and else starts there."""
        reaches = [float(np.abs(array[np.isfinite(array)]).max(initial=0)) for array in arrays]
        reach = max(reaches) or 1.0
        return cls(label, -reach if signed else 0.0, reach)

    def colours(self) -> list[str]:
        """List evenly spaced colours, from low to high. On a scale with negative values, zero is white."""
        from matplotlib import colormaps, colors

        if self.low >= 0:
            shades = colormaps[self.palette or "Purples"](np.linspace(0, 1, 17))
        else:
            count = 17 if self.low == -self.high else 129
            steps = np.linspace(self.low, self.high, count) / max(-self.low, self.high)
            shades = colormaps[self.palette or "RdBu_r"]((1 + steps) / 2)
        return [colors.to_hex(shade) for shade in shades]

    def inks(self, values: NDArray[np.float64]) -> NDArray[np.str_]:
        """Give the colour of letters on each value's colour: white where that is dark, and otherwise black."""
        from matplotlib import colors

        brightness = colors.to_rgba_array(self.colours())[:, :3] @ [0.299, 0.587, 0.114]
        behind = np.interp(values, np.linspace(self.low, self.high, len(brightness)), brightness)
        return np.where(behind < 0.5, "#FFFFFF", BLACK)


@dataclass(frozen=True, kw_only=True)
class Coloured(Panel):
    values: NDArray[np.float64]  # NaN is left blank
    scale: ColourScale


@dataclass(frozen=True, kw_only=True)
class Heatmap(Coloured):
    """A map has row 0 at the top. Cells are placed by index, so a repeated label keeps its own row or column."""

    x_ticks: Sequence[str]
    y_ticks: Sequence[str]
    marks: Sequence[Series] = ()  # x is the column, y the row
    divider: int | None = None  # a line before this column
    sides: Sequence[str] = ()  # the names of what lies before and after the divider
    tokens: Literal["", "x", "xy"] = ""  # the axes whose ticks are a prompt's tokens
    named: str = ""  # other axes, of x and y, whose ticks are names: unlike numbers, one does not imply the next
    descriptions: NDArray[np.object_] | None = None  # of each cell on hover; by default its row, column and value
    texts: NDArray[np.object_] | None = None  # written in the cells, where they fit

    @property
    def by_position(self) -> bool:
        """Say whether positions stand in for the tokens where those do not fit."""
        return self.tokens == "xy"

    def has_names(self, axis: str) -> bool:
        return axis in self.tokens + self.named

    def ticks(self, axis: str, room: int) -> tuple[list[int], list[str]]:
        """Choose the cells to label along an axis that has room for `room` labels, and give their labels."""
        labels = self.x_ticks if axis == "x" else self.y_ticks
        all_fit = self.has_names(axis) and len(labels) <= room
        most_labels = max(2, min(16, room // 2))
        step = 1 if all_fit else round_step(len(labels) / most_labels)
        shown = list(range(0, len(labels), step))
        if self.by_position and not all_fit:
            return shown, list(map(str, shown))
        longest = 14 if self.by_position else 30
        return shown, [_cut_short(labels[index], longest) for index in shown]

    def cell_texts(self, characters: int) -> list[tuple[int, int, str, str]]:
        """Give the row, column, text and ink of each cell that has a text, which is cut to this many characters."""
        if self.texts is None:
            return []
        inks = self.scale.inks(self.values)
        return [
            (row, column, _cut_short(text, characters), str(inks[row, column]))
            for (row, column), text in np.ndenumerate(self.texts)
            if text
        ]

    def side_centres(self) -> list[float]:
        edges = [0, self.divider or 0, self.values.shape[1]]
        return [(start + end - 1) / 2 for start, end in itertools.pairwise(edges)]


def _cut_short(label: str, longest: int) -> str:
    return label if len(label) <= longest else f"{label[: longest - 1]}…"


def round_step(least: float) -> int:
    """Give the smallest step between ticks, of at least this size, that is easy to count in."""
    power_of_ten = 1
    while True:
        for multiple in (1, 2, 4, 5):
            if multiple * power_of_ten >= least:
                return multiple * power_of_ten
        power_of_ten *= 10


@dataclass(frozen=True, kw_only=True)
class Overlay(Heatmap):
    """An overlay shows an image's patches, each framed and tinted by its value."""

    image: NDArray[np.uint8]  # [height, width, RGB]
    focus: tuple[int, int] | None  # the row and column of the patch that is outlined

    def tiles(self) -> NDArray[np.uint8]:
        """Give what lies over the cells: the image in RGBA, cut apart so that each cell shows around its patch."""
        rows, columns = self.values.shape
        patch_width = self.image.shape[1] // columns
        patches = self.image.reshape(rows, -1, columns, patch_width, 3)  # [row, y, column, x, RGB]
        opacity = np.full_like(patches[..., :1], 215)
        patches = np.concatenate([patches, opacity], axis=-1)
        frame_height = math.ceil(patches.shape[1] / 4)
        frame_width = math.ceil(patch_width / 4)
        framed = np.pad(patches, ((0, 0), (frame_height, frame_height), (0, 0), (frame_width, frame_width), (0, 0)))
        return framed.reshape(rows * framed.shape[1], -1, 4)


@dataclass(frozen=True, kw_only=True)
class Text(Coloured):
    """Running text has each token on the colour of its value."""

    tokens: Sequence[str]
    breaks: Sequence[int]  # a line ends after these
    focus: Sequence[int]  # these are outlined

    def layout(self, characters: int) -> tuple[list[float], list[float], list[int]]:
        """Give each token's left edge and width, in characters, and its line, where a line has this many."""
        lefts = []
        lines = []
        left = 0.0
        line = 0
        widths = [min(len(token) + 0.7, characters) for token in self.tokens]
        for index, width in enumerate(widths):
            if left + width > characters or index - 1 in self.breaks:
                left = 0.0
                line += 1
            lefts.append(left)
            lines.append(line)
            left += width + 0.2
        return lefts, widths, lines

    def count_lines(self, characters: int) -> int:
        _, _, lines = self.layout(characters)
        return lines[-1] + 1

    def inks(self) -> list[str]:
        """Give the colour of each token's letters."""
        return list(map(str, self.scale.inks(self.values)))


@dataclass(frozen=True, repr=False, eq=False)
class Layout:
    """A layout holds all that a renderer needs of a figure."""

    title: str
    caption: str
    panels: Sequence[Panel]  # row by row
    columns: int
    note: str = ""  # what was selected or pooled, which is printed even without the title and the caption
    keeps_title: bool = False  # whether the title is printed even without the caption, as one that a user set is

    def note_under(self, title: str) -> str:
        """Give the note, less what a title that is printed above it already says."""
        clauses = self.note.split("; ")
        return "; ".join(clause for clause in clauses if not f" {title.lower()}".endswith(f" {clause.lower()}"))

    @property
    def scales(self) -> list[ColourScale]:
        return list(dict.fromkeys(panel.scale for panel in self.panels if isinstance(panel, Coloured)))

    @property
    def rows(self) -> int:
        return math.ceil(len(self.panels) / self.columns)
