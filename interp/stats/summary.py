"""`interp.summarise`: the means of a table's numbers, each with its interval and its test."""

import numbers
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from interp.errors import InterpError, suggest
from interp.stats.estimates import ALPHA, NO_INTERVAL, UNBOUNDED, Bounds, Estimate, mean
from interp.stats.proportions import proportion
from interp.stats.tests import holm

_ADDED_COLUMNS = ("n", "clusters", "p", "p_fwer", "significant", "half_from", NO_INTERVAL)


def average(values: NDArray[Any], clusters: ArrayLike, bounds: Bounds = UNBOUNDED) -> Estimate:
    """Estimate the mean of `values`, which are [row] or [row, unit]. The mean of booleans is a proportion."""
    if values.dtype == bool:
        return proportion(values, clusters)
    return mean(values, clusters, bounds)


def with_correction(tested: pd.DataFrame) -> pd.DataFrame:
    """Add `p_fwer` and `significant` to rows that have `p` and `half_from`. The rows are one family of tests."""
    p_fwer = holm(tested.p)
    half_from = tested.half_from.astype("Int64")
    return tested.drop(columns="half_from").assign(p_fwer=p_fwer, significant=p_fwer <= ALPHA, half_from=half_from)


def summarise(
    table: pd.DataFrame,
    column: str,
    *,
    by: str | Sequence[str] | None = None,
    cluster: str | Sequence[str] | None = None,
    bounds: tuple[float, float] | None = None,
) -> pd.DataFrame:
    """Give the mean of a column in each group of rows, with its 95% interval and a test against zero.

    Every analysis gets its intervals and tests from the same code, so your own numbers can stand beside theirs.

    Args:
        table: Your numbers, with a row for each measurement.
        column: The column to average. A column of True and False is a proportion, and gets Wilson's interval.
        by: The columns that make the groups, such as `["layer", "unit"]`. By default all rows are one group.
        cluster: The column that says which rows are not independent, such as the prompt. With two columns, such as
            the prompt and its donor, rows are clustered both ways. The two columns' labels are unrelated, except in an
            analysis's own `["set", "donor_set"]`, where a donor can be a prompt too. By default every row is
            independent.
        bounds: The lowest and the highest value that is possible, such as `(0, 1)`. The interval is cut to them.
            With `(0, 1)`, a group that holds only zeros and ones is a proportion too.

    Returns:
        A row for each group. `n` counts its rows, and `clusters` its clusters. The mean has the name of `column`, and
        that name with `_low` and `_high` gives its interval. `p` is two-sided, and `p_fwer` is `p` after Holm's
        correction over all the groups. `significant` says that `p_fwer` is at most 0.05. `half_from` is the fewest
        clusters that hold half of the absolute effect. `no_interval` says why a row has no interval.

    Example:
        >>> import interp, pandas
        >>> scores = pandas.DataFrame({"head": ["a"] * 4 + ["b"] * 4, "effect": [2, 3, 4, 3, -1, 1, 0, 0.4]})
        >>> interp.summarise(scores, "effect", by="head")[["head", "effect", "effect_low", "significant"]].round(1)
          head  effect  effect_low  significant
        0    a     3.0         1.7         True
        1    b     0.1        -1.7        False
    """
    keys = _names("by", by)
    ways = _names("cluster", cluster)
    _require_columns(table, column, keys, ways)
    _require_distinct_roles(column, keys, ways)
    bounds = _checked_bounds(bounds)
    values = _checked_values(table[column], bounds)
    clusters = _cluster_numbers(table, ways)

    groups = _rows_of_groups(table, keys)
    may_be_hits = bounds == (0, 1) or pd.api.types.is_bool_dtype(table[column].infer_objects())
    is_hit_or_miss = np.isin(values, (0, 1)) & may_be_hits
    parts = []
    for members in _groups_of_one_kind(groups, clusters, is_hit_or_miss):
        rows = np.column_stack([groups[member] for member in members])  # [row, group]
        of_groups = values[rows].astype(bool) if is_hit_or_miss[rows].all() else values[rows]
        estimate = average(of_groups, clusters[rows[:, 0]], bounds)
        columns = {"n": len(rows), "clusters": estimate.clusters.count, **estimate.columns(column)}
        parts.append(pd.DataFrame(columns | {"p": estimate.p, "half_from": estimate.half_from}, index=members))
    summary = with_correction(pd.concat(parts).sort_index())
    summary[NO_INTERVAL] = summary.pop(f"{column}_{NO_INTERVAL}").astype(str)

    labels = table[keys].iloc[[rows[0] for rows in groups]].reset_index(drop=True)
    return labels.join(summary)


def _names(argument: str, names: str | Sequence[str] | None) -> list[str]:
    if names is None:
        return []
    listed = list(names) if isinstance(names, list | tuple | pd.Index) else [names]
    if not all(isinstance(name, str | numbers.Integral) for name in listed):
        raise InterpError(f"{argument} must be a column's name, or a list of names, not {type(names).__name__}.")
    return list(dict.fromkeys(listed))  # type: ignore[arg-type]


