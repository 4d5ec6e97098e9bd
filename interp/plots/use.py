"""Figures of what is represented, what is used, and what can be repaired."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from interp.plots.behaviour import UNIT_RANGE, counts
from interp.plots.facets import by_model
from interp.plots.figure import Figure
from interp.plots.heads import by_stream, has_streams, head_names
from interp.plots.panels import BLUE, GREEN, GREY, VERMILION, Bars, Marker, Panel, Plot, Series
from interp.plots.wording import estimate, words

DIAGNOSES = ("looked in the wrong place", "looked too weakly", "sent nothing usable")


def _curve(name: str, rows: pd.DataFrame, x: str, y: str, colour: str, marker: Marker = "circle") -> Series:
    return Series(name, rows[x].astype(float), rows[y], colour, rows[f"{y}_low"], rows[f"{y}_high"], marker, "solid")


def _spread(name: str, rows: pd.DataFrame, x: str, y: str) -> list[Series]:
    spread = rows.groupby(x)[y].agg(["mean", "min", "max"])
    series = Series(
        name, spread.index.astype(float), spread["mean"], GREY, spread["min"], spread["max"], "none", "dashed", True
    )
    return [series] if len(spread) else []


def _layers(rows: pd.DataFrame) -> list[float]:
    count = int(rows.layer.max()) + 1
    return list(range(0, count, -(-count // 8)))


def represented_or_used(tables: Mapping[str, pd.DataFrame]) -> Figure:
    probes, causal, panels = tables["probes"].query("rule == 'all'"), tables.get("probes_causal"), []
    for model, of_model in probes.groupby("model", sort=False):
        for variable, rows in of_model.groupby("variable", sort=False):
            series = _spread("shuffled labels", rows[rows.measure == "shuffled"], "layer", "accuracy")
            for name, part, colour, marker in by_stream(rows[rows.measure == "probe"], probes):
                series.append(_curve(f"{name}s", part, "layer", "accuracy", colour, marker))
            if len(lens := rows[rows.measure == "logit_lens"]):
                series.append(_curve("logit lens", lens, "layer", "accuracy", GREEN, "square"))
            shared: dict[str, Any] = {"x_label": "layer", "x_ticks": _layers(rows)}
            panels.append(
                Plot(
                    title=f"{model}\nis the {variable} represented?",
                    y_label="accuracy",
                    series=series,
                    y_range=(min(0.33, probes.accuracy_low.min()) - 0.03, 1.03),
                    **shared,
                )
            )
            if causal is not None:
                own = causal[(causal.model == model) & (causal.variable == variable)]
                effects = [
                    _curve(f"{name}s", part, "layer", "effect_normalised", colour, marker)
                    for name, part, colour, marker in by_stream(own, probes)
                ]
                reach = causal[causal.model == model].filter(like="effect_normalised")
                span = min(-0.05, reach.min().min() - 0.05), max(1.05, reach.max().max() + 0.05)
                title = f"{model}\nis the {variable} used?" if effects else f"{model}\n{variable}: too few pairs"
                panels.append(
                    Plot(title=title, y_label="share of the full swing", series=effects, y_range=span, **shared)
                )
    source = "a stream's outputs" if has_streams(probes) else "the heads' outputs"
    caption = (
        f"Represented: a linear probe's cross-validated choice between two, from {source} in one layer (n = "
        f"{counts(probes.n)}); the logit lens reads the residual stream. Used: the effect of patching those outputs "
        "together"
        f"{f' ({counts(causal.n)} pairs)' if causal is not None else ''}. Bars are 95% intervals."
    )
    return Figure("Represented, or used?", caption, panels, 2)


def rescue(tables: Mapping[str, pd.DataFrame]) -> Figure:
    pooled, errors = tables["rescue"].query("rule == 'all'"), tables["rescue_errors"]
    panels: list[Panel] = []
    for model, rows in pooled.groupby("model", sort=False):
        forced, steered = (rows[rows.method == method] for method in ("attention", "steering"))
        if len(forced):
            panels += [_forced(model, forced), _diagnoses(model, errors[errors.model == model])]
        if len(steered):
            series = _spread("random directions", steered[steered.condition == "control"], "layer", "repaired")
            series.append(_curve("rule direction", steered[steered.condition == "target"], "layer", "repaired", BLUE))
            title = f"{model}\nsteering"
            panels.append(
                Plot(
                    title=title,
                    x_label="after layer",
                    y_label="share repaired",
                    series=series,
                    y_range=UNIT_RANGE,
                    x_ticks=_layers(steered),
                )
            )
    caption = (
        f"Of the prompts that the model gets wrong (n = {counts(pooled.n)}), the share that become right when heads "
        "are made to attend to the correct source, or when the rule's mean direction is added. Whiskers are 95% "
        "intervals, and for controls their range."
    )
    return Figure("Rescue", caption, panels, min(3, len(panels)))


def _forced(model: str, rows: pd.DataFrame) -> Bars:
    bars = {}
    for label, condition in (("target\nheads", "target"), ("wrong\nsource", "wrong_source")):
        bars[label] = rows[rows.condition == condition][["repaired", "repaired_low", "repaired_high"]].iloc[0].tolist()
    if len(controls := rows[rows.condition == "control"].repaired):
        bars["control\nheads"] = [controls.mean(), controls.min(), controls.max()]
    share, low, high = zip(*bars.values(), strict=True)
    series = Series("forced attention", list(range(len(bars))), share, VERMILION, low, high, "none")
    title = f"{model}\nforcing {rows.heads.iloc[0].replace(',', ', ')}"
    return Bars(title=title, y_label="share repaired", series=[series], categories=list(bars), y_range=(0, 1.03))


def _diagnoses(model: str, errors: pd.DataFrame) -> Bars:
    series = Series("errors", list(range(3)), [int((errors.diagnosis == each).sum()) for each in DIAGNOSES], "#555555")
    categories = ["looked in\nthe wrong\nplace", "looked\ntoo\nweakly", "sent\nnothing\nusable"]
    return Bars(title=f"{model}\nwhy those heads failed", y_label="errors", series=[series], categories=categories)


def cumulative(table: pd.DataFrame) -> Figure:
    pooled, panels = table[table.rule == "all"], []
    for (model, stage), rows in pooled.groupby(["model", "stage"], sort=False):
        top, lowest, random = (rows[rows.order.isin(["baseline", order])] for order in ("top", "lowest", "random"))
        series = [
            *_spread("random heads", random, "size", "accuracy"),
            _curve("lowest of the same layers", lowest, "size", "accuracy", BLUE, "square"),
            _curve("top heads", top, "size", "accuracy", VERMILION),
        ]
        ticks = [size for size in top["size"] if size != 1 or top["size"].max() < 8]
        panels.append(
            Plot(
                title=f"{model}\n{stage}",
                x_label="heads ablated",
                y_label="accuracy",
                series=series,
                x_ticks=ticks,
                y_range=UNIT_RANGE,
            )
        )
    caption = (
        "Heads are mean-ablated at the stage's positions, in order of their mediation effect. Bars are 95% "
        f"intervals (n = {counts(pooled.n)}); the band is the range of {pooled.draw.nunique()} random draws."
    )
    return by_model("Cumulative ablation", caption, panels)


def rivals(tables: Mapping[str, pd.DataFrame]) -> Figure:
    panels = []
    for _, row in tables["signatures_rivals"].iterrows():
        heads = tables["signatures"][tables["signatures"].model == row.model]
        series = [
            Series(
                name,
                part[row.score],
                part.induction_effect,
                colour,
                marker=marker,
                labels=[f"head {each}" for each in head_names(part)],
            )
            for name, part, colour, marker in by_stream(heads, tables["signatures"])
        ]
        title = f"{row.model}\nr = {estimate(row.r, row.r_low, row.r_high)}".replace(" [", "\n[")
        panels.append(Plot(title=title, x_label=words(row.score), y_label="effect (logits)", series=series))
    caption = (
        "Each point is a head. The interval on Pearson's r treats heads as independent, so take it as a rough guide."
    )
    return Figure("What goes with the induction effect?", caption, panels, 2)
