"""How often intervals miss and tests fire, when small studies are drawn from a pool of real effects."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.stats

from interp import stats
from interp.engine.metrics import Metric


class Case(NamedTuple):
    """One quantity of one pool, laid out as the pool's arrays are."""

    kind: str
    values: np.ndarray
    denominator: np.ndarray | None = None
    noise: float = 0
    crossed: bool = False

    @property
    def truth(self):
        return self.values.mean((0, 1)) / (1 if self.denominator is None else self.denominator.mean())

    def centred(self):
        """The same with every mean at zero.

        A change in accuracy can only be −1, 0 or 1, so it cannot be shifted. Half of each head's changes become gains,
        those that crowd together most, and the rest losses. That is as skewed as such changes can be.
        """
        if self.values.dtype != np.int8:
            return self._replace(values=self.values - self.truth)
        changed = self.values != 0
        crowding = np.maximum(changed.mean(1, keepdims=True), changed.mean(0, keepdims=True) * self.crossed)
        ranks = np.where(changed, -crowding, 1).reshape(-1, changed.shape[-1]).argsort(0, kind="stable").argsort(0)
        half = changed.sum((0, 1)) // 2
        signs = np.select([ranks < half, ranks < 2 * half], [1, -1])
        return self._replace(values=signs.astype(np.int8).reshape(changed.shape))

    def draw(self, rng, size):
        """Rows of `size` clusters or, if every prompt meets every donor, of as many prompts and as many donors."""
        first = rng.integers(len(self.values), size=size)[:, None]
        width = size if self.crossed else self.values.shape[1]
        second = rng.integers(self.values.shape[1], size=size) if self.crossed else np.arange(width)
        sets = np.repeat(range(size), width)
        clusters = np.column_stack([sets, size + np.tile(range(size), size)]) if self.crossed else sets
        below = None if self.denominator is None else self.denominator[first, second].ravel()
        return self.values[first, second].reshape(size * width, -1), below, clusters


def cases(pool) -> Iterator[Case]:
    if "circuits" in pool.name:
        yield Case("faithfulness", pool.values - pool.baseline, pool.full)
    elif pool.values.dtype == bool:
        changes = pool.values.astype(np.int8) - pool.baseline
        yield Case("accuracy", pool.values, crossed=pool.crossed)
        yield Case("change in accuracy", changes, crossed=pool.crossed)
    else:
        effects, noise = pool.values - pool.baseline, Metric(pool.name.split(", ")[-1]).noise(pool.baseline)
        live = np.abs(effects).max((0, 1)) > noise  # the rest cannot reach the output, and would flatter every rate
        if live.any():
            yield Case("shared donors" if pool.crossed else "effect", effects[..., live], None, noise, pool.crossed)
        if live.any() and not pool.crossed:
            yield Case("effect, one row a cluster", effects[:, :1, live], None, noise)
        if pool.full is not None:
            yield Case("share of the full effect", effects[..., live], pool.full, noise)


def interval_rates(case, size, repeats, seed=0):
    """An interval that is not given does not miss, so `given` belongs beside the misses."""
    rng, truth, lows, highs, plain = np.random.default_rng(seed), case.truth, [], [], []
    for _ in range(repeats):
        values, below, clusters = case.draw(rng, size)
        if below is None:
            found = stats.column_means(values, clusters, "x", case.noise)
        else:
            found = stats.column_ratios(values, below, clusters, "x", case.noise)
        lows.append(found["x_low"]), highs.append(found["x_high"])
        plain.append(usual_width(values, below, size, case.crossed))
    low, high, plain = np.array(lows), np.array(highs), np.array(plain)
    misses, given = ((low > truth + 1e-9) | (high < truth - 1e-9)).mean(0), ~np.isnan(low)
    totals, wide = case.values.mean(1, dtype=float), given & (plain > 2 * case.noise + 1e-9)
    varies = totals.std(0) > case.noise
    normal = np.zeros(len(truth), dtype=bool)
    normal[varies] = (np.abs(scipy.stats.skew(totals[:, varies])) < 0.5) & (scipy.stats.kurtosis(totals[:, varies]) < 1)
    return {
        "misses, 19 in 20": np.quantile(misses, 0.95, method="inverted_cdf"),
        "misses, worst": misses.max(),
        "missed": misses.mean(),
        "given": given.mean(),
        "given, well-behaved": given[:, normal].mean(0),
        "width": (high - low)[wide] / plain[wide],
    }


def usual_width(values, below, size, crossed):
    """Of the usual clustered interval: Student's by the delta method or, for hits, Wilson's."""
    below = np.ones(len(values)) if below is None else below
    influence = ((values - np.outer(below, values.sum(0) / below.sum())) / below.sum()).reshape(
        size, -1, values.shape[1]
    )
    variance = np.square(influence.sum(1)).sum(0)
    if crossed:
        variance = np.maximum(
            variance, variance + np.square(influence.sum(0)).sum(0) - np.square(influence).sum((0, 1))
        )
    variance, share = variance * size / (size - 1), values.mean(0)
    if values.dtype == bool:
        implied = np.clip(share * (1 - share) / np.maximum(variance, 1e-24), 1, len(values))
        n = np.where(share % 1, implied, size)
        return 2 * 1.96 * np.sqrt(share * (1 - share) / n + (0.98 / n) ** 2) / (1 + 1.96**2 / n)
    return 2 * scipy.stats.t.isf(0.025, size - 1) * np.sqrt(variance)


def error_and_power(case, size, repeats, studentised, two_sided, seed=0):
    """How often any head is significant once all are centred to zero, and how often the three largest really are."""
    rng, truth, fired, found, plain = np.random.default_rng(seed), case.truth, [], [], []
    largest = np.argsort(-(np.abs(truth) if two_sided else truth))[:3]
    centred = case.centred()
    for repeat in range(repeats):
        values, _, clusters = centred.draw(rng, size)
        test = (clusters, repeat, studentised, case.noise, two_sided)
        fired.append((stats.familywise_p(values, *test) <= stats.ALPHA).any())
        if repeat % 10 == 0:
            values = case.draw(rng, size)[0]
            found.append((stats.familywise_p(values, *test)[largest] <= stats.ALPHA).mean())
            totals = values.reshape(size, -1, values.shape[1]).sum(1)
            plain.append(_plain_flips(rng, totals, studentised, two_sided)[largest].mean())
    return {"error": np.mean(fired), "power": np.mean(found), "power of plain flips": np.mean(plain)}


def _plain_flips(rng, totals, studentised, two_sided):
    """Which heads the usual sign-flip test finds. It does not hold its error rate here."""
    totals = totals / (np.linalg.norm(totals, axis=0) + 1e-30 if studentised else 1)
    size = np.abs if two_sided else np.positive
    return size(totals.sum(0)) > np.quantile(size(rng.choice([-1, 1], (500, len(totals))) @ totals).max(1), 0.95)
