"""An estimate with its 95% interval and its test: Student's t, and Hall's correction of it for skewness.

Hall (1992), “On the removal of skewness by transformation”, JRSS B 54, 221. Taking the further end of the two intervals
is this project's own combination. `benchmarks/calibration.py` measures how often it misses.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from interp.stats.clusters import Array, Clusters

ALPHA = 0.05
Bounds = tuple[float, float]
UNBOUNDED: Bounds = (-np.inf, np.inf)

NO_INTERVAL = "no_interval"  # the column that says why an estimate has none
ONE_CLUSTER = "there is only one cluster"
ONE_DONOR = "there is only one cluster, or only one donor"
NO_VARIATION = "every cluster has the same value"
_FLOAT64_ROUNDING = 1e-12  # as a share of a value


@dataclass(frozen=True)
class Estimate:
    """One statistic, or an array of them, with each cell's influence on it.

    Keeping the influences lets two estimates be subtracted with their pairing by cluster intact.
    """

    value: Any  # a number, or [unit]
    clusters: Clusters
    influence: Array  # [cell] or [cell, unit]
    bounds: Bounds = UNBOUNDED  # the range of the statistic, to which its interval is cut

    @cached_property
    def error(self) -> Any:
        """The standard error."""
        return self._unit * np.sqrt(self.clusters.variance(self.influence / self._unit))

    def interval(self) -> tuple[Any, Any]:
        """The ends of the 95% interval, which are NaN where `no_interval` gives a reason."""
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            low, high = np.clip(self._ends(), *self.bounds)
        return self._where_defined(low), self._where_defined(high)

    @cached_property
    def no_interval(self) -> Any:
        """Why there is no interval, or else empty text."""
        reasons = np.full(np.shape(self.value), "", dtype=object)
        reasons[...] = self._obstacle()
        reasons[np.isnan(self.value)] = ""
        return reasons[()]

    @property
    def p(self) -> Any:
        """The two-sided p for "the true value is zero". It is below 0.05 exactly when the interval excludes zero."""
        return self._where_defined(2 * self._tail(np.abs(self._scores_at(0)).min(0)))

    def p_above(self, bound: float) -> float:
        """The one-sided p for "the true value exceeds `bound`". Without an interval there is no evidence, so 1."""
        p = self._where_defined(self._tail(self._scores_at(bound).min(0)))
        return float(np.nan_to_num(p, nan=1))

    def p_below(self, bound: float) -> float:
        p = self._where_defined(self._tail(-self._scores_at(bound).max(0)))
        return float(np.nan_to_num(p, nan=1))

    @property
    def is_above_zero(self) -> Any:
        """Whether the interval lies above zero or, where there is no interval, whether the value does."""
        low, _ = self.interval()
        return np.where(np.isnan(low), self.value, low)[()] > 0

    @property
    def half_from(self) -> Any:
        """For a mean: the fewest clusters that hold half of the sum of the clusters' absolute totals."""
        cell_totals = self.influence + np.multiply.outer(self.clusters.shares, self.value)
        counts = [_fewest_with_half(np.abs(by_cluster)) for by_cluster in self.clusters.by_way(cell_totals)]
        return np.fmin.reduce(counts)

    def columns(self, name: str) -> dict[str, Any]:
        """The value, its interval and the reason for having none, as columns of a table."""
        low, high = self.interval()
        return {name: self.value, f"{name}_low": low, f"{name}_high": high, f"{name}_{NO_INTERVAL}": self.no_interval}

    def __sub__(self, other: "Estimate") -> "Estimate":
        clusters, first, second = self._beside(other)
        return Estimate(self.value - other.value, clusters, first - second)

    def _beside(self, other: "Estimate") -> tuple[Clusters, Array, Array]:
        """Return the cells of both estimates together, and those cells' influence on this one and on the other."""
        labels = np.concatenate([self.clusters.labels, other.clusters.labels])
        shares = np.concatenate([self.clusters.shares, other.clusters.shares]) / 2
        on_this = np.concatenate([self.influence, np.zeros((len(other.influence), *self.influence.shape[1:]))])
        on_other = np.concatenate([np.zeros((len(self.influence), *other.influence.shape[1:])), other.influence])
        clusters, (shares, on_this, on_other) = Clusters.of(labels, shares, on_this, on_other)
        return replace(clusters, shares=shares), on_this, on_other

    def _where_defined(self, values: Any) -> Any:
        is_defined = (np.asarray(self.no_interval, dtype=object) == "") & ~np.isnan(self.value)
        return np.where(is_defined, values, np.nan)[()]

    def _scores_at(self, bound: float) -> Array:
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            return np.array(self._scores(bound))

    # A ratio and a proportion replace the methods below.

    def _obstacle(self) -> str | NDArray[np.str_]:
        if reason := too_few(self.clusters):
            return reason
        is_constant = np.abs(self.influence).max(0) <= _FLOAT64_ROUNDING * np.abs(self.value)
        return np.where(is_constant, NO_VARIATION, "")

    def _ends(self) -> tuple[Any, Any]:
        critical = critical_t(self.clusters)
        below = np.fmax(critical, hall_inverse(critical, self._skewness))
        above = np.fmax(critical, -hall_inverse(-critical, self._skewness))
        return self.value - below * self.error, self.value + above * self.error

    def _scores(self, bound: float) -> list[Any]:
        """Give each test's statistic for "the true value is `bound`". The least extreme one decides."""
        t = (self.value - bound) / self.error
        return [t, hall_transform(t, self._skewness)]

    def _tail(self, score: Any) -> Any:
        """Give the chance of a statistic above `score`."""
        return special.stdtr(self.clusters.degrees_of_freedom, -score)

    @cached_property
    def _skewness(self) -> Any:
        return self.clusters.skewness(self.influence / self._unit)

    @cached_property
    def _unit(self) -> Any:
        """The largest influence. Dividing by it keeps the squares and cubes of tiny probabilities from vanishing."""
        largest = np.abs(self.influence).max(0, initial=0)
        return np.where(largest > 0, largest, 1)


