"""The figures of `interp.intervene`: the response to scaling some heads, and to ablating them."""

import numpy as np
import pandas as pd

from interp.data.prompts import POOLED
from interp.plots.facets import by_model
from interp.plots.figure import Figure
from interp.plots.panels import SKY, VERMILION, Bars, Plot, Series
from interp.plots.series import UNIT_RANGE, bars, counts, curve, rule_styles, spread
from interp.results.catalogue import chart

_NOT_ABLATIONS = ["scale", "none"]  # the mode `none` is the baseline's


def _has_scaling(table: pd.DataFrame) -> bool:
    return "margin" in table and "scale" in set(table["mode"])


def _has_ablation(table: pd.DataFrame) -> bool:
    return "margin" in table and not table["mode"].isin(_NOT_ABLATIONS).all()


@chart("dose-response", "interventions", when=_has_scaling)
def draw_dose_response(table: pd.DataFrame) -> Figure:
    """Draw the forced choice against the scale, with a panel for each model, selection of heads and rule."""
    rules = list(rule_styles(table.rule))
    rules_and_pooled = list(dict.fromkeys([*rules, POOLED]))
    scaled = table[table["mode"] == "scale"]
    panels = []
    for (model, selection), rows in scaled.groupby(["model", "selection"], sort=False):
        baselines = _baselines(table, model, selection)
        for rule in rules_and_pooled:
            title = f"{model}\n{'all rules' if rule == POOLED else rule}"
            panels.append(_dose_panel(title, rows[rows.rule == rule], baselines[baselines.rule == rule]))
    n_controls = scaled.groupby(["model", "selection"]).control.nunique()
    caption = (
        "The share of prompts in which the correct token beats the wrong one, as the heads' outputs are scaled; 1 "
        f"leaves the model as it is. Bars are 95% intervals; n = {counts(scaled[scaled.rule.isin(rules)].n)} a rule, "
        f"and there are {counts(n_controls)} control sets."
    )
    return Figure("Dose and response", caption, panels, min(3, len(rules_and_pooled)))


def _dose_panel(title: str, rows: pd.DataFrame, baseline: pd.DataFrame) -> Plot:
    def through_baseline(condition: str) -> pd.DataFrame:
        return pd.concat([rows[rows.condition == condition], baseline]).sort_values("scale")

    series = []
    if rows.control.nunique():
        series += spread("controls: mean and range", through_baseline("control"), "scale", "forced_choice")
    series.append(curve("target heads", through_baseline("target"), "scale", "forced_choice", VERMILION))
    x_label = "scale of the heads' output"
    return Plot(title=title, x_label=x_label, y_label="forced choice", series=series, y_range=UNIT_RANGE)


@chart("ablation", "interventions", when=_has_ablation)
def draw_ablation(table: pd.DataFrame) -> Figure:
    """Draw the margin with and without the heads, with a panel for each model, selection of heads and mode."""
    ablated = table[~table["mode"].isin(_NOT_ABLATIONS)]
    panels = []
    for (model, selection, mode), rows in ablated.groupby(["model", "selection", "mode"], sort=False):
        title = f"{model}\n{selection.replace('_', '-')} heads, {mode}"
        panels.append(_ablation_panel(title, rows, _baselines(table, model, selection)))
    caption = (
        "The mean of logit(correct) − logit(wrong). Whiskers are 95% intervals, and for the controls the range over "
        f"their sets. n = {counts(ablated[ablated.rule == POOLED].n)} prompts in all."
    )
    return by_model("Ablation", caption, panels)


def _ablation_panel(title: str, rows: pd.DataFrame, baselines: pd.DataFrame) -> Bars:
    target = rows[rows.condition == "target"]
    controls = rows[rows.condition == "control"]
    series = [bars("baseline", baselines, "margin", SKY), bars("target ablated", target, "margin", VERMILION)]
    if len(controls):
        margins = controls.groupby("rule", sort=False).margin.agg(["mean", "min", "max"])
        x = np.arange(len(target))
        series.append(Series("controls ablated", x, margins["mean"], "#BBBBBB", margins["min"], margins["max"], "none"))
    return Bars(title=title, y_label="margin (logits)", series=series, categories=list(target.rule))


def _baselines(table: pd.DataFrame, model: str, selection: str) -> pd.DataFrame:
    return table[(table.model == model) & (table.selection == selection) & (table.condition == "baseline")]
