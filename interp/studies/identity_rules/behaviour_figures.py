"""The figures of `interp.evaluate`."""

from collections.abc import Sequence

import pandas as pd

from interp.data.prompts import POOLED
from interp.plots.facets import by_model, grid_columns
from interp.plots.figure import Figure
from interp.plots.panels import Bars, Plot, Series
from interp.plots.series import UNIT_RANGE, counts, curve, rule_styles, styles_of, value_range
from interp.plots.wording import words
from interp.results.catalogue import chart

_BARS = {"accuracy": "correct", "wrong_copy": "wrong\ncopy", "context_copy": "context\ncopy", "other": "other"}
_KINDS_OF_COPY = "A wrong copy is the other candidate; a context copy is an earlier item of the prompt."


def _has_several_shots(table: pd.DataFrame) -> bool:
    return table.groupby("model").shots.nunique().max() > 1


@chart("accuracy", "behaviour", when=_has_several_shots, separates=("rule", "shots"))
def draw_accuracy(table: pd.DataFrame, column: str = "accuracy") -> Figure:
    table = table.dropna(subset="shots")
    styles = rule_styles(table.rule)
    span = value_range(table, column)
    panels = []
    for model, rows in table.groupby("model", sort=False):
        in_order = rows.sort_values("shots")
        series = [curve(rule, in_order[in_order.rule == rule], "shots", column, *styles[rule]) for rule in styles]
        ticks = sorted(rows.shots.unique())
        panels.append(
            Plot(title=model, x_label="shots", y_label=words(column), series=series, x_ticks=ticks, y_range=span)
        )
    caption = ""
    if column == "accuracy":
        caption += "The share of prompts whose top token is correct. "
    if f"{column}_low" in table:
        caption += "Bars are 95% intervals; "
    caption += f"n = {counts(table[table.rule.isin(styles)].n)} a point."
    return Figure(f"{words(column).capitalize()} by shots", caption, panels, grid_columns(len(panels)))


@chart("outcomes", "behaviour", separates=("rule", "shots"))
def draw_outcomes(table: pd.DataFrame, column: str | None = None) -> Figure:
    """Draw the share of each kind of answer, or else one column, at each model's most shots."""
    most_shots = table.groupby("model").shots.transform("max")
    table = table[table.shots.isna() | (table.shots == most_shots)]
    styles = rule_styles(table.rule)
    table = table[table.rule.isin(styles)]
    columns = {column: words(column)} if column else _BARS
    label = words(column) if column else "share of prompts"
    is_share = column is None or value_range(table, column) is not None
    panels = []
    for model, rows in table.groupby("model", sort=False):
        title = model if rows.shots.isna().all() else f"{model}\n{rows.shots.max():g}-shot"
        series = [bars_of_row(row.rule, row, list(columns), styles[row.rule][0]) for _, row in rows.iterrows()]
        span = (0, 1.03) if is_share else None
        panels.append(Bars(title=title, y_label=label, series=series, categories=list(columns.values()), y_range=span))
    caption = "" if column else f"What the top token is. {_KINDS_OF_COPY} "
    if column is None or f"{column}_low" in table:
        caption += "Bars are 95% intervals; "
    return by_model("Outcomes", f"{caption}n = {counts(table.n)} a rule.", panels)


def bars_of_row(name: str, row: pd.Series, columns: Sequence[str], colour: str) -> Series:
    """Make a bar, with its interval, for each of these columns of one row."""
    heights = [row[column] for column in columns]
    low = [row.get(f"{column}_low", row[column]) for column in columns]
    high = [row.get(f"{column}_high", row[column]) for column in columns]
    return Series(name, list(range(len(columns))), heights, colour, low, high, "none")


@chart("by-similarity", "similarity")
def draw_similarity(table: pd.DataFrame, column: str | None = None) -> Figure:
    table = table[table.rule == POOLED].sort_values("similarity", kind="stable")
    columns = {column: words(column)} if column else _BARS
    styles = styles_of(pd.Series(list(columns)))
    panels = []
    for (model, shots), rows in table.groupby(["model", "shots"], sort=False):
        series = [
            curve(label.replace("\n", " "), rows, "similarity", name, *styles[name]) for name, label in columns.items()
        ]
        panels.append(
            Plot(
                title=f"{model}\n{shots}-shot",
                x_label="similarity of items",
                y_label=words(column) if column else "share of prompts",
                series=series,
                y_range=value_range(table, column) if column else UNIT_RANGE,
            )
        )
    caption = "" if column else f"What the top token is, as the items' embeddings are made alike. {_KINDS_OF_COPY} "
    if column is None or f"{column}_low" in table:
        caption += "Bars are 95% intervals; "
    caption += f"n = {counts(table.n)} a point."
    return by_model("Answers by similarity", caption, panels)
