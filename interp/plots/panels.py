"""The kinds of panel. They hold data alone, and each renderer draws all of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

# Okabe and Ito's palette, which readers with colour blindness can tell apart.
BLUE, VERMILION, GREEN, ORANGE, SKY, PURPLE = "#0072B2", "#D55E00", "#009E73", "#E69F00", "#56B4E9", "#CC79A7"
BLACK, GREY = "#222222", "#8A8A8A"

Marker = Literal["circle", "square", "diamond", "ring", "none"]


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
    labels: Sequence[str] = ()  # shown on hover
    annotate: bool = False  # and printed beside the points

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
    y_range: tuple[float, float] | None = None
    zero_lines: bool = False


@dataclass(frozen=True, kw_only=True)
class Bars(Panel):
    """Grouped bars. A series's x indexes the categories."""

    series: Sequence[Series]
    categories: Sequence[str]
    y_range: tuple[float, float] | None = None


@dataclass(frozen=True, kw_only=True)
class Heatmap(Panel):
    """Row 0 is at the top. Cells are placed by index, so a repeated label keeps its own row or column."""

    values: NDArray[np.float64]  # NaN is left blank
    x_ticks: Sequence[str]
    y_ticks: Sequence[str]
    marks: Sequence[Series] = ()  # x is the column, y the row
    divider: int | None = None  # a line before this column
    tokens: bool = False  # the ticks are text, so all are shown, and the cells are square


@dataclass(frozen=True)
class ColourScale:
    """Shared by all the heatmaps of a figure."""

    label: str
    low: float
    high: float

    @classmethod
    def fitted(cls, label: str, arrays: Sequence[NDArray[np.float64]], signed: bool) -> "ColourScale":
        """Centred on zero if the values are `signed`, and from zero otherwise."""
        reach = max(float(np.abs(array[np.isfinite(array)]).max(initial=0)) for array in arrays) or 1.0
        return cls(label, -reach if signed else 0.0, reach)

    def colours(self) -> list[str]:
        """Evenly spaced, from low to high."""
        from matplotlib import colormaps, colors

        scale = colormaps["RdBu_r" if self.low < 0 else "Purples"]
        return [colors.to_hex(scale(step)) for step in np.linspace(0, 1, 17)]


def shown_ticks(panel: Heatmap, ticks: Sequence[str], most: int) -> list[int]:
    """The indices to label: every token, but only as many numbers as fit."""
    return list(range(0, len(ticks), 1 if panel.tokens else -(-len(ticks) // most)))
