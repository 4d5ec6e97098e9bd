"""The tables and the map of the patching analyses: effects with intervals, shares of the full effect, and tests."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from interp import stats
from interp.data.answers import describe_answers
from interp.data.dataset import Dataset
from interp.data.prompts import POOLED, Positions, Prompt, format_positions
from interp.engine.experiment import Experiment
from interp.engine.sweep import Swept, full_effects
from interp.engine.targets import positions_in
from interp.plots.evidence import how_it_is_tested
from interp.plots.facets import by_model
from interp.plots.figure import Figure
from interp.plots.heads import (
    describe_cells,
    effect_scale,
    layer_map,
    significance_marks,
    stage_title,
    unit_of,
    what_is_measured,
    what_is_shown,
)
from interp.plots.panels import Heatmap
from interp.plots.series import counts
from interp.results.effects import effects_table, share_measure
from interp.results.summaries import Measure, clusters_of, per_prompt, summarise_by_rule
from interp.results.tables import Tables, labelled, with_labels


def effect_keys(name: str, labels: str, units: str) -> dict[str, str]:
    """Give the keys of the tables that `effect_tables` makes, for an analysis's declaration."""
    by_suffix = {"": units, "_rules": f"rule {units}", "_pairs": "pair", "_prompts": f"pair {units}", "_search": "rule"}
    return {f"{name}{suffix}": f"stage shots place {labels} {keys}" for suffix, keys in by_suffix.items()}


def effect_tables(
    experiment: Experiment, name: str, swept: Swept, positions: Positions, units: pd.DataFrame, **labels: Any
) -> Tables:
    """Make the tables of a sweep of patches at these positions. `units` has a row that describes each variant."""
    pairs = _describe_pairs(experiment, swept, positions, list(labels))
    full = _full_effects_to_divide_by(pairs)
    if not full.any():
        experiment.note("the full effect is not clearly above zero, so effects are not normalised.")
    rules = effects_table(swept, units, full)
    tables = {
        name: rules[rules.rule == POOLED].drop(columns="rule").reset_index(drop=True),
        f"{name}_rules": rules,
        f"{name}_pairs": pairs,
        f"{name}_prompts": per_prompt(pairs[["pair", "set", "rule"]], units, {"effect": swept.effects}),
    }
    if swept.dataset.search is not None:
        tables[f"{name}_search"] = swept.dataset.search
    return label_patching(tables, swept.dataset, positions, **labels)


def _full_effects_to_divide_by(pairs: pd.DataFrame) -> stats.Array:
    """Give each pair's full effect, or zeros if the whole new prompt does not clearly move the model to the target.

    A share of a move away from the target would have the opposite sign of its effect.
    """
    full = pairs.swing.to_numpy()
    share = stats.ratio(full, full, clusters_of(pairs))
    return full if full.sum() > 0 and not share.is_unbounded else np.zeros_like(full)


def summarise_effects(pairs: pd.DataFrame, units: pd.DataFrame, effect: Measure) -> pd.DataFrame:
    """Summarise further effects on a table of pairs, with their shares of the full effect and with no test."""
    share = share_measure(effect, _full_effects_to_divide_by(pairs))
    return summarise_by_rule(pairs, units, {"effect": effect, "effect_normalised": share})


def label_patching(tables: Tables, pairs: Dataset, positions: Positions, **labels: Any) -> Tables:
    """Label tables with the pairs' stage and shots, with `labels`, and with the `place` that was patched."""
    tables = labelled(tables, stage=pairs.stage, shots=pairs.shots, **labels)
    return {name: with_labels(table, place=format_positions(positions)) for name, table in tables.items()}


def _describe_pairs(experiment: Experiment, swept: Swept, positions: Positions, labels: list[str]) -> pd.DataFrame:
    """Describe the pairs in a form that can be given back as data. The column `swing` is each pair's full effect."""
    model = experiment.model
    pairs = swept.dataset
    table = pd.DataFrame(
        {
            "pair": pair.row,
            "set": cluster,
            "rule": pair.rule,
            "donor": pair.donor and model.describe(pair.donor.tokens),
            "recipient": model.describe(pair.tokens),
            "target": describe_answers(model, pair.correct),
            "answer": describe_answers(model, pair.wrong),
            **_patched_places(pair, positions_in(model, positions)),
        }
        for pair, cluster in zip(pairs, pairs.clusters, strict=True)
    )
    table = table.join(swept.trials.filter(["donor_set"]))
    return pairs.with_carried(table.assign(swing=full_effects(experiment, swept)), labels)


def _patched_places(pair: Prompt, positions: Positions) -> dict[str, str]:
    """Return the indices that were patched, and those of the donor from which each was read."""
    assert pair.donor is not None
    sources = dict(zip(pair.resolve(positions), pair.donor.resolve(positions), strict=True))
    places = sorted(sources)
    return {
        "positions": format_positions(places),
        "donor_positions": format_positions(sources[place] for place in places),
    }


def draw_patching(table: pd.DataFrame, column: str | None, heading: str, what: str, sites: pd.Series) -> Figure:
    """Draw a map for each model, stage and site. `what` is patched, and `sites` names each row's site for a title."""
    column, scale = effect_scale(table, column)
    panels = []
    for (model, _, site), rows in table.groupby(["model", "stage", sites], sort=False):
        unit = unit_of(rows)
        title = f"{model}\n{site}; {stage_title(rows, table)}"
        panel = layer_map(rows, column, title, scale, unit, significance_marks(rows, unit))
        panels.append(_with_whole_layers(panel, rows, column))
    caption = (
        f"The effect is the mean change in {what_is_measured(table)} with {what} from the donor prompt "
        f"(n = {counts(table.n)} pairs). {what_is_shown(column)}{how_it_is_tested(table)}"
    )
    if f"layer_{column}" in table:
        caption += " The last column patches all of a layer's cells together."
    columns = 1 if "position" in table else None
    return by_model(heading, caption, panels, columns)


def _with_whole_layers(panel: Heatmap, rows: pd.DataFrame, column: str) -> Heatmap:
    """Add a column for each layer as a whole. Units that stand in for each other do nothing alone, and show there."""
    layers = rows.drop_duplicates("layer")
    layer_column = f"layer_{column}"
    if layer_column not in rows or layers[layer_column].isna().all():
        return panel
    names = [f"all of layer {layer}" for layer in layers.layer]
    layer_texts = describe_cells(layers.filter(like=layer_column), names, layer_column, panel.scale)
    return replace(
        panel,
        values=np.column_stack([panel.values, layers[layer_column]]),
        descriptions=np.column_stack([np.asarray(panel.descriptions), layer_texts]),
        x_ticks=[*panel.x_ticks, "all"],
        divider=panel.divider or len(panel.x_ticks),
        named="x",
    )
