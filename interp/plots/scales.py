"""The ranges of a figure's values: shared between panels that invite comparison, or set by a user."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from interp.errors import InterpError, NotApplicableError
from interp.plots.facets import joined_notes
from interp.plots.figure import Figure
from interp.plots.panels import Bars, Coloured, Intervals, Panel, Plot, Range

WithSeries = Plot | Bars | Intervals
_MARGIN = 0.05  # beyond the values, as a share of their range


def with_shared_scales(figure: Figure) -> Figure:
    """Give one range to the axes that show the same quantity, in panels of the same kind."""
    panels: list[Any] = list(figure.panels)
    sharing: dict[tuple[type, str, str | int], list[int]] = {}
    for index, panel in enumerate(panels):
        for axis in _axes_of_numbers(panel):
            quantity = getattr(panel, f"{axis}_label") or index
            sharing.setdefault((type(panel), axis, quantity), []).append(index)
    for (_, axis, _), indices in sharing.items():
        span = union([_range(panels[index], axis) for index in indices])
        # Left to itself, plotly would put a threshold beyond all the values on the panel's very edge.
        if span and (len(indices) > 1 or panels[indices[0]].thresholds):
            for index in indices:
                panels[index] = replace(panels[index], **{f"{axis}_range": span})
    return replace(figure, panels=panels)


def union(ranges: Sequence[Range | None]) -> Range | None:
    """Give the smallest range that holds all of these, or None if they hold no more than one value."""
    ends = [end for span in ranges if span for end in span]
    return (min(ends), max(ends)) if len(set(ends)) > 1 else None


def checked_limits(limits: Sequence[float]) -> Range:
    if len(limits) != 2 or limits[0] >= limits[1]:
        raise InterpError(f"limits must be a lower and a higher number, such as (-1, 1), not {limits!r}.")
    return limits[0], limits[1]


def with_limits(figure: Figure, limits: Range) -> Figure:
    """Set the range of every value axis and colour scale. The note says so if that hides any value."""
    low, high = limits
    panels: list[Any] = []
    values = []
    for panel in figure.panels:
        if isinstance(panel, Coloured):
            panels.append(replace(panel, scale=replace(panel.scale, low=low, high=high)))
            values.append(panel.values.ravel())
        elif isinstance(panel, WithSeries):
            span: dict[str, Any] = {f"{_value_axis(panel)}_range": limits}
            panels.append(replace(panel, **span))
            values += [np.asarray(series.y, dtype=float) for series in panel.series]
        else:
            raise NotApplicableError("This figure is a diagram, which has no range for limits to set.")
    hides_values = any(((part < low) | (part > high)).any() for part in values)
    warning = f"some values lie outside {low:g} to {high:g}".replace(" -", " −") if hides_values else ""
    return replace(figure, panels=panels, note=joined_notes(figure.note, warning))


def _value_axis(panel: WithSeries) -> str:
    return "x" if isinstance(panel, Intervals) else "y"


def _axes_of_numbers(panel: Panel) -> str:
    """Name the axes, of x and y, that can share a range. One with ticks of its own, such as layers, keeps its own."""
    if isinstance(panel, Plot) and not len(panel.x_ticks) and not panel.log_x:
        return "xy"
    return _value_axis(panel) if isinstance(panel, WithSeries) else ""


def _range(panel: WithSeries, axis: str) -> Range | None:
    """Give the range that a panel sets for an axis, or else one that holds all that it draws."""
    own_range: Range | None = getattr(panel, f"{axis}_range")
    drawn = _drawn_along(panel, axis)
    if own_range or not len(drawn):
        return own_range
    low = float(drawn.min())
    high = float(drawn.max())
    margin = _MARGIN * (high - low)
    stands_on_zero = isinstance(panel, Bars) and low == 0
    return low if stands_on_zero else low - margin, high + margin


def _drawn_along(panel: WithSeries, axis: str) -> NDArray[np.float64]:
    """List the finite places along an axis of a panel's points, the ends of their intervals, and its lines."""
    parts: list[Any] = [[]]
    if axis == _value_axis(panel):
        parts += [ends for series in panel.series for ends in (series.y, series.low, series.high) if ends is not None]
        parts.append([threshold.value for threshold in panel.thresholds])
    else:
        parts += [series.x for series in panel.series]
    if isinstance(panel, Bars) or (panel.zero_lines if isinstance(panel, Plot) else panel.zero_line):
        parts.append([0])
    places = np.concatenate([np.asarray(part, dtype=float) for part in parts])
    return places[np.isfinite(places)]
