"""Intervals and tests. The unit of evidence is the cluster: rows of one cluster are never treated as independent."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import optimize, special, stats

ALPHA = 0.05
FLIPS = 5000
POWER = 0.8
Array = NDArray[np.float64]
_Z = float(special.ndtri(1 - ALPHA / 2))


@dataclass(frozen=True)
class Estimate:
    """A statistic with each cluster's influence on it, from which its standard error follows.

    Keeping the influences lets two estimates be subtracted with their pairing by cluster intact.
    """

    value: float
    influence: pd.Series
    trials: int = 0  # the denominator of a proportion, which gets a score interval; 0 for anything else

    @property
    def n_clusters(self) -> int:
        return len(self.influence)

    @property
    def error(self) -> float:
        if self.n_clusters < 2:
            return np.nan
        return float(np.sqrt(np.square(self.influence.to_numpy()).sum() * self.n_clusters / (self.n_clusters - 1)))

    def interval(self) -> tuple[float, float]:
        """95%: Wilson's for a proportion, Student's otherwise."""
        low, high = _interval(np.float64(self.value), np.float64(self.error), self.n_clusters, self.trials)
        return float(low), float(high)

    def p_above(self, bound: float) -> float:
        """One-sided p for "the true value exceeds `bound`". It is below 0.025 when the interval lies above."""
        return self._p(self.value - bound, bound)

    def p_below(self, bound: float) -> float:
        return self._p(bound - self.value, bound)

    def columns(self, name: str) -> dict[str, float]:
        low, high = self.interval()
        return {name: self.value, f"{name}_low": low, f"{name}_high": high}

    def __sub__(self, other: "Estimate") -> "Estimate":
        value, influence = self.value - other.value, self.influence.sub(other.influence, fill_value=0)
        if self.trials and other.trials:
            return ProportionDifference(value, influence, first=self, second=other)
        return Estimate(value, influence)

    def _p(self, excess: float, bound: float) -> float:
        if self.trials:
            trials = _effective_trials(np.float64(self.value), np.float64(self.error), self.n_clusters, self.trials)
            return float(stats.norm.sf(excess / np.sqrt(bound * (1 - bound) / trials)))
        if np.isnan(self.error):
            return 1.0
        if self.error < 1e-12:  # every cluster agrees, so only the sign test says anything
            return 0.5**self.n_clusters if excess > 1e-12 else 1.0
        return float(stats.t.sf(excess / self.error, self.n_clusters - 1))


@dataclass(frozen=True, kw_only=True)
class ProportionDifference(Estimate):
    """It gets Newcombe's interval, which combines the two Wilson intervals, and so keeps a width at 0% and 100%."""

    first: Estimate
    second: Estimate

    def interval(self) -> tuple[float, float]:
        below, above = self._reach(_Z)
        return self.value - below, self.value + above

    def p_above(self, bound: float) -> float:
        """The level at which the interval just reaches `bound`."""
        excess, largest = self.value - bound, 30.0

        def beyond(z: float) -> float:
            return self._reach(z)[0 if excess > 0 else 1] - abs(excess)

        z = largest if beyond(largest) <= 0 else optimize.brentq(beyond, 0, largest) if beyond(0) < 0 else 0
        return float(stats.norm.sf(np.sign(excess) * z))

    def p_below(self, bound: float) -> float:
        return (self.second - self.first).p_above(-bound)

    def _reach(self, z: float) -> tuple[float, float]:
        """How far the interval of `z` standard errors goes below the value, and above it."""
        (down, up), (other_down, other_up) = (
            np.abs(np.subtract(_wilson(each.value, each.error, each.n_clusters, each.trials, z), each.value))
            for each in (self.first, self.second)
        )
        below, above = (
            float(np.sqrt(max(0, a**2 + b**2 - 2 * self._correlation * a * b)))
            for a, b in ((down, other_up), (up, other_down))
        )
        return below, above

    @cached_property
    def _correlation(self) -> float:
        """Between the two estimates. A positive one loses half a count, which is Newcombe's continuity correction."""
        first, second = self.first.influence, self.second.influence
        covariance, spread = first.mul(second).sum(), np.linalg.norm(first) * np.linalg.norm(second)
        if covariance > 0:
            covariance = max(0, covariance - 0.5 / (self.first.trials * self.second.trials))
        return float(covariance / spread) if spread > 1e-12 else 0.0


def _interval(value: Any, error: Any, n_clusters: int, trials: int) -> tuple[Array, Array]:
    """For one estimate or an array of them. With `trials`, they are proportions."""
    if trials and n_clusters:
        return _wilson(value, error, n_clusters, trials, _Z)
    half = special.stdtrit(n_clusters - 1, 1 - ALPHA / 2) * error if n_clusters > 1 else np.nan
    return value - half, value + half


def _wilson(share: Any, error: Any, n_clusters: int, trials: int, z: float) -> tuple[Array, Array]:
    n = _effective_trials(share, error, n_clusters, trials)
    centre, half = share + z**2 / (2 * n), z * np.sqrt(share * (1 - share) / n + z**2 / (4 * n**2))
    low, high = (centre - half) / (1 + z**2 / n), (centre + half) / (1 + z**2 / n)
    return np.clip(low, 0, share), np.clip(high, share, 1)


