"""The figures of `interp.sweep`, which follow the axes of its variants."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from interp.analyses.sweeps.axes import BASELINE, TOKEN_OF_AXIS, axes_of, is_fitted
from interp.data.prompts import POOLED
from interp.plots.estimates import estimates, metric_label
from interp.plots.evidence import ESTIMATE, cell_marks, estimates_note, how_it_is_tested, is_estimated
from interp.plots.facets import by_model, grid_columns
from interp.plots.figure import Figure
from interp.plots.heads import STREAM_STYLES, describe_cells
from interp.plots.maps import visible
from interp.plots.panels import BLUE, GREY, Bars, ColourScale, Heatmap, Panel, Plot, Series
from interp.plots.series import counts, points
from interp.results.catalogue import chart
from interp.results.selection import Selection

_MOST_CELLS = 200  # along one axis of a map; beyond that, a cell would be too thin to see
_MOST_POINTS = 2000
_MOST_TICKS = 12
_MOST_UNITS_WITH_TICKS = 24
_NAMED_UNITS = 6
_NUMBERED = ("layer", "source_layer", "unit")  # axes on which a few ticks say what every cell is
_SENSORY = "sensory_heads"  # of each row's model


def _has_axes(table: pd.DataFrame) -> bool:
    return bool(axes_of(table)) and not is_fitted(table)


def _is_by_query_and_key(table: pd.DataFrame) -> bool:
    return _has_axes(table) and {"position", "key"} <= set(axes_of(table))


@chart("sweep", "sweep", when=_is_by_query_and_key, separates=["rule"], ignores_grid=True)
def draw_queries_and_keys(tables: Selection, column: str = "effect") -> Figure:
    """Draw a map for each rule. Rules differ in which tokens are related, and a pooled map would hide that."""
    table = tables.with_facts(_SENSORY)
    by_rule = table[table.rule != POOLED]
    if by_rule.empty:
        return _along_axes(table, column)
    named = by_rule.model.astype(str) + "\n" + by_rule.rule.astype(str)
    return _along_axes(by_rule.assign(model=named, rule=POOLED), column)


@chart("sweep", "sweep", when=lambda table: _has_axes(table) and not _is_by_query_and_key(table), ignores_grid=True)
def draw_axes(tables: Selection, column: str = "effect") -> Figure:
    return _along_axes(tables.with_facts(_SENSORY), column)


def _along_axes(table: pd.DataFrame, column: str) -> Figure:
    """Draw one axis as a curve or as bars, and two as a map. Any axes before those two make a panel for each value."""
    table = table[(table.rule == POOLED) & (table.variant != BASELINE)]
    panels: list[Panel] = []
    note = ""
    for metric, of_metric in table.groupby("metric", sort=False):
        values = of_metric[column].to_numpy(dtype=float)
        is_signed = (column == "effect" and not metric.startswith("kl")) or bool((values < 0).any())
        scale = ColourScale.fitted(metric_label(of_metric, column), [values], is_signed)
        for model, labels, rows, axes in _facets(of_metric):
            named = [metric, *labels] if table.metric.nunique() > 1 else labels
            title = "\n".join(filter(None, [model, ", ".join(named)]))
            panels.append(replace(_panel(rows, axes, column, scale), title=title))
            if len(rows) > _MOST_POINTS and _has_too_many_cells(rows, axes):
                note = f"the {_MOST_POINTS:,} largest in size, in each panel"
    return by_model("Sweep", _caption(table, panels, column), panels, grid_columns(len(panels)), note)


@chart("sweep-largest", "sweep", when=_has_axes, ignores_grid=True)
def draw_largest(table: pd.DataFrame, column: str = "effect") -> Figure:
    return estimates("sweep", table, ["model", "variant", "metric", "rule"], column)


def _facets(table: pd.DataFrame) -> Iterator[tuple[str, list[str], pd.DataFrame, list[str]]]:
    """Yield each panel's model, the labels that tell it from that model's others, its rows, and its one or two axes."""
    for model, of_model in table.groupby("model", sort=False):
        axes = axes_of(of_model.drop(columns=_SENSORY))
        if {"position", "key"} <= set(axes):  # these two make the map, in whatever order the axes were named
            axes.sort(key=lambda axis: axis in ("position", "key"))
        outer = axes[:-2]
        rows = of_model.dropna(subset=axes)
        if outer:
            for key, of_panel in rows.groupby(outer, sort=False):
                yield model, list(map(_tick, outer, key)), of_panel, axes[-2:]
        elif axes:
            yield model, [], rows, axes


def _has_too_many_cells(rows: pd.DataFrame, axes: Sequence[str]) -> bool:
    return bool(max(rows[axis].nunique() for axis in axes) > _MOST_CELLS)


def _panel(rows: pd.DataFrame, axes: Sequence[str], column: str, scale: ColourScale) -> Panel:
    if _has_too_many_cells(rows, axes):
        return _points(rows, axes, column, scale)
    if len(axes) == 2:
        return _map(rows, axes, column, scale)
    if pd.api.types.is_numeric_dtype(rows[axes[0]]):
        return _curve(rows, axes[0], column, scale)
    return _bars(rows, axes[0], column, scale)


def _caption(table: pd.DataFrame, panels: Sequence[Panel], column: str) -> str:
    sentences = ["Each variant's mean, minus the baseline's."] if column == "effect" else []
    sentences.append(f"n = {counts(table.n)} prompts.")
    if any(series.low is not None for panel in panels for series in getattr(panel, "series", ())):
        sentences.append("Bars are 95% intervals.")
    if column == "effect" and any(isinstance(panel, Heatmap) for panel in panels):
        sentences.append(how_it_is_tested(table))
    return " ".join(filter(None, sentences)) + estimates_note(table)


def _measured_and_estimated(rows: pd.DataFrame, x: str, column: str, measured: Series) -> list[Series]:
    """Put the estimated rows, as grey crosses with no line and no interval, beside the series of measured ones."""
    estimated = rows[is_estimated(rows)]
    if estimated.empty:
        return [measured]
    crosses = Series(ESTIMATE, estimated[x], estimated[column], GREY, marker="cross", labels=list(estimated.variant))
    return [crosses, replace(measured, name="measured")] if len(estimated) < len(rows) else [crosses]


def _bars(rows: pd.DataFrame, axis: str, column: str, scale: ColourScale) -> Panel:
    placed = rows.assign(x=np.arange(len(rows)))
    bars = points("", placed[~is_estimated(placed)], "x", column, BLUE, "none")
    series = _measured_and_estimated(placed, "x", column, bars)
    return Bars(x_label=axis, y_label=scale.label, series=series, categories=list(rows[axis]))


def _curve(rows: pd.DataFrame, axis: str, column: str, scale: ColourScale) -> Panel:
    rows = rows.sort_values(axis)
    measured = rows[~is_estimated(rows)]
    # Neighbouring units have nothing in common, so no line joins them. Neither does one pass over an estimate.
    line = "none" if axis == "unit" or len(measured) < len(rows) else "solid"
    ticks = _ticks(rows[axis])
    if axis == "unit" and len(rows) > _MOST_UNITS_WITH_TICKS:
        leaders = rows.unit[rows[column].abs().nlargest(_NAMED_UNITS).index]
        ticks = _with_room_for_labels(leaders, rows.unit)
    curve = points("", measured, axis, column, BLUE, line=line, labels=list(measured.variant))
    series = _measured_and_estimated(rows, axis, column, curve)
    return Plot(x_label=_label(rows, axis), y_label=scale.label, series=series, x_ticks=ticks, zero_lines=True)


def _with_room_for_labels(wanted: pd.Series, units: pd.Series) -> list[float]:
    """Keep as many of the wanted ticks, from the first on, as have room for their labels."""
    label_width = 0.1 * (units.max() - units.min())
    ticks: list[float] = []
    for unit in wanted:
        if all(abs(unit - tick) > label_width for tick in ticks):
            ticks.append(unit)
    return sorted(ticks)


def _map(rows: pd.DataFrame, axes: Sequence[str], column: str, scale: ColourScale) -> Panel:
    """Draw positions down the page, as in causal tracing. Without positions, layers go down, as in a map of heads."""
    down, across = sorted(axes, key=lambda axis: (axis != "position", axis != "source_layer", axis != "layer"))
    y, y_values = pd.factorize(rows[down])
    x, x_values = pd.factorize(rows[across])
    values = np.full((len(y_values), len(x_values)), np.nan)
    values[y, x] = rows[column]
    texts = np.full(values.shape, "", object)
    texts[y, x] = describe_cells(rows, list(rows.variant), column, scale)

    tested = rows if column == "effect" else rows.drop(columns="significant")
    divider = _between_streams(rows, x_values) if across == "unit" and _label(rows, across) == "head" else None
    return Heatmap(
        x_label=_label(rows, across),
        y_label=_label(rows, down),
        values=values,
        x_ticks=_map_ticks(rows, across, x),
        y_ticks=_map_ticks(rows, down, y),
        scale=scale,
        marks=cell_marks(tested, x, y),
        divider=divider,
        sides=list(STREAM_STYLES) if divider else (),
        named="".join(side for side, axis in (("x", across), ("y", down)) if axis not in _NUMBERED),
        descriptions=texts,
    )


def _map_ticks(rows: pd.DataFrame, axis: str, cells: np.ndarray) -> list[str]:
    """Name the cells along one side of a map, where `cells` holds each row's. Positions and keys show their token."""
    firsts = rows.groupby(cells).first()
    ticks = [_tick("", value) for value in firsts[axis]]
    if TOKEN_OF_AXIS.get(axis) not in rows:
        return ticks
    tokens = firsts[TOKEN_OF_AXIS[axis]].fillna("")
    return [f"{visible(token)} {tick}".strip() for token, tick in zip(tokens, ticks, strict=True)]