def hall_transform(t: Any, skewness: Any) -> Any:
    return t + skewness * t**2 / 3 + skewness**2 * t**3 / 27 + skewness / 6


def hall_inverse(transformed: Any, skewness: Any) -> Any:
    """Solve Hall's cubic for t, in a form that stays exact as the skewness goes to zero."""
    shifted = transformed - skewness / 6
    root = np.cbrt(1 + skewness * shifted)
    return 3 * shifted / (root**2 + root + 1)


def critical_t(clusters: Clusters) -> float:
    return float(special.stdtrit(clusters.degrees_of_freedom, 1 - ALPHA / 2))


def too_few(clusters: Clusters) -> str:
    """Give the reason if there are too few clusters for an interval, and otherwise empty text."""
    if clusters.count >= 2:
        return ""
    return ONE_DONOR if clusters.is_crossed else ONE_CLUSTER


def _fewest_with_half(sizes: Array) -> Any:
    held = np.cumsum(np.sort(sizes, axis=0)[::-1], axis=0)
    whole = sizes.sum(0)
    short_of_half = held < whole / 2 * (1 - _FLOAT64_ROUNDING)
    return np.where(whole > 0, short_of_half.sum(0) + 1, np.nan)


def mean(values: ArrayLike, clusters: ArrayLike, bounds: Bounds = UNBOUNDED) -> Estimate:
    """Estimate the mean of `values`, which are [row] or [row, unit]."""
    cells, (cell_totals,) = Clusters.of(clusters, values)
    largest = np.abs(np.asarray(values, dtype=float)).max(0, initial=0)
    have_cancelled = np.abs(cell_totals).max(0, initial=0) <= _FLOAT64_ROUNDING * largest
    cell_totals = np.where(have_cancelled, 0, cell_totals)  # what is left is rounding, which could be significant
    rows = len(np.asarray(clusters)) or np.nan
    value = cell_totals.sum(0) / rows
    influence = cell_totals / rows - np.multiply.outer(cells.shares, value)
    return Estimate(value, cells, influence, bounds)


def separation(scores: ArrayLike, is_first: ArrayLike, clusters: ArrayLike) -> Estimate:
    """Estimate d′: how far the first group's mean score lies above the other's, in standard deviations within them."""
    values = np.asarray(scores, dtype=float)
    first = np.asarray(is_first, dtype=bool)
    group_means = np.where(first, values[first].mean(), values[~first].mean())
    residuals = values - group_means
    deviation = np.sqrt(np.square(residuals).mean()) or np.nan
    weights = np.where(first, 1 / first.sum(), -1 / (~first).sum())
    d_prime = weights @ values / deviation

    through_means = weights * residuals / deviation
    through_deviation = d_prime * (np.square(residuals / deviation) - 1) / (2 * len(values))
    cells, (influence,) = Clusters.of(clusters, through_means - through_deviation)
    return Estimate(float(d_prime), cells, influence)
