"""The columns that say what a row is about, and the one way to summarise prompts by rule."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from interp import stats
from interp.data.prompts import POOLED
from interp.models.config import ModelConfig
from interp.models.heads import Head, all_heads
from interp.results.compact import ROWS_AT_ONCE, cross

# Further columns of a summary, from a mask of one rule's prompts and their clusters.
More = Callable[[NDArray[np.bool_], np.ndarray], Mapping[str, ArrayLike]]


def head_columns(cfg: ModelConfig) -> pd.DataFrame:
    return pd.DataFrame([(*head, head.stream(cfg)) for head in all_heads(cfg)], columns=["layer", "head", "stream"])


def heads_of(rows: pd.DataFrame) -> tuple[Head, ...]:
    return tuple(map(Head._make, rows[["layer", "head"]].to_numpy().tolist()))


def by_rule(rules: Sequence[str] | pd.Series) -> Iterator[tuple[str, NDArray[np.bool_]]]:
    """Each rule with a mask of its rows, then all of them pooled."""
    labels = np.asarray(rules, dtype=object)
    for rule in sorted(set(labels) - {POOLED}):
        yield rule, labels == rule
    yield POOLED, np.ones(len(labels), dtype=bool)


def clusters_of(trials: pd.DataFrame) -> np.ndarray:
    """As `stats` takes them: each row's cluster, and its donor's too where clusters share donors."""
    return trials[["set", "donor_set"]].to_numpy() if "donor_set" in trials else trials["set"].to_numpy()


def summarise(
    trials: pd.DataFrame,
    units: pd.DataFrame,
    measures: Mapping[str, np.ndarray],
    more: More | None = None,
    noise: float = 0,
) -> pd.DataFrame:
    """A row for each rule and unit, with each measure's mean and its 95% interval.

    Args:
        trials: A row for each prompt, with its `rule` and `set`.
        units: A row that describes each thing that was measured, such as a head or a variant.
        measures: Values [trial, unit] by name. Booleans give a proportion, with a score interval.
        more: Gives further columns, from the mask of one rule's trials and their clusters.
        noise: The size of rounding in the measures.
    """
    tables = []
    for rule, mask in by_rule(trials.rule):
        clusters = clusters_of(trials)[mask]
        columns: dict[str, ArrayLike] = {}
        for name, values in measures.items():
            columns |= _column_means(values, mask, clusters, name, noise)
        columns |= more(mask, clusters) if more else {}
        described = units.reset_index(drop=True).assign(rule=rule, n=len(clusters))[["rule", *units, "n"]]
        tables.append(pd.concat([described, pd.DataFrame(columns)], axis=1))
    return pd.concat(tables, ignore_index=True)


def two_sided_test(effects: np.ndarray, seed: int, noise: float) -> More:
    """For `summarise`: whether each column of `effects` [prompt, unit] differs from zero, by a family-wise test."""

    def test(mask: NDArray[np.bool_], clusters: np.ndarray) -> dict[str, ArrayLike]:
        # By t, since units can differ in size by orders of magnitude, and the largest would hide the others.
        p = stats.familywise_p(effects[mask], clusters, seed, studentised=True, noise=noise, two_sided=True)
        return {"p_fwer": p, "significant": p <= stats.ALPHA}

    return test


def ranks_by_size(effects: np.ndarray) -> pd.Series:
    """For each column of `effects` [prompt, unit], its place from 1 by the size of its mean."""
    return pd.Series(np.abs(effects.mean(0))).rank(method="first", ascending=False).astype(int)


def _column_means(
    values: np.ndarray, mask: NDArray[np.bool_], clusters: np.ndarray, name: str, noise: float
) -> dict[str, ArrayLike]:
    """A few columns at a time, since the statistics make several copies of what they are given."""
    blocks = np.array_split(values, min(values.shape[1], values.size // ROWS_AT_ONCE) or 1, axis=1)
    parts = [stats.column_means(block[mask], clusters, name, noise) for block in blocks]
    return {column: np.concatenate([part[column] for part in parts]) for column in parts[0]}


def per_prompt(trials: pd.DataFrame, units: pd.DataFrame, measures: Mapping[str, np.ndarray]) -> pd.DataFrame:
    """The same values before they are summarised: a row for each prompt and unit."""
    return cross(trials, units, dict(measures))
