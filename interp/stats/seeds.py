"""Estimates over the seeds of training. Those are few, and no seed is the rare kind that a prompt can be."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import optimize, stats

from interp.stats.intervals import ALPHA

POWER = 0.8


@dataclass(frozen=True)
class OverSeeds:
    value: float
    error: float
    seeds: int

    def columns(self, name: str) -> dict[str, float]:
        """With Student's interval."""
        half = stats.t.isf(ALPHA / 2, self.seeds - 1) * self.error
        return {name: self.value, f"{name}_low": self.value - half, f"{name}_high": self.value + half}


def over_seeds(values: ArrayLike) -> OverSeeds:
    """The mean of the values that are known, one for each seed."""
    known = pd.Series(np.asarray(values, dtype=float))
    return OverSeeds(float(known.mean()), float(known.sem()), int(known.count()))


def paired_test(differences: ArrayLike) -> dict[str, float]:
    """From one difference a seed: their mean, a two-sided permutation p, and the smallest detectable effect."""
    known = pd.Series(np.asarray(differences, dtype=float)).dropna().to_numpy()
    estimate, n, p = over_seeds(known), len(known), 1.0
    if n > 1:  # every assignment of signs, up to 16 seeds
        flips = {"permutation_type": "samples", "n_resamples": 2**16, "batch": 4096, "rng": 0}
        p = float(stats.permutation_test((known,), np.mean, **flips).pvalue)
    detectable = _detectable_shift(n) * estimate.error if n > 1 and estimate.error > 1e-12 else np.nan
    return {"seeds": n, **estimate.columns("difference"), "p": p, "detectable": detectable}


def _detectable_shift(n: int) -> float:
    """In standard errors, the true difference whose interval excludes zero with probability `POWER`."""
    critical = stats.t.isf(ALPHA / 2, n - 1)
    return float(optimize.brentq(lambda shift: stats.nct.sf(critical, n - 1, shift) - POWER, 0, 30))