def _require_columns(table: pd.DataFrame, column: str, keys: list[str], ways: list[str]) -> None:
    if not isinstance(table, pd.DataFrame):
        raise InterpError(f"table must be a pandas DataFrame, not {type(table).__name__}.")
    if not len(table):
        raise InterpError("The table is empty, so there is nothing to summarise.")
    if not isinstance(column, str):
        raise InterpError(f"column must be the name of one column, not {column!r}.")
    present = list(table.columns)
    for name in (column, *keys, *ways):
        if name not in present:
            listed = [str(heading) for heading in present]
            raise InterpError(f"The table has no column {name!r}.{suggest(str(name), listed)} It has {listed}.")
        if present.count(name) > 1:
            raise InterpError(f"The table has several columns named {name!r}. Keep one.")


def _require_distinct_roles(column: str, keys: list[str], ways: list[str]) -> None:
    if len(ways) > 2:
        raise InterpError(f"cluster names {len(ways)} columns. Rows can be clustered in one way, or in two.")
    if column in keys:
        raise InterpError(f"The column {column!r} is the one to average, so it cannot also be in by.")
    for name in (column, *keys):
        if name in (*_ADDED_COLUMNS, f"{column}_low", f"{column}_high"):
            raise InterpError(f"The summary has a column {name!r} of its own. Rename that column of your table.")


def _checked_bounds(bounds: Any) -> Bounds:
    if bounds is None:
        return UNBOUNDED
    is_pair = isinstance(bounds, tuple | list) and len(bounds) == 2
    if not is_pair or not all(isinstance(end, numbers.Real) for end in bounds) or not bounds[0] < bounds[1]:
        raise InterpError(f"bounds must be the lowest and the highest possible value, such as (0, 1), not {bounds!r}.")
    return float(bounds[0]), float(bounds[1])


def _checked_values(column: pd.Series, bounds: Bounds) -> NDArray[np.float64]:
    """Return the column as floats."""
    column = column.infer_objects()
    if not pd.api.types.is_numeric_dtype(column) or pd.api.types.is_complex_dtype(column):
        is_number = column.map(lambda value: isinstance(value, numbers.Real)).to_numpy(dtype=bool)
        _refuse_any(column, ~is_number, "which is not a number")
        _refuse_any(column, (column.abs() > sys.float_info.max).to_numpy(), "which is not a finite number")
    values = column.to_numpy(dtype=float, na_value=np.nan)
    _refuse_any(column, ~np.isfinite(values), "which is not a finite number")
    low, high = bounds
    _refuse_any(column, (values < low) | (values > high), f"which is outside the bounds {low:g} to {high:g}")
    return values


def _refuse_any(column: pd.Series, is_wrong: NDArray[np.bool_], problem: str) -> None:
    if is_wrong.any():
        label, value = next(iter(column[is_wrong].items()))
        shown = repr(value) if isinstance(value, str) else value
        raise InterpError(
            f"The column {column.name!r} has {shown} in row {label}, {problem}. "
            f"Correct or drop such rows: there are {is_wrong.sum():,}."
        )


def _cluster_numbers(table: pd.DataFrame, ways: list[str]) -> NDArray[np.int64]:
    """Number each row's cluster, [row, way]."""
    if not ways:
        return np.arange(len(table))[:, None]
    for name in ways:
        _refuse_any(table[name], table[name].isna().to_numpy(), "which names no cluster")
    if set(ways) == {"set", "donor_set"}:  # the analyses number both from one set of clusters
        both = pd.concat([table[name] for name in ways])
        return _label_numbers(both.rename("set")).reshape(2, -1).T
    return np.column_stack([way * len(table) + _label_numbers(table[name]) for way, name in enumerate(ways)])


def _label_numbers(labels: pd.Series) -> NDArray[np.int64]:
    """Number a column's distinct labels in the order in which they first appear. A missing label is one of them."""
    try:
        return pd.factorize(labels.to_numpy(dtype=object), use_na_sentinel=False)[0]
    except TypeError:
        raise InterpError(f"The column {labels.name!r} must hold single labels, and not lists of them.") from None


def _rows_of_groups(table: pd.DataFrame, keys: list[str]) -> list[NDArray[np.int64]]:
    """List each group's rows, with the groups in the order in which they first appear."""
    if not keys:
        return [np.arange(len(table))]
    labels = pd.DataFrame({key: _label_numbers(table[key]) for key in keys})
    group_of_row = labels.groupby(keys, sort=False).ngroup().to_numpy()
    order = np.argsort(group_of_row, kind="stable")
    return np.split(order, np.cumsum(np.bincount(group_of_row))[:-1])


def _groups_of_one_kind(
    groups: list[NDArray[np.int64]], clusters: NDArray[np.int64], is_hit_or_miss: NDArray[np.bool_]
) -> list[list[int]]:
    """Collect the groups that are clustered alike and get the same kind of interval. One call then serves them all."""
    alike: dict[tuple[bytes, bool], list[int]] = {}
    for number, rows in enumerate(groups):
        pattern = pd.factorize(clusters[rows].ravel())[0]
        is_proportion = bool(is_hit_or_miss[rows].all())
        alike.setdefault((pattern.tobytes(), is_proportion), []).append(number)
    return list(alike.values())
