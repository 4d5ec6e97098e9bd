"""The one way to summarise prompts by rule, and the columns that say what a row is about."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from interp import stats
from interp.data.dataset import Mask
from interp.data.prompts import POOLED
from interp.models.config import ModelConfig
from interp.models.heads import Head, all_heads
from interp.results.compact import ROWS_AT_ONCE, cross
from interp.stats.summary import with_correction

ESTIMATED = "it is an estimate from gradients"
ONLY_ROUNDING = "it is zero, to rounding, on every prompt"


@dataclass(frozen=True)
class Measure:
    """Numbers to average over prompts, and what must be known of them to choose their interval."""

    values: NDArray[Any]  # [prompt, unit]. Booleans are hits, whose mean is a proportion
    bounds: stats.Bounds = stats.UNBOUNDED
    are_hits: bool = False  # although they are not booleans, as for the mean of several runs' hits
    baseline_hits: Mask | None = None  # [prompt]. The estimate is then the change in hits from these
    denominator: stats.Array | None = None  # [prompt]. The estimate is then a ratio of sums
    is_measured: Mask | bool = True  # [unit]. A unit that gradients estimated gets no interval and no p
    reads_donors: Mask | bool = True  # [unit]. A donor that prompts share matters only to a unit that reads it
    has_test: bool = True
    rounding: float = 0  # values no larger than this on every prompt are errors of arithmetic, and no evidence

    def estimate(self, prompts: Mask, units: NDArray[np.int64], clusters: np.ndarray) -> stats.Estimate:
        values = self.values[np.ix_(prompts, units)]
        if self.denominator is not None:
            return stats.ratio(values, self.denominator[prompts], clusters)
        if self.baseline_hits is not None:
            before = self.baseline_hits[prompts, None]
            return stats.proportion(values, clusters) - stats.proportion(before, clusters)
        if self.are_hits:
            return stats.proportion(values, clusters)
        return stats.average(values, clusters, self.bounds)


def summarise_by_rule(
    trials: pd.DataFrame,
    units: pd.DataFrame,
    measures: Mapping[str, Measure | NDArray[Any]],
    tested: str | None = None,
) -> pd.DataFrame:
    """Make a row for each rule and unit, with each measure's mean and its 95% interval.

    Args:
        trials: A row for each prompt, with its `rule` and its cluster, `set`.
        units: A row that describes each thing that was measured, such as a head or a variant.
        measures: By name. A plain array is [prompt, unit].
        tested: The measure to test against zero. All the units of one rule are one family of tests.
    """
    tables = []
    for rule, prompts in by_rule(trials.rule):
        summaries = {
            name: _summarise(_as_measure(measure), name, trials, prompts, is_tested=name == tested)
            for name, measure in measures.items()
        }
        clusters = summaries[tested or next(iter(measures))].clusters
        described = units.reset_index(drop=True).assign(rule=rule, n=int(prompts.sum()), clusters=clusters)
        estimates = [summary.drop(columns="clusters") for summary in summaries.values()]
        tables.append(pd.concat([described[["rule", *units, "n", "clusters"]], *estimates], axis=1))
    return pd.concat(tables, ignore_index=True)


def _as_measure(measure: Measure | NDArray[Any]) -> Measure:
    return measure if isinstance(measure, Measure) else Measure(measure)


def _summarise(measure: Measure, name: str, trials: pd.DataFrame, prompts: Mask, is_tested: bool) -> pd.DataFrame:
    """Summarise one measure on one rule's prompts, with a row for each unit."""
    parts = []
    for units, clusters in _blocks_of_units(measure, trials):
        estimate = measure.estimate(prompts, units, clusters[prompts])
        columns = {"clusters": estimate.clusters.count, **estimate.columns(name)}
        if isinstance(estimate, stats.Ratio) and estimate.is_unbounded:
            columns[name] = np.nan  # a share of what may be zero is noise, however precise it looks
        if is_tested:
            columns["p"] = estimate.p if measure.has_test else np.nan
            columns["half_from"] = estimate.half_from
        part = pd.DataFrame(columns, index=units)
        if measure.rounding:
            is_rounding = np.abs(measure.values[np.ix_(prompts, units)]).max(0) <= measure.rounding
            _withhold(part, name, is_rounding, ONLY_ROUNDING)
        parts.append(part)
    summary = pd.concat(parts).sort_index()
    _withhold(summary, name, ~np.broadcast_to(measure.is_measured, len(summary)), ESTIMATED)
    return with_correction(summary) if is_tested else summary


