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

_OTHER_ANSWERS = {"other": "names no item", "other_new_length": "names no item, longer prompts"}
_UNITS = {
    **dict.fromkeys(STAGES, "share of the full effect"),
    **dict.fromkeys(("copying", "copying_sensory", "copying_relational"), "logits"),
}
_MOST_MARKERS = 12  # on a learning curve
_STRENGTH = (
    "For a stage, this is the share of the full effect that the strongest tenth of a model's heads carry together, on "
    "prompts that did not choose them. Copying is the sum of the copying strengths of the heads that route."
)


@chart("measures", "comparison_summary")
def measures(tables: Mapping[str, pd.DataFrame]) -> Figure:
    """Draw each measure against the last thing that was varied, if that is a number, or else seed by seed."""
    summary = tables["comparison_summary"]
    varied = _varied(summary)
    if varied and pd.api.types.is_numeric_dtype(summary[varied[-1]]) and summary[varied[-1]].nunique() > 1:
        return _against(summary, varied[-1], varied[:-1])
    return by_seed("Each seed's result", tables["comparison"], summary)


def by_seed(title: str, models: pd.DataFrame, summary: pd.DataFrame) -> Figure:
    """Draw a panel for each condition and measure, with a dot for each seed beside its architecture's mean."""
    styles = styles_of(summary.architecture)
    varied = _varied(summary)
    models_by_facet = dict(_facets(models, varied))
    panels = []
    for facet, rows in _facets(summary, varied):
        for measure, means in rows.groupby("measure", sort=False):
            panels.append(_seed_panel(facet, measure, models_by_facet[facet], means, styles))
    caption = f"A dot for each of {counts(summary.seeds[summary.seeds > 0])} seeds. Bars are 95% intervals of the mean."
    return Figure(title, caption, panels, grid_columns(len(panels)))


def _seed_panel(
    title: str, measure: str, models: pd.DataFrame, means: pd.DataFrame, styles: Mapping[str, tuple[str, Any]]
) -> Plot:
    series = []
    for position, name in enumerate(means.architecture):
        seeds = models[models.architecture == name]
        colour, _ = styles[name]
        side_by_side = position + np.linspace(-0.3, 0.1, len(seeds))
        series.append(Series(name, side_by_side, seeds[measure], colour, labels=_seeds(seeds)))
    positions = np.arange(len(means))
    series.append(points("mean", means, positions + 0.3, "mean", BLACK, "square", labels=list(means.architecture)))
    return Plot(
        title=title,
        y_label=_name(measure),
        series=series,
        y_range=_range(measure),
        x_ticks=list(positions),
        x_names=[""] * len(positions),
    )


@chart("learning-curves", "comparison_curves")
def learning_curves(curves: pd.DataFrame) -> Figure:
    panels = []
    for facet, rows in _facets(curves, _varied(curves)):
        for measure, of_measure in rows.groupby("measure", sort=False):
            lines = _lines(of_measure, "step", dense=True)
            panels.append(Plot(title=facet, x_label="step", y_label=measure, series=lines, y_range=_range(measure)))
    caption = f"On the validation data: the mean of {counts(curves.seeds)} seeds, with its 95% interval."
    return Figure("Learning curves", caption, panels, grid_columns(len(panels)))


@chart("similar-items", "comparison_similarity")
def similar_items(tables: Mapping[str, pd.DataFrame]) -> Figure:
    """Show in one row whether accuracy falls, whether a stronger mechanism goes with it, and what fails."""
    curves = _at_last_step(tables["comparison_similarity"])
    summary = _at_last_step(tables["comparison_strengths_summary"])
    models = tables["comparison"]
    styles = styles_of(models.architecture)
    varied = _varied(curves)
    kinds = [f"errors_{kind}" for kind in KINDS]
    facets = zip(_facets(curves, varied), _facets(models, varied), _facets(summary, varied), strict=True)
    panels: list[Panel] = []
    for (facet, by_similarity), (_, seeds), (_, means) in facets:
        lines = _lines(by_similarity[by_similarity.measure == "accuracy"], "similarity")
        dots = _scatter(seeds, "abstraction_d_prime", "accuracy_similar")
        by_kind = []
        for name, rows in means.groupby("architecture", sort=False):
            colour, _ = styles[name]
            by_kind.append(bars(name, rows.set_index("measure").loc[kinds], "mean", colour))
        categories = ["represen-\ntation", "routing", "read-out"]
        panels += [
            Plot(title=facet, x_label="similarity of items", y_label="accuracy", series=lines, y_range=UNIT_RANGE),
            Plot(x_label="d′ of abstraction", y_label="accuracy", series=dots),
            Bars(x_label="errors of", y_label="share of prompts", series=by_kind, categories=categories),
        ]
    caption = (
        f"Curves: means over {models.seed.nunique()} seeds, with 95% intervals. Points: one for each model, at the "
        "similarity that was judged; d′ is how far apart the rules lie in the residual stream. Bars: errors there. "
        "One is of representation if the rule cannot be decoded at the final position; or else of routing if pointing "
        "the retrieval heads at the right token mends it, and of read-out if not."
    )
    return Figure("Mechanism and performance with similar items", caption, panels, 3, f"at step {curves.step.max():,}")


