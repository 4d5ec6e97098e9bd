"""Correlations, with their intervals."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

from interp.stats.clusters import Array, Clusters
from interp.stats.estimates import Estimate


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
    cells = Clusters.of(clusters)[0]
    off, member = 1 - np.eye(len(x)), np.eye(len(labels))[index]
    x = x - (x * off).sum() / off.sum()  # centred first, or cosines near 1 would cancel
    blocks = member.T @ (np.stack([np.ones_like(x), x, y, x * x, y * y, x * y]) * off) @ member
    whole = blocks.sum((1, 2))[:, None]
    sums = np.hstack([whole, whole - 2 * blocks.sum(2) + np.diagonal(blocks, axis1=1, axis2=2)])
    mean_x, mean_y, xx, yy, xy = sums[1:] / sums[0]
    spread_x, spread_y = xx - mean_x**2, yy - mean_y**2
    if spread_x.min() < 1e-16 or spread_y.min() < 1e-16:
        return Estimate(np.nan, cells, np.zeros(len(labels)))
    r = (xy - mean_x * mean_y) / np.sqrt(spread_x * spread_y)
    return Estimate(float(r[0]), cells, (r[1:].mean() - r[1:]) * (len(labels) - 1) / len(labels))
