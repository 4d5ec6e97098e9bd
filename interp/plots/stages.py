"""Figures of where the three stages are."""

import pandas as pd

from interp.plots.behaviour import counts
from interp.plots.facets import by_model
from interp.plots.figure import Figure
from interp.plots.heads import (
    describe_cells,
    effect_scale,
    estimates_note,
    has_streams,
    how_it_is_tested,
    layer_map,
    significance_marks,
    what_is_shown,
)
from interp.plots.panels import Heatmap

_WHERE = {"examples": "in the examples", "query": "in the query", "final": "at the final token"}
_EFFECT = (
    "For abstraction and induction, the effect is how much further a donor under the other rule moves the answer than "
    "one under the same rule; both have new items. For retrieval, the donor has the query's items swapped."
)


def by_role(table: pd.DataFrame, column: str | None = None) -> Figure:
    """A row of panels for each model and stream, and a column for each stage."""
    table = table[table.rule == "all"]
    column, scale = effect_scale(table, column)
    panels = []
    for (model, stream), of_stream in table.groupby(["model", "stream"], sort=False):
        name = f"{model}, {stream} heads" if has_streams(table[table.model == model]) else model
        for stage, rows in of_stream.groupby("stage", sort=False):
            names = [f"layer {layer}, {role}" for layer, role in zip(rows.layer, rows.role, strict=True)]
            described = rows.assign(text=describe_cells(rows, names, column, scale))
            grid, texts = (
                described.pivot(index="layer", columns="role", values=each)[rows.role.unique()]
                for each in (column, "text")
            )
            panels.append(
                Heatmap(
                    title=f"{name}\n{stage}",
                    x_label=f"token {_WHERE[rows.place.iloc[0]]}" if len(grid.columns) > 1 else "",
                    y_label="layer",
                    values=grid.to_numpy(dtype=float),
                    x_ticks=list(grid.columns),
                    y_ticks=list(map(str, grid.index)),
                    scale=scale,
                    divider=len(grid.columns) - 1 or None,
                    named="x",
                    descriptions=texts.to_numpy(dtype=object),
                )
            )
    caption = (
        f"Each cell patches all of a layer's heads{' of one stream' * has_streams(table)}, at the tokens that have one "
        f"role in a line, or at all of them. {_EFFECT} {what_is_shown(column)}n = {counts(table.n)} prompts."
    )
    return by_model("Where each stage is", caption, panels, table.stage.nunique())


def by_head(table: pd.DataFrame, column: str | None = None) -> Figure:
    column, scale = effect_scale(table, column)
    panels = [
        layer_map(rows, column, f"{model}\n{stage}", scale, marks=significance_marks(rows))
        for (model, stage), rows in table.groupby(["model", "stage"], sort=False)
    ]
    caption = (
        "Each cell patches one head: at all of the examples' tokens for abstraction, all of the query's for induction, "
        f"and the final token for retrieval. {_EFFECT} {what_is_shown(column)}{how_it_is_tested(table)} "
        f"n = {counts(table.n)} prompts.{estimates_note(table)}"
    )
    return by_model("The heads of each stage", caption, panels)
