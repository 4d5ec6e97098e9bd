"""Tests of many effects at once, and of some heads against others."""

from typing import Any

import numpy as np
import scipy  # which imports each of its parts on first use
from numpy.typing import ArrayLike, NDArray

from interp.stats.clusters import Array
from interp.stats.estimates import Estimate, mean
from interp.stats.proportions import proportion


def holm(p_values: ArrayLike) -> Array:
    """Correct p values for their number, after Holm (1979). A missing one stays missing, and still counts."""
    p = np.asarray(p_values, dtype=float)
    order = np.argsort(p, kind="stable")  # which puts NaN last
    remaining = np.arange(len(p), 0, -1)
    corrected = np.empty_like(p)
    corrected[order] = np.minimum(1, np.maximum.accumulate(p[order] * remaining))
    return corrected


def against_controls(target: NDArray[Any], controls: NDArray[Any], clusters: ArrayLike) -> dict[str, Any]:
    """Compare the target [row] with the mean of the controls [row, control], paired by row, and rank it among them."""
    count = controls.shape[1]
    beyond: Estimate
    if not count:
        beyond = mean(np.full(len(target), np.nan), clusters)
    elif target.dtype == bool:
        beyond = proportion(target, clusters) - proportion(controls.mean(1), clusters)
    else:
        beyond = mean(target - controls.mean(1, dtype=float), clusters)
    leads = (target.astype(float)[:, None] - controls).sum(0)
    return beyond.columns("beyond_controls") | {
        "controls": count,
        "p_rank_lowest": (1 + (leads >= 0).sum()) / (1 + count),
        "p_rank_highest": (1 + (leads <= 0).sum()) / (1 + count),
        "p_smallest": 1 / (1 + count),
    }


def p_among_peers(effects: ArrayLike, chosen: ArrayLike, groups: ArrayLike) -> float:
    """Give the one-sided p for "the chosen heads rank higher than as many other heads of their groups would".

    This is the exact rank-sum test, with the choice made again within each group. It holds however skewed the heads'
    effects are, and one huge effect among the other heads does not hide a lead.
    """
    ranks = np.rint(2 * scipy.stats.rankdata(effects)).astype(int)  # doubled, since a tie gives half a rank
    is_chosen = np.asarray(chosen, dtype=bool)
    labels = np.asarray(groups)
    chances = np.ones(1)
    for label in np.unique(labels):
        in_group = labels == label
        chances = np.convolve(chances, _chance_of_each_sum(ranks[in_group], is_chosen[in_group].sum()))
    return min(1.0, float(chances[ranks[is_chosen].sum() :].sum()))


def _chance_of_each_sum(ranks: NDArray[np.int64], count: int) -> Array:
    """Give the distribution of the sum of `count` of these ranks, drawn without replacement."""
    ways = np.zeros((count + 1, ranks.sum() + 1))  # by how many are taken, and by their sum
    ways[0, 0] = 1
    for rank in ranks:
        ways[1:, rank:] += ways[:-1, :-rank].copy()
    return ways[count] / ways[count].sum()
