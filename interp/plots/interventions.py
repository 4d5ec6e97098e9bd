"""Figures of ablation and amplification."""

import numpy as np
import pandas as pd

from interp.plots.behaviour import UNIT_RANGE, counts, rule_styles
from interp.plots.facets import by_model
from interp.plots.figure import Figure
from interp.plots.panels import GREY, SKY, VERMILION, Bars, Plot, Series


def dose_response(table: pd.DataFrame) -> Figure:
    """For a table that has the mode `scale`."""
    rules, panels = list(rule_styles(table.rule)), []
    scaled = table[table["mode"] == "scale"]
    for (model, selection), rows in scaled.groupby(["model", "selection"], sort=False):
        baselines = table[(table.model == model) & (table.selection == selection) & (table.condition == "baseline")]
        for rule in dict.fromkeys([*rules, "all"]):
            part, baseline = rows[rows.rule == rule], baselines[baselines.rule == rule]
            target, controls = (
                pd.concat([part[part.condition == condition], baseline]).sort_values("scale")
                for condition in ("target", "control")
            )
            series = [
                Series(
                    "target heads",
                    target.scale,
                    target.forced_choice,
                    VERMILION,
                    target.forced_choice_low,
                    target.forced_choice_high,
                    line="solid",
                )
            ]
            if part.control.nunique():
                spread = controls.groupby("scale").forced_choice.agg(["mean", "min", "max"])
                series.insert(
                    0,
                    Series(
                        "controls: mean and range",
                        spread.index,
                        spread["mean"],
                        GREY,
                        spread["min"],
                        spread["max"],
                        "none",
                        "dashed",
                        band=True,
                    ),
                )
            title = f"{model}\n{'all rules' if rule == 'all' else rule}"
            panels.append(
                Plot(
                    title=title,
                    x_label="scale of the heads' output",
                    y_label="forced choice",
                    series=series,
                    y_range=UNIT_RANGE,
                )
            )
    sets = scaled.groupby(["model", "selection"]).control.nunique()
    caption = (
        "The share of prompts in which the correct token beats the wrong one, as the heads' outputs are scaled; 1 "
        f"leaves the model as it is. Bars are 95% intervals; n = {counts(scaled[scaled.rule.isin(rules)].n)} a rule, "
        f"and there are {counts(sets)} control sets."
    )
    return Figure("Dose and response", caption, panels, min(3, len({*rules, "all"})))


def ablation(table: pd.DataFrame) -> Figure:
    """For a table that has any of the modes that ablate."""
    panels = []
    ablated = table[~table["mode"].isin(["scale", "none"])]
    for (model, selection, mode), rows in ablated.groupby(["model", "selection", "mode"], sort=False):
        baseline = table[(table.model == model) & (table.selection == selection) & (table.condition == "baseline")]
        target, controls = rows[rows.condition == "target"], rows[rows.condition == "control"]
        x = np.arange(len(target))
        series = [
            Series(name, x, part.margin, colour, part.margin_low, part.margin_high, "none")
            for name, part, colour in (("baseline", baseline, SKY), ("target ablated", target, VERMILION))
        ]
        if len(controls):
            spread = controls.groupby("rule", sort=False).margin.agg(["mean", "min", "max"])
            series.append(
                Series("controls ablated", x, spread["mean"], "#BBBBBB", spread["min"], spread["max"], "none")
            )
        title = f"{model}\n{selection.replace('_', '-')} heads, {mode}"
        panels.append(Bars(title=title, y_label="margin (logits)", series=series, categories=list(target.rule)))
    caption = (
        "The mean of logit(correct) − logit(wrong). Whiskers are 95% intervals, and for the controls the range over "
        f"their sets. n = {counts(ablated[ablated.rule == 'all'].n)} prompts in all."
    )
    return by_model("Ablation", caption, panels)
