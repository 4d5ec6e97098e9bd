"""The one way to hold rows out, so that a choice is not judged on the prompts that made it.

Rows of one cluster are not independent, so whole clusters are held out. The clusters are put in an order, and a part
is then every so many of them (`fold`), or the first so many (`first`).
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from interp.data.dataset import Dataset, Mask, Split
from interp.errors import InterpError


@dataclass(frozen=True, eq=False)
class ClusterOrder:
    """An order of a dataset's clusters says which rows are held out, as masks over the rows."""

    places: NDArray[np.int64]  # for each row, the place of its cluster, counted from 0

    @classmethod
    def shuffled(cls, dataset: Dataset, seed: int) -> "ClusterOrder":
        """Shuffle the clusters, in a way that follows from their contents and not from the order of the rows."""
        return cls(dataset.shuffled_clusters(seed))

    @classmethod
    def settled(cls, dataset: Dataset, seed: int) -> "ClusterOrder":
        """Keep the order in which a task drew the clusters, which is random already, and shuffle a table's."""
        rows = dataset.settled_order(seed)
        places = np.empty(len(dataset), dtype=np.int64)
        places[rows], _ = pd.factorize(dataset.clusters[rows])
        return cls(places)

    @classmethod
    def last_first(cls, dataset: Dataset) -> "ClusterOrder":
        """Start from the highest-numbered cluster. For clusters of one size, the folds are those of `GroupKFold`."""
        _, places = np.unique(-dataset.clusters, return_inverse=True)
        return cls(places)

    @property
    def n_clusters(self) -> int:
        return int(self.places.max()) + 1

    def count(self, among: Mask) -> int:
        """Count the clusters that these rows have."""
        return len(np.unique(self.places[among]))

    def first(self, count: int, among: Mask | None = None) -> Mask:
        """Mark the rows of the first `count` clusters, of all of them or of those `among` some rows."""
        candidates = np.unique(self.places if among is None else self.places[among])
        return np.isin(self.places, candidates[:count])

    def first_half(self) -> Mask:
        """Mark the rows of the first half of the clusters. Of an odd number, that is the smaller half."""
        return self.first(self.n_clusters // 2)

    def fold(self, number: int, of: int) -> Mask:
        """Deal the clusters in turn into `of` folds, and mark the rows of the fold with this number."""
        return self.places % of == number

    def folds(self, most: int) -> list[Mask]:
        """Mark each fold in turn. There are fewer if the clusters run out, and none if there is only one cluster."""
        if self.n_clusters == 1:
            return []
        return [self.fold(number, of=most) for number in range(min(most, self.n_clusters))]


def halves(dataset: Dataset, seed: int) -> Split:
    """Give a random half of the clusters to discovery. Its rows, and their order, do not depend on the table's."""
    in_discovery = ClusterOrder.settled(dataset, seed).first_half()
    discovery = dataset.take(row for row in dataset.settled_order(seed) if in_discovery[row])
    return Split(discovery, test=dataset.where(~in_discovery), is_test=~in_discovery)


def fitting_and_test(dataset: Dataset, seed: int) -> tuple[Dataset, Dataset]:
    """Hold out a random half of the clusters. Each prompt keeps its row, by which a user's functions know it."""
    is_held_out = ClusterOrder.shuffled(dataset, seed).fold(0, of=2)
    if is_held_out.all():
        raise InterpError("A fit needs at least two independent pairs or prompts, so that one can be held out.")
    return dataset.part(~is_held_out), dataset.part(is_held_out)