def _effective_trials(share: Any, error: Any, n_clusters: int, trials: int) -> Array:
    """How many independent trials would give this standard error, but never more than there are."""
    spread = share * (1 - share)
    implied = np.clip(spread / np.maximum(error, 1e-12) ** 2, 1, trials) if n_clusters < trials else trials
    return np.where((spread == 0) | (n_clusters < 2), n_clusters, implied)


def column_ratios(
    values: ArrayLike, denominator: ArrayLike, clusters: ArrayLike, name: str, trials: int = 0
) -> dict[str, Array]:
    """`ratio` for every column of `values` [row, column] at once: the estimates and their intervals, by name."""
    top, bottom = _cluster_totals(values, clusters), _cluster_totals(denominator, clusters)
    n_clusters, total = len(top), bottom.sum() or np.nan
    value = top.sum(0) / total
    error = np.sqrt(np.square((top - value * bottom[:, None]) / total).sum(0) * n_clusters / max(1, n_clusters - 1))
    low, high = _interval(value, error, n_clusters, trials)
    return {name: value, f"{name}_low": low, f"{name}_high": high}


def column_means(values: NDArray[Any], clusters: ArrayLike, name: str) -> dict[str, Array]:
    """Likewise `mean` or, for booleans, `proportion`."""
    return column_ratios(values, np.ones(len(values)), clusters, name, len(values) if values.dtype == bool else 0)


def _cluster_totals(values: ArrayLike, clusters: ArrayLike) -> Array:
    """The sum of each cluster's rows."""
    labels, index = np.unique(np.asarray(clusters), return_inverse=True)
    order = np.argsort(index, kind="stable")
    return np.add.reduceat(np.asarray(values, dtype=float)[order], np.searchsorted(index[order], range(len(labels))))


def ratio(numerator: ArrayLike, denominator: ArrayLike, clusters: ArrayLike) -> Estimate:
    """sum(numerator) / sum(denominator), with the delta method's error."""
    labels, index = np.unique(np.asarray(clusters), return_inverse=True)
    top, bottom = (np.bincount(index, np.asarray(part, dtype=float), len(labels)) for part in (numerator, denominator))
    if bottom.sum() == 0 or np.isnan(top).any():
        return Estimate(np.nan, pd.Series(dtype=float))
    value = top.sum() / bottom.sum()
    return Estimate(float(value), pd.Series((top - value * bottom) / bottom.sum(), labels))


def mean(values: ArrayLike, clusters: ArrayLike) -> Estimate:
    return ratio(values, np.ones(np.shape(values)), clusters)


def proportion(hits: ArrayLike, clusters: ArrayLike) -> Estimate:
    estimate = mean(hits, clusters)
    return Estimate(estimate.value, estimate.influence, trials=np.size(hits))


def against_controls(target: ArrayLike, controls: ArrayLike, clusters: ArrayLike) -> dict[str, float]:
    """The target [row] less the mean of the controls [row, control], paired by row, and its rank among them."""
    gaps = np.asarray(target, dtype=float)[:, None] - np.asarray(controls, dtype=float)
    count, totals = gaps.shape[1], gaps.sum(0)
    return mean(gaps.mean(1) if count else np.full(len(gaps), np.nan), clusters).columns("beyond_controls") | {
        "controls": count,
        "p_rank_lowest": (1 + (totals >= 0).sum()) / (1 + count),
        "p_rank_highest": (1 + (totals <= 0).sum()) / (1 + count),
        "p_smallest": 1 / (1 + count),
    }


def p_above_overlapping_sets(values: ArrayLike, members: ArrayLike) -> float:
    """One-sided p for "the first set's value is higher than its members would give by chance".

    `values` [set] are the target's and then the controls', and `members` [set, head] says which heads each set has.
    Control sets share heads, so they differ less from each other than from a target that shares none, and a rank
    among them overstates the evidence. This t test counts heads instead, and takes their effects to add.
    """
    outcomes, sets = np.asarray(values, dtype=float), np.asarray(members, dtype=float)
    outcomes, sets = outcomes - outcomes[1:].mean(), sets - sets[1:].mean(0)
    inverse, freedom = np.linalg.pinv(sets[1:], rcond=1e-9), np.linalg.matrix_rank(sets[1:], tol=1e-9)
    effects = inverse @ outcomes[1:]  # of each head, as far as the controls tell them apart
    excess = outcomes[0] - sets[0] @ effects
    unexplained = sets[0] - inverse @ sets[1:] @ sets[0]
    error = np.linalg.norm(effects) / np.sqrt(max(1, freedom)) * np.linalg.norm(unexplained)
    return float(stats.t.sf(excess / max(error, 1e-12), freedom)) if freedom else 1.0


