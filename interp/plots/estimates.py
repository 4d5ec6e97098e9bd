"""Figures that any table with keys and intervals can have: its estimates row by row, or along a number."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from interp.plots.evidence import ESTIMATE, estimates_note, is_estimated, is_significant, name_of_test
from interp.plots.facets import by_model, grid_columns, joined_notes
from interp.plots.figure import Figure
from interp.plots.panels import BLUE, GREY, Intervals, Marker, Plot, Series
from interp.plots.series import counts, curve, points, styles_of
from interp.plots.wording import words

_MOST_ROWS = 25
_NAME_WIDTH = 26  # characters
_MOST_LINES = 6
_MODEL_KEYS = ("run", "model", "stack", "entry")
_PANEL_KEYS = (*_MODEL_KEYS, "metric")
_CURVE_PANEL_KEYS = ("model", "stage", "shots", "metric")
METRIC_UNITS = {
    "margin": "logits",
    "logprob": "nats",
    "kl": "nats",
    "loss": "nats",
    "kl_text": "nats",
    "generated loss": "nats",
}
_METRIC_NAMES = {
    "logprob": "log-probability",
    "kl": "KL",
    "kl_text": "KL over the text",
    "generated correct": "share of texts with the answer",
    "generated words": "share of texts with the words",
    "generated loss": "loss on the text",
}


def estimated_column(table: pd.DataFrame) -> str | None:
    """Name the first column that has an interval, preferring `effect`."""
    return next((name for name in ("effect", *table) if f"{name}_low" in table), None)


def estimates(name: str, table: pd.DataFrame, keys: Sequence[str], column: str) -> Figure:
    """Draw a panel for each model, with a row for each value of the table's other keys. Rules are pooled."""
    if "rule" in keys:
        table = table[table.rule == "all"]
    table = _without_baseline(table, column)
    was_tested = column == estimated_column(table) and "p_fwer" in table and table.p_fwer.notna().any()
    if not was_tested:
        table = table.drop(columns="significant", errors="ignore")

    panel_keys = [key for key in keys if key in _PANEL_KEYS]
    row_keys = [key for key in keys if key not in (*_PANEL_KEYS, "rule")] or list(keys[-1:])
    groups = table.groupby(panel_keys, sort=False, dropna=False)
    panels = [_intervals_panel(rows, row_keys, column) for _, rows in groups]
    most_rows = groups.size().max()
    note = f"the {_MOST_ROWS} largest in size, of {most_rows:,} rows" if most_rows > _MOST_ROWS else ""
    return Figure(words(name).capitalize(), _estimates_caption(table, column), panels, min(2, len(panels)), note)


def _estimates_caption(table: pd.DataFrame, column: str) -> str:
    caption = ""
    if f"{column}_low" in table:
        caption += "Bars are 95% intervals. "
    if "n" in table:
        caption += f"n = {counts(table.n)} prompts."
    if "significant" in table:
        caption += f" Significant means {name_of_test(table)}, for each model."
    caption += estimates_note(table)
    return caption.strip()


def _intervals_panel(rows: pd.DataFrame, row_keys: Sequence[str], column: str) -> Intervals:
    if len(rows) > _MOST_ROWS:
        largest = rows[column].abs().nlargest(_MOST_ROWS).index
        rows = rows.loc[largest].sort_values(column)
    names = np.array(_row_names(rows, row_keys))
    series = [
        points(label, rows[chosen], np.flatnonzero(chosen), column, colour, marker, labels=list(names[chosen]))
        for label, colour, marker, chosen in _kinds_of_evidence(rows)
        if chosen.any()
    ]
    return Intervals(
        title=rows.model.iloc[0],
        x_label=metric_label(rows, column),
        series=series,
        names=[textwrap.fill(name, _NAME_WIDTH, max_lines=2, placeholder="…") for name in names.tolist()],
    )


def _kinds_of_evidence(rows: pd.DataFrame) -> Iterator[tuple[str, str, Marker, np.ndarray]]:
    """Yield each kind's name in the legend, its colour, its marker, and a mask of the rows that are of that kind."""
    estimated = is_estimated(rows)
    if "significant" in rows:
        significant = is_significant(rows)
        yield "significant", BLUE, "circle", significant
        yield "not significant", GREY, "ring", ~significant & ~estimated
    else:
        label = "measured" if estimated.any() else ""
        yield label, BLUE, "circle", ~estimated
    yield ESTIMATE, GREY, "cross", estimated


def metric_label(rows: pd.DataFrame, column: str) -> str:
    """Say what a column holds, with its unit, for rows that are all of one metric."""
    metric = rows.metric.iloc[0] if "metric" in rows and column in ("effect", "value") else None
    if not metric:
        return words(column)
    label = _METRIC_NAMES.get(metric, metric)
    if column == "effect":
        label = f"change in {label}"
    if metric in METRIC_UNITS:
        label += f" ({METRIC_UNITS[metric]})"
    return label


def over_training(table: pd.DataFrame, keys: Sequence[str], column: str) -> Figure:
    """Draw one model's checkpoints: a line for each row of the table, and a panel for each stage or number of shots."""
    figure = _curves(table, [key for key in keys if key not in _MODEL_KEYS], column, "step", "training step")
    return replace(figure, title="Over training", caption=f"Each point is a checkpoint. {figure.caption}".strip())


