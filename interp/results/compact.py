"""Keeping a table of millions of rows small. A shorter one has pandas's ordinary types, which hold no surprises."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

COMPACT_FROM = 1_000_000  # rows
ROWS_AT_ONCE = 200_000  # where a whole table's worth of temporary values would take too much memory


def is_large(rows: int) -> bool:
    return rows >= COMPACT_FROM


def compact(values: pd.Series) -> pd.Series:
    """Store exactly the same values in less room: text as categories, and numbers in 32 bits where those hold them."""
    if pd.api.types.is_string_dtype(values):
        return values.astype("category")
    if pd.api.types.is_integer_dtype(values) and not (values.abs() >= 2**31).any():
        return values.astype("Int32" if values.dtype == "Int64" else "int32")
    if values.dtype == "float64":
        return pd.Series(_float32_if_exact(values.to_numpy()), values.index)
    return values


def narrowed(values: NDArray[Any]) -> NDArray[Any]:
    """Put a large array in float32 if that loses nothing, as when a model computed it in float32."""
    return _float32_if_exact(values) if values.dtype == np.float64 and is_large(values.size) else values


def _float32_if_exact(values: NDArray[np.float64]) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32)
    is_exact = ((narrow == values) | np.isnan(values)).all()
    return narrow if is_exact else values


def constant(value: object, index: pd.Index) -> Any:
    """Give what to assign to a table, for a column that has this value in every row."""
    if not is_large(len(index)) or not np.isscalar(value):
        return value
    one_row = compact(pd.Series([value]))
    return pd.Series(one_row.array.repeat(len(index)), index, copy=False)


def cross(outer: pd.DataFrame, inner: pd.DataFrame, values: dict[str, NDArray[Any]]) -> pd.DataFrame:
    """Make a row for each pair of an outer and an inner row, with the `values` [outer, inner] as further columns."""
    if not is_large(len(outer) * len(inner)):
        pairs = outer.merge(inner, how="cross")
        return pairs.assign(**{name: array.ravel() for name, array in values.items()})
    order = np.tile(np.arange(len(inner)), len(outer))
    inner_columns = {name: compact(column).array.take(order) for name, column in inner.items()}
    del order  # it is as large as several columns
    outer_columns = {name: compact(column).array.repeat(len(inner)) for name, column in outer.items()}
    value_columns = {name: narrowed(array).ravel() for name, array in values.items()}
    return pd.DataFrame(outer_columns | inner_columns | value_columns, copy=False)


def concatenate(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Stack tables, keeping categories. By itself, `pd.concat` turns columns of differing categories back into text."""
    if len(tables) > 1:
        for name in _categorical_columns(tables):
            dtype = _common_categories(tables, name)
            tables = [table.astype({name: dtype}) if name in table else table for table in tables]
    return pd.concat(tables, ignore_index=True)


def _categorical_columns(tables: list[pd.DataFrame]) -> set[str]:
    names: set[str] = set()
    for table in tables:
        names.update(name for name, dtype in table.dtypes.items() if isinstance(dtype, pd.CategoricalDtype))
    return names


def _common_categories(tables: list[pd.DataFrame], column: str) -> pd.CategoricalDtype:
    categories = set()
    for table in tables:
        if column in table:
            categories.update(table[column].dropna().unique())
    return pd.CategoricalDtype(sorted(categories))
