"""What a result shows of itself, in a terminal and in Jupyter: what was asked, and the leading rows."""

import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from interp.data.prompts import POOLED
from interp.plots.estimates import estimated_column
from interp.plots.wording import are_tiny, is_p_value, number, p_value, with_interval

_LONGEST_VALUE = 60  # characters of one argument
_FEW = 10  # an effect is carried by a few clusters if one in this many, or fewer, hold half of it
_LEADERS = 5  # rows in each group, where an analysis prints only its largest
_HEADINGS = {"effect_normalised": "share of full effect"}


@dataclass(frozen=True)
class Printed:
    """What an analysis shows of its main table."""

    columns: str
    where: str = ""  # which rows, as for `DataFrame.query`
    largest: str = ""  # only the five rows with the largest value of this column, ...
    within: str = "model"  # ... for each value of these
    in_words: Callable[[Any], list[str]] | None = None  # lines to show in place of the rows, from the result
    examples: Callable[[Any], str] | None = None  # text to show under the rows, from the result

    def for_grid(self, of_cells: Sequence[str]) -> "Printed":
        """Show also the columns that tell a grid's cells apart, and each cell's largest rows, but no examples."""
        columns = dict.fromkeys(["model", *of_cells, *self.columns.split()])
        within = dict.fromkeys([*self.within.split(), *of_cells])
        return replace(self, columns=" ".join(columns), within=" ".join(within), in_words=None, examples=None)


@dataclass(frozen=True)
class Overview:
    """The part of a printed result that comes before its remarks."""

    question: str
    lines: list[str]  # that stand above the rows
    rows: pd.DataFrame | None  # as text
    examples: str = ""

    @classmethod
    def of(cls, result: Any, most: int) -> "Overview":
        """Lay out at most `most` rows of a result's main table, as its analysis declared."""
        function = getattr(importlib.import_module("interp"), str(result.manifest.get("command")), None)
        declared = getattr(function, "printed", None)
        printed: Printed | None = declared[next(iter(result.tables))] if isinstance(declared, Mapping) else declared
        of_cells = [column for column in result.manifest.get("vary", ()) if column in result.table]
        if printed and of_cells:
            printed = printed.for_grid(of_cells)
        if printed and printed.in_words and "run" not in result.table:
            return cls("", printed.in_words(result), None)
        question = _question(function, result.manifest.get("arguments", {})) if inspect.isfunction(function) else ""
        rows, selection = _rows_to_show(result.table, printed, most)
        columns = [name for name in _columns_to_show(rows, printed) if rows[name].notna().any()]
        shown = pd.DataFrame({name: _as_text(rows, name) for name in columns})
        constant = [name for name in columns if len(shown) > 1 and shown[name].nunique() == 1]
        shared = [name for name in constant if _is_context(rows, name)]

        sentences = [selection] if selection else []
        if shared:
            sentences.append("In each: " + ", ".join(f"{name} {shown[name].iloc[0]}" for name in shared) + ".")
        if of_cells and "p_fwer" in shown:
            sentences.append("p_fwer is corrected within each cell of the grid, and not across cells.")
        shown = shown.drop(columns=shared).rename(columns=_HEADINGS)
        notes = _notes_on_concentration(rows)
        if any(notes):
            shown["note"] = notes
        examples = printed.examples(result) if printed and printed.examples else ""
        return cls(question, [" ".join(sentences)] if sentences else [], shown, examples)

    def __str__(self) -> str:
        lines = [self.question] if self.question else []
        lines += self.lines
        if self.rows is not None and not self.rows.empty:
            lines.append(self.rows.to_string(index=False))
        if self.examples:
            lines.append(self.examples)
        return "\n".join(lines)


def _rows_to_show(table: pd.DataFrame, printed: Printed | None, most: int) -> tuple[pd.DataFrame, str]:
    """Choose at most `most` rows, and give a sentence on which they are, unless they are all."""
    rows = _leading(table, printed) if printed else _pooled(table)
    if len(rows) <= most:
        selection = f"{len(rows):,} of {len(table):,} rows." if len(rows) < len(table) else ""
        return rows, selection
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
    """Write out the call, without the arguments that have their defaults."""
    written = []
    for name, parameter in inspect.signature(function).parameters.items():
        value = arguments.get(name)
        if isinstance(value, list) and len(value) == 1:
            value = value[0]
        default = parameter.default
        if isinstance(default, tuple):  # a manifest holds it as a list
            default = list(default)
        if value not in (None, default):
            text = f"{name}={value!r}"
            written.append(text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}…")
    return f"interp.{function.__name__}({', '.join(written)})"


def _leading(table: pd.DataFrame, printed: Printed) -> pd.DataFrame:
    """Select the rows that an analysis has declared for printing."""
    rows = table.query(printed.where) if printed.where else table
    if not printed.largest:
        return rows
    within = ["run"] if "run" in rows else []
    groups = rows.groupby(within + printed.within.split(), sort=False)
    places = pd.DataFrame({"group": groups.ngroup(), "place": groups[printed.largest].rank("first", ascending=False)})
    leaders = places[places.place <= _LEADERS].sort_values(["group", "place"])
    return rows.loc[leaders.index]


def _as_text(rows: pd.DataFrame, name: str) -> list[str]:
    """Format one column. An estimate is followed by its interval."""
    values = rows[name]
    if not pd.api.types.is_float_dtype(values):
        return ["" if pd.isna(value) else str(value).replace("\n", "↵") for value in values]
    if is_p_value(name):
        return list(map(p_value, values))
    tiny = are_tiny(values)
    if f"{name}_low" in rows:
        return with_interval(rows, name, tiny)
    return [number(value, tiny) for value in values]
