"""The figures of `interp.rescue`."""

from collections.abc import Mapping
from dataclasses import replace

import pandas as pd

from interp.plots.figure import Figure
from interp.plots.panels import BLUE, VERMILION, Bars, Panel, Plot, Series
from interp.plots.series import counts, curve, layer_ticks, spread, styles_of, value_range
from interp.plots.wording import words
from interp.results.catalogue import chart
from interp.studies.identity_rules.behaviour_figures import bars_of_row
from interp.studies.identity_rules.error_kinds import (
    KINDS,
    NOTHING_USABLE,
    TOO_WEAKLY,
    WRONG_PLACE,
)
from interp.studies.identity_rules.head_sets import in_prose

_DIAGNOSIS_LABELS = {
    WRONG_PLACE: "looked in\nthe wrong\nplace",
    TOO_WEAKLY: "looked\ntoo\nweakly",
    NOTHING_USABLE: "sent\nnothing\nusable",
}


@chart("rescue", "rescue")
def draw_rescue(tables: Mapping[str, pd.DataFrame], column: str = "repaired") -> Figure:
    pooled = tables["rescue"].query("rule == 'all'")
    errors = tables["rescue_errors"]
    label = "share repaired" if column == "repaired" else words(column)
    span = value_range(pooled, column)
    panels: list[Panel] = []
    for model, rows in pooled.groupby("model", sort=False):
        forced = rows[rows.method == "attention"]
        if len(forced):
            panels.append(replace(_forced_bars(model, forced, column), y_label=label, y_range=span and (0, 1.03)))
        if len(forced) and column == "repaired":
            panels.append(_diagnoses(model, errors[errors.model == model]))
        steered = rows[rows.method == "steering"]
        if len(steered):
            panels.append(replace(_steering_plot(model, steered, column), y_label=label, y_range=span))
    shown = "the share that become right" if column == "repaired" else f"the {label}"
    caption = (
        f"Of the prompts that the model gets wrong (n = {counts(pooled.n)}), {shown} when heads "
        "are made to attend to the correct source, or when the rule's mean direction is added. Whiskers are 95% "
        "intervals, and for controls their range."
    )
    return Figure("Rescue", caption, panels, min(3, len(panels)))


def _steering_plot(model: str, rows: pd.DataFrame, column: str) -> Plot:
    series = spread("random directions", rows[rows.condition == "control"], "layer", column)
    series.append(curve("rule direction", rows[rows.condition == "target"], "layer", column, BLUE))
    return Plot(title=f"{model}\nsteering", x_label="after layer", series=series, x_ticks=layer_ticks(rows))


def _forced_bars(model: str, rows: pd.DataFrame, column: str) -> Bars:
    bars = {}  # by label: the height, and the two ends of the whisker
    for label, condition in (("target\nheads", "target"), ("wrong\nsource", "wrong_source")):
        estimates = rows[rows.condition == condition].reindex(columns=[column, f"{column}_low", f"{column}_high"])
        if len(estimates):
            bars[label] = estimates.iloc[0].tolist()
    by_controls = rows[rows.condition == "control"][column]
    if len(by_controls):
        bars["control\nheads"] = [by_controls.mean(), by_controls.min(), by_controls.max()]
    heights, low, high = zip(*bars.values(), strict=True)
    series = Series("forced attention", list(range(len(bars))), heights, VERMILION, low, high, "none")
    return Bars(title=f"{model}\nforcing {in_prose(rows.heads.iloc[0])}", series=[series], categories=list(bars))


def _diagnoses(model: str, errors: pd.DataFrame) -> Bars:
    heights = [int((errors.diagnosis == diagnosis).sum()) for diagnosis in _DIAGNOSIS_LABELS]
    series = Series("errors", list(range(len(heights))), heights, "#555555")
    categories = list(_DIAGNOSIS_LABELS.values())
    return Bars(title=f"{model}\nwhy those heads failed", y_label="errors", series=[series], categories=categories)


@chart("error-kinds", "rescue_kinds")
def draw_kinds(table: pd.DataFrame, column: str | None = None) -> Figure:
    table = table[table.rule == "all"]
    styles = styles_of(table.model)
    columns = [column] if column else [*KINDS, "routing_by_controls"]
    series = []
    for _, row in table.iterrows():
        colour, _ = styles[row.model]
        series.append(bars_of_row(row.model, row, columns, colour))
    names = ["represen-\ntation", "routing", "read-out", "routing, by\ncontrols"]
    caption = (
        "An error is of representation if the rule cannot be decoded at the final position. Otherwise it is of routing "
        "if pointing the retrieval heads at the right token mends it, and of read-out if not. The last bar points "
        f"matched control heads instead. Whiskers are 95% intervals; n = {counts(table.n)} errors."
    )
    if column:
        caption = f"Whiskers are 95% intervals; n = {counts(table.n)} errors."
        return Figure("Errors by kind", caption, [Bars(y_label=words(column), series=series, categories=[""])], 1)
    return Figure("Errors by kind", caption, [Bars(y_label="share of errors", series=series, categories=names)], 1)
