"""A ratio of two sums, with Fieller's interval (1954, JRSS B 16, 175)."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from interp.stats.clusters import Array, Clusters
from interp.stats.estimates import Estimate, critical_t

MAY_DIVIDE_BY_ZERO = "what it is a share of may be zero"


@dataclass(frozen=True, kw_only=True)
class Ratio(Estimate):
    """The interval holds every r for which Student's test accepts that numerator − r × denominator has mean zero."""

    denominator_influence: Array  # [cell], as a share of the denominator

    @property
    def is_unbounded(self) -> bool:
        """Whether the denominator may be zero, so that no value of the ratio can be ruled out."""
        return bool(self._steadiness <= 0 or np.isnan(self.denominator_influence).any())

    @cached_property
    def _steadiness(self) -> float:
        return float(1 - critical_t(self.clusters) ** 2 * self.clusters.variance(self.denominator_influence))

    @property
    def _denominator_by_unit(self) -> Array:
        return self.denominator_influence if self.influence.ndim == 1 else self.denominator_influence[:, None]

    def _obstacle(self) -> str | NDArray[np.str_]:
        return MAY_DIVIDE_BY_ZERO if self.is_unbounded else super()._obstacle()

    def _ends(self) -> tuple[Any, Any]:
        """Solve Fieller's quadratic, written in the distance from the estimate."""
        critical = critical_t(self.clusters)
        lean = critical**2 * self.clusters.covariance(self.influence, self._denominator_by_unit)
        half_width = np.sqrt(lean**2 + self._steadiness * (critical * self.error) ** 2)
        low = self.value - (half_width + lean) / self._steadiness
        high = self.value + (half_width - lean) / self._steadiness
        return low, high

    def _scores(self, bound: float) -> list[Any]:
        excess = self.value - bound
        variance = self.clusters.variance(self.influence + excess * self._denominator_by_unit)
        return [excess / np.sqrt(variance)]


def ratio(numerator: ArrayLike, denominator: ArrayLike, clusters: ArrayLike) -> Ratio:
    """Estimate the sum of `numerator`, which is [row] or [row, unit], over the sum of `denominator` [row]."""
    cells, (above, below) = Clusters.of(clusters, numerator, denominator)
    total = below.sum() or np.nan
    value = above.sum(0) / total
    influence = (above - np.multiply.outer(below, value)) / total
    return Ratio(value, cells, influence, denominator_influence=below / total - cells.shares)
