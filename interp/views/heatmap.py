"""A user's own array, in the style of the other figures."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from interp.arguments import checked
from interp.errors import InterpError
from interp.plots.figure import Figure
from interp.plots.maps import Array, small_multiples, visible
from interp.plots.panels import ColourScale, Heatmap

_MOST_PANELS, _MOST_CELLS = 144, 2**21


@checked
def heatmap(
    array: Any,
    x: Iterable[object] | None = None,
    y: Iterable[object] | None = None,
    *,
    x_label: str = "",
    y_label: str = "",
    label: str = "value",
    limits: Sequence[float] | None = None,
    panels: Iterable[object] | None = None,
    title: str = "",
    caption: str = "",
) -> Figure:
    """Your own numbers as a map, with row 0 at the top.

    Args:
        array: A tensor, array, nested list or DataFrame: `[row, column]`, or `[panel, row, column]` for several maps
            on one colour scale. Cells that are NaN or infinite are left blank.
        x: A label for each column. By default their numbers, or a DataFrame's own. One text alone names the axis.
        y: The same for the rows.
        x_label: The name of the horizontal axis.
        y_label: The name of the vertical axis.
        label: The name of the colour bar.
        limits: The colour scale's lowest and highest value. By default it holds every value, and is centred on zero
            if any is negative.
        panels: A title for each panel. By default their numbers.
        title: Of the figure.
        caption: Of the figure.

    Returns:
        A figure, which shows itself in a notebook, and has `save`.

    Example:
        >>> import interp
        >>> interp.heatmap([[0.1, -0.4], [0.9, 0.0]], x=["la", "li"], y_label="layer", title="My scores")
        Figure('My scores')
    """
    values = _numbers(array)
    if isinstance(x, str):
        x_label, x = x_label or x, None
    if isinstance(y, str):
        y_label, y = y_label or y, None
    if isinstance(array, pd.DataFrame):
        x, x_label = array.columns if x is None else x, x_label or str(array.columns.name or "")
        y, y_label = array.index if y is None else y, y_label or str(array.index.name or "")
    stack = values.reshape(-1, *values.shape[-2:])
    titles = [""] if panels is None and values.ndim == 2 else _labels("panels", panels, len(stack), "panel")
    ticks = {"x": _labels("x", x, stack.shape[2], "column"), "y": _labels("y", y, stack.shape[1], "row")}
    named = "".join(axis for axis, labels in ticks.items() if not _count_up(labels))
    shared: dict[str, Any] = {"x_label": x_label, "y_label": y_label, "x_ticks": ticks["x"], "y_ticks": ticks["y"]}
    shared |= {"named": named, "scale": _scale(label, stack, limits)}
    maps = [Heatmap(title=name, values=each, **shared) for name, each in zip(titles, stack, strict=True)]
    return small_multiples(title, caption, maps)


def _numbers(array: Any) -> Array:
    """A copy, since the figure is drawn later."""
    try:
        if hasattr(array, "detach") and not isinstance(array, pd.DataFrame):  # a tensor, of any device and precision
            array = array.detach().cpu()
            array = (array.double() if array.is_floating_point() else array).numpy()
        if np.iscomplexobj(array):
            raise TypeError
        if isinstance(array, pd.DataFrame):
            array = array.astype("Float64").to_numpy(dtype=float, na_value=np.nan)
        values: Array = np.ma.masked_invalid(np.ma.array(array, dtype=float, copy=True)).filled(np.nan)
    except (TypeError, ValueError, RuntimeError):
        raise InterpError("array must hold real numbers, with as many in each row.") from None
    if values.ndim not in (2, 3) or not values.size:
        raise InterpError(f"array must be [row, column] or [panel, row, column], but its shape is {values.shape}.")
    if values.size > _MOST_CELLS or (values.ndim == 3 and len(values) > _MOST_PANELS):
        raise InterpError(
            f"array has the shape {values.shape}, and a figure holds at most {_MOST_PANELS} panels and "
            f"{_MOST_CELLS:,} cells. Draw a part of it."
        )
    return values


def _labels(name: str, given: Any, count: int, kind: str) -> list[str]:
    given = range(count) if given is None else given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise InterpError(f"{name} must be a list with a label for each {kind}, not {given!r}.")
    texts = [f"{each:g}" if isinstance(each, float) else str(each) for each in given]
    if len(texts) != count:
        raise InterpError(f"{name} has {len(texts)} labels, but the array has {count} {kind}s.")
    # A token's leading space must show, but a space between words need not.
    return [" ".join(map(visible, re.split(r"(?<=\S) (?=\S)", text))) for text in texts]


def _count_up(labels: Sequence[str]) -> bool:
    """Whether a reader can tell the labels that are left out from those that are shown."""
    return all(map(str.isdecimal, labels)) and bool((np.diff(list(map(int, labels))) == 1).all())


def _scale(label: str, values: Array, limits: Sequence[float] | None) -> ColourScale:
    if limits is None:
        return ColourScale.fitted(label, [values], signed=bool((values < 0).any()))
    if len(limits) != 2 or limits[0] >= limits[1]:
        raise InterpError(f"limits must be a lower and a higher number, such as (-1, 1), not {limits!r}.")
    return ColourScale(label, *limits)
