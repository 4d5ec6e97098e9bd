"""The tables and the map of the patching analyses: effects with intervals, shares of the full effect, and tests."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from interp import stats
from interp.data.answers import describe_answers
from interp.data.dataset import Dataset
from interp.data.prompts import POOLED, Positions, format_positions
from interp.engine.experiment import Experiment
from interp.engine.sweep import Swept, full_effects
from interp.engine.variants import positions_in
from interp.plots.facets import by_model
from interp.plots.figure import Figure
from interp.plots.heads import (
    describe_cells,
    effect_scale,
    how_it_is_tested,
    layer_map,
    significance_marks,
    stage_title,
    unit_of,
    what_is_measured,
    what_is_shown,
)
from interp.plots.panels import Heatmap
from interp.plots.series import counts
from interp.results.summaries import clusters_of, per_prompt, summarise
from interp.results.tables import Tables, labelled, with_labels

Alternative = Literal["greater", "two-sided"]


def effect_keys(name: str, labels: str, units: str) -> dict[str, str]:
    """The keys of the tables that `effect_tables` makes, for an analysis's declaration."""
    own = {"": units, "_rules": f"rule {units}", "_pairs": "pair", "_prompts": f"pair {units}", "_search": "rule"}
    return {f"{name}{suffix}": f"stage shots place {labels} {keys}" for suffix, keys in own.items()}


def effect_tables(
    experiment: Experiment,
    name: str,
    swept: Swept,
    positions: Positions,
    units: pd.DataFrame,
    alternative: Alternative = "greater",
    **labels: Any,
) -> Tables:
    """From a sweep of patches at these positions, where `units` has a row that describes each variant."""
    effects, pairs = swept.effects, _describe_pairs(experiment, swept, positions)
    full = pairs.swing.to_numpy()
    if not _can_normalise(full, clusters_of(pairs)):
        experiment.note("the full effect is not clearly above zero, so effects are not normalised.")

    def shares_and_tests(mask: np.ndarray, clusters: np.ndarray) -> dict[str, Any]:
        columns: dict[str, Any] = shares_of_full_effect(effects[mask], full[mask], clusters, noise=swept.noise)
        for suffix, studentised in (("", False), ("_t", True)):
            p = stats.familywise_p(
                effects[mask], clusters, experiment.options.seed, studentised, swept.noise, alternative != "greater"
            )
            columns |= {f"p_fwer{suffix}": p, f"significant{suffix}": p <= stats.ALPHA}
        return columns

    rules = summarise(pairs, units, {"effect": effects}, shares_and_tests, swept.noise)
    rules = rules.assign(metric=swept.metrics[0].name, alternative=alternative)
    tables = {
        name: rules[rules.rule == POOLED].drop(columns="rule").reset_index(drop=True),
        f"{name}_rules": rules,
        f"{name}_pairs": pairs,
        f"{name}_prompts": per_prompt(
            pairs[["pair", "set", "rule"]], units, {"effect": effects.astype(float, copy=False)}
        ),
    }
    if swept.dataset.search is not None:
        tables[f"{name}_search"] = swept.dataset.search
    return label_patching(tables, swept.dataset, positions, **labels)


def summarise_effects(pairs: pd.DataFrame, units: pd.DataFrame, effects: stats.Array) -> pd.DataFrame:
    """Further effects [pair, unit] on the pairs of that table, each with its share of the full effect."""
    full = pairs.swing.to_numpy()
    return summarise(
        pairs,
        units,
        {"effect": effects},
        lambda mask, clusters: shares_of_full_effect(effects[mask], full[mask], clusters),
    )


def label_patching(tables: Tables, pairs: Dataset, positions: Positions, **labels: Any) -> Tables:
    tables = labelled(tables, stage=pairs.stage, shots=pairs.shots, **labels)
    return {name: with_labels(table, place=format_positions(positions)) for name, table in tables.items()}


def _describe_pairs(experiment: Experiment, swept: Swept, positions: Positions) -> pd.DataFrame:
    """In a form that can be given back as data. The column `swing` is each pair's full effect."""
    model, pairs = experiment.model, swept.dataset
    table = pd.DataFrame(
        {
            "pair": pair.row,
            "set": pair.cluster,
            "rule": pair.rule,
            "donor": pair.donor and model.describe(pair.donor.tokens),
            "recipient": model.describe(pair.tokens),
            "target": describe_answers(model, pair.correct),
            "answer": describe_answers(model, pair.wrong),
            "positions": format_positions(sorted(set(pair.resolve(positions_in(model, positions))))),
        }
        for pair in pairs
    )
    table = table.join(swept.trials.filter(["donor_set"]))
    return pairs.with_carried(table.assign(swing=full_effects(experiment, swept)))


def share_of_full_effect(effects: stats.Array, full: stats.Array, clusters: stats.Array) -> stats.Estimate:
    """The mean effect, as a share of the mean change when the whole prompt is replaced."""
    return stats.ratio(effects, full * _can_normalise(full, clusters), clusters)


def shares_of_full_effect(
    effects: stats.Array, full: stats.Array, clusters: np.ndarray, name: str = "effect_normalised", noise: float = 0
) -> dict[str, stats.Array]:
    """The same for each column of `effects`, as the columns of a table."""
    return stats.column_ratios(effects, full * _can_normalise(full, clusters), clusters, name, noise)


def _can_normalise(full: stats.Array, clusters: np.ndarray) -> bool:
    """A ratio to a full effect that may be zero is noise, however precise it looks."""
    return stats.mean(full, clusters).is_above_zero


def draw_patching(table: pd.DataFrame, column: str | None, heading: str, what: str, sites: pd.Series) -> Figure:
    """A map for each model, stage and site. `what` is patched, and `sites` names each row's for a title."""
    column, scale = effect_scale(table, column)
    panels = []
    for (model, _, site), rows in table.groupby(["model", "stage", sites], sort=False):
        unit, title = unit_of(rows), f"{model}\n{site}; {stage_title(rows, table)}"
        panels.append(
            _beside_layers(layer_map(rows, column, title, scale, unit, significance_marks(rows, unit)), rows, column)
        )
    caption = (
        f"The effect is the mean change in {what_is_measured(table)} with {what} from the donor prompt "
        f"(n = {counts(table.n)} pairs). {what_is_shown(column)}{how_it_is_tested(table)}"
    )
    caption += " The last column patches all of a layer's cells together." * (f"layer_{column}" in table)
    columns = 1 if "position" in table else None
    return by_model(heading, caption, panels, columns)


def _beside_layers(panel: Heatmap, rows: pd.DataFrame, column: str) -> Heatmap:
    """Units that stand in for each other do nothing alone, and show only in their layer as a whole."""
    layers, name = rows.drop_duplicates("layer"), f"layer_{column}"
    if name not in rows or layers[name].isna().all():
        return panel
    whole = describe_cells(
        layers.filter(like=name), [f"all of layer {each}" for each in layers.layer], name, panel.scale
    )
    values = np.column_stack([panel.values, layers[name]])
    texts = np.column_stack([np.asarray(panel.descriptions), whole])
    divider = panel.divider or len(panel.x_ticks)
    return replace(
        panel, values=values, descriptions=texts, x_ticks=[*panel.x_ticks, "all"], divider=divider, named="x"
    )