def _withhold(summary: pd.DataFrame, name: str, rows: Mask, reason: str) -> None:
    """Take the interval and the test from rows that are no evidence."""
    evidence = summary.columns.intersection([f"{name}_low", f"{name}_high", "p", "half_from"])
    summary.loc[rows, evidence] = np.nan
    summary.loc[rows, f"{name}_{stats.NO_INTERVAL}"] = reason


def _blocks_of_units(measure: Measure, trials: pd.DataFrame) -> Iterator[tuple[NDArray[np.int64], np.ndarray]]:
    """Yield units that are clustered alike, with each prompt's cluster.

    They come a few at a time, since the statistics make several copies of what they are given.
    """
    reads_donors = np.broadcast_to(measure.reads_donors, measure.values.shape[1])
    at_once = math.ceil(ROWS_AT_ONCE / max(1, len(trials)))
    clusterings = [(reads_donors, clusters_of(trials)), (~reads_donors, trials["set"].to_numpy())]
    for is_chosen, clusters in clusterings:
        units = np.flatnonzero(is_chosen)
        for start in range(0, len(units), at_once):
            yield units[start : start + at_once], clusters


def by_rule(rules: Sequence[str] | pd.Series) -> Iterator[tuple[str, Mask]]:
    """Yield each rule with a mask of its rows, and then all the rows together."""
    labels = np.asarray(rules, dtype=object)
    for rule in sorted(set(labels) - {POOLED}):
        yield rule, labels == rule
    yield POOLED, np.ones(len(labels), dtype=bool)


def mean_by_rule(trials: pd.DataFrame, values: stats.Array) -> dict[str, float]:
    """Average values [prompt] within each rule, and over all the prompts."""
    return {rule: float(values[prompts].mean()) for rule, prompts in by_rule(trials.rule)}


def clusters_of(trials: pd.DataFrame) -> np.ndarray:
    """Give each row's cluster as `stats` takes it: with its donor's cluster too, where clusters share donors."""
    return trials[["set", "donor_set"]].to_numpy() if "donor_set" in trials else trials["set"].to_numpy()


def with_unit_columns(summary: pd.DataFrame, **columns: Any) -> pd.DataFrame:
    """Add columns that have a value for each unit to a table from `summarise_by_rule`. They repeat for each rule."""
    rules = summary.rule.nunique()
    return summary.assign(**{name: np.tile(values, rules) for name, values in columns.items()})


def per_prompt(trials: pd.DataFrame, units: pd.DataFrame, measures: Mapping[str, np.ndarray]) -> pd.DataFrame:
    """Give the values before they are summarised, with a row for each prompt and unit."""
    return cross(trials, units, dict(measures))


def head_columns(cfg: ModelConfig) -> pd.DataFrame:
    """Make a row for each head of a model, with its layer, its number and its stream."""
    return pd.DataFrame([(*head, head.stream(cfg)) for head in all_heads(cfg)], columns=["layer", "head", "stream"])


def heads_of(rows: pd.DataFrame) -> tuple[Head, ...]:
    """Give the heads that the columns `layer` and `head` name."""
    return tuple(map(Head._make, rows[["layer", "head"]].to_numpy().tolist()))


def ranks_by_size(sizes: np.ndarray) -> np.ndarray:
    """Give each value its place, from 1 for the one that is furthest from zero."""
    return pd.Series(np.abs(sizes)).rank(method="first", ascending=False).to_numpy(dtype=int)
