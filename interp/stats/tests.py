"""Tests: of many effects at once, and of some heads against others."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

from interp.stats.clusters import Array, Clusters
from interp.stats.columns import column_means, column_shares, influences_on_ratio
from interp.stats.intervals import Allowance, too_few

FLIPS = 5000
# How far an unseen cluster may lie from a column's mean, as in `intervals.py`:
_EXTREMES_IF_UNEVEN, _UNITS_IF_UNEVEN = 3, 8  # times the furthest one in any column, and in logits or nats


def familywise_p(
    values: ArrayLike,
    clusters: ArrayLike,
    seed: int,
    studentised: bool = False,
    noise: float = 0,
    two_sided: bool = False,
) -> Array:
    """For each column of `values` [row, head], the p of its mean against the maximum over all columns.

    The test is for a mean above zero or, with `two_sided`, for one of either sign. With `studentised`, the statistic
    is t, so that a small steady effect counts as much as a large one. `noise` is the size of rounding.

    The maxima come from flipping the signs of whole clusters, alike in all columns. That alone would test symmetry,
    which real effects lack. So each mean first gives up what an unseen cluster could take from it.
    """
    cells, (totals, sizes) = Clusters.of(clusters, values, np.ones(len(np.asarray(clusters))))
    if too_few(cells):
        return np.full(totals.shape[1], np.nan)
    totals = totals * (np.abs(totals).max(0) > noise) / sizes.sum()  # t would scale rounding up to a real effect
    means, influence, _ = influences_on_ratio(totals, cells.shares, cells)
    allowance = Allowance.of(means, influence, cells, noise)
    borrowed = _borrowed(allowance, cells, studentised or cells.is_crossed)
    unseen = np.maximum(np.where(means > 0, allowance.below, allowance.above), borrowed)
    left = np.maximum((np.abs(means) if two_sided else means) - unseen, 0)
    if cells.is_crossed:  # no flip of signs respects both ways, so this is Bonferroni's bound
        t = left / np.maximum(np.sqrt(cells.variance(influence)), 1e-300)
        return np.minimum(1, stats.t.sf(t, cells.count - 1) * (1 + two_sided) * len(t) + (left == 0))
    if studentised:  # flips leave the sum of squares alone, so dividing by its root ranks them exactly as t does
        left = left / _norms(influence + np.outer(cells.shares, np.sign(means) * left))
        totals = totals / _norms(totals)
    rng, size = np.random.default_rng(seed), np.abs if two_sided else np.positive
    flips = (rng.choice([-1.0, 1.0], (500, len(totals))) for _ in range(FLIPS // 500))
    maxima = np.sort(np.concatenate([size(each @ totals).max(1) for each in flips]))
    return np.where(left > 0, (1 + FLIPS - np.searchsorted(maxima, left * (1 - 1e-9))) / (1 + FLIPS), 1)


def _borrowed(allowance: Allowance, cells: Clusters, studentised: bool) -> Array:
    """What the other columns say of unseen clusters. One miss in any column is an error, so a test needs more room."""
    uneven, extreme = allowance.uneven, allowance.extreme
    prevalence = uneven.sum() / max(1, np.count_nonzero(extreme))
    of_uneven = max(_EXTREMES_IF_UNEVEN * extreme.max(), _UNITS_IF_UNEVEN / cells.count)
    of_even = _UNITS_IF_UNEVEN / cells.count * prevalence**4  # where nearly all are uneven, the rest only seem even
    # The largest of the means already sets a threshold of the family's scale. That of the t values does not.
    return np.where(uneven, of_uneven, max(of_even, studentised * extreme[uneven].max(initial=0)))


def _norms(columns: Array) -> Array:
    return np.maximum(np.linalg.norm(columns, axis=0), 1e-300)


def against_controls(target: NDArray[Any], controls: NDArray[Any], clusters: ArrayLike) -> dict[str, Any]:
    """The target [row] less the mean of the controls [row, control], paired by row, and its rank among them."""
    gaps = target.astype(float)[:, None] - controls
    count, totals = gaps.shape[1], gaps.sum(0)
    beyond = gaps.mean(1, keepdims=True) if count else np.full((len(gaps), 1), np.nan)
    estimate = partial(column_shares, is_change=True) if count and target.dtype == bool else column_means
    return {name: column[0] for name, column in estimate(beyond, clusters, "beyond_controls").items()} | {
        "controls": count,
        "p_rank_lowest": (1 + (totals >= 0).sum()) / (1 + count),
        "p_rank_highest": (1 + (totals <= 0).sum()) / (1 + count),
        "p_smallest": 1 / (1 + count),
    }


def p_among_peers(effects: ArrayLike, chosen: ArrayLike, groups: ArrayLike) -> float:
    """One-sided p for "the chosen heads' effects add up to more than those of as many others from their groups".

    It draws the chosen heads again within each group, so it holds however skewed the heads' effects are. It goes by
    their ranks, so that one huge effect among the others does not hide a lead.
    """
    ranks, picked, labels = stats.rankdata(effects), np.asarray(chosen, dtype=bool), np.asarray(groups)
    rng, drawn = np.random.default_rng(0), np.zeros(FLIPS)
    for label in np.unique(labels):
        own = labels == label
        drawn += rng.permuted(np.tile(ranks[own], (FLIPS, 1)), axis=1)[:, : picked[own].sum()].sum(1)
    return float(1 + (drawn >= ranks[picked].sum()).sum()) / (1 + FLIPS)


def holm(p_values: ArrayLike) -> Array:
    p = np.asarray(p_values, dtype=float)
    order = np.argsort(p, kind="stable")
    adjusted = np.empty_like(p)
    adjusted[order] = np.minimum(1, np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1)))
    return adjusted
