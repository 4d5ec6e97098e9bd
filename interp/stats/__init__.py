"""Intervals and tests. The unit of evidence is the cluster: rows of one cluster are never treated as independent."""

from interp.stats.clusters import Array
from interp.stats.columns import column_means, column_ratios, column_shares
from interp.stats.correlations import correlation, matrix_correlation
from interp.stats.estimates import Estimate, Proportion, mean, proportion, ratio, separation
from interp.stats.intervals import ALPHA, NO_INTERVAL
from interp.stats.seeds import over_seeds, paired_test
from interp.stats.tests import against_controls, familywise_p, holm, p_among_peers

__all__ = [
    "ALPHA",
    "NO_INTERVAL",
    "Array",
    "Estimate",
    "Proportion",
    "against_controls",
    "column_means",
    "column_ratios",
    "column_shares",
    "correlation",
    "familywise_p",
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
