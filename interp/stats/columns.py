"""Many estimates at once, as columns of a table: the value, its interval, and why it has none."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from interp.stats import intervals
from interp.stats.clusters import Array, Clusters

Columns = dict[str, NDArray[Any]]


def column_means(values: NDArray[Any], clusters: ArrayLike, name: str, noise: float = 0) -> Columns:
    """The mean of each column of `values` [row, column], whose rounding has the size `noise`.

    Booleans are hits, and `int8` are changes in hits. Both get a score interval.
    """
    if values.dtype in (bool, np.int8):
        return column_shares(values, clusters, name, is_change=values.dtype == np.int8)
    return column_ratios(values, np.ones(len(values)), clusters, name, noise)


def column_shares(values: NDArray[Any], clusters: ArrayLike, name: str, is_change: bool = False) -> Columns:
    """The same for hits or for changes in hits, or for their means over several runs."""
    # A change is the share of hits gained, less the share lost.
    cells, parts = Clusters.of(clusters, *([values.clip(min=0), -values.clip(max=0)] if is_change else [values]))
    shares = [part.sum(0) / max(1, len(values)) for part in parts]
    value = shares[0] - shares[1] if is_change else shares[0]
    if reason := intervals.too_few(cells):
        return named(name, value, value * np.nan, value * np.nan, np.full(len(value), reason, dtype=object))
    influences = [part / len(values) - cells.shares[:, None] * own for part, own in zip(parts, shares, strict=True)]
    first, *second = (
        intervals.score_reach(share, intervals.effective_trials(share, influence, cells, len(values)))
        for share, influence in zip(shares, influences, strict=True)
    )
    if second:
        correlation = intervals.correlation_of(influences[0], influences[1], len(values) ** 2)
        first = intervals.reach_of_difference(first, second[0], correlation)
    return named(name, value, value - first[0], value + first[1], np.full(len(value), "", dtype=object))


def column_ratios(
    values: NDArray[Any], denominator: ArrayLike, clusters: ArrayLike, name: str, noise: float = 0
) -> Columns:
    """The sum of each column of `values` [row, column], over the sum of `denominator` [row]."""
    cells, (top, bottom) = Clusters.of(clusters, values, denominator)
    value, influence, of_denominator = influences_on_ratio(top, bottom, cells)
    scale = len(values) / abs(bottom.sum() or np.nan)
    low, high, reasons = intervals.of_ratio(value, influence, of_denominator, cells, noise * scale)
    if values.dtype == np.int8 and np.isfinite(scale):  # where no hit changes, the score interval still has a width
        changes, still = column_means(values, clusters, name), reasons == intervals.ABSENT
        low, high = (
            np.where(still, changes[f"{name}_{end}"] * scale, own) for end, own in (("low", low), ("high", high))
        )
        reasons = np.where(still, "", reasons)
    return named(name, value, low, high, reasons)


def influences_on_ratio(top: Array, bottom: Array, cells: Clusters) -> tuple[Any, Array, Array]:
    """From each cell's totals: the ratio, their influence on it, and their influence on its denominator, as a share."""
    total = bottom.sum() or np.nan
    value = top.sum(0) / total
    return value, (top - np.multiply.outer(bottom, value)) / total, bottom / total - cells.shares


def named(name: str, value: Any, low: Any, high: Any, reason: Any) -> dict[str, Any]:
    return {name: value, f"{name}_low": low, f"{name}_high": high, f"{name}_{intervals.NO_INTERVAL}": reason}
