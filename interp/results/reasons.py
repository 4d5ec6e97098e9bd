"""Saying why an estimate has no interval."""

import re

import pandas as pd

from interp.data.prompts import POOLED
from interp.stats import NO_INTERVAL

_NAMED = 3  # a longer list of estimates would take over a caption


def with_reasons_joined(table: pd.DataFrame) -> pd.DataFrame:
    """Each estimate comes with a reason of its own. A finished table has one column for them all."""
    names = [name for name in table if name.endswith(f"_{NO_INTERVAL}")]
    if not names:
        return table
    joined = pd.Series("", table.index, dtype=object)
    for name in names:
        reasons = table[name].astype(object).fillna("")
        lacking = reasons != ""
        joined[lacking] += f"; {name.removesuffix(f'_{NO_INTERVAL}')}: " + reasons[lacking]
    return table.drop(columns=names).assign(**{NO_INTERVAL: joined.astype(str).str.removeprefix("; ")})


def missing_intervals(table: pd.DataFrame, *columns: str | None) -> str:
    """A sentence on the pooled rows that lack an interval, for these columns or for any. Nothing if none does."""
    if NO_INTERVAL not in table:
        return ""
    rows = table[table.rule == POOLED] if "rule" in table and (table.rule == POOLED).any() else table
    names = "|".join(map(re.escape, filter(None, columns))) or "[^:;]+"
    pattern = rf"(?:^|; )(?P<estimate>{names}): (?P<reason>[^;]+)"
    found = rows[NO_INTERVAL].dropna().astype(str).str.extractall(pattern)
    if found.empty:
        return ""
    counts = found.groupby(found.estimate.str.replace("_", " "), sort=False).size().to_dict()
    if len(counts) > _NAMED:
        counts = {"an estimate": found.index.get_level_values(0).nunique()}
    (name, count), *others = counts.items()
    more = "".join(f", nor has {other} in {number:,}" for other, number in others)
    return f"In {count:,} of {len(rows):,} rows, {name} has no interval{more}: {', or '.join(found.reason.unique())}."
