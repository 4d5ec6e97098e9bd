"""What a result shows of itself, in a terminal and in Jupyter: what was asked, and the leading rows."""

import importlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from interp.data.prompts import POOLED
from interp.plots.estimates import estimated_column
from interp.plots.wording import are_tiny, is_p_value, number, p_value, with_interval

_LONGEST_VALUE = 60  # characters of one argument
_FEW = 10  # an effect is carried by a few clusters if one in this many, or fewer, hold half of it
_HEADINGS = {"effect_normalised": "share of full effect"}


@dataclass(frozen=True)
class Printed:
    """What an analysis shows of its main table."""

    columns: str
    where: str = ""  # which rows, as for `DataFrame.query`
    largest: str = ""  # only the five rows with the largest value of this column, ...
    within: str = "model"  # ... for each value of these
    in_words: Callable[[Any], list[str]] | None = None  # lines to show in place of the rows, from the result


@dataclass(frozen=True)
class Overview:
    question: str
    lines: list[str]  # that stand above the rows
    rows: pd.DataFrame | None  # as text

    @classmethod
    def of(cls, result: Any, most: int) -> "Overview":
        function = getattr(importlib.import_module("interp"), str(result.manifest.get("command")), None)
        printed: Printed | None = getattr(function, "printed", None)
        if printed and printed.in_words and "run" not in result.table:
            return cls("", printed.in_words(result), None)
        question = _question(function, result.manifest.get("arguments", {})) if inspect.isfunction(function) else ""
        rows, selection = _rows_to_show(result.table, printed, most)
        columns = [name for name in _columns_to_show(rows, printed) if rows[name].notna().any()]
        shown = pd.DataFrame({name: _as_text(rows, name) for name in columns})
        shared = [name for name in columns if _is_context(rows, name) and len(shown) > 1 and shown[name].nunique() == 1]

        sentences = [selection] if selection else []
        if shared:
            sentences.append("In each: " + ", ".join(f"{name} {shown[name].iloc[0]}" for name in shared) + ".")
        shown = shown.drop(columns=shared).rename(columns=_HEADINGS)
        if any(notes := _notes_on_concentration(rows)):
            shown["note"] = notes
        return cls(question, [" ".join(sentences)] if sentences else [], shown)

    def __str__(self) -> str:
        rows = [] if self.rows is None or self.rows.empty else [self.rows.to_string(index=False)]
        return "\n".join([*filter(None, [self.question]), *self.lines, *rows])


def _rows_to_show(table: pd.DataFrame, printed: Printed | None, most: int) -> tuple[pd.DataFrame, str]:
    """Choose at most `most` rows, and give a sentence on which they are, unless they are all."""
    rows = _leading(table, printed) if printed else _pooled(table)
    if len(rows) <= most:
        return rows, f"{len(rows):,} of {len(table):,} rows." if len(rows) < len(table) else ""
    if "effect" in rows and not (printed and printed.largest):
        return rows.loc[rows.effect.abs().nlargest(most).index], f"The {most} largest effects of {len(rows):,} rows."
    return rows.head(most), f"The first {most} of {len(rows):,} rows."


def _pooled(table: pd.DataFrame) -> pd.DataFrame:
    return table[table.rule == POOLED] if "rule" in table else table


def _columns_to_show(rows: pd.DataFrame, printed: Printed | None) -> list[str]:
    if printed:
        return [name for name in ("run", "stack", *printed.columns.split()) if name in rows]
    columns = [name for name in rows if not name.endswith(("_low", "_high", "no_interval"))][:10]
    estimate = estimated_column(rows)
    return [*columns, estimate] if estimate and estimate not in columns else columns


def _is_context(rows: pd.DataFrame, column: str) -> bool:
    """Say whether a column can stand once above the rows, if they all agree in it."""
    return column == "baseline" or not pd.api.types.is_float_dtype(rows[column])


def _notes_on_concentration(rows: pd.DataFrame) -> list[str]:
    """Say of each row whether a few clusters carry its effect. Its interval is then the least sure."""
    if "half_from" not in rows:
        return []
    counts = rows[["half_from", "clusters"]].to_numpy(dtype=float, na_value=np.nan)
    return [
        f"half from {half_from:.0f} of {clusters:.0f} clusters" if half_from * _FEW <= clusters else ""
        for half_from, clusters in counts
    ]


def _question(function: Callable[..., Any], arguments: Mapping[str, Any]) -> str:
    """The call, without the arguments that have their defaults."""
    given = []
    for name, parameter in inspect.signature(function).parameters.items():
        value, usual = arguments.get(name), parameter.default
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        if value not in (None, list(usual) if isinstance(usual, tuple) else usual):
            text = f"{name}={value!r}"
            given.append(text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}…")
    return f"interp.{function.__name__}({', '.join(given)})"


def _leading(table: pd.DataFrame, printed: Printed) -> pd.DataFrame:
    rows = table.query(printed.where) if printed.where else table
    if not printed.largest:
        return rows
    groups = rows.groupby([*rows.filter(["run"]), *printed.within.split()], sort=False)
    places = pd.DataFrame({"group": groups.ngroup(), "place": groups[printed.largest].rank("first", ascending=False)})
    return rows.loc[places[places.place <= 5].sort_values(["group", "place"]).index]


def _as_text(rows: pd.DataFrame, name: str) -> list[str]:
    if not pd.api.types.is_float_dtype(rows[name]):
        return ["" if pd.isna(each) else str(each).replace("\n", "↵") for each in rows[name]]
    if is_p_value(name):
        return list(map(p_value, rows[name]))
    tiny = are_tiny(rows[name])
    return with_interval(rows, name, tiny) if f"{name}_low" in rows else [number(each, tiny) for each in rows[name]]
