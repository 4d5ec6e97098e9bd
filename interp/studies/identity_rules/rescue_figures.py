"""The figures of `interp.rescue`."""

from collections.abc import Mapping

import pandas as pd

from interp.plots.figure import Figure
from interp.plots.panels import BLUE, VERMILION, Bars, Panel, Plot, Series
from interp.plots.series import UNIT_RANGE, counts, curve, layer_ticks, spread, styles_of
from interp.results.catalogue import chart
from interp.studies.identity_rules.behaviour_figures import bars_of_row
from interp.studies.identity_rules.error_kinds import (
    KINDS,
    NOTHING_USABLE,
    TOO_WEAKLY,
    WRONG_PLACE,
)
from interp.studies.identity_rules.head_sets import spaced

_DIAGNOSIS_LABELS = {
    WRONG_PLACE: "looked in\nthe wrong\nplace",
    TOO_WEAKLY: "looked\ntoo\nweakly",
    NOTHING_USABLE: "sent\nnothing\nusable",
}


@chart("rescue", "rescue")
def draw_rescue(tables: Mapping[str, pd.DataFrame]) -> Figure:
    pooled = tables["rescue"].query("rule == 'all'")
    errors = tables["rescue_errors"]
    panels: list[Panel] = []
    for model, rows in pooled.groupby("model", sort=False):
        forced = rows[rows.method == "attention"]
        if len(forced):
            panels.append(_forced_bars(model, forced))
            panels.append(_diagnoses(model, errors[errors.model == model]))
        steered = rows[rows.method == "steering"]
        if len(steered):
            panels.append(_steering_plot(model, steered))
    caption = (
        f"Of the prompts that the model gets wrong (n = {counts(pooled.n)}), the share that become right when heads "
        "are made to attend to the correct source, or when the rule's mean direction is added. Whiskers are 95% "
        "intervals, and for controls their range."
    )
    return Figure("Rescue", caption, panels, min(3, len(panels)))


def _steering_plot(model: str, rows: pd.DataFrame) -> Plot:
    series = spread("random directions", rows[rows.condition == "control"], "layer", "repaired")
    series.append(curve("rule direction", rows[rows.condition == "target"], "layer", "repaired", BLUE))
    return Plot(
        title=f"{model}\nsteering",
        x_label="after layer",
        y_label="share repaired",
        series=series,
        y_range=UNIT_RANGE,
        x_ticks=layer_ticks(rows),
    )


def _forced_bars(model: str, rows: pd.DataFrame) -> Bars:
    bars = {}  # by label: the height, and the two ends of the whisker
    for label, condition in (("target\nheads", "target"), ("wrong\nsource", "wrong_source")):
        estimates = rows.loc[rows.condition == condition, ["repaired", "repaired_low", "repaired_high"]]
        bars[label] = estimates.iloc[0].tolist()
    by_controls = rows[rows.condition == "control"].repaired
    if len(by_controls):
        bars["control\nheads"] = [by_controls.mean(), by_controls.min(), by_controls.max()]
    share, low, high = zip(*bars.values(), strict=True)
    series = Series("forced attention", list(range(len(bars))), share, VERMILION, low, high, "none")
    title = f"{model}\nforcing {spaced(rows.heads.iloc[0])}"
    return Bars(title=title, y_label="share repaired", series=[series], categories=list(bars), y_range=(0, 1.03))


def _diagnoses(model: str, errors: pd.DataFrame) -> Bars:
    heights = [int((errors.diagnosis == diagnosis).sum()) for diagnosis in _DIAGNOSIS_LABELS]
    series = Series("errors", list(range(len(heights))), heights, "#555555")
    categories = list(_DIAGNOSIS_LABELS.values())
    return Bars(title=f"{model}\nwhy those heads failed", y_label="errors", series=[series], categories=categories)


@chart("error-kinds", "rescue_kinds")
def draw_kinds(table: pd.DataFrame) -> Figure:
    table = table[table.rule == "all"]
    styles = styles_of(table.model)
    series = []
    for _, row in table.iterrows():
        colour, _ = styles[row.model]
        series.append(bars_of_row(row.model, row, [*KINDS, "routing_by_controls"], colour))
    names = ["represen-\ntation", "routing", "read-out", "routing, by\ncontrols"]
    caption = (
        "An error is of representation if the rule cannot be decoded at the final position. Otherwise it is of routing "
        "if pointing the retrieval heads at the right token mends it, and of read-out if not. The last bar points "
        f"matched control heads instead. Whiskers are 95% intervals; n = {counts(table.n)} errors."
    )
    return Figure("Errors by kind", caption, [Bars(y_label="share of errors", series=series, categories=names)], 1)
