"""Seeded simulations in which the truth is known."""

import numpy as np
import scipy.stats

from interp import stats


def correlated_directions(rng, n_sets=16, n_heads=24, correlation=0.9):
    """Effects [pair, head] with a true mean of zero. A set's two directions move together, and so do heads."""
    shared = rng.normal(size=(n_sets, 1, n_heads)) + 0.5 * rng.normal(size=(n_sets, 1, 1))
    effects = np.sqrt(correlation) * shared + np.sqrt(1 - correlation) * rng.normal(size=(n_sets, 2, n_heads))
    return effects.reshape(-1, n_heads) * np.geomspace(0.5, 1, n_heads), np.repeat(np.arange(n_sets), 2)


def familywise_error(repeats, studentised):
    """The share of null studies with a significant head: with sets flipped together, and with their rows apart."""
    together = apart = 0
    for seed in range(repeats):
        effects, sets = correlated_directions(np.random.default_rng(seed))
        together += stats.familywise_p(effects, sets, seed, studentised).min() <= 0.05
        apart += stats.familywise_p(effects, np.arange(len(sets)), seed, studentised).min() <= 0.05
    return together / repeats, apart / repeats


def coverage(repeats):
    """For each kind of estimate: the share of its intervals that cover, and how often it has one."""
    covered = {"mean": [], "ratio": [], "proportion": [], "difference": [], "difference of proportions": []}
    for seed in range(repeats):
        rng = np.random.default_rng(seed)
        effects, sets = correlated_directions(rng)
        swings = 5 + effects[:, 1]
        latent, many_sets = correlated_directions(rng, n_sets=100, n_heads=1)
        hits = latent[:, 0] < 0.5 * scipy.stats.norm.ppf(0.8) * np.sqrt(0.9 * 1.25 + 0.1)
        others = (latent[:, 0] + 0.5 * rng.normal(size=len(hits))) < 0  # on the same sets, and correlated
        estimates = {
            "mean": (stats.mean(effects[:, 0], sets), 0),
            "ratio": (stats.ratio(1 + effects[:, 0], swings, sets), 0.2),
            "proportion": (stats.proportion(hits, many_sets), 0.8),
            "difference": (stats.mean(effects[:, 2], sets) - stats.mean(effects[:, 3], sets), 0),
            "difference of proportions": (stats.proportion(hits, many_sets) - stats.proportion(others, many_sets), 0.3),
        }
        for name, (estimate, truth) in estimates.items():
            low, high = estimate.interval()
            covered[name].append(np.nan if np.isnan(low) else low <= truth <= high)
    return {name: (np.nanmean(hits), np.mean(~np.isnan(hits))) for name, hits in covered.items()}
