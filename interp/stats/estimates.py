"""One estimate, which can be tested against a bound, and subtracted from another."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, stats

from interp.stats import intervals
from interp.stats.clusters import Array, Clusters
from interp.stats.columns import influences_on_ratio, named


@dataclass(frozen=True)
class Estimate:
    """A statistic with each cluster's influence on it, from which its interval follows.

    Keeping the influences lets two estimates be subtracted with their pairing by cluster intact.
    """

    value: float
    clusters: Clusters
    influence: Array  # [cell]
    of_denominator: Array | None = None  # of a ratio: each cell's influence on what it divides by, as a share of that

    @property
    def error(self) -> float:
        return float(np.sqrt(self.clusters.variance(self.influence)))

    def interval(self) -> tuple[float, float]:
        """95%, or NaN if there is no honest one."""
        return self._interval[:2]

    @property
    def no_interval(self) -> str:
        """Why there is none, if so."""
        return self._interval[2]

    @property
    def is_above_zero(self) -> bool:
        """By its standard error alone. It says whether something is worth dividing by, and is not reported."""
        return bool(self.value > np.nan_to_num(intervals.critical_t(self.clusters) * self.error))

    def p_above(self, bound: float) -> float:
        """One-sided p for "the true value exceeds `bound`". It is below 0.025 when the interval lies above."""
        return 1.0 if np.isnan(self.interval()[0]) else self._p(bound, 1)

    def p_below(self, bound: float) -> float:
        return 1.0 if np.isnan(self.interval()[0]) else self._p(bound, -1)

    def columns(self, name: str) -> dict[str, Any]:
        return named(name, self.value, *self._interval)

    def __sub__(self, other: "Estimate") -> "Estimate":
        clusters, first, second = self._beside(other)
        return Estimate(self.value - other.value, clusters, first - second)

    def _beside(self, other: "Estimate") -> tuple[Clusters, Array, Array]:
        """The cells of both estimates, and the influences on each."""
        sides = [np.repeat(side, [len(self.influence), len(other.influence)]) for side in ((1, 0), (0, 1))]
        influences = np.concatenate([self.influence, other.influence])
        both, (shares, first, second) = Clusters.of(
            np.concatenate([self.clusters.labels, other.clusters.labels]),
            np.concatenate([self.clusters.shares, other.clusters.shares]),
            *(side * influences for side in sides),
        )
        return replace(both, shares=shares / (shares.sum() or 1)), first, second

    @cached_property
    def _interval(self) -> tuple[float, float, str]:
        if np.isnan(self.value):
            return np.nan, np.nan, ""
        if reason := intervals.too_few(self.clusters):
            return np.nan, np.nan, reason
        return self._ends()

    def _ends(self) -> tuple[float, float, str]:
        certain = np.zeros_like(self.influence)
        of_denominator = certain if self.of_denominator is None else self.of_denominator
        low, high, reason = intervals.of_ratio(np.float64(self.value), self.influence, of_denominator, self.clusters)
        return float(low), float(high), str(reason)

    def _p(self, bound: float, side: int) -> float:
        allowance = intervals.Allowance.of(self.value, self.influence, self.clusters)
        excess = side * (self.value - bound) - (allowance.below if side > 0 else allowance.above)
        # As in Fieller's interval, the error is that of the numerator less the bound times the denominator.
        moved = 0 if self.of_denominator is None else side * excess * self.of_denominator
        error = np.sqrt(self.clusters.variance(self.influence + moved))
        if error < 1e-12:  # every cluster agrees, so only the sign test says anything
            return 0.5**self.clusters.count if excess > 1e-12 else 1.0
        return float(stats.t.sf(excess / error, self.clusters.count - 1))


class _Scored(Estimate):
    """It has a score interval."""

    def reach(self, z: float) -> tuple[Any, Any]:
        """How far the interval of `z` standard errors goes below the value, and above it."""
        raise NotImplementedError

    def _ends(self) -> tuple[float, float, str]:
        below, above = self.reach(intervals.Z)
        return float(self.value - below), float(self.value + above), ""

    def _p(self, bound: float, side: int) -> float:
        """The level at which the interval just reaches `bound`."""
        excess, largest = self.value - bound, 30.0

        def beyond(z: float) -> float:
            return float(self.reach(z)[0 if excess > 0 else 1] - abs(excess))

        z = largest if beyond(largest) <= 0 else optimize.brentq(beyond, 0, largest) if beyond(0) < 0 else 0
        return float(stats.norm.sf(side * np.sign(excess) * z))


@dataclass(frozen=True, kw_only=True)
class Proportion(_Scored):
    trials: int

    def reach(self, z: float) -> tuple[Any, Any]:
        return intervals.score_reach(self.value, self._effective_trials, z)

    @cached_property
    def _effective_trials(self) -> Array:
        return intervals.effective_trials(np.float64(self.value), self.influence, self.clusters, self.trials)

    def __sub__(self, other: Estimate) -> Estimate:
        assert isinstance(other, Proportion)
        clusters, first, second = self._beside(other)
        correlation = float(intervals.correlation_of(first, second, self.trials * other.trials or 1))
        fewer = min(self.clusters, other.clusters, key=lambda each: each.count)
        clusters = fewer if intervals.too_few(fewer) else clusters
        return _Difference(self.value - other.value, clusters, first - second, parts=(self, other), r=correlation)


@dataclass(frozen=True, kw_only=True)
class _Difference(_Scored):
    parts: tuple[Proportion, Proportion]
    r: float

    def reach(self, z: float) -> tuple[Any, Any]:
        return intervals.reach_of_difference(self.parts[0].reach(z), self.parts[1].reach(z), self.r)


def ratio(numerator: ArrayLike, denominator: ArrayLike, clusters: ArrayLike) -> Estimate:
    """sum(numerator) / sum(denominator)."""
    cells, (top, bottom) = Clusters.of(clusters, numerator, denominator)
    value, influence, of_denominator = influences_on_ratio(top, bottom, cells)
    return Estimate(float(value), cells, influence, of_denominator)


def mean(values: ArrayLike, clusters: ArrayLike) -> Estimate:
    return ratio(values, np.ones(np.shape(values)), clusters)


def proportion(hits: ArrayLike, clusters: ArrayLike) -> Proportion:
    estimate = mean(hits, clusters)
    return Proportion(estimate.value, estimate.clusters, estimate.influence, trials=np.size(hits))


def separation(scores: ArrayLike, is_first: ArrayLike, clusters: ArrayLike) -> Estimate:
    """d′: how far the first group's mean score lies above the other's, in standard deviations within a group."""
    values, first = np.asarray(scores, dtype=float), np.asarray(is_first, dtype=bool)
    means = np.where(first, values[first].mean(), values[~first].mean())
    weights, squares = np.where(first, 1 / first.sum(), -1 / (~first).sum()), np.square(values - means)
    deviation = np.sqrt(squares.mean()) or np.nan
    value = weights @ values / deviation
    influence = weights * (values - means) / deviation - value * (squares / deviation**2 - 1) / (2 * len(values))
    cells, (influence,) = Clusters.of(clusters, influence)
    return Estimate(float(value), cells, influence)
