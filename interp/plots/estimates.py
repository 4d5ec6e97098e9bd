"""Figures that any table with keys and intervals can have: its estimates row by row, or over training."""

import textwrap
from collections.abc import Sequence

import numpy as np
import pandas as pd

from interp.plots.evidence import ESTIMATE, estimates_note, is_estimated, is_significant, name_of_test
from interp.plots.facets import grid_columns
from interp.plots.figure import Figure
from interp.plots.panels import BLUE, GREY, Intervals, Marker, Plot, Series
from interp.plots.series import counts, curve, points, styles_of
from interp.plots.wording import words

_MOST_ROWS, _NAME_WIDTH = 25, 26
_MOST_LINES = 6
_PANELS = ("run", "model", "stack", "entry", "metric")
METRIC_UNITS = {"margin": "logits", "logprob": "nats", "kl": "nats", "loss": "nats", "kl_text": "nats"}
_NAMES = {"logprob": "log-probability", "kl": "KL", "kl_text": "KL over the text"}


def estimated_column(table: pd.DataFrame) -> str | None:
    """`effect`, or else the first column that has an interval."""
    return next((name for name in ("effect", *table) if f"{name}_low" in table), None)


def estimates(name: str, table: pd.DataFrame, keys: Sequence[str], column: str) -> Figure:
    """A panel for each model, with a row for each value of the table's other keys. Rules are pooled."""
    table = _without_baseline(table[table.rule == "all"] if "rule" in keys else table, column)
    was_tested = column == estimated_column(table) and "p_fwer" in table and table.p_fwer.notna().any()
    if not was_tested:
        table = table.drop(columns="significant", errors="ignore")
    by = [key for key in keys if key in _PANELS]
    naming = [key for key in keys if key not in (*_PANELS, "rule")] or list(keys[-1:])
    groups = table.groupby(by, sort=False, dropna=False)
    panels = [_panel(rows, naming, column) for _, rows in groups]

    caption = "Bars are 95% intervals. " * (f"{column}_low" in table)
    caption += f"n = {counts(table.n)} prompts." if "n" in table else ""
    if "significant" in table:
        caption += f" Significant means {name_of_test(table)}, for each model."
    caption += estimates_note(table)
    if groups.size().max() > _MOST_ROWS:
        caption += f" Of {groups.size().max():,} rows, the {_MOST_ROWS} largest in size are shown."
    return Figure(words(name).capitalize(), caption.strip(), panels, min(2, len(panels)))


def metric_label(rows: pd.DataFrame, column: str) -> str:
    """For rows of one metric: what the column holds, with its unit."""
    metric = rows.metric.iloc[0] if "metric" in rows and column in ("effect", "value") else None
    label = "change in " * (column == "effect") + _NAMES.get(metric, metric) if metric else words(column)
    return f"{label} ({METRIC_UNITS[metric]})" if metric in METRIC_UNITS else label


def _without_baseline(table: pd.DataFrame, column: str) -> pd.DataFrame:
    """Its effect is zero by definition."""
    return (
        table[table.variant != "baseline"]
        if "variant" in table and column.startswith(("effect", "p", "half"))
        else table
    )


def over_training(table: pd.DataFrame, keys: Sequence[str], column: str) -> Figure:
    """For checkpoints of one model: a line for each row of the table, and a panel for each stage or number of shots."""
    table = _without_baseline(table, column)
    varying = [key for key in keys if key not in _PANELS[:-1] and table[key].nunique(dropna=False) > 1]
    by = [key for key in varying if key in ("stage", "shots", "metric")]
    naming = [key for key in varying if key not in ("stage", "shots", "metric", "place")]
    if "rule" in naming and len(naming) > 1:
        table, naming = table[table.rule == "all"], [key for key in naming if key != "rule"]
    table = table.assign(line=_names(table, naming) if naming else words(column)).sort_values("step", kind="stable")
    panels = []
    groups = list(table.groupby(by, sort=False)) if by else [((), table)]
    # Panels that have different lines share the colours.
    most = _MOST_LINES if table.line.nunique() <= _MOST_LINES else max(2, _MOST_LINES // len(groups))
    for _, rows in groups:
        largest = rows[column].abs().groupby(rows.line, sort=False).max().nlargest(most).index
        title = ", ".join(f"{key} {rows[key].iloc[0]}".removeprefix("stage ") for key in by)
        panels.append((title, rows[rows.line.isin(largest)]))
    styles = styles_of(pd.concat([rows.line for _, rows in panels]))
    plots = []
    for title, rows in panels:
        series = [curve(name, own, "step", column, *styles[name]) for name, own in rows.groupby("line", sort=False)]
        if len(estimated := rows[is_estimated(rows)]):
            series.append(Series(ESTIMATE, estimated.step, estimated[column], GREY, marker="cross"))
        plots.append(Plot(title=title, x_label="training step", y_label=words(column), series=series))
    caption = f"Each point is a checkpoint{', with its 95% interval' * (f'{column}_low' in table)}."
    if table.line.nunique() > _MOST_LINES:
        caption += f" Each panel has the {most} lines that reach the largest size."
    return Figure("Over training", caption + estimates_note(table), plots, grid_columns(len(plots)))


def _names(rows: pd.DataFrame, keys: Sequence[str]) -> list[str]:
    """Each row's keys in words, with a head written as `9.6`."""

    def name(row: dict[str, object]) -> str:
        known = {key: value for key, value in row.items() if pd.notna(value)}
        head = [f"{known.pop('layer')}.{known.pop('head')}"] if "head" in known and "layer" in known else []
        return " ".join(
            [*head, *(value if isinstance(value, str) else f"{key} {value}" for key, value in known.items())]
        )

    return [name(row) for row in rows[list(keys)].to_dict("records")]


def _panel(rows: pd.DataFrame, naming: Sequence[str], column: str) -> Intervals:
    if len(rows) > _MOST_ROWS:
        rows = rows.loc[rows[column].abs().nlargest(_MOST_ROWS).index].sort_values(column)
    names = np.array(_names(rows, naming))
    estimated = is_estimated(rows)
    significant = is_significant(rows)
    kinds: list[tuple[str, str, Marker, np.ndarray]]
    if "significant" in rows:
        kinds = [
            ("significant", BLUE, "circle", significant),
            ("not significant", GREY, "ring", ~significant & ~estimated),
        ]
    else:
        kinds = [("measured" if estimated.any() else "", BLUE, "circle", ~estimated)]
    kinds.append((ESTIMATE, GREY, "cross", estimated))
    series = [
        points(label, rows[chosen], np.flatnonzero(chosen), column, colour, marker, labels=list(names[chosen]))
        for label, colour, marker, chosen in kinds
        if chosen.any()
    ]
    return Intervals(
        title=rows.model.iloc[0],
        x_label=metric_label(rows, column),
        series=series,
        names=[textwrap.fill(each, _NAME_WIDTH, max_lines=2, placeholder="…") for each in names.tolist()],
    )
