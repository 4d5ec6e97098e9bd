"""The kinds of panel. They hold data alone, and each renderer draws all of them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

# Okabe and Ito's palette, which readers with colour blindness can tell apart.
BLUE, VERMILION, GREEN, ORANGE, SKY, PURPLE = "#0072B2", "#D55E00", "#009E73", "#E69F00", "#56B4E9", "#CC79A7"
BLACK, GREY = "#222222", "#8A8A8A"

Marker = Literal["circle", "square", "diamond", "triangle", "ring", "cross", "none"]


@dataclass(frozen=True)
class Series:
    """Points, with an interval on y. Series of one name share a legend entry."""

    name: str
    x: ArrayLike
    y: ArrayLike
    colour: str
    low: ArrayLike | None = None
    high: ArrayLike | None = None
    marker: Marker = "circle"
    line: Literal["solid", "dashed", "none"] = "none"
    band: bool = False  # draw the interval as a band, not as bars
    labels: Sequence[str] = ()  # each point's own name on hover, such as "head 9.6" or "seed 3"

    def errors(self) -> NDArray[np.float64] | None:
        """The interval's reach below and above y, [2, point]."""
        if self.low is None or self.high is None:
            return None
        y, low, high = (np.asarray(values, dtype=float) for values in (self.y, self.low, self.high))
        return np.nan_to_num(np.stack([y - low, high - y])).clip(min=0)


@dataclass(frozen=True, kw_only=True)
class Panel:
    title: str = ""
    x_label: str = ""
    y_label: str = ""


@dataclass(frozen=True, kw_only=True)
class Plot(Panel):
    """Lines or a scatter, as its series say."""

    series: Sequence[Series]
    x_ticks: Sequence[float] = ()
    x_names: Sequence[str] = ()  # of those ticks; by default, their values
    log_x: bool = False
    y_range: tuple[float, float] | None = None
    zero_lines: bool = False

    @property
    def tick_labels(self) -> Sequence[str]:
        return self.x_names or [f"{tick:g}" for tick in self.x_ticks]


@dataclass(frozen=True, kw_only=True)
class Bars(Panel):
    """Grouped bars. A series's x indexes the categories. One whose marker is a cross is drawn as crosses."""

    series: Sequence[Series]
    categories: Sequence[str]
    y_range: tuple[float, float] | None = None

    @property
    def bars(self) -> list[Series]:
        return [series for series in self.series if series.marker != "cross"]

    @property
    def crosses(self) -> list[Series]:
        return [series for series in self.series if series.marker == "cross"]


@dataclass(frozen=True, kw_only=True)
class Intervals(Panel):
    """Estimates drawn across the page, one named row each. A series's x is its row, from the top, and y its value."""

    series: Sequence[Series]
    names: Sequence[str]


@dataclass(frozen=True)
class Node:
    text: str
    at: tuple[float, float]  # across the panel from 0 to 1, and its row from the bottom
    kind: str  # for the legend, unless it is empty
    colour: str


_BENDS = sorted((0.03 * step for step in range(-8, 9)), key=abs)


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
        along = np.linspace(0, 1, 49)
        x, y = (start + (end - start) * along for start, end in zip(self.start, self.end, strict=True))
        return x + bend * np.sin(np.pi * along), y


@dataclass(frozen=True, kw_only=True)
class Network(Panel):
    """A graph in rows."""

    nodes: Sequence[Node]
    links: Sequence[Link]

    @property
    def rows(self) -> int:
        return 1 + int(max((node.at[1] for node in self.nodes), default=0))

    def paths(self) -> list[tuple[Link, NDArray[np.float64], NDArray[np.float64]]]:
        """Each link as a curve, bent no more than it takes to miss other nodes and links between the same two."""
        taken: dict[tuple[tuple[float, float], ...], list[float]] = {}
        for link in self.links:
            bends = taken.setdefault((link.start, link.end), [])
            free = (bend for bend in _BENDS if bend not in bends)
            bends.append(min(free, key=lambda bend: self._nodes_hit(link, bend)))
        return [(link, *link.path(taken[link.start, link.end].pop(0))) for link in self.links]

    def _nodes_hit(self, link: Link, bend: float) -> float:
        x, y = link.path(bend)
        if x.min() < 0 or x.max() > 1:
            return np.inf
        others = np.array([node.at for node in self.nodes if node.at not in (link.start, link.end)]).reshape(-1, 2)
        return float(((np.abs(x - others[:, :1]) < 0.055) & (np.abs(y - others[:, 1:]) < 0.3)).any(1).sum())


