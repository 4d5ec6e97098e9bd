"""The tables of the patching analyses: effects with intervals, as shares of the full swing, and family-wise tests."""

from typing import Any, Literal

import numpy as np
import pandas as pd
from torch import Tensor

from interp import stats
from interp.data.answers import describe_answers
from interp.data.prompts import POOLED, format_positions
from interp.engine.experiment import Experiment
from interp.engine.pairs import Patching
from interp.results.summaries import per_prompt, summarise
from interp.results.tables import Tables, labelled, with_labels

Alternative = Literal["greater", "two-sided"]


def effect_keys(name: str, labels: str, units: str) -> dict[str, str]:
    """The keys of the tables that `effect_tables` makes, for an analysis's declaration."""
    own = {"": units, "_rules": f"rule {units}", "_pairs": "pair", "_prompts": f"pair {units}", "_search": "rule"}
    return {f"{name}{suffix}": f"stage shots place {labels} {keys}" for suffix, keys in own.items()}


def effect_tables(
    experiment: Experiment,
    patching: Patching,
    name: str,
    units: pd.DataFrame,
    measured: Tensor,
    alternative: Alternative = "greater",
    **labels: Any,
) -> Tables:
    """From the effects [pair, unit], where `units` has a row that describes each."""
    effects, swings, pairs = measured.numpy(), patching.swings.numpy(), describe_pairs(experiment, patching)
    if not _can_normalise(swings, pairs["set"].to_numpy()):
        experiment.note("the full swing is not clearly above zero, so effects are not normalised.")
    test: dict[str, Any] = {"seed": experiment.options.seed, "noise": patching.measure.noise(patching.unedited)}

    def shares_and_tests(mask: np.ndarray, sets: np.ndarray) -> dict[str, Any]:
        columns: dict[str, Any] = shares_of_swing(effects[mask], swings[mask], sets)
        for suffix, studentised in (("", False), ("_t", True)):
            p = stats.familywise_p(
                effects[mask], sets, studentised=studentised, two_sided=alternative != "greater", **test
            )
            columns |= {f"p_fwer{suffix}": p, f"significant{suffix}": p <= stats.ALPHA}
        return columns

    rules = summarise(pairs, units, {"effect": effects}, shares_and_tests)
    rules = rules.assign(metric=patching.measure.name, alternative=alternative)
    tables = {
        name: rules[rules.rule == POOLED].drop(columns="rule").reset_index(drop=True),
        f"{name}_rules": rules,
        f"{name}_pairs": pairs,
        f"{name}_prompts": per_prompt(pairs[["pair", "set", "rule"]], units, {"effect": effects}),
    }
    if patching.search is not None:
        tables[f"{name}_search"] = patching.search
    return label_patching(tables, patching, **labels)


def label_patching(tables: Tables, patching: Patching, **labels: Any) -> Tables:
    tables = labelled(tables, stage=patching.choice.stage, shots=patching.choice.shots, **labels)
    return {name: with_labels(table, place=patching.place) for name, table in tables.items()}


def describe_pairs(experiment: Experiment, patching: Patching) -> pd.DataFrame:
    """In the form of a pairs file, so that the table can be given back as one."""
    model = experiment.model
    return pd.DataFrame(
        {
            "pair": number,
            "set": pair.cluster,
            "rule": pair.rule,
            "donor": pair.donor and model.describe(pair.donor.tokens),
            "recipient": model.describe(pair.tokens),
            "target": describe_answers(model, pair.correct),
            "answer": describe_answers(model, pair.wrong),
            "positions": format_positions(sorted(set(pair.resolve(patching.positions)))),
            "swing": swing,
        }
        for number, (pair, swing) in enumerate(zip(patching.pairs, patching.swings.tolist(), strict=True))
    )


def share_of_swing(effects: stats.Array, swings: stats.Array, sets: stats.Array) -> stats.Estimate:
    """The mean effect as a share of the mean full swing."""
    return stats.ratio(effects, swings * _can_normalise(swings, sets), sets)


def shares_of_swing(
    effects: stats.Array, swings: stats.Array, sets: stats.Array, name: str = "effect_normalised"
) -> dict[str, stats.Array]:
    """The same for each column of `effects`, as the columns of a table."""
    return stats.column_ratios(effects, swings * _can_normalise(swings, sets), sets, name)


def _can_normalise(swings: stats.Array, sets: stats.Array) -> bool:
    """A ratio to a swing that may be zero is noise, however precise it looks."""
    swing = stats.mean(swings, sets)
    return bool((swing.interval()[0] if swing.n_sets > 1 else swing.value) > 0)