def along(table: pd.DataFrame, keys: Sequence[str], column: str, axis: str) -> Figure:
    """Draw a column against a number that was varied: a line for each row of the table, and panels for each model."""
    not_for_lines = (axis.removeprefix("vary_"), "run", "entry")  # a table's own `scale` follows `vary_scale`
    figure = _curves(table, [key for key in keys if key not in not_for_lines], column, axis, words(axis))
    ticks = sorted(table[axis].dropna().unique())
    panels = [replace(panel, x_ticks=ticks) for panel in figure.panels if isinstance(panel, Plot)]
    caption = f"{figure.caption} n = {counts(table.n)}." if "n" in table else figure.caption
    return by_model(f"By {words(axis)}", caption.strip(), panels, note=figure.note)


def _curves(table: pd.DataFrame, keys: Sequence[str], column: str, axis: str, x_label: str) -> Figure:
    """Draw a column against the column `axis`. Each of the keys that varies tells either panels or lines apart."""
    table = _without_baseline(table, column)
    notes = []
    if "control" in keys and table.control.notna().any() and table.control.isna().any():
        table = table[table.control.isna()]
        notes.append("without the control sets")
    varying_keys = [key for key in keys if key == "model" or table[key].nunique(dropna=False) > 1]
    panel_keys = [key for key in varying_keys if key in _CURVE_PANEL_KEYS]
    line_keys = [key for key in varying_keys if key not in (*_CURVE_PANEL_KEYS, "place")]
    constant_keys = [key for key in keys if key not in (*varying_keys, "rule", "metric")]
    for key, value in table[constant_keys].iloc[0].dropna().items():
        notes.append(str(value) if key == "variant" else f"{words(key)} {words(str(value))}")
    if "rule" in line_keys and len(line_keys) > 1 and (table.rule == "all").any():
        table = table[table.rule == "all"]
        line_keys.remove("rule")
        notes.append("all rules pooled")
    table = table.assign(line=_row_names(table, line_keys) if line_keys else "")

    groups = [rows for _, rows in table.groupby(panel_keys, sort=False, dropna=False)] if panel_keys else [table]
    has_too_many_lines = table.line.nunique() > _MOST_LINES
    # Panels that have different lines share the colours.
    most_lines = max(2, _MOST_LINES // len(groups)) if has_too_many_lines else _MOST_LINES
    shown = [_largest_lines(rows, column, most_lines).sort_values(axis, kind="stable") for rows in groups]
    styles = styles_of(pd.concat([rows.line for rows in shown]))
    plots = [
        Plot(
            title=_curves_title(rows, panel_keys),
            x_label=x_label,
            y_label=metric_label(rows, column),
            series=_lines(of_panel, axis, column, styles),
        )
        for rows, of_panel in zip(groups, shown, strict=True)
    ]
    caption = "Bars are 95% intervals." if f"{column}_low" in table else ""
    if has_too_many_lines:
        notes.append(f"the {most_lines} lines of each panel that reach the largest size")
    return Figure("", caption + estimates_note(table), plots, grid_columns(len(plots)), joined_notes(*notes))


def _curves_title(rows: pd.DataFrame, panel_keys: Sequence[str]) -> str:
    details = [f"{key} {rows[key].iloc[0]}".removeprefix("stage ") for key in panel_keys if key != "model"]
    lines = [rows.model.iloc[0]] if "model" in panel_keys else []
    if details:
        lines.append(", ".join(details))
    return "\n".join(lines)


def _largest_lines(rows: pd.DataFrame, column: str, count: int) -> pd.DataFrame:
    """Keep the rows of the `count` lines that reach the largest size."""
    peaks = rows[column].abs().groupby(rows.line, sort=False).max()
    return rows[rows.line.isin(peaks.nlargest(count).index)]


def _lines(rows: pd.DataFrame, axis: str, column: str, styles: Mapping[str, tuple[str, Marker]]) -> list[Series]:
    rows_by_line = dict(list(rows.groupby("line", sort=False)))
    series = [curve(name, rows_by_line[name], axis, column, *styles[name]) for name in styles if name in rows_by_line]
    estimated = rows[is_estimated(rows)]
    if len(estimated):
        series.append(Series(ESTIMATE, estimated[axis], estimated[column], GREY, marker="cross"))
    return series


def _without_baseline(table: pd.DataFrame, column: str) -> pd.DataFrame:
    """Leave the baseline out of a figure of effects or their tests, since its effect is zero by definition."""
    if "variant" in table and column.startswith(("effect", "p", "half")):
        return table[table.variant != "baseline"]
    return table


def _row_names(rows: pd.DataFrame, keys: Sequence[str]) -> list[str]:
    return [_row_name(row) for row in rows[list(keys)].to_dict("records")]


def _row_name(row: Mapping[str, object]) -> str:
    """Put a row's keys in words, with a head written as `9.6`."""
    known = {key: value for key, value in row.items() if pd.notna(value)}
    if known.get("mode") in ("none", "scale") and "scale" in known:  # the scale then says it all
        del known["mode"]
    parts = []
    if "head" in known and "layer" in known:
        layer = known.pop("layer")
        head = known.pop("head")
        parts.append(f"{layer}.{head}")
    for key, value in known.items():
        parts.append(value if isinstance(value, str) else f"{key} {value}")
    return " ".join(parts)
