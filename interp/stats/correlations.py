"""Correlations, with their intervals."""

import numpy as np
import pandas as pd
import scipy  # which imports each of its parts on first use
from numpy.typing import ArrayLike

from interp.stats.clusters import Array, Clusters
from interp.stats.estimates import Estimate


def correlation(x: ArrayLike, y: ArrayLike) -> dict[str, float]:
    """Give Pearson's r over the rows where both values are known, with Fisher's interval."""
    known = pd.DataFrame({"x": np.asarray(x), "y": np.asarray(y)}).dropna()
    if len(known) < 4 or (known.nunique() < 2).any():
        return {"n": len(known), "r": np.nan, "r_low": np.nan, "r_high": np.nan}
    result = scipy.stats.pearsonr(known.x, known.y)
    low, high = result.confidence_interval()
    return {"n": len(known), "r": result.statistic, "r_low": low, "r_high": high}


def matrix_correlation(x: Array, y: Array, clusters: ArrayLike) -> Estimate:
    """Give Pearson's r between two symmetric matrices, off their diagonals, with a jackknife over the clusters."""
    cells, _ = Clusters.of(clusters)
    cluster_of_row = np.unique(np.asarray(clusters), return_inverse=True)[1]
    membership = np.eye(cells.count)[cluster_of_row]  # [row, cluster]
    off_diagonal = 1 - np.eye(len(x))
    x = x - (x * off_diagonal).sum() / off_diagonal.sum()  # centred first, or cosines near 1 would cancel

    terms = np.stack([np.ones_like(x), x, y, x * x, y * y, x * y]) * off_diagonal
    blocks = membership.T @ terms @ membership  # [term, cluster, cluster]
    with_all = blocks.sum((1, 2))[:, None]
    without_one = with_all - 2 * blocks.sum(2) + np.diagonal(blocks, axis1=1, axis2=2)
    sums = np.hstack([with_all, without_one])
    mean_x, mean_y, mean_xx, mean_yy, mean_xy = sums[1:] / sums[0]
    variance_x = mean_xx - mean_x**2
    variance_y = mean_yy - mean_y**2
    if variance_x.min() < 1e-16 or variance_y.min() < 1e-16:
        return Estimate(np.nan, cells, np.zeros(cells.count))

    r = (mean_xy - mean_x * mean_y) / np.sqrt(variance_x * variance_y)
    jackknifed = r[1:]
    influence = (jackknifed.mean() - jackknifed) * (cells.count - 1) / cells.count
    return Estimate(float(r[0]), cells, influence, (-1, 1))
