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
from interp.plots.scales import checked_limits

_MOST_PANELS = 144
_MOST_CELLS = 2**21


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
    """Draw your own numbers as a map, with row 0 at the top.

    Args:
        array: A tensor, array, nested list or DataFrame: `[row, column]`, or `[panel, row, column]` for several maps
            on one colour scale. Cells that are NaN or infinite are left blank.
        x: A label for each column. By default their numbers, or a DataFrame's own. One text alone names the axis.
        y: A label for each row, in the same way.
        x_label: The name of the horizontal axis.
        y_label: The name of the vertical axis.
        label: The name of the colour bar.
        limits: The colour scale's lowest and highest value. By default it holds every value, and is centred on zero
            if any is negative.
        panels: A title for each panel. By default their numbers.
        title: The figure's title.
        caption: The figure's caption.

    Returns:
        A figure, which shows itself in a notebook, and has `save`.

    Example:
        >>> import interp
        >>> interp.heatmap([[0.1, -0.4], [0.9, 0.0]], x=["la", "li"], y_label="layer", title="My scores")
        Figure('My scores')
    """
    values = _numbers(array)
    is_table = isinstance(array, pd.DataFrame)
    x, x_label = _axis(x, x_label, array.columns if is_table else None)
    y, y_label = _axis(y, y_label, array.index if is_table else None)
    stack = values.reshape(-1, *values.shape[-2:])
    n_panels, n_rows, n_columns = stack.shape
    titles = [""] if panels is None and values.ndim == 2 else _labels("panels", panels, n_panels, "panel")
    x_ticks = _labels("x", x, n_columns, "column")
    y_ticks = _labels("y", y, n_rows, "row")
    named_axes = "".join(axis for axis, ticks in (("x", x_ticks), ("y", y_ticks)) if not _count_up(ticks))
    scale = _scale(label, stack, limits)
    maps = [
        Heatmap(
            title=panel_title,
            x_label=x_label,
            y_label=y_label,
            values=panel_values,
            x_ticks=x_ticks,
            y_ticks=y_ticks,
            scale=scale,
            named=named_axes,
        )
        for panel_title, panel_values in zip(titles, stack, strict=True)
    ]
    return small_multiples(title, caption, maps)


def _axis(labels: Iterable[object] | None, name: str, index: pd.Index | None) -> tuple[Iterable[object] | None, str]:
    """Settle an axis's labels and its name. A DataFrame's `index` gives whichever of them the user did not."""
    if isinstance(labels, str):
        name = name or labels
        labels = None
    if index is not None:
        name = name or str(index.name or "")
        if labels is None:
            labels = index
    return labels, name


def _numbers(array: Any) -> Array:
    """Copy a user's array as floats, with NaN for blank cells. It is copied because the figure is drawn later."""
    try:
        if hasattr(array, "detach") and not isinstance(array, pd.DataFrame):  # a tensor, of any device and precision
            tensor = array.detach().cpu()
            if tensor.is_floating_point():
                tensor = tensor.double()
            array = tensor.numpy()
        if np.iscomplexobj(array):
            raise TypeError
        if isinstance(array, pd.DataFrame):
            array = array.astype("Float64").to_numpy(dtype=float, na_value=np.nan)
        copied: Array = np.ma.array(array, dtype=float, copy=True)
        values: Array = np.ma.masked_invalid(copied).filled(np.nan)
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


def _labels(name: str, labels: Any, count: int, kind: str) -> list[str]:
    """Turn the argument `name` into a text for each of `count` panels, rows or columns, as `kind` says."""
    if labels is None:
        labels = range(count)
    elif hasattr(labels, "tolist"):
        labels = labels.tolist()
    if isinstance(labels, str) or not isinstance(labels, Iterable):
        raise InterpError(f"{name} must be a list with a label for each {kind}, not {labels!r}.")
    texts = [f"{label:g}" if isinstance(label, float) else str(label) for label in labels]
    if len(texts) != count:
        raise InterpError(f"{name} has {len(texts)} labels, but the array has {count} {kind}s.")
    return [_visible_label(text) for text in texts]


def _visible_label(text: str) -> str:
    """Show a label's white space. A token's leading space must show, but a space between words need not."""
    words = re.split(r"(?<=\S) (?=\S)", text)
    return " ".join(map(visible, words))


def _count_up(labels: Sequence[str]) -> bool:
    """Say whether the labels count up by one, so that a reader can tell any that are left out from the others."""
    if not all(label.isdecimal() for label in labels):
        return False
    steps = np.diff([int(label) for label in labels])
    return bool((steps == 1).all())


def _scale(label: str, values: Array, limits: Sequence[float] | None) -> ColourScale:
    if limits is None:
        return ColourScale.fitted(label, [values], signed=bool((values < 0).any()))
    return ColourScale(label, *checked_limits(limits))
