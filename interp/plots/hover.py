"""What the interactive form says about the mark under the pointer: whose it is, and each quantity by name."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from interp.plots.panels import Bars, Heatmap, Intervals, Panel, Plot, Series, Text
from interp.plots.wording import are_tiny, estimate, number


def of_points(panel: Plot | Bars | Intervals, series: Series) -> list[str]:
    """Write the text of each point of a series."""
    y = np.asarray(series.y)
    no_ends = np.full(len(y), np.nan)
    lows = no_ends if series.low is None else np.asarray(series.low)
    highs = no_ends if series.high is None else np.asarray(series.high)
    labels = series.labels or [""] * len(y)
    value_axis = panel.x_label if isinstance(panel, Intervals) else panel.y_label
    quantity = value_axis or "value"
    tiny = are_tiny(y)

    texts = []
    for label, place, value, low, high in zip(labels, _places(panel, series), y, lows, highs, strict=True):
        measurement = f"{quantity}: {estimate(value, low, high, tiny)}"
        texts.append(_under_title(panel, series.name, label, place.replace("\n", " "), measurement))
    return texts


def _places(panel: Plot | Bars | Intervals, series: Series) -> list[str]:
    """Say where each point lies: at which x, in which category, or in which row."""
    x = np.asarray(series.x)
    if np.isfinite(x).all() and (x == x.round()).all():  # layers, steps and the like
        x = x.astype(int)
    if isinstance(panel, Plot):
        return [f"{panel.x_label}: {number(place)}" if panel.x_label else "" for place in x]
    if isinstance(panel, Bars):
        return [panel.categories[index] for index in x]
    if series.labels:  # they say the same as the rows' names, but in full
        return [""] * len(x)
    return [panel.names[round(index)] for index in x]


def of_cells(panel: Heatmap) -> NDArray[np.object_]:
    """Write the text of each cell, as [row, column]. It is empty where the cell is blank."""
    rows = _describe_ticks(panel.y_label or "row", panel.y_ticks, panel.by_position)
    columns = _describe_ticks(panel.x_label or "column", panel.x_ticks, panel.by_position)
    texts = np.full(panel.values.shape, "", dtype=object)
    tiny = are_tiny(panel.values)
    for row, column in np.argwhere(np.isfinite(panel.values)):
        if panel.descriptions is None:
            value = f"{panel.scale.label}: {number(panel.values[row, column], tiny)}"
            texts[row, column] = _under_title(panel, rows[row], columns[column], value)
        else:
            texts[row, column] = _under_title(panel, panel.descriptions[row, column])
    return texts


def of_tokens(panel: Text) -> list[str]:
    tiny = are_tiny(panel.values)
    return [
        _under_title(panel, f"token “{token}”", f"{panel.scale.label}: {number(value, tiny)}")
        for token, value in zip(panel.tokens, panel.values, strict=True)
    ]


def _describe_ticks(axis_name: str, ticks: Sequence[str], by_position: bool) -> list[str]:
    if by_position:
        return [f"{axis_name} {position}: “{token}”" for position, token in enumerate(ticks)]
    return [f"{axis_name}: {tick}" for tick in ticks]


def _under_title(panel: Panel, *lines: str) -> str:
    title = panel.title.replace("\n", ": ")
    return "\n".join(filter(None, [title, *lines]))
