"""Figures of architectures over seeds. In their tables, the columns before `architecture` are what was varied."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from interp.data.sampler import STAGES
from interp.models.heads import STREAMS
from interp.plots.facets import grid_columns
from interp.plots.figure import Figure
from interp.plots.panels import BLACK, Bars, Panel, Plot, Series
from interp.plots.series import UNIT_RANGE, bars, counts, curve, points, styles_of
from interp.plots.wording import words
from interp.results.catalogue import chart
from interp.studies.identity_rules.error_kinds import KINDS

_UNITS = dict.fromkeys(STAGES, "share of the full effect") | {
    f"copying{each}": "logits" for each in ("", "_sensory", "_relational")
}
_STRENGTH = (
    "For a stage, this is the share of the full effect that the strongest tenth of a model's heads carry together, on "
    "prompts that did not choose them. Copying is the sum of the copying strengths of the heads that route."
)


@chart("measures", "comparison_summary")
def measures(tables: Mapping[str, pd.DataFrame]) -> Figure:
    """Against the last thing that was varied, if it is a number; or else seed by seed."""
    summary = tables["comparison_summary"]
    varied = _varied(summary)
    if varied and pd.api.types.is_numeric_dtype(summary[varied[-1]]) and summary[varied[-1]].nunique() > 1:
        return _against(summary, varied[-1], varied[:-1])
    return by_seed("Each seed's result", tables["comparison"], summary)


def by_seed(title: str, models: pd.DataFrame, summary: pd.DataFrame) -> Figure:
    styles, varied, panels = styles_of(summary.architecture), _varied(summary), []
    seeds = dict(_facets(models, varied))
    for place, rows in _facets(summary, varied):
        for measure, means in rows.groupby("measure", sort=False):
            series, x = [], np.arange(len(means))
            for at, name in enumerate(means.architecture):
                own = seeds[place][seeds[place].architecture == name]
                spread = at + np.linspace(-0.3, 0.1, len(own))
                series.append(Series(name, spread, own[measure], styles[name][0], labels=_seeds(own)))
            series.append(points("mean", means, x + 0.3, "mean", BLACK, "square", labels=list(means.architecture)))
            blank: dict[str, Any] = {"x_ticks": list(x), "x_names": [""] * len(x)}
            panels.append(Plot(title=place, y_label=_name(measure), series=series, y_range=_range(measure), **blank))
    caption = f"A dot for each of {counts(summary.seeds[summary.seeds > 0])} seeds. Bars are 95% intervals of the mean."
    return Figure(title, caption, panels, grid_columns(len(panels)))


@chart("learning-curves", "comparison_curves")
def learning_curves(curves: pd.DataFrame) -> Figure:
    panels = [
        Plot(title=place, x_label="step", y_label=measure, series=_lines(part, "step", True), y_range=_range(measure))
        for place, rows in _facets(curves, _varied(curves))
        for measure, part in rows.groupby("measure", sort=False)
    ]
    caption = f"On the validation data: the mean of {counts(curves.seeds)} seeds, with its 95% interval."
    return Figure("Learning curves", caption, panels, grid_columns(len(panels)))


@chart("similar-items", "comparison_similarity")
def similar_items(tables: Mapping[str, pd.DataFrame]) -> Figure:
    """The thesis in one row: whether accuracy falls, whether a stronger mechanism goes with that, and what fails."""
    curves, summary = (
        table[table.step == table.step.max()]
        for table in (tables["comparison_similarity"], tables["comparison_strengths_summary"])
    )
    models, panels, kinds = tables["comparison"], list[Panel](), [f"errors_{kind}" for kind in KINDS]
    styles, varied = styles_of(models.architecture), _varied(curves)
    for (place, own), (_, seeds), (_, means) in zip(
        *(_facets(t, varied) for t in (curves, models, summary)), strict=True
    ):
        lines = _lines(own[own.measure == "accuracy"], "similarity", False)
        by_kind = [
            bars(name, rows.set_index("measure").loc[kinds], "mean", styles[name][0])
            for name, rows in means.groupby("architecture", sort=False)
        ]
        panels += [
            Plot(title=place, x_label="similarity of items", y_label="accuracy", series=lines, y_range=UNIT_RANGE),
            Plot(
                x_label="d′ of abstraction",
                y_label="accuracy",
                series=_scatter(seeds, "abstraction_d_prime", "accuracy_similar"),
            ),
            Bars(
                x_label="errors of",
                y_label="share of prompts",
                series=by_kind,
                categories=["represen-\ntation", "routing", "read-out"],
            ),
        ]
    caption = (
        f"Curves: means over {models.seed.nunique()} seeds, with 95% intervals. Points: one for each model, at the "
        "similarity that was judged; d′ is how far apart the rules lie in the residual stream. Bars: errors there. "
        "One is of representation if the rule cannot be decoded at the final position; or else of routing if pointing "
        "the retrieval heads at the right token mends it, and of read-out if not."
    )
    return Figure("Mechanism and performance with similar items", caption, panels, 3)


@chart("thesis", "comparison_strengths")
def thesis(tables: Mapping[str, pd.DataFrame]) -> Figure:
    """How strong each trained model's mechanism is, against how well the model does."""
    models, strengths = tables["comparison"], [*STAGES, "copying"]
    panels = [
        Plot(title=place, x_label=_name(x), y_label=_name(y), series=_scatter(rows, x, y))
        for place, rows in _facets(models, _varied(models))
        for y in ("accuracy", "steps_to_target")
        for x in strengths
    ]
    caption = f"A point for each trained model, over {models.seed.nunique()} seeds. {_STRENGTH}"
    return Figure("Mechanism against performance", caption, panels, len(strengths))


