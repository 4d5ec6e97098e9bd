"""Figures with a mark for every head."""

from collections.abc import Sequence

import pandas as pd

from interp.plots.behaviour import counts, grid_columns
from interp.plots.figure import Figure
from interp.plots.panels import BLACK, BLUE, GREY, VERMILION, ColourScale, Heatmap, Marker, Plot, Series

STREAM_STYLES: dict[str, tuple[str, Marker]] = {"sensory": (BLUE, "circle"), "relational": (VERMILION, "diamond")}


def head_map(rows: pd.DataFrame, column: str, title: str, scale: ColourScale, marks: Sequence[Series] = ()) -> Heatmap:
    """One value for each head, by layer, with a line between the streams."""
    grid = rows.pivot(index="layer", columns="head", values=column)
    n_sensory = rows[rows.stream == "sensory"]["head"].nunique()
    both = rows.stream.nunique() == 2
    return Heatmap(
        title=title,
        x_label="head (sensory | relational)" if both else f"head (all {rows.stream.iloc[0]})",
        y_label="layer",
        values=grid.to_numpy(dtype=float),
        x_ticks=list(map(str, grid.columns)),
        y_ticks=list(map(str, grid.index)),
        scale=scale,
        marks=marks,
        divider=n_sensory if both else None,
    )


def mediation(table: pd.DataFrame) -> Figure:
    normalised = table.effect_normalised.notna().all()
    column, label = ("effect_normalised", "share of the full swing") if normalised else ("effect", "effect (logits)")
    several = table.model.nunique() > 1
    scale, panels = ColourScale.fitted(label, [table[column].to_numpy(dtype=float)], signed=True), []
    for (model, stage), rows in table.groupby(["model", "stage"], sort=False):
        significant, marks = rows[rows.significant], []
        for method, name, colour in (("exact", "significant", BLACK), ("gradient", "significant, by estimate", GREY)):
            chosen = significant[significant.method == method]
            if len(chosen):
                marks.append(Series(name, chosen["head"], chosen.layer, colour))
        title = f"{stage}, {rows.n.iloc[0]} pairs"
        panels.append(head_map(rows, column, f"{model}\n{title}" if several else title, scale, marks))
    estimated = int((table.method != "exact").sum())
    caption = (
        "The mean change in logit(target) − logit(answer) when one head's output comes from the donor prompt"
        f"{', as a share of the change when the whole prompt is replaced' if normalised else ''}. "
        "Dots mark heads that are significant by a sign-flip test on the largest mean effect (family-wise 0.05)."
        f"{f' {estimated} of {len(table)} values are gradient estimates.' if estimated else ''}"
    )
    title = "Causal mediation" if several else f"Causal mediation in {table.model.iloc[0]}"
    columns = table.stage.nunique() if table.stage.nunique() > 1 else grid_columns(len(panels))
    return Figure(title, caption, panels, columns)


def routing_against_contribution(table: pd.DataFrame) -> Figure:
    pooled, panels = table[table.rule == "all"], []
    for model, rows in pooled.assign(name=pooled.layer.astype(str) + "." + pooled["head"].astype(str)).groupby(
        "model", sort=False
    ):
        series = [
            Series(
                f"{stream} head",
                part.routing,
                part.contribution,
                colour,
                part.contribution_low,
                part.contribution_high,
                marker,
                labels=list(part.name),
            )
            for stream, (colour, marker) in STREAM_STYLES.items()
            if len(part := rows[rows.stream == stream])
        ]
        chosen = rows[rows.positive_routing]
        if len(chosen):
            series.append(
                Series(
                    "positive-routing",
                    chosen.routing,
                    chosen.contribution,
                    BLACK,
                    marker="ring",
                    labels=list(chosen.name),
                )
            )
        title = f"{model}\nringed: {', '.join(chosen.sort_values('routing', ascending=False).name) or 'none'}"
        panels.append(
            Plot(title=title, x_label="routing", y_label="contribution (logits)", series=series, zero_lines=True)
        )
    caption = (
        "Routing is a head's attention from the final position to the correct source, minus that to the wrong one. "
        "Contribution is its direct effect on the margin, with its 95% interval. Ringed heads, in order of routing, "
        f"were chosen on separate prompts. n = {counts(pooled.n)} prompts, all rules together."
    )
    return Figure("Routing against contribution", caption, panels, grid_columns(len(panels)))
