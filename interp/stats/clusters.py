"""Which rows are independent, and the variance and skewness of an estimate that follow from that."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Clusters:
    """Rows are grouped in one way, by their cluster, or in two ways: also by a donor that several clusters share.

    Rows that agree in every way make a cell. Both ways use one set of labels, since a donor can be a prompt too.
    An estimate's `influence` [cell, ...] is the part of its error that comes from each cell.
    """

    labels: NDArray[np.int64]  # [cell, way]
    shares: Array  # [cell]: each cell's share of the rows

    @classmethod
    def of(cls, clusters: ArrayLike, *values: ArrayLike) -> "tuple[Clusters, list[Array]]":
        """Group rows by their `clusters`, [row] or [row, 2]. Each of the `values` [row, ...] is summed by cell."""
        row_labels = np.asarray(clusters)
        if row_labels.ndim == 1:
            row_labels = row_labels[:, None]
        labels, cell_of_row, sizes = np.unique(row_labels, axis=0, return_inverse=True, return_counts=True)
        shares = sizes / max(1, len(row_labels))
        return cls(labels, shares), [totals(column, cell_of_row) for column in values]

    @property
    def is_crossed(self) -> bool:
        return self.labels.shape[1] > 1

    @cached_property
    def count(self) -> int:
        """The number of clusters, in the way that has fewest."""
        return min(len(np.unique(labels)) for labels in self.labels.T)

    @cached_property
    def effective_count(self) -> float:
        """Kish's effective count: the number of clusters of equal size that would be as informative as these."""
        if self.count < 2:
            return np.nan
        return min(1 / np.square(shares).sum() for shares in self.by_way(self.shares))

    @property
    def degrees_of_freedom(self) -> float:
        return self.effective_count - 1

    def by_way(self, values: Array) -> list[Array]:
        """Add up `values` [cell, ...] by cluster, once for each way of grouping."""
        if not self.is_crossed:
            return [values]
        return [totals(values, labels) for labels in self.labels.T]

    def covariance(self, first: Array, second: Array) -> Array:
        """The covariance of two estimates, from their influences."""
        return self._sum_of_products(first, second) * self.small_sample_factor

    def variance(self, influence: Array) -> Array:
        return self._sum_of_squares(influence) * self.small_sample_factor

    def skewness(self, influence: Array) -> Array:
        """The skewness of an estimate. For a mean of n independent values, it is their skewness over the root of n."""
        cubes = self._sum_of_products(influence, influence, influence)
        with np.errstate(invalid="ignore", divide="ignore"):
            return cubes / self._sum_of_squares(influence) ** 1.5

    def _sum_of_squares(self, influence: Array) -> Array:
        squares = self._sum_of_products(influence, influence)
        if not self.is_crossed:
            return squares
        # The sum over two ways can even be negative, so it is never taken to be less than one way alone gives.
        of_one_way = [np.square(by_cluster).sum(0) for by_cluster in self.by_way(influence)]
        return np.max([squares, *of_one_way], axis=0)

    def _sum_of_products(self, *influences: Array) -> Array:
        """Sum the products of all cells that have a prompt or a donor in common (Cameron, Gelbach and Miller, 2011)."""
        products = np.asarray(math.prod(influences))
        if not self.is_crossed:
            return products.sum(0)
        in_two_clusters = self.labels[:, 0] != self.labels[:, 1]
        owners = np.concatenate([self.labels[:, 0], self.labels[in_two_clusters, 1]])
        by_owner = [totals(np.concatenate([cells, cells[in_two_clusters]]), owners) for cells in influences]
        counted_twice = products[in_two_clusters].sum(0)
        return np.asarray(math.prod(by_owner)).sum(0) - counted_twice

    @property
    def small_sample_factor(self) -> float:
        return self.effective_count / self.degrees_of_freedom


def totals(values: ArrayLike, labels: ArrayLike) -> Array:
    """Sum the rows that have each label, in the labels' order."""
    order = np.argsort(labels, kind="stable")
    starts = np.unique(np.asarray(labels)[order], return_index=True)[1]
    return np.add.reduceat(np.asarray(values, dtype=float)[order], starts)
