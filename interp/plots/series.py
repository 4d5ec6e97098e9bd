"""Lines, styles and labels that many figures share."""

import itertools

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


def curve(name: str, rows: pd.DataFrame, x: str, y: str, colour: str, marker: Marker = "circle") -> Series:
    return Series(name, rows[x].astype(float), rows[y], colour, rows[f"{y}_low"], rows[f"{y}_high"], marker, "solid")


def spread(name: str, rows: pd.DataFrame, x: str, y: str) -> list[Series]:
    over = rows.groupby(x)[y].agg(["mean", "min", "max"])
    series = Series(
        name, over.index.astype(float), over["mean"], GREY, over["min"], over["max"], "none", "dashed", True
    )
    return [series] if len(over) else []


def layer_ticks(rows: pd.DataFrame) -> list[float]:
    count = int(rows.layer.max()) + 1
    return list(range(0, count, -(-count // 8)))
