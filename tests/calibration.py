"""How often intervals cover and tests fire, when small studies are drawn from a pool of real effects."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from interp import stats
from interp.metrics import Metric
from interp.results.summaries import Measure


class Case(NamedTuple):
    """A case is one quantity of one pool.

    The measure's prompts are the pool's rows, [cluster × row] or [prompt × donor].
    """

    kind: str
    measure: Measure
    shape: tuple[int, int]
    crossed: bool = False

    @property
    def truth(self):
        measure = self.measure
        means = measure.values.mean(0)
        if measure.baseline_hits is not None:
            return means - measure.baseline_hits.mean()
        return means if measure.denominator is None else means / measure.denominator.mean()

    def centred(self):
        """Give the same case, with each head's effects moved so that their mean is zero."""
        measure = replace(self.measure, values=self.measure.values - self.truth, bounds=stats.UNBOUNDED)
        return self._replace(measure=measure)

    def study(self, rng, size):
        """Estimate from `size` clusters or, if every prompt meets every donor, from as many prompts and donors."""
        n_clusters, cluster_size = self.shape
        drawn = rng.integers(n_clusters, size=size)
        within = rng.integers(cluster_size, size=size) if self.crossed else np.arange(cluster_size)
        rows = (drawn[:, None] * cluster_size + within).ravel()
        clusters = np.repeat(range(size), len(within))
        if self.crossed:
            donor_clusters = size + np.tile(range(size), size)
            clusters = np.column_stack([clusters, donor_clusters])
        heads = np.arange(self.measure.values.shape[1])
        return self.measure.estimate(rows, heads, clusters)


def cases(pool) -> Iterator[Case]:
    shape = pool.values.shape[:2]
    values = pool.values.reshape(-1, pool.values.shape[-1])
    baseline = pool.baseline.reshape(-1, 1)
    metric = Metric(pool.name.split(", ")[-1])
    shared = ", shared donors" if pool.crossed else ""
    if "circuits" in pool.name:
        yield Case("faithfulness", Measure(values - baseline, denominator=pool.full.ravel()), shape)
        return
    if values.dtype == bool:
        changes = (values != baseline).any(0)
        yield Case(f"accuracy{shared}", Measure(values), shape, pool.crossed)
        if changes.any():
            change = Measure(values[:, changes], baseline_hits=baseline[:, 0])
            yield Case(f"change in accuracy{shared}", change, shape, pool.crossed)
        return
    effects = values - baseline
    reaches_output = np.abs(effects).max(0) > metric.rounding(baseline)
    effects = effects[:, reaches_output]
    if not effects.size:
        return
    measure = Measure(effects, metric.effect_bounds, has_test=metric.has_test)
    yield Case(f"{metric.name}{shared}", measure, shape, pool.crossed)
    if pool.full is not None:
        yield Case("share of the full effect", Measure(effects, denominator=pool.full.ravel()), shape)


def rates(case, size, studies, seed=0):
    """Give each head's coverage and power, and the rates of errors in a whole study.

    A head that gets no interval counts as not covered.
    """
    rng = np.random.default_rng(seed)
    truth = case.truth
    estimates = [case.study(rng, size) for _ in range(studies)]
    intervals = np.array([estimate.interval() for estimate in estimates])  # [study, end, head]
    low, high = intervals.transpose(1, 0, 2)
    covers = (low <= truth + 1e-12) & (truth - 1e-12 <= high)
    overstates = np.where(truth > 0, low > truth + 1e-12, high < truth - 1e-12)
    measured = {
        "coverage": covers.mean(0),
        "is_top": np.abs(truth) >= np.quantile(np.abs(truth), 0.9),
        "overstated": overstates.mean(0),
        "no interval": np.isnan(low).mean(0),
    }
    if not is_tested(case):
        return measured
    significant = np.array([stats.holm(estimate.p) <= stats.ALPHA for estimate in estimates])
    has_wrong_sign = np.array([estimate.value * truth < 0 for estimate in estimates])
    measured["power"] = (significant & ~has_wrong_sign).mean(0)
    measured["wrong sign"] = (significant & has_wrong_sign).any(1).mean()
    return measured


def is_tested(case):
    is_effect = not case.kind.startswith("accuracy") and case.measure.denominator is None
    return is_effect and case.measure.has_test


def familywise_error(case, size, studies, seed=0):
    """Give the share of studies that have a significant head, once every head's mean is zero."""
    rng = np.random.default_rng(seed)
    centred = case.centred()
    estimates = (centred.study(rng, size) for _ in range(studies))
    return np.mean([(stats.holm(estimate.p) <= stats.ALPHA).any() for estimate in estimates])