@dataclass(frozen=True)
class ColourScale:
    """Panels with equal scales share one colour bar."""

    label: str
    low: float
    high: float

    @classmethod
    def fitted(cls, label: str, arrays: Sequence[NDArray[np.float64]], signed: bool) -> "ColourScale":
        """Centred on zero if the values are `signed`, and from zero otherwise."""
        reach = max(float(np.abs(array[np.isfinite(array)]).max(initial=0)) for array in arrays) or 1.0
        return cls(label, -reach if signed else 0.0, reach)

    def colours(self) -> list[str]:
        """Evenly spaced, from low to high. On a scale with negative values, zero is white."""
        from matplotlib import colormaps, colors

        if self.low >= 0:
            return [colors.to_hex(each) for each in colormaps["Purples"](np.linspace(0, 1, 17))]
        steps = np.linspace(self.low, self.high, 17 if self.low == -self.high else 129) / max(-self.low, self.high)
        return [colors.to_hex(each) for each in colormaps["RdBu_r"]((1 + steps) / 2)]


@dataclass(frozen=True, kw_only=True)
class Coloured(Panel):
    values: NDArray[np.float64]  # NaN is left blank
    scale: ColourScale


@dataclass(frozen=True, kw_only=True)
class Heatmap(Coloured):
    """Row 0 is at the top. Cells are placed by index, so a repeated label keeps its own row or column."""

    x_ticks: Sequence[str]
    y_ticks: Sequence[str]
    marks: Sequence[Series] = ()  # x is the column, y the row
    divider: int | None = None  # a line before this column
    sides: Sequence[str] = ()  # the names of what lies before and after the divider
    tokens: Literal["", "x", "xy"] = ""  # the axes whose ticks are a prompt's tokens
    named: str = ""  # other axes, of x and y, whose ticks are names: unlike numbers, one does not imply the next
    descriptions: NDArray[np.object_] | None = None  # of each cell on hover; by default its row, column and value

    @property
    def by_position(self) -> bool:
        """Whether positions stand in for the tokens where those do not fit."""
        return self.tokens == "xy"

    def has_names(self, axis: str) -> bool:
        return axis in self.tokens + self.named

    def ticks(self, axis: str, room: int) -> tuple[list[int], list[str]]:
        """Which cells to label, and how, where `room` labels fit."""
        labels = self.x_ticks if axis == "x" else self.y_ticks
        all_fit = self.has_names(axis) and len(labels) <= room
        shown = list(range(0, len(labels), 1 if all_fit else round_step(len(labels) / max(2, min(16, room // 2)))))
        if self.by_position and not all_fit:
            return shown, list(map(str, shown))
        longest = 14 if self.by_position else 30
        return shown, [labels[at] if len(labels[at]) <= longest else f"{labels[at][: longest - 1]}…" for at in shown]

    def side_centres(self) -> list[float]:
        edges = [0, self.divider or 0, self.values.shape[1]]
        return [(start + end - 1) / 2 for start, end in itertools.pairwise(edges)]


def round_step(least: float) -> int:
    """The smallest step between ticks, of at least this size, that is easy to count in."""
    return next(step for power in itertools.count() for each in (1, 2, 4, 5) if (step := each * 10**power) >= least)


@dataclass(frozen=True, kw_only=True)
class Overlay(Heatmap):
    """An image's patches, each framed and tinted by its value."""

    image: NDArray[np.uint8]  # [height, width, RGB]
    focus: tuple[int, int] | None  # the row and column of the patch that is outlined

    def tiles(self) -> NDArray[np.uint8]:
        """What lies over the cells: the image in RGBA, cut apart so that each cell shows around its patch."""
        rows, columns = self.values.shape
        patches = self.image.reshape(rows, -1, columns, self.image.shape[1] // columns, 3)
        patches = np.concatenate([patches, np.full_like(patches[..., :1], 215)], axis=-1)
        height, width = (-(-patches.shape[axis] // 4) for axis in (1, 3))
        framed = np.pad(patches, ((0, 0), (height, height), (0, 0), (width, width), (0, 0)))
        return framed.reshape(rows * framed.shape[1], -1, 4)


@dataclass(frozen=True, kw_only=True)
class Text(Coloured):
    """Running text, each token on the colour of its value."""

    tokens: Sequence[str]
    breaks: Sequence[int]  # a line ends after these
    focus: Sequence[int]  # these are outlined

    def layout(self, characters: int) -> tuple[list[float], list[float], list[int]]:
        """Each token's left edge and width, in characters, and its line."""
        lefts, lines, left, line = [], [], 0.0, 0
        widths = [min(len(token) + 0.7, characters) for token in self.tokens]
        for index, width in enumerate(widths):
            if left + width > characters or index - 1 in self.breaks:
                left, line = 0.0, line + 1
            lefts.append(left)
            lines.append(line)
            left += width + 0.2
        return lefts, widths, lines

    def inks(self) -> list[str]:
        """White on the dark ends of the scale."""
        return ["#FFFFFF" if abs(value) > 0.6 * self.scale.high else BLACK for value in self.values]


@dataclass(frozen=True, repr=False, eq=False)
class Layout:
    """All that a renderer needs of a figure."""

    title: str
    caption: str
    panels: Sequence[Panel]  # row by row
    columns: int

    @property
    def scales(self) -> list[ColourScale]:
        return list(dict.fromkeys(panel.scale for panel in self.panels if isinstance(panel, Coloured)))

    @property
    def rows(self) -> int:
        return -(-len(self.panels) // self.columns)
