"""Saying why an estimate has no interval."""

import pandas as pd

from interp.data.prompts import POOLED
from interp.stats import NO_INTERVAL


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


def missing_intervals(table: pd.DataFrame, column: str | None = None) -> str:
    """A sentence on the pooled rows that lack an interval, for this column or for any. Nothing if none does."""
    if NO_INTERVAL not in table:
        return ""
    rows = table[table.rule == POOLED] if "rule" in table and (table.rule == POOLED).any() else table
    reasons = rows[NO_INTERVAL].dropna().astype(str).str.extractall(rf"(?:^|; ){column or r'[^:;]+'}: ([^;]+)")
    if reasons.empty:
        return ""
    count, name = reasons.index.get_level_values(0).nunique(), (column or "an estimate").replace("_", " ")
    return f"In {count:,} of {len(rows):,} rows, {name} has no interval: {', or '.join(reasons[0].unique())}."
