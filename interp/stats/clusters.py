"""Which rows are independent, and the variances that follow from that."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Clusters:
    """Rows are grouped in one way, by their cluster, or in two: also by a donor that several clusters share.

    Rows that agree in every way make a cell. Both ways draw on one set of numbers, since a donor can be a prompt too.
    """

    labels: NDArray[np.int64]  # [cell, way]
    shares: Array  # of the rows, for each cell

    @classmethod
    def of(cls, clusters: ArrayLike, *values: ArrayLike) -> "tuple[Clusters, list[Array]]":
        """From each row's cluster, [row] or [row, 2]. Each of the `values` [row, ...] comes back summed by cell."""
        given = np.asarray(clusters)
        labels, index, sizes = np.unique(
            given[:, None] if given.ndim == 1 else given, axis=0, return_inverse=True, return_counts=True
        )
        return cls(labels, sizes / max(1, len(given))), [totals(each, index) for each in values]

    @property
    def is_crossed(self) -> bool:
        return self.labels.shape[1] > 1

    @cached_property
    def count(self) -> float:
        """How many clusters of equal size would be as good, in the way that has fewest."""
        return min(1 / np.square(shares).sum() for shares in self.by_way(self.shares)) if len(self.labels) else 0

    def by_way(self, values: Array) -> list[Array]:
        """From values [cell, ...], each cluster's total."""
        return [totals(values, labels) for labels in self.labels.T] if self.is_crossed else [values]

    def covariance(self, first: Array, second: Array) -> Array:
        """Of two estimates, from each cell's influence on them."""
        within = (first * second).sum(0)
        if self.is_crossed:
            # Any two rows that have a prompt or a donor in common count (Cameron, Gelbach and Miller, 2011).
            two = self.labels[:, 0] != self.labels[:, 1]
            owners = np.concatenate([self.labels[:, 0], self.labels[two, 1]])
            of_first, of_second = (totals(np.concatenate([each, each[two]]), owners) for each in (first, second))
            within = (of_first * of_second).sum(0) - (first[two] * second[two]).sum(0)
        return within * self._correction

    def variance(self, influence: Array) -> Array:
        """Never below what one way alone gives, since the sum over two ways can even be negative."""
        alone = [np.square(each).sum(0) * self._correction for each in self.by_way(influence)]
        return np.max([*alone, self.covariance(influence, influence)], axis=0) if self.is_crossed else alone[0]

    @property
    def _correction(self) -> float:
        return self.count / (self.count - 1) if self.count > 1.001 else np.nan


def totals(values: ArrayLike, labels: ArrayLike) -> Array:
    """The sum of the rows that have each label, in the labels' order."""
    order = np.argsort(labels, kind="stable")
    starts = np.unique(np.asarray(labels)[order], return_index=True)[1]
    return np.add.reduceat(np.asarray(values, dtype=float)[order], starts)
