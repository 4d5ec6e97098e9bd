"""The 95% intervals, and when there is none. `benchmarks/calibration.py` measures how often they miss.

Everything here takes one estimate, or many at once along the last axis.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from interp.stats.clusters import Array, Clusters

ALPHA = 0.05
Z = float(special.ndtri(1 - ALPHA / 2))
FEWEST_CLUSTERS = 6

NO_INTERVAL = "no_interval"  # the column that says why
_TOO_FEW = f"there are fewer than {FEWEST_CLUSTERS} independent prompts"
_TOO_FEW_DONORS = f"there are fewer than {FEWEST_CLUSTERS} independent prompts, or as few donors"
_CARRIED_BY_FEW = "a few prompts carry it"
ABSENT = "it is zero, to rounding, on every prompt"
_UNBOUNDED = "what it is a share of may be zero"

# These were chosen on pools of real effects. The benchmark draws other pools from the bundled models.
_CARRYING = 0.48  # the share of clusters that must carry an effect. In a normal sample around zero, 0.64 do
_FEWEST_CARRYING = 5
_ENOUGH_CARRYING = 3  # times the root of their number, in a large sample
_ABOUT_THE_MEDIAN = 0.78  # of all that, since a sample lies nearer to its own median
_PLAINLY_EVEN = 1.22  # times all that
# How far an unseen cluster may lie from the mean:
_IF_EVEN, _IF_UNEVEN = 0.75, 10  # times as far as the furthest one that was seen
_UNITS_IF_UNEVEN = 1.5  # and at least this many logits, nats or full effects
_ROUNDINGS = 600  # and always this many sizes of rounding


@dataclass(frozen=True)
class Allowance:
    """How far one more cluster, of a kind that the sample lacks, could move a mean down and up.

    Real effects are rare and large, and no standard error sees those that were not drawn.
    """

    below: Array
    above: Array
    uneven: Any  # whether a few clusters carry the mean, or its departures from the usual value
    extreme: Array  # the largest influence of one cluster

    @classmethod
    def of(cls, value: Any, influence: Array, clusters: Clusters, noise: float = 0) -> "Allowance":
        evenness, largest, below, above = np.zeros((4, *influence.shape[1:]))
        for own, shares in zip(clusters.by_way(influence), clusters.by_way(clusters.shares), strict=True):
            shares, needed = shares.reshape(-1, *[1] * (own.ndim - 1)), _needed(len(own))
            of_usual = _carrying(own - shares * np.median(own / shares, axis=0))
            of_zero = _carrying(own + shares * value) / max(needed, _FEWEST_CARRYING)
            own_evenness = of_zero * (of_usual >= _ABOUT_THE_MEDIAN * needed)
            evenness = np.where(np.square(own).sum(0) >= largest, own_evenness, evenness)
            largest = np.maximum(largest, np.square(own).sum(0))  # of two ways, the one that varies more decides
            below, above = np.maximum(below, -own.min(0)), np.maximum(above, own.max(0))
        extreme = np.maximum(below, above)
        varies = extreme > np.maximum(noise / clusters.count, 1e-12 * np.abs(value))
        uneven, doubt = varies & (evenness < 1), np.clip((_PLAINLY_EVEN - evenness) / (_PLAINLY_EVEN - 1), 0, 1)
        least = np.maximum(varies * doubt * _IF_UNEVEN * extreme, uneven * _UNITS_IF_UNEVEN / clusters.count)
        # What the standard error already spans of the floor is not added again.
        spanned = critical_t(clusters) * np.sqrt(clusters.variance(influence))
        least = np.maximum(least, max(noise, _ROUNDINGS * noise / clusters.count) - spanned)
        return cls(np.maximum(_IF_EVEN * below, least), np.maximum(_IF_EVEN * above, least), uneven, extreme)


def _carrying(parts: Array) -> Array:
    """How many equal parts would be as concentrated as these."""
    squares = np.square(parts).sum(0)
    return np.where(squares > 0, np.square(np.abs(parts).sum(0)) / np.maximum(squares, 1e-300), len(parts))


def _needed(count: int) -> float:
    return min(_CARRYING * count, _ENOUGH_CARRYING * count**0.5)


def too_few(clusters: Clusters) -> str:
    """The reason, if there are too few clusters for any interval or test."""
    return (_TOO_FEW_DONORS if clusters.is_crossed else _TOO_FEW) * (round(clusters.count) < FEWEST_CLUSTERS)


def critical_t(clusters: Clusters, level: float = ALPHA / 2) -> float:
    return float(special.stdtrit(clusters.count - 1, 1 - level))


def of_ratio(
    value: Any, influence: Array, of_denominator: Array, clusters: Clusters, noise: float = 0
) -> tuple[Array, Array, Any]:
    """The interval's ends, and the reason where there are none. A mean is a ratio whose denominator is certain.

    It is Fieller's interval, which for a mean is Student's, and then wider by the `Allowance`.
    """
    if reason := too_few(clusters):
        return value * np.nan, value * np.nan, np.full(np.shape(value), reason, dtype=object)
    squared, allowance = critical_t(clusters) ** 2, Allowance.of(value, influence, clusters, noise)
    steadiness = 1 - squared * clusters.variance(of_denominator)
    if steadiness <= 0 or np.isnan(value).all():
        return value * np.nan, value * np.nan, np.full(np.shape(value), _UNBOUNDED * bool(steadiness <= 0), object)
    lean = squared * clusters.covariance(influence, of_denominator.reshape(-1, *[1] * (influence.ndim - 1)))
    half = np.sqrt(lean**2 + steadiness * squared * clusters.variance(influence))
    low = value - (lean + half) / steadiness - allowance.below
    high = value + (half - lean) / steadiness + allowance.above
    # An uneven effect keeps its interval only if it stands clear of all that the unseen could do.
    unclear = allowance.uneven & (low <= 0) & (high >= 0)
    absent = (np.abs(value) <= noise) & (allowance.extreme <= noise / clusters.count)  # which a rare effect also is
    reasons = np.array(["", _CARRIED_BY_FEW, ABSENT], dtype=object)[np.where(absent, 2, unclear)]
    return np.where(unclear | absent, np.nan, low), np.where(unclear | absent, np.nan, high), reasons


def effective_trials(share: Any, influence: Array, clusters: Clusters, trials: int) -> Array:
    """How many independent trials would give this standard error, but never more than there are."""
    spread = share * (1 - share)
    if len(clusters.labels) >= trials and not clusters.is_crossed:
        return np.full(np.shape(share), float(trials))
    # The last factor is for the uncertainty of that error itself (Korn and Graubard, 1998).
    implied = spread / np.maximum(clusters.variance(influence), 1e-24) * (Z / critical_t(clusters)) ** 2
    return np.where(spread == 0, clusters.count, np.clip(implied, 1, trials))


def score_reach(share: Any, trials: Array, z: float = Z) -> tuple[Array, Array]:
    """How far Wilson's interval goes below a proportion, and above it."""
    centre, half = share + z**2 / (2 * trials), z * np.sqrt(share * (1 - share) / trials + z**2 / (4 * trials**2))
    low, high = (centre - half) / (1 + z**2 / trials), (centre + half) / (1 + z**2 / trials)
    low, high = np.minimum(low, _if_rare(share, trials, z)), np.maximum(high, 1 - _if_rare(1 - share, trials, z))
    return share - np.clip(low, 0, share), np.clip(high, share, 1) - share