@chart("thesis", "comparison_strengths")
def thesis(tables: Mapping[str, pd.DataFrame]) -> Figure:
    """Draw how strong each trained model's mechanism is, against how well the model does."""
    models = tables["comparison"]
    strengths = [*STAGES, "copying"]
    panels = []
    for facet, rows in _facets(models, _varied(models)):
        for performance in ("accuracy", "steps_to_target"):
            for strength in strengths:
                dots = _scatter(rows, strength, performance)
                panels.append(Plot(title=facet, x_label=_name(strength), y_label=_name(performance), series=dots))
    caption = f"A point for each trained model, over {models.seed.nunique()} seeds. {_STRENGTH}"
    return Figure("Mechanism against performance", caption, panels, len(strengths))


@chart("strengths", "comparison_strengths_summary")
def strengths(summary: pd.DataFrame) -> Figure:
    shown = ["accuracy", *(f"copying_{stream}" for stream in STREAMS), *STAGES]
    panels = []
    for facet, rows in _facets(summary, _varied(summary)):
        for measure in shown:
            lines = _lines(rows[rows.measure == measure], "step")
            panels.append(Plot(title=facet, x_label="step", y_label=_name(measure), series=lines))
    caption = (
        f"Means over {summary.seeds.max()} seeds, with 95% intervals. {_STRENGTH} A stage has no share in a model "
        "whose answer does not yet depend on the prompt, so an early mean can be over fewer seeds."
    )
    return Figure("Mechanisms along training", caption, panels, grid_columns(len(panels)))


@chart("onsets", "comparison_mechanisms")
def mechanisms(table: pd.DataFrame) -> Figure:
    styles = styles_of(table.mechanism[table.mechanism != "accuracy"])
    panels = []
    for facet, rows in _facets(table, [*_varied(table), "architecture"]):
        shares = rows.pivot_table("present", "step", "mechanism")
        series = [
            Series(name, shares.index, shares[name], colour, marker=marker, line="solid")
            for name, (colour, marker) in styles.items()
        ]
        series.append(Series("accuracy at target", shares.index, shares.accuracy, BLACK, marker="ring", line="dashed"))
        panels.append(Plot(title=facet, x_label="step", y_label="share of seeds", series=series, y_range=UNIT_RANGE))
    caption = (
        "A mechanism is present when its stage's strongest head is significant and moves the margin by a logit or "
        f"more. Accuracy is that of the worse rule. n = {table.seed.nunique()} seeds."
    )
    return Figure("When mechanisms appear", caption, panels, grid_columns(len(panels)))


def _against(summary: pd.DataFrame, varied: str, others: Sequence[str]) -> Figure:
    """Draw each measure against one varied number, with a panel for each combination of the `others`."""
    ticks = sorted(summary[varied].unique())
    spans_a_wide_range = bool(0 < 8 * ticks[0] <= ticks[-1])
    panels = []
    for facet, rows in _facets(summary, others):
        for measure, of_measure in rows.groupby("measure", sort=False):
            panels.append(
                Plot(
                    title=facet,
                    x_label=_name(varied),
                    y_label=_name(measure),
                    series=_lines(of_measure, varied),
                    x_ticks=ticks,
                    y_range=_range(measure),
                    log_x=spans_a_wide_range,
                )
            )
    caption = f"On the test data: the mean of {counts(summary.seeds)} seeds, with its 95% interval."
    return Figure(f"Results by {_name(varied)}", caption, panels, grid_columns(len(panels)))


def _lines(rows: pd.DataFrame, x_column: str, dense: bool = False) -> list[Series]:
    """Make a curve of means for each architecture. A `dense` one loses its markers if it has many points."""
    lines = []
    for name, (colour, marker) in styles_of(rows.architecture).items():
        means = rows[rows.architecture == name].sort_values(x_column)
        if dense and len(means) > _MOST_MARKERS:
            marker = "none"
        lines.append(curve(name, means, x_column, "mean", colour, marker, band=True))
    return lines


def _scatter(models: pd.DataFrame, x_column: str, y_column: str) -> list[Series]:
    styles = styles_of(models.architecture)
    series = []
    for name, seeds in models.groupby("architecture", sort=False):
        colour, marker = styles[name]
        series.append(Series(name, seeds[x_column], seeds[y_column], colour, marker=marker, labels=_seeds(seeds)))
    return series


def _at_last_step(table: pd.DataFrame) -> pd.DataFrame:
    return table[table.step == table.step.max()]


def _seeds(models: pd.DataFrame) -> list[str]:
    return [f"seed {seed}" for seed in models.seed]


def _varied(table: pd.DataFrame) -> list[str]:
    """Name the columns that tell a table's conditions apart."""
    return [*table.filter(["run"]), *table.columns[: table.columns.get_loc("architecture")]]


def _facets(table: pd.DataFrame, keys: Sequence[str]) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield a title and the rows for each combination of the keys' values. Without keys, one facet has every row."""
    if not keys:
        yield "", table
        return
    for values, rows in table.groupby(list(keys), sort=False):
        pairs = zip(keys, values, strict=True)
        labels = [value if isinstance(value, str) else f"{_name(key)} {value:g}" for key, value in pairs]
        yield ", ".join(labels), rows


def _name(column: str) -> str:
    answer, _, similarity = column.partition("_at_")
    if similarity:
        return f"{_OTHER_ANSWERS.get(answer, words(answer))} (similarity {similarity})"
    return f"{words(column)} ({_UNITS[column]})" if column in _UNITS else words(column)


def _range(measure: str) -> tuple[float, float] | None:
    return UNIT_RANGE if measure.startswith(("accuracy", "forced_choice")) else None
