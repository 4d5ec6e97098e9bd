"""Where a statistic must lie, and how to write it so that a reader sees on which side it is."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from interp import stats

_MOST_DECIMALS = 7


@dataclass(frozen=True)
class Threshold:
    """Where a statistic must lie for its claim to be supported."""

    above: float | None = None
    below: float | None = None

    def p(self, estimate: stats.Estimate) -> float:
        """Give the one-sided p for "the statistic lies within these bounds"."""
        p_values = []
        if self.above is not None:
            p_values.append(estimate.p_above(self.above))
        if self.below is not None:
            p_values.append(estimate.p_below(self.below))
        return max(p_values)

    def __str__(self) -> str:
        sides = (("above", self.above), ("below", self.below))
        phrases = [f"{side} {bound:g}" for side, bound in sides if bound is not None]
        return " and ".join(phrases).replace("-", "−")


def bounds_in(threshold: str) -> list[float]:
    """Read the bounds from a table's column `threshold`, such as `above −0.1 and below 0.1`."""
    return [float(bound) for bound in re.findall(r"-?\d+(?:\.\d+)?", threshold.replace("−", "-"))]


def beside_threshold(value: float, bounds: Sequence[float], decimals: int = 3) -> str:
    """Write a number with these decimals, or with more if it would otherwise seem to lie on one of the bounds."""
    if pd.isna(value):
        return "–"
    while decimals < _MOST_DECIMALS and value not in bounds and round(value, decimals) in bounds:
        decimals += 1
    return f"{value:z.{decimals}f}".replace("-", "−")


def interval_beside_threshold(value: float, low: float, high: float, bounds: Sequence[float], decimals: int = 3) -> str:
    """Write an estimate as `0.004 [−0.0003, 0.011]`, or its value alone where it has no interval."""
    written_value, written_low, written_high = [beside_threshold(end, bounds, decimals) for end in (value, low, high)]
    return written_value if pd.isna(low) else f"{written_value} [{written_low}, {written_high}]"
