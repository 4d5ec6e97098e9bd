"""The tables of `interp.sweep`."""

from contextlib import suppress

import numpy as np
import pandas as pd

from interp import stats
from interp.analyses.sweeps.axes import token_columns
from interp.data.dataset import Dataset
from interp.data.prompts import POOLED
from interp.engine.experiment import Experiment
from interp.engine.sweep import Swept, full_effects
from interp.errors import InterpError
from interp.metrics import Metric
from interp.models.model import HookedModel
from interp.results.effects import effects_table, with_baseline
from interp.results.summaries import Measure, per_prompt, summarise_by_rule
from interp.results.tables import Tables, with_labels


def sweep_tables(
    model: HookedModel, swept: Swept, metric: Metric, names: pd.DataFrame, full: stats.Array | None
) -> Tables:
    """Make one metric's tables.

    Args:
        names: A row for the baseline, and then one for each variant.
        full: Each pair's full effect, if there is one, of which the effects are then given as shares too.
    """
    is_measured = np.concatenate([[True], swept.is_measured])
    value = Measure(
        swept.of(metric), metric.bounds, metric.is_proportion, is_measured=is_measured, reads_donors=swept.reads_donors
    )
    described = names.assign(method=["exact", *swept.methods])
    values = summarise_by_rule(swept.trials, described, {"value": value})
    values.loc[values.method != "exact", "value"] = np.nan

    effects = effects_table(swept, names[["variant"]].iloc[1:], full, metric)
    effects = effects.drop(columns=["n", "clusters", "baseline", "metric"])
    table = values.merge(_with_baseline_rows(effects, names.variant.iloc[0]), on=["rule", "variant"], how="left")
    table = with_baseline(table, swept, metric)
    if "key_token" in table:
        table = _with_each_rules_tokens(model, table, swept.dataset)
    in_order = [*names, *table.columns.drop([*names, "method"]), "method"]
    return {"sweep": table[in_order], "sweep_prompts": _by_prompt(swept, metric, names, is_measured)}


def _with_each_rules_tokens(model: HookedModel, table: pd.DataFrame, dataset: Dataset) -> pd.DataFrame:
    """Label each rule's queries and keys from that rule's first prompt, since a map of them is drawn for each rule."""
    first_prompts = {prompt.rule: prompt for prompt in reversed(dataset.prompts)} | {POOLED: dataset[0]}
    parts = []
    for rule, rows in table.groupby("rule", sort=False):
        parts.append(rows.assign(**token_columns(model, rows, first_prompts[rule])))
    return pd.concat(parts).sort_index()


def full_effects_if_any(experiment: Experiment, swept: Swept, metric: Metric) -> stats.Array | None:
    """Give each pair's full effect, if every prompt has a donor that can stand in for it."""
    for pair in swept.dataset:
        if pair.donor is None or (metric.whole_text and len(pair.donor.tokens) != len(pair.tokens)):
            return None
    if metric.activation:  # the donors need not have its place
        with suppress(InterpError):
            return full_effects(experiment, swept, metric)
        return None
    return full_effects(experiment, swept, metric)


def _with_baseline_rows(effects: pd.DataFrame, name: str) -> pd.DataFrame:
    """Add the baseline's effect, which is zero by definition. It is not among the tests."""
    estimates = [estimate for estimate in ("effect", "effect_normalised") if estimate in effects]
    zeros = {f"{estimate}{end}": 0.0 for estimate in estimates for end in ("", "_low", "_high")}
    baselines = pd.DataFrame({"rule": effects.rule.unique(), "variant": name, "significant": False, **zeros})
    return pd.concat([effects, baselines], ignore_index=True)


def _by_prompt(swept: Swept, metric: Metric, names: pd.DataFrame, is_measured: np.ndarray) -> pd.DataFrame:
    values = swept.values[..., list(swept.metrics).index(metric)].T  # [1 + variant, prompt]
    effects = values - values[:1]
    if not is_measured.all():
        values = np.where(is_measured[:, None], values, np.nan)
    return with_labels(per_prompt(names, swept.trials, {"value": values, "effect": effects}), metric=metric.name)