def _between_streams(rows: pd.DataFrame, heads: pd.Index) -> int | None:
    """Give the column at which a map's relational heads begin, if they follow sensory ones."""
    n_sensory = rows[_SENSORY].iloc[0]
    if pd.isna(n_sensory) or not heads.is_monotonic_increasing:
        return None
    divider = int((heads < n_sensory).sum())
    return divider if 0 < divider < len(heads) else None


def _points(rows: pd.DataFrame, axes: Sequence[str], column: str, scale: ColourScale) -> Panel:
    """Draw the largest of thousands of units as points. With two axes, the longer spreads them along the shorter."""
    by_length = sorted(axes, key=lambda axis: rows[axis].nunique())
    along = rows[by_length[0]]
    x = along.to_numpy(dtype=float) if pd.api.types.is_numeric_dtype(along) else pd.factorize(along)[0].astype(float)
    ticks: Sequence[float] = ()
    if len(axes) == 2:
        ticks = _ticks(x)
        spread_by = rows[by_length[1]]
        x = x + 0.7 * (pd.factorize(spread_by)[0] / spread_by.nunique() - 0.5)
    largest = rows.assign(x=x).loc[rows[column].abs().nlargest(_MOST_POINTS).index]
    measured = largest[~is_estimated(largest)]
    dots = Series("measured", measured.x, measured[column], BLUE, labels=list(measured.variant))
    series = _measured_and_estimated(largest, "x", column, dots)
    return Plot(x_label=_label(rows, by_length[0]), y_label=scale.label, series=series, x_ticks=ticks, zero_lines=True)


def _tick(axis: str, value: object) -> str:
    return value if isinstance(value, str) else f"{axis} {value:g}".strip()


def _label(rows: pd.DataFrame, axis: str) -> str:
    if axis == "unit" and "unit_is" in rows:
        return rows.unit_is.iloc[0]
    if axis == "position" and "key" in rows:
        return "query"
    if axis == "layer" and "source_layer" in rows:
        return "target layer"
    return "source layer" if axis == "source_layer" else axis


def _ticks(values: ArrayLike) -> list[float]:
    distinct = np.unique(np.asarray(values, dtype=float))
    return distinct[:: math.ceil(len(distinct) / _MOST_TICKS)].tolist()
