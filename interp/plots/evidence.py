"""How a figure shows which effects are significant, and which were only estimated."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from interp.plots.panels import BLACK, GREY, Series

ESTIMATE = "estimated, not measured"


def is_estimated(rows: pd.DataFrame) -> NDArray[np.bool_]:
    """Say for each row whether gradients estimated it."""
    if "method" not in rows:
        return np.zeros(len(rows), dtype=bool)
    return rows.method.isin(["gradient", "integrated"]).to_numpy()


def is_significant(rows: pd.DataFrame) -> NDArray[np.bool_]:
    """Say for each row whether it is marked as significant. An estimate never is, even in an earlier release's run."""
    if "significant" not in rows:
        return np.zeros(len(rows), dtype=bool)
    return rows.significant.to_numpy(dtype=bool) & ~is_estimated(rows)


def cell_marks(rows: pd.DataFrame, x: ArrayLike, y: ArrayLike) -> list[Series]:
    """Mark the cells of a map, where `x` and `y` give each row's cell."""
    columns = np.asarray(x, dtype=int)
    lines = np.asarray(y, dtype=int)
    marks = []
    significant = is_significant(rows)
    if significant.any():
        marks.append(Series("significant", columns[significant], lines[significant], BLACK, marker="square"))
    estimated = is_estimated(rows)
    if estimated.any():
        marks.append(Series(ESTIMATE, columns[estimated], lines[estimated], GREY, marker="cross"))
    return marks


def name_of_test(table: pd.DataFrame) -> str:
    """Name the test behind the column `significant`. A run that an earlier release saved has no column `p`."""
    if "p" not in table or (table.p.isna() & table.p_fwer.notna()).any():
        return "an earlier release's sign-flip test, family-wise at 0.05"
    return "two-sided p ≤ 0.05, after Holm's correction"


def how_it_is_tested(table: pd.DataFrame) -> str:
    """Give a caption's sentence on the marks of a map, or nothing if no row was tested."""
    if table.p_fwer.isna().all():
        return ""
    return f"Squares mark significant effects ({name_of_test(table)})."


def estimates_note(table: pd.DataFrame) -> str:
    """Give a caption's sentence on the crosses, after a space, or nothing if no row was estimated."""
    estimated = int(is_estimated(table).sum())
    if not estimated:
        return ""
    return f" Crosses mark estimates from gradients, {estimated:,} of the {len(table):,} values, which have no test."
