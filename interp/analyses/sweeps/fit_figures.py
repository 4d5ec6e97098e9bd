"""The figure of `interp.fit`: each learned edit beside its controls."""

import pandas as pd

from interp.analyses.sweeps.axes import BASELINE, axes_of, is_fitted
from interp.data.prompts import POOLED
from interp.plots.estimates import metric_label
from interp.plots.facets import by_model, grid_columns
from interp.plots.figure import Figure
from interp.plots.panels import BLUE, GREY, ORANGE, Intervals, Line, Panel, Plot, Series
from interp.plots.series import counts, points
from interp.results.catalogue import chart

_MOST_TICKS = 12


@chart("fit", "sweep", when=is_fitted, ignores_grid=True)
def draw_fit(table: pd.DataFrame, column: str = "effect") -> Figure:
    table = table[(table.rule == POOLED) & (table.fitted != BASELINE)]
    panels = []
    for (metric, model), rows in table.groupby(["metric", "model"], sort=False, observed=True):
        title = f"{model}\n{metric}" if table.metric.nunique() > 1 else model
        panels.append(_panel(rows, column, title))
    sentences = [f"Each edit was learned on other prompts, and is scored on {counts(table.n)} held-out ones."]
    sentences.append("Bars are 95% intervals.")
    if (table.fit == "random").any():
        sentences.append(
            "Each grey point is a random vector of the same length, or a random subspace of the same rank."
        )
    if (table.fit == "untrained").any():
        sentences.append("The untrained model had the same fit, and its effect is a change from its own baseline.")
    return by_model("Learned edits, and their controls", " ".join(sentences), panels, grid_columns(len(panels)))


def _panel(rows: pd.DataFrame, column: str, title: str) -> Panel:
    """Draw curves along one numbered axis, such as the layer, and otherwise a row for each variant."""
    label = metric_label(rows, column)
    axes = axes_of(rows)
    if len(axes) == 1 and pd.api.types.is_numeric_dtype(rows[axes[0]]):
        rows = rows.assign(x=rows[axes[0]]).sort_values("x", kind="stable")
        places = rows.x.unique().tolist()
        ticks = places[:: 1 + (len(places) - 1) // _MOST_TICKS]
        series = _series(rows, column, "solid")
        return Plot(title=title, x_label=axes[0], y_label=label, series=series, x_ticks=ticks, zero_lines=True)
    numbers, names = pd.factorize(rows.fitted)
    return Intervals(
        title=title, x_label=label, series=_series(rows.assign(x=numbers), column, "none"), names=list(names)
    )


def _series(rows: pd.DataFrame, column: str, line: Line) -> list[Series]:
    learned = rows[rows.fit == "learned"]
    random = rows[rows.fit == "random"]
    untrained = rows[rows.fit == "untrained"]
    series = [
        points("learned", learned, "x", column, BLUE, line=line, labels=list(learned.variant)),
        Series("random", random.x.astype(float), random[column], GREY, labels=list(random.variant)),
        points("untrained model", untrained, "x", column, ORANGE, "square", line=line, labels=list(untrained.variant)),
    ]
    return [drawn for drawn, of_kind in zip(series, (learned, random, untrained), strict=True) if len(of_kind)]
