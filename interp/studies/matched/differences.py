"""From a row for each trained model to means, paired differences, and the scores of predictions."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from interp import stats
from interp.results.tables import Tables
from interp.studies.matched.design import Condition, Design, Prediction

_SHARES = ("accuracy", "forced_choice", "wrong_copy", "context_copy", "other", "errors_")  # how their names begin


def judge_models(design: Design, models: pd.DataFrame) -> Tables:
    """Average each measure over the seeds, test each architecture against the baseline, and score the predictions."""
    measures = [measure for measure in design.measures if measure in models]
    entry_columns = [*design.vary, "architecture"]
    some_seed_reaches = models.groupby(entry_columns).reached_target.transform("any").astype(bool)
    tables = {
        "comparison_summary": means(_without_unreached(models, some_seed_reaches), entry_columns, measures),
        "comparison_differences": _differences(design, models, measures),
    }
    if design.predictions:
        tables["comparison_predictions"] = _predictions(design, models)
    return tables


def _differences(design: Design, models: pd.DataFrame, measures: Sequence[str]) -> pd.DataFrame:
    """Test each architecture's paired difference from the baseline, with Holm's correction within each measure."""
    baseline, *others = design.names
    rows = []
    for condition, of_condition in _by_condition(design, models):
        for measure in measures:
            for name in others:
                by_seed = paired(of_condition, measure, name, baseline)
                labels = condition | {"architecture": name, "baseline": baseline, "measure": measure}
                rows.append(labels | stats.paired_test(by_seed, _range_of_difference(measure)))
    table = pd.DataFrame(rows)
    table["p_holm"] = table.groupby("measure").p.transform(stats.holm)
    return table


def means(rows: pd.DataFrame, keys: Sequence[str], measures: Sequence[str]) -> pd.DataFrame:
    """Average each measure over the seeds, within each group of rows that share their `keys`."""
    summaries = []
    for key, group in rows.groupby(list(keys), sort=False):
        labels = dict(zip(keys, key, strict=True))
        for measure in measures:
            mean = stats.over_seeds(group[measure], _range_of(measure))
            summaries.append(labels | {"measure": measure, "seeds": group[measure].count()} | mean.columns("mean"))
    return pd.DataFrame(summaries)


def _range_of(measure: str) -> stats.Bounds:
    if measure.startswith(_SHARES):
        return 0, 1
    return (0, math.inf) if measure in ("steps_to_target", "perplexity") else stats.UNBOUNDED


def _range_of_difference(measure: str) -> stats.Bounds:
    low, high = _range_of(measure)
    return low - high, high - low


def paired(rows: pd.DataFrame, measure: str, first: str, second: str) -> pd.Series:
    """Give each seed's measure for the `first` architecture minus its measure for the `second`."""
    return _contrast(rows, measure, [first], [second])


def _contrast(rows: pd.DataFrame, measure: str, first: Sequence[str], second: Sequence[str]) -> pd.Series:
    """Give each seed's mean over the `first` architectures minus its mean over the `second`, or NaN if it lacks any."""
    if measure == "steps_to_target":
        any_reaches = rows.reached_target[rows.architecture.isin([*first, *second])].any()
        rows = _without_unreached(rows, any_reaches)
    values = rows.reindex(columns=["seed", "architecture", measure])  # a measure that no model has becomes NaN
    by_seed = values.pivot(index="seed", columns="architecture", values=measure)
    return by_seed[list(first)].mean(axis=1, skipna=False) - by_seed[list(second)].mean(axis=1, skipna=False)


def _without_unreached(models: pd.DataFrame, some_reach: Any) -> pd.DataFrame:
    """Blank `steps_to_target` where no model reaches the target, since it would then show only the budget."""
    return models.assign(steps_to_target=models.steps_to_target * np.where(some_reach, 1, np.nan))


