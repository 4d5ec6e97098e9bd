"""From a row for each trained model to means, paired differences, and the scores of predictions."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from interp import stats
from interp.results.tables import Tables
from interp.studies.matched.design import Condition, Design, Prediction

_SHARES = ("accuracy", "forced_choice", "wrong_copy", "context_copy", "other", "errors_")  # how their names begin


def judge_models(design: Design, models: pd.DataFrame) -> Tables:
    measures = [measure for measure in design.measures if measure in models]
    keys = [*design.vary, "architecture"]
    summary = means(
        _without_unreached(models, models.groupby(keys).reached_target.transform("any").astype(bool)), keys, measures
    )
    differences = pd.DataFrame(
        condition
        | {"architecture": name, "baseline": design.names[0], "measure": measure}
        | stats.paired_test(paired(rows, measure, name, design.names[0]), _range_of_difference(measure))
        for condition, rows in _by_condition(design, models)
        for measure in measures
        for name in design.names[1:]
    )
    differences["p_holm"] = differences.groupby("measure").p.transform(stats.holm)
    tables = {"comparison_summary": summary, "comparison_differences": differences}
    return tables | ({"comparison_predictions": _predictions(design, models)} if design.predictions else {})


def means(rows: pd.DataFrame, keys: Sequence[str], measures: Sequence[str]) -> pd.DataFrame:
    """Over seeds, for each group and measure."""
    return pd.DataFrame(
        dict(zip(keys, key, strict=True))
        | {"measure": measure, "seeds": group[measure].count()}
        | stats.over_seeds(group[measure], _range_of(measure)).columns("mean")
        for key, group in rows.groupby(list(keys), sort=False)
        for measure in measures
    )


def _range_of(measure: str) -> stats.Bounds:
    if measure.startswith(_SHARES):
        return 0, 1
    return (0, math.inf) if measure in ("steps_to_target", "perplexity") else stats.UNBOUNDED


def _range_of_difference(measure: str) -> stats.Bounds:
    low, high = _range_of(measure)
    return low - high, high - low


def paired(rows: pd.DataFrame, measure: str, first: str, second: str) -> pd.Series:
    """For each seed, one architecture's measure less another's."""
    if measure == "steps_to_target":
        rows = _without_unreached(rows, rows.reached_target[rows.architecture.isin([first, second])].any())
    by_seed = rows.reindex(columns=["seed", "architecture", measure]).pivot(index="seed", columns="architecture")
    return by_seed[measure, first] - by_seed[measure, second]


def _without_unreached(models: pd.DataFrame, some_reach: Any) -> pd.DataFrame:
    """Steps are capped at the budget. Where no model reaches the target, all that they would show is that budget."""
    return models.assign(steps_to_target=models.steps_to_target * np.where(some_reach, 1, np.nan))


def _by_condition(design: Design, models: pd.DataFrame) -> Iterator[tuple[Condition, pd.DataFrame]]:
    for condition in design.conditions:
        yield condition, models[(models[list(condition)] == list(condition.values())).all(axis=1)]


def score_predictions(cases: Sequence[tuple[pd.Series, float, float]]) -> pd.DataFrame:
    """Each case is a difference for each seed, and the bounds between which its mean was predicted to lie.

    A prediction is met only if the seeds show that the mean is within the bounds: `p_met` tests it against each
    bound, where `p` tests it against zero. Both are corrected by Holm's method over the cases.
    """
    table = pd.DataFrame(stats.paired_test(differences) for differences, _, _ in cases)
    table["p_holm"] = stats.holm(table.p)
    table["p_met"] = stats.holm([max(_p_above(each, low), _p_above(-each, -high)) for each, low, high in cases])
    return table.assign(outcome=[_outcome(row, *case[1:]) for row, case in zip(table.itertuples(), cases, strict=True)])


def _predictions(design: Design, models: pd.DataFrame) -> pd.DataFrame:
    cases = [(*case, each) for case in _by_condition(design, models) for each in design.predictions]
    scores = score_predictions(
        [(paired(rows, each.measure, each.architecture, each.than), *_bounds(each)) for _, rows, each in cases]
    )
    return pd.DataFrame(condition | each.model_dump() for condition, _, each in cases).join(scores)


def _bounds(prediction: Prediction) -> tuple[float, float]:
    return (prediction.by, math.inf) if prediction.direction == "higher" else (-math.inf, -prediction.by)


def _p_above(differences: pd.Series, bound: float) -> float:
    if bound == -math.inf:
        return 0.0
    return min(1.0, 2 * stats.over_seeds(differences).p_above(bound))  # doubled, so that it agrees with the interval


def _outcome(test: Any, low: float, high: float) -> str:
    if not test.seeds:
        return "not measured"
    if test.p_met <= stats.ALPHA:
        return "met"
    differs_from_zero = test.p_holm <= stats.ALPHA
    if not differs_from_zero or low <= test.difference <= high:
        return "inconclusive"
    if low < 0 < high:  # the prediction was that there is little difference
        return "contradicted" if test.difference_low > high or test.difference_high < low else "inconclusive"
    return "too small" if (test.difference > 0) == (low >= 0) else "contradicted"
