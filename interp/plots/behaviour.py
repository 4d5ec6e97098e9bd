"""Figures of behaviour."""

import itertools

import pandas as pd

from interp.plots.facets import by_model, grid_columns
from interp.plots.figure import Figure
from interp.plots.panels import BLACK, BLUE, GREEN, ORANGE, PURPLE, SKY, VERMILION, Bars, Marker, Plot, Series
from interp.plots.wording import words

UNIT_RANGE = (-0.03, 1.03)
_OUTCOMES = {"accuracy": "correct", "wrong_copy": "wrong\ncopy", "context_copy": "context\ncopy", "other": "other"}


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


def accuracy_by_shots(table: pd.DataFrame, column: str = "accuracy") -> Figure:
    table = table.dropna(subset="shots")
    styles, panels = rule_styles(table.rule), []
    span = UNIT_RANGE if table[column].between(0, 1).all() else None
    for model, rows in table.groupby("model", sort=False):
        series = []
        for rule, (colour, marker) in styles.items():
            part = rows[rows.rule == rule].sort_values("shots")
            low, high = part.get(f"{column}_low"), part.get(f"{column}_high")
            series.append(Series(rule, part.shots, part[column], colour, low, high, marker, "solid"))
        ticks = sorted(rows.shots.unique())
        panels.append(
            Plot(title=model, x_label="shots", y_label=words(column), series=series, x_ticks=ticks, y_range=span)
        )
    caption = "The share of prompts whose top token is correct. " * (column == "accuracy")
    caption += "Bars are 95% intervals; " * (f"{column}_low" in table)
    caption += f"n = {counts(table[table.rule.isin(styles)].n)} a point."
    return Figure(f"{words(column).capitalize()} by shots", caption, panels, grid_columns(len(panels)))


def outcomes(table: pd.DataFrame) -> Figure:
    table = table[table.shots.isna() | (table.shots == table.groupby("model").shots.transform("max"))]
    styles, panels = rule_styles(table.rule), []
    for model, rows in table.groupby("model", sort=False):
        title = model if rows.shots.isna().all() else f"{model}\n{rows.shots.max():g}-shot"
        series = []
        for row in (row for _, row in rows.iterrows() if row.rule in styles):
            share, low, high = ([row[f"{outcome}{end}"] for outcome in _OUTCOMES] for end in ("", "_low", "_high"))
            series.append(Series(row.rule, list(range(len(_OUTCOMES))), share, styles[row.rule][0], low, high, "none"))
        panels.append(
            Bars(
                title=title,
                y_label="share of prompts",
                series=series,
                categories=list(_OUTCOMES.values()),
                y_range=(0, 1.03),
            )
        )
    caption = (
        "What the top token is. A wrong copy is the other candidate; a context copy is an earlier item of the prompt. "
        f"Bars are 95% intervals; n = {counts(table[table.rule.isin(styles)].n)} a rule."
    )
    return by_model("Outcomes", caption, panels)