def _by_condition(design: Design, models: pd.DataFrame) -> Iterator[tuple[Condition, pd.DataFrame]]:
    for condition in design.conditions:
        matches = models[list(condition)] == list(condition.values())
        yield condition, models[matches.all(axis=1)]


def score_predictions(cases: Sequence[tuple[pd.Series, float, float]]) -> pd.DataFrame:
    """Score predictions. Each case is a difference for each seed, and the bounds predicted for its mean.

    A prediction is met only if the seeds show that the mean is within the bounds: `p_met` tests it against each
    bound, where `p` tests it against zero. Both are corrected by Holm's method over the cases.
    """
    table = pd.DataFrame(stats.paired_test(differences) for differences, _, _ in cases)
    table["p_holm"] = stats.holm(table.p)
    table["p_met"] = stats.holm([_p_within(differences, low, high) for differences, low, high in cases])
    outcomes = [_outcome(test, low, high) for test, (_, low, high) in zip(table.itertuples(), cases, strict=True)]
    return table.assign(outcome=outcomes)


def _predictions(design: Design, models: pd.DataFrame) -> pd.DataFrame:
    """Score each prediction under each condition, with Holm's correction within each family of predictions."""
    labels: list[dict[str, Any]] = []
    families: dict[str | None, dict[int, tuple[Prediction, pd.Series]]] = defaultdict(dict)
    for condition, of_condition in _by_condition(design, models):
        for prediction in design.predictions:
            first, second = prediction.sides
            differences = _contrast(of_condition, prediction.measure, first, second)
            families[prediction.family][len(labels)] = (prediction, differences)
            sides = {"architecture": " and ".join(first), "than": " and ".join(second)}
            labels.append(condition | prediction.model_dump() | sides)
    scores = pd.concat([_score_family(family) for family in families.values()])
    return pd.DataFrame(labels).dropna(axis=1, how="all").fillna({"family": ""}).join(scores)


def _score_family(family: Mapping[int, tuple[Prediction, pd.Series]]) -> pd.DataFrame:
    """Score predictions that are corrected together. Each has its differences, and is filed under its row's number."""
    cases = []
    p_no_effect = {}
    for row, (prediction, differences) in family.items():
        cases.append((differences, *_bounds(prediction)))
        if prediction.within and prediction.direction != "same":
            p_no_effect[row] = _p_within(differences, -prediction.within, prediction.within)
    scores = score_predictions(cases).set_axis(list(family))
    for row, p_holm in zip(p_no_effect, stats.holm(list(p_no_effect.values())), strict=True):
        if p_holm <= stats.ALPHA:
            scores.loc[row, "outcome"] = "no effect"
    return scores


def _bounds(prediction: Prediction) -> tuple[float, float]:
    if prediction.direction == "higher":
        return prediction.by, math.inf
    if prediction.direction == "lower":
        return -math.inf, -prediction.by
    assert prediction.within is not None
    return -prediction.within, prediction.within


def _p_within(differences: pd.Series, low: float, high: float) -> float:
    return max(_p_above(differences, low), _p_above(-differences, -high))


def _p_above(differences: pd.Series, bound: float) -> float:
    if bound == -math.inf:
        return 0.0
    return min(1.0, 2 * stats.over_seeds(differences).p_above(bound))  # doubled, so that it agrees with the interval


def _outcome(test: Any, low: float, high: float) -> str:
    """Name a prediction's outcome, from its row of tests and its bounds."""
    if not test.seeds:
        return "not measured"
    if test.p_met <= stats.ALPHA:
        return "met"
    differs_from_zero = test.p_holm <= stats.ALPHA
    if not differs_from_zero or low <= test.difference <= high:
        return "inconclusive"
    if low < 0 < high:  # the prediction was that there is little difference
        is_clearly_outside = test.difference_low > high or test.difference_high < low
        return "contradicted" if is_clearly_outside else "inconclusive"
    has_predicted_sign = (test.difference > 0) == (low >= 0)
    return "too small" if has_predicted_sign else "contradicted"