def correlation(x: ArrayLike, y: ArrayLike) -> dict[str, float]:
    """Pearson's r over the rows where both are known, with Fisher's interval."""
    known = pd.DataFrame({"x": np.asarray(x), "y": np.asarray(y)}).dropna()
    if len(known) < 4 or (known.nunique() < 2).any():
        return {"n": len(known), "r": np.nan, "r_low": np.nan, "r_high": np.nan}
    result = stats.pearsonr(known.x, known.y)
    return {
        "n": len(known),
        "r": result.statistic,
        **dict(zip(("r_low", "r_high"), result.confidence_interval(), strict=True)),
    }


def matrix_correlation(x: Array, y: Array, clusters: ArrayLike) -> Estimate:
    """Pearson's r between two symmetric matrices, off their diagonals, with a jackknife over the rows' clusters."""
    labels, index = np.unique(np.asarray(clusters), return_inverse=True)
    off, member = 1 - np.eye(len(x)), np.eye(len(labels))[index]
    x = x - (x * off).sum() / off.sum()  # centred first, or cosines near 1 would cancel
    blocks = member.T @ (np.stack([np.ones_like(x), x, y, x * x, y * y, x * y]) * off) @ member
    whole = blocks.sum((1, 2))[:, None]
    sums = np.hstack([whole, whole - 2 * blocks.sum(2) + np.diagonal(blocks, axis1=1, axis2=2)])
    mean_x, mean_y, xx, yy, xy = sums[1:] / sums[0]
    spread_x, spread_y = xx - mean_x**2, yy - mean_y**2
    if spread_x.min() < 1e-16 or spread_y.min() < 1e-16:
        return Estimate(np.nan, pd.Series(dtype=float))
    r = (xy - mean_x * mean_y) / np.sqrt(spread_x * spread_y)
    return Estimate(float(r[0]), pd.Series((r[1:].mean() - r[1:]) * (len(labels) - 1) / len(labels), labels))


def familywise_p(
    values: ArrayLike,
    clusters: ArrayLike,
    seed: int,
    studentised: bool = False,
    noise: float = 0,
    two_sided: bool = False,
) -> Array:
    """For each column of `values` [row, head], the p of its mean against the maximum over all columns.

    The test is for a mean above zero or, with `two_sided`, for one of either sign.
    Each random sign flip applies to a whole cluster, and is shared by all columns. With `studentised`, the statistic
    is t, so that a small steady effect counts as much as a large one. A column whose clusters all total at most
    `noise` counts as zero, since t would scale its rounding errors up to the size of a real effect. And a flip that
    falls short of the observed value by less than `noise` counts in part, so that rounding cannot decide a near tie.
    """
    totals = _cluster_totals(values, clusters)
    totals = totals * (np.abs(totals).max(0, initial=0) > noise)
    # Flips leave the sum of squares alone, so dividing by its root ranks them exactly as t does.
    norms = np.sqrt(np.square(totals).sum(0)) if studentised else np.ones(totals.shape[1])
    norms[norms == 0] = 1
    totals = totals / norms
    size = np.abs if two_sided else np.positive
    observed = size(totals.sum(0))
    ties = 1e-9 * np.abs(totals).sum(0).max()
    near = np.maximum(noise / norms, max(ties, 1e-100))
    rng, reached = np.random.default_rng(seed), np.zeros(len(observed))
    for _ in range(FLIPS // 500):
        maxima = size(rng.choice([-1.0, 1.0], (500, len(totals))) @ totals).max(1)
        rivals = observed > maxima.min()  # every flip reaches the others, which among neurons are nearly all
        reached[~rivals] += len(maxima)
        reached[rivals] += np.clip(1 + (maxima[:, None] - observed[rivals] + ties) / near[rivals], 0, 1).sum(0)
    return (1 + reached) / (1 + FLIPS)


def over_seeds(values: ArrayLike) -> Estimate:
    """The mean of the values that are known, one for each seed."""
    known = pd.Series(np.asarray(values, dtype=float)).dropna()
    return mean(known, known.index)


def paired_test(differences: ArrayLike) -> dict[str, float]:
    """From one difference a seed: their mean, a two-sided permutation p, and the smallest detectable effect."""
    known = pd.Series(np.asarray(differences, dtype=float)).dropna().to_numpy()
    estimate, n, p = over_seeds(known), len(known), 1.0
    if n > 1:  # every assignment of signs, up to 16 seeds
        flips = {"permutation_type": "samples", "n_resamples": 2**16, "batch": 4096, "rng": 0}
        p = float(stats.permutation_test((known,), np.mean, **flips).pvalue)
    detectable = _detectable_shift(n) * estimate.error if n > 1 and estimate.error > 1e-12 else np.nan
    return {"seeds": n, **estimate.columns("difference"), "p": p, "detectable": detectable}


def _detectable_shift(n: int) -> float:
    """In standard errors, the true difference whose interval excludes zero with probability `POWER`."""
    critical = stats.t.isf(ALPHA / 2, n - 1)
    return float(optimize.brentq(lambda shift: stats.nct.sf(critical, n - 1, shift) - POWER, 0, 30))


def holm(p_values: ArrayLike) -> Array:
    p = np.asarray(p_values, dtype=float)
    order = np.argsort(p, kind="stable")
    adjusted = np.empty_like(p)
    adjusted[order] = np.minimum(1, np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1)))
    return adjusted
