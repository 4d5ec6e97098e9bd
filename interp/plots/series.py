"""Lines, styles and labels that many figures share."""

import itertools
import math
from typing import Any

import numpy as np
import pandas as pd

from interp.plots.panels import BLACK, BLUE, GREEN, GREY, ORANGE, PURPLE, SKY, VERMILION, Marker, Range, Series

COLOURS = [BLUE, ORANGE, GREEN, VERMILION, SKY, PURPLE]
MARKERS: list[Marker] = ["circle", "square", "diamond", "triangle"]
UNIT_RANGE = (-0.03, 1.03)
_NOT_SHARES = ("effect", "margin", "kl", "loss", "entropy")


def value_range(table: pd.DataFrame, column: str) -> Range | None:
    """Give the whole range from 0 to 1 for a column of shares, and otherwise leave the range to the values."""
    is_share = table[column].dropna().between(0, 1).all() and not column.startswith(_NOT_SHARES)
    return UNIT_RANGE if is_share else None


def styles_of(names: pd.Series) -> dict[str, tuple[str, Marker]]:
    """Give each name a colour and a marker."""
    styles = zip(itertools.cycle(COLOURS), itertools.cycle(MARKERS))
    return dict(zip(names.unique(), styles, strict=False))


def rule_styles(rules: pd.Series) -> dict[str, tuple[str, Marker]]:
    """Give each rule a colour and a marker. The pooled rule is drawn only where there is no other."""
    return styles_of(rules[rules != "all"]) or {"all": (BLACK, "circle")}


def counts(n: pd.Series) -> str:
    """Write sample sizes as one number or, if they differ, as a range."""
    return f"{n.min()}" if n.min() == n.max() else f"{n.min()} to {n.max()}"


def points(
    name: str, rows: pd.DataFrame, x: Any, y: str, colour: str, marker: Marker = "circle", **style: Any
) -> Series:
    """Make a series of a column, with its interval if it has one. `x` is another column, or the places themselves."""
    places = rows[x].astype(float) if isinstance(x, str) else x
    return Series(name, places, rows[y], colour, rows.get(f"{y}_low"), rows.get(f"{y}_high"), marker, **style)


def curve(
    name: str, rows: pd.DataFrame, x: str, y: str, colour: str, marker: Marker = "circle", band: bool = False
) -> Series:
    has_width = len(rows) > 1  # a band around one point could not be seen
    return points(name, rows, x, y, colour, marker, line="solid", band=band and has_width)


def bars(name: str, rows: pd.DataFrame, y: str, colour: str) -> Series:
    return points(name, rows, np.arange(len(rows)), y, colour, "none")


def spread(name: str, rows: pd.DataFrame, x: str, y: str) -> list[Series]:
    """Make a dashed line of the mean of `y` at each `x`, in a band over its range. Without rows, there is no series."""
    summary = rows.groupby(x)[y].agg(["mean", "min", "max"])
    if summary.empty:
        return []
    places = summary.index.astype(float)
    low, high = summary["min"], summary["max"]
    means = summary["mean"].rename(y)
    return [Series(name, places, means, GREY, low, high, marker="none", line="dashed", band=True)]


def layer_ticks(rows: pd.DataFrame) -> list[float]:
    n_layers = int(rows.layer.max()) + 1
    return list(range(0, n_layers, math.ceil(n_layers / 8)))