@chart("strengths", "comparison_strengths_summary")
def strengths(summary: pd.DataFrame) -> Figure:
    shown = ["accuracy", *(f"copying_{stream}" for stream in STREAMS), *STAGES]
    panels = [
        Plot(title=place, x_label="step", y_label=_name(name), series=_lines(rows[rows.measure == name], "step", False))
        for place, rows in _facets(summary, _varied(summary))
        for name in shown
    ]
    caption = (
        f"Means over {summary.seeds.max()} seeds, with 95% intervals. {_STRENGTH} A stage has no share in a model "
        "whose answer does not yet depend on the prompt, so an early mean can be over fewer seeds."
    )
    return Figure("Mechanisms along training", caption, panels, grid_columns(len(panels)))


@chart("onsets", "comparison_mechanisms")
def mechanisms(table: pd.DataFrame) -> Figure:
    styles, panels = styles_of(table.mechanism[table.mechanism != "accuracy"]), []
    for place, rows in _facets(table, [*_varied(table), "architecture"]):
        shares = rows.pivot_table("present", "step", "mechanism")
        series = [
            Series(name, shares.index, shares[name], colour, marker=marker, line="solid")
            for name, (colour, marker) in styles.items()
        ]
        series.append(Series("accuracy at target", shares.index, shares.accuracy, BLACK, marker="ring", line="dashed"))
        panels.append(Plot(title=place, x_label="step", y_label="share of seeds", series=series, y_range=UNIT_RANGE))
    caption = (
        "A mechanism is present when its stage's strongest head is significant and moves the margin by a logit or "
        f"more. Accuracy is that of the worse rule. n = {table.seed.nunique()} seeds."
    )
    return Figure("When mechanisms appear", caption, panels, grid_columns(len(panels)))


def _against(summary: pd.DataFrame, x: str, others: Sequence[str]) -> Figure:
    ticks = sorted(summary[x].unique())
    axis: dict[str, Any] = {"x_label": _name(x), "x_ticks": ticks, "log_x": bool(0 < 8 * ticks[0] <= ticks[-1])}
    panels = [
        Plot(title=place, y_label=_name(measure), series=_lines(part, x, False), y_range=_range(measure), **axis)
        for place, rows in _facets(summary, others)
        for measure, part in rows.groupby("measure", sort=False)
    ]
    caption = f"On the test data: the mean of {counts(summary.seeds)} seeds, with its 95% interval."
    return Figure(f"Results by {_name(x)}", caption, panels, grid_columns(len(panels)))


def _lines(rows: pd.DataFrame, x: str, dense: bool) -> list[Series]:
    lines = []
    for name, (colour, marker) in styles_of(rows.architecture).items():
        own = rows[rows.architecture == name].sort_values(x)
        marker = "none" if dense and len(own) > 12 else marker
        lines.append(curve(name, own, x, "mean", colour, marker, band=True))
    return lines


def _scatter(models: pd.DataFrame, x: str, y: str) -> list[Series]:
    styles = styles_of(models.architecture)
    return [
        Series(name, own[x], own[y], styles[name][0], marker=styles[name][1], labels=_seeds(own))
        for name, own in models.groupby("architecture", sort=False)
    ]


def _seeds(models: pd.DataFrame) -> list[str]:
    return [f"seed {seed}" for seed in models.seed]


def _varied(table: pd.DataFrame) -> list[str]:
    return [*table.filter(["run"]), *table.columns[: table.columns.get_loc("architecture")]]


def _facets(table: pd.DataFrame, keys: Sequence[str]) -> Iterator[tuple[str, pd.DataFrame]]:
    for values, rows in table.groupby(list(keys), sort=False) if keys else [((), table)]:
        pairs = zip(keys, values, strict=True)
        yield ", ".join(value if isinstance(value, str) else f"{_name(key)} {value:g}" for key, value in pairs), rows


def _name(column: str) -> str:
    return f"{words(column)} ({_UNITS[column]})" if column in _UNITS else words(column)


def _range(measure: str) -> tuple[float, float] | None:
    return UNIT_RANGE if measure.startswith(("accuracy", "forced_choice")) else None
