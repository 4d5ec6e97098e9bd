"""A proportion with Wilson's interval (1927), and the difference of two with Newcombe's (1998, method 10).

Clustered trials count as fewer independent ones, after Korn and Graubard (1998). Unlike Student's interval, these keep
a width where every trial is a hit, or none is.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from interp.stats.clusters import Array, Clusters
from interp.stats.estimates import ALPHA, Estimate, critical_t, mean, too_few

_Z = float(special.ndtri(1 - ALPHA / 2))
_LARGEST_Z = 40.0  # beyond it, p is zero in float64
_BISECTIONS = 50


class _ScoreEstimate(Estimate):
    """An estimate with a score interval. Its p is the level at which that interval just reaches the bound."""

    def reach(self, z: Any) -> tuple[Any, Any]:
        """Say how far below the value, and how far above it, the interval for the normal quantile `z` goes."""
        raise NotImplementedError

    def _obstacle(self) -> str:
        return too_few(self.clusters)

    def _ends(self) -> tuple[Any, Any]:
        below, above = self.reach(_Z)
        return self.value - below, self.value + above

    def _scores(self, bound: float) -> list[Any]:
        excess = self.value - bound

        def reaches_bound(z: Any) -> Any:
            below, above = self.reach(z)
            return np.where(excess > 0, below, above) >= np.abs(excess)

        # Starting from the 95% interval makes p agree with it exactly.
        is_inside = reaches_bound(_Z)
        too_small = np.where(is_inside, 0, _Z)
        enough = np.where(is_inside, _Z, _LARGEST_Z)
        for _ in range(_BISECTIONS):
            middle = (too_small + enough) / 2
            reached = reaches_bound(middle)
            too_small = np.where(reached, too_small, middle)
            enough = np.where(reached, middle, enough)
        return [np.sign(excess) * enough]

    def _tail(self, score: Any) -> Any:
        return special.ndtr(-score)


@dataclass(frozen=True, kw_only=True)
class Proportion(_ScoreEstimate):
    trials: int

    def reach(self, z: Any) -> tuple[Any, Any]:
        share = self.value
        pull = z**2 / self._effective_trials
        centre = (share + pull / 2) / (1 + pull)
        half_width = np.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
        below = np.clip(share - (centre - half_width), 0, share)
        above = np.clip(centre + half_width - share, 0, 1 - share)
        return below, above

    @cached_property
    def _effective_trials(self) -> Any:
        """The number of independent trials that would give this standard error, but no more than there are."""
        if self.clusters.count == self.trials and not self.clusters.is_crossed:
            return np.float64(self.trials)
        spread = self.value * (1 - self.value)
        with np.errstate(invalid="ignore", divide="ignore"):
            implied = spread / self.error**2
        implied = implied * (_Z / critical_t(self.clusters)) ** 2  # the standard error is itself uncertain
        return np.where(spread == 0, self.clusters.effective_count, np.clip(implied, 1, self.trials))

    def __sub__(self, other: Estimate) -> Estimate:
        assert isinstance(other, Proportion)
        clusters, first, second = self._beside(other)
        correlation = _correlation(clusters, first, second, self.trials * other.trials)
        difference = self.value - other.value
        return _Difference(difference, clusters, first - second, first=self, second=other, correlation=correlation)


@dataclass(frozen=True, kw_only=True)
class _Difference(_ScoreEstimate):
    first: Proportion
    second: Proportion
    correlation: Any

    def _obstacle(self) -> str:
        return too_few(self.first.clusters) or too_few(self.second.clusters)

    def reach(self, z: Any) -> tuple[Any, Any]:
        first_below, first_above = self.first.reach(z)
        second_below, second_above = self.second.reach(z)
        return self._combined(first_below, second_above), self._combined(first_above, second_below)

    def _combined(self, one: Any, other: Any) -> Any:
        return np.sqrt(np.maximum(0, one**2 + other**2 - 2 * self.correlation * one * other))


def _correlation(clusters: Clusters, first: Array, second: Array, pairs_of_trials: int) -> Any:
    """Correlate two proportions, from their influences. A positive result loses half a count, as in Newcombe."""
    covariance = clusters.covariance(first, second)
    half_a_count = 0.5 / max(1, pairs_of_trials) * clusters.small_sample_factor
    covariance = np.where(covariance > 0, np.maximum(0, covariance - half_a_count), covariance)
    spread = np.sqrt(clusters.variance(first) * clusters.variance(second))
    varies = spread > np.finfo(float).eps
    return np.clip(np.divide(covariance, spread, out=np.zeros_like(covariance), where=varies), -1, 1)


def proportion(hits: ArrayLike, clusters: ArrayLike) -> Proportion:
    """Estimate the share of `hits`, which are [row] or [row, unit]. A hit may be a mean over several runs."""
    share = mean(hits, clusters)
    return Proportion(share.value, share.clusters, share.influence, (0, 1), trials=len(np.asarray(clusters)))