def _if_rare(share: Any, trials: Array, z: float) -> Array:
    """For up to three hits Wilson's lower end is too high, and Poisson's serves (Brown, Cai and DasGupta, 2001)."""
    hits = share * trials
    return np.where(hits < 3.5, special.gammaincinv(np.clip(hits, 1e-9, 4), 2 * special.ndtr(-z)) / trials, 1)


def reach_of_difference(
    first: tuple[Array, Array], second: tuple[Array, Array], correlation: Any
) -> tuple[Array, Array]:
    """Newcombe's interval, from each proportion's `score_reach`. Like those, it keeps a width at 0% and 100%."""
    below, above = (
        np.sqrt(np.maximum(0, a**2 + b**2 - 2 * correlation * a * b)) for a, b in zip(first, second[::-1], strict=True)
    )
    return below, above


def correlation_of(first: Array, second: Array, trials: int) -> Array:
    """Of two proportions, from their influences. A positive one loses half a count, as Newcombe has it."""
    covariance, spread = (first * second).sum(0), np.linalg.norm(first, axis=0) * np.linalg.norm(second, axis=0)
    covariance = np.where(covariance > 0, np.maximum(0, covariance - 0.5 / trials), covariance)
    return np.where(spread > 1e-12, covariance / np.maximum(spread, 1e-12), 0)
