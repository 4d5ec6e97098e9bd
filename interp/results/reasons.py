"""Saying why an estimate has no interval."""

import re

import pandas as pd

from interp.data.prompts import POOLED
from interp.stats import NO_INTERVAL

_NAMED = 3  # a longer list of estimates would take over a caption


def with_reasons_joined(table: pd.DataFrame) -> pd.DataFrame:
    """Join the estimates' separate columns of reasons into the one column that a finished table has."""
    names = [name for name in table if name.endswith(f"_{NO_INTERVAL}")]
    if not names:
        return table
    joined = pd.Series("", table.index, dtype=object)
    for name in names:
        reasons = table[name].astype(object).fillna("")
        lacking = reasons != ""
        estimate = name.removesuffix(f"_{NO_INTERVAL}")
        joined[lacking] += f"; {estimate}: " + reasons[lacking]
    return table.drop(columns=names).assign(**{NO_INTERVAL: joined.astype(str).str.removeprefix("; ")})


def missing_intervals(table: pd.DataFrame, *columns: str | None) -> str:
    """Say which pooled rows lack an interval, for these columns or for any. The text is empty if none does."""
    if NO_INTERVAL not in table:
        return ""
    has_pooled_rows = "rule" in table and (table.rule == POOLED).any()
    rows = table[table.rule == POOLED] if has_pooled_rows else table
    names = "|".join(re.escape(column) for column in columns if column) or "[^:;]+"
    pattern = rf"(?:^|; )(?P<estimate>{names}): (?P<reason>[^;]+)"
    missing = rows[NO_INTERVAL].dropna().astype(str).str.extractall(pattern)
    if missing.empty:
        return ""

    counts = missing.groupby(missing.estimate.str.replace("_", " "), sort=False).size().to_dict()
    if len(counts) > _NAMED:
        counts = {"an estimate": missing.index.get_level_values(0).nunique()}
    (name, count), *others = counts.items()
    more = "".join(f", nor has {other} in {number:,}" for other, number in others)
    reasons = ", or ".join(missing.reason.unique())
    return f"In {count:,} of {len(rows):,} rows, {name} has no interval{more}: {reasons}."
