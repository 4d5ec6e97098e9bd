"""A result's tables: their keys, and joining and labelling them."""

from collections.abc import Iterable, Mapping

import pandas as pd

from interp.results.compact import ROWS_AT_ONCE, concatenate, constant

Tables = dict[str, pd.DataFrame]

# For each table that an analysis has declared: the columns whose values, together, tell its rows apart.
DECLARED_KEYS: dict[str, tuple[str, ...]] = {}


def checked_keys(tables: Mapping[str, pd.DataFrame]) -> dict[str, list[str]]:
    """Give the keys of the declared tables. Two rows with the same keys would be a fault in an analysis."""
    keys = {}
    for name, table in tables.items():
        if name in DECLARED_KEYS:
            keys[name] = [key for key in ("model", "stack", "entry", *DECLARED_KEYS[name]) if key in table]
            if table.head(ROWS_AT_ONCE).duplicated(keys[name]).any():  # a long table goes on as it begins
                raise AssertionError(f"The table {name} has several rows with the same {', '.join(keys[name])}.")
    return keys


def join_tables(parts: Iterable[Mapping[str, pd.DataFrame]]) -> Tables:
    by_name: dict[str, list[pd.DataFrame]] = {}
    for part in parts:
        for name, table in part.items():
            by_name.setdefault(name, []).append(table)
    return {name: concatenate(tables) for name, tables in by_name.items()}


def labelled(tables: Mapping[str, pd.DataFrame], **labels: object) -> Tables:
    """Put a column for each label in front of every table."""
    labelled_tables = {}
    for name, table in tables.items():
        labels_first = list(dict.fromkeys([*labels, *table]))
        labelled_tables[name] = with_labels(table, **labels)[labels_first]
    return labelled_tables


def with_labels(table: pd.DataFrame, **labels: object) -> pd.DataFrame:
    """Give the table a column for each label, which has that value in every row."""
    return table.assign(**{name: constant(value, table.index) for name, value in labels.items()})
