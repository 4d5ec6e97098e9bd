"""Lines, styles and labels that many figures share."""

import itertools
from typing import Any

import numpy as np
import pandas as pd

from interp.plots.panels import BLACK, BLUE, GREEN, GREY, ORANGE, PURPLE, SKY, VERMILION, Marker, Series

UNIT_RANGE = (-0.03, 1.03)


def styles_of(names: pd.Series) -> dict[str, tuple[str, Marker]]:
    """A colour and marker for each name."""
    markers: list[Marker] = ["circle", "square", "diamond", "triangle"]
    styles = zip(itertools.cycle([BLUE, ORANGE, GREEN, VERMILION, SKY, PURPLE]), itertools.cycle(markers))
    return dict(zip(names.unique(), styles, strict=False))


def rule_styles(rules: pd.Series) -> dict[str, tuple[str, Marker]]:
    """The pooled rule is drawn only where there is no other."""
    return styles_of(rules[rules != "all"]) or {"all": (BLACK, "circle")}


def counts(n: pd.Series) -> str:
    return f"{n.min()}" if n.min() == n.max() else f"{n.min()} to {n.max()}"


def points(
    name: str, rows: pd.DataFrame, x: Any, y: str, colour: str, marker: Marker = "circle", **style: Any
) -> Series:
    """A column, with its interval if the table has one. `x` is another column, or the places themselves."""
    places = rows[x].astype(float) if isinstance(x, str) else x
    return Series(name, places, rows[y], colour, rows.get(f"{y}_low"), rows.get(f"{y}_high"), marker, **style)


def curve(
    name: str, rows: pd.DataFrame, x: str, y: str, colour: str, marker: Marker = "circle", band: bool = False
) -> Series:
    return points(name, rows, x, y, colour, marker, line="solid", band=band)


def bars(name: str, rows: pd.DataFrame, y: str, colour: str) -> Series:
    return points(name, rows, np.arange(len(rows)), y, colour, "none")


def spread(name: str, rows: pd.DataFrame, x: str, y: str) -> list[Series]:
    over = rows.groupby(x)[y].agg(["mean", "min", "max"])
    series = Series(
        name, over.index.astype(float), over["mean"], GREY, over["min"], over["max"], "none", "dashed", True
    )
    return [series] if len(over) else []


def layer_ticks(rows: pd.DataFrame) -> list[float]:
    count = int(rows.layer.max()) + 1
    return list(range(0, count, -(-count // 8)))
