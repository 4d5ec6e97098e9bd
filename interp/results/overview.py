"""What a result shows of itself, in a terminal and in Jupyter: what was asked, and the leading rows."""

import importlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from interp.data.prompts import POOLED
from interp.plots.estimates import estimated_column
from interp.plots.wording import are_tiny, is_p_value, number, p_value, with_interval

_LONGEST_VALUE = 60  # characters of one argument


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
        printed, table = getattr(function, "printed", None), result.table
        question = _question(function, result.manifest.get("arguments", {})) if inspect.isfunction(function) else ""
        if printed and printed.in_words and "run" not in table:
            return cls("", printed.in_words(result), None)
        rows = _leading(table, printed) if printed else table[table.rule == POOLED] if "rule" in table else table
        lines = [f"{len(rows):,} of {len(table):,} rows."] * (len(rows) < len(table))
        if len(rows) > most:
            by_size = "effect" in rows and not (printed and printed.largest)
            lines = [f"The {f'{most} largest effects' if by_size else f'first {most}'} of {len(rows):,} rows."]
            rows = rows.loc[rows.effect.abs().nlargest(most).index] if by_size else rows.head(most)
        if printed:
            columns = [name for name in ("run", "stack", *printed.columns.split()) if name in rows]
        else:
            columns = [name for name in rows if not name.endswith(("_low", "_high", "no_interval"))][:10]
            columns = list(dict.fromkeys([*columns, *filter(None, [estimated_column(rows)])]))
        shown = pd.DataFrame({name: _as_text(rows, name) for name in columns if rows[name].notna().any()})
        labels = [name for name in shown if not pd.api.types.is_float_dtype(rows[name])]
        shared = [name for name in labels if len(shown) > 1 and shown[name].nunique() == 1]
        lines += ["In each: " + ", ".join(f"{name} {shown[name].iloc[0]}" for name in shared) + "."] * bool(shared)
        return cls(question, [" ".join(lines)] * bool(lines), shown.drop(columns=shared))

    def __str__(self) -> str:
        rows = [] if self.rows is None or self.rows.empty else [self.rows.to_string(index=False)]
        return "\n".join([*filter(None, [self.question]), *self.lines, *rows])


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
