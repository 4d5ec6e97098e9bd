"""Intervals and tests. The unit of evidence is the cluster: rows of one cluster are never treated as independent."""

from interp.stats.clusters import Array, Clusters
from interp.stats.correlations import correlation, matrix_correlation
from interp.stats.estimates import ALPHA, NO_INTERVAL, UNBOUNDED, Bounds, Estimate, mean, separation
from interp.stats.proportions import Proportion, proportion
from interp.stats.ratios import Ratio, ratio
from interp.stats.seeds import over_seeds, paired_test
from interp.stats.summary import average
from interp.stats.tests import against_controls, holm, p_among_peers

__all__ = [
    "ALPHA",
    "NO_INTERVAL",
    "UNBOUNDED",
    "Array",
    "Bounds",
    "Clusters",
    "Estimate",
    "Proportion",
    "Ratio",
    "against_controls",
    "average",
    "correlation",
    "holm",
    "matrix_correlation",
    "mean",
    "over_seeds",
    "p_among_peers",
    "paired_test",
    "proportion",
    "ratio",
    "separation",
]
