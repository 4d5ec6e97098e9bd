"""What the interactive form says about the mark under the pointer: whose it is, and each quantity by name."""

import numpy as np
from numpy.typing import NDArray

from interp.plots.panels import Bars, Heatmap, Intervals, Panel, Plot, Series, Text
from interp.plots.wording import are_tiny, estimate, number


def of_points(panel: Plot | Bars | Intervals, series: Series) -> list[str]:
    x, y = np.asarray(series.x), np.asarray(series.y)
    x = x.astype(int) if np.isfinite(x).all() and (x == x.round()).all() else x  # layers, steps and the like
    low, high = (np.full(len(y), np.nan) if end is None else np.asarray(end) for end in (series.low, series.high))
    if isinstance(panel, Plot):
        places = [f"{panel.x_label}: {number(each)}" if panel.x_label else "" for each in x]
    else:
        places = [(panel.categories if isinstance(panel, Bars) else panel.names)[each] for each in x]
        places = [""] * len(x) if isinstance(panel, Intervals) and series.labels else places  # the same, but in full
    quantity, tiny = (panel.x_label if isinstance(panel, Intervals) else panel.y_label) or "value", are_tiny(y)
    return [
        _lines(
            panel, series.name, label, place.replace("\n", " "), f"{quantity}: {estimate(value, below, above, tiny)}"
        )
        for label, place, value, below, above in zip(series.labels or [""] * len(y), places, y, low, high, strict=True)
    ]


def of_cells(panel: Heatmap) -> NDArray[np.object_]:
    """[row, column], and empty where a cell is blank."""
    rows = _ticks(panel, panel.y_label or "row", "y")
    columns = _ticks(panel, panel.x_label or "column", "x")
    texts, tiny = np.full(panel.values.shape, "", dtype=object), are_tiny(panel.values)
    for row, column in np.argwhere(np.isfinite(panel.values)):
        if panel.descriptions is None:
            value = f"{panel.scale.label}: {number(panel.values[row, column], tiny)}"
            texts[row, column] = _lines(panel, rows[row], columns[column], value)
        else:
            texts[row, column] = _lines(panel, panel.descriptions[row, column])
    return texts


def of_tokens(panel: Text) -> list[str]:
    tiny = are_tiny(panel.values)
    return [
        _lines(panel, f"token “{token}”", f"{panel.scale.label}: {number(value, tiny)}")
        for token, value in zip(panel.tokens, panel.values, strict=True)
    ]


def _ticks(panel: Heatmap, name: str, axis: str) -> list[str]:
    labels = panel.x_ticks if axis == "x" else panel.y_ticks
    return [
        f"{name} {index}: “{each}”" if panel.by_position else f"{name}: {each}" for index, each in enumerate(labels)
    ]


def _lines(panel: Panel, *lines: str) -> str:
    return "\n".join(filter(None, [panel.title.replace("\n", ": "), *lines]))
