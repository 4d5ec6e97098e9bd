"""Estimates over the seeds of training. Each seed is one cluster."""

import numpy as np
import scipy  # which imports each of its parts on first use
from numpy.typing import ArrayLike

from interp.stats.estimates import ALPHA, UNBOUNDED, Bounds, Estimate, mean

POWER = 0.8


def over_seeds(values: ArrayLike, bounds: Bounds = UNBOUNDED) -> Estimate:
    """Estimate the mean of one value for each seed. A seed whose value is missing is left out."""
    by_seed = np.asarray(values, dtype=float)
    known = by_seed[~np.isnan(by_seed)]
    return mean(known, np.arange(len(known)), bounds)


def paired_test(differences: ArrayLike, bounds: Bounds = UNBOUNDED) -> dict[str, float]:
    """From one difference for each seed, give their mean, its two-sided p, and the smallest detectable difference."""
    estimate = over_seeds(differences, bounds)
    seeds = estimate.clusters.count
    is_tested = not np.isnan(estimate.p)
    detectable = _detectable_shift(seeds) * estimate.error if is_tested else np.nan
    return {"seeds": seeds, **estimate.columns("difference"), "p": estimate.p, "detectable": detectable}


def _detectable_shift(seeds: int) -> float:
    """Give the true difference, in standard errors, that Student's test finds with probability `POWER`."""
    critical = scipy.stats.t.isf(ALPHA / 2, seeds - 1)

    def surplus_power(shift: float) -> float:
        return scipy.stats.nct.sf(critical, seeds - 1, shift) - POWER

    return float(scipy.optimize.brentq(surplus_power, 0, 30))
