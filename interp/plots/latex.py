"""Tables for papers."""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd

from interp.errors import InterpError
from interp.plots.renaming import renamed_value
from interp.plots.wording import is_p_value

_GREEK = {letter: unicodedata.name(letter).split()[-1] for letter in "αβγδεζηθικμνξπρστυφχψω"}
_MATHEMATICS = {
    **{letter: f"\\{name.lower()}" for letter, name in _GREEK.items()},
    "λ": r"\lambda",  # which Unicode spells without its b
    "Δ": r"\Delta",
    "Σ": r"\Sigma",
    "−": "-",
    "′": "'",
    "±": r"\pm",
    "×": r"\times",
    "≤": r"\leq",
    "≥": r"\geq",
    "≈": r"\approx",
    "→": r"\rightarrow",
    "↵": r"\hookleftarrow",
}
_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",  # at the start of a row, it would be read as an argument of the \\ before it
        "*": "{*}",
        "\n": r"\textbackslash{}n",
        "“": "``",
        "”": "''",
        "␣": r"\textvisiblespace{}",
    }
    | {symbol: f"${command}$" for symbol, command in _MATHEMATICS.items()}
)


def escape(text: str) -> str:
    """Write plain text as LaTeX that pdflatex sets as it reads."""
    return text.translate(_ESCAPES)


def to_latex(
    table: pd.DataFrame,
    digits: int,
    caption: str | None = None,
    label: str | None = None,
    *,
    labels: Mapping[str, str],
    pivot: str | None = None,
    keys: Sequence[str] = (),
) -> str:
    """Write a `booktabs` tabular. With a caption or a label, it is inside a `table`.

    `labels` renames columns and values. The values of `pivot` go across, and the other `keys` name the rows.
    """
    cells = _cells(table, digits, labels)
    alignments = {name: "r" if pd.api.types.is_numeric_dtype(table[name]) else "l" for name in cells}
    headers = {name: _cell(labels.get(name, name), digits) for name in cells}
    if pivot is None:
        header_lines = [_line(headers.values())]
        column_format = "".join(alignments.values())
    else:
        row_names, measures = _row_names_and_measures(table, list(cells), pivot, keys)
        cells, groups = _pivoted(cells, table, row_names, measures, pivot)
        named_groups = [_cell(_renamed(_group_name(group, pivot, labels), labels), digits) for group in groups]
        row_headers = [headers[name] for name in row_names]
        header_lines = _pivoted_header(named_groups, row_headers, [headers[name] for name in measures])
        column_format = "".join(alignments[name] for name in [*row_names, *measures * len(groups)])
    body = [_line(row) for row in cells.to_numpy()]
    lines = [rf"\begin{{tabular}}{{{column_format}}}", r"\toprule", *header_lines, r"\midrule", *body, r"\bottomrule"]
    tabular = "\n".join([*lines, r"\end{tabular}", ""])
    if caption is None and label is None:
        return tabular
    return _as_float(tabular, caption or "", label)


def _line(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _renamed(value: object, labels: Mapping[str, str]) -> object:
    return renamed_value(value, labels) if isinstance(value, str) else value


def _group_name(value: object, pivot: str, labels: Mapping[str, str]) -> str:
    """Name a value that heads columns. A number is written in full, after its column's name, as in `shots 2`."""
    if isinstance(value, str):
        return value
    number = f"{value:.12g}" if isinstance(value, float) else value
    return f"{labels.get(pivot, pivot)} {number}"


def _cells(table: pd.DataFrame, digits: int, labels: Mapping[str, str]) -> pd.DataFrame:
    """Write each cell. An estimate and its `_low` and `_high` columns become one, as `0.40 [0.35, 0.45]`.

    A p value, whose column is `p` or starts with `p_`, has three decimals at least, and is never rounded to zero.
    """
    cells = table.astype(object).map(lambda value: _cell(_renamed(value, labels), digits))
    for name in map(str, table.columns):
        if is_p_value(name):
            cells[name] = table[name].astype(object).map(partial(_p_value_cell, digits=digits))
    for name in table.columns:
        low, high = f"{name}_low", f"{name}_high"
        if low in table and high in table:
            with_interval = cells[name] + " [" + cells[low] + ", " + cells[high] + "]"
            cells[name] = with_interval.where(table[low].notna(), cells[name])
            cells = cells.drop(columns=[low, high])
    return cells


def _row_names_and_measures(
    table: pd.DataFrame, columns: Sequence[str], pivot: str, keys: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Split the columns into those that name a pivoted table's rows, and those that fill its cells."""
    others = [name for name in columns if name != pivot]
    if keys:
        row_names = [name for name in others if name in keys]
    else:  # then all that comes before the last column, or before the first column of fractions, is taken for a key
        row_names = list(itertools.takewhile(lambda name: table[name].dtype.kind != "f", others[:-1]))
    measures = [name for name in others if name not in row_names]
    if not measures or table.empty:
        raise InterpError(f"pivot={pivot!r} leaves nothing for the cells. Keep some rows, and a column of results.")
    if table.duplicated([*row_names, pivot]).any():
        lacking = [key for key in dict.fromkeys(keys) if key not in columns]
        examples = f", of {', '.join(lacking)}" if lacking else ""
        raise InterpError(
            f"With pivot={pivot!r}, several rows fall in one cell. Add to columns what tells them apart{examples}, or "
            "choose among them with where."
        )
    return row_names, measures


def _pivoted(
    cells: pd.DataFrame, table: pd.DataFrame, row_names: list[str], measures: list[str], pivot: str
) -> tuple[pd.DataFrame, list[object]]:
    """Give the cells with the measures of each value of `pivot` side by side, and those values in their order."""
    group_numbers, groups = pd.factorize(table[pivot], use_na_sentinel=False)
    row_numbers = np.zeros(len(table), dtype=int)
    if row_names:
        row_numbers = table.groupby(row_names, sort=False, observed=True, dropna=False).ngroup().to_numpy()
    _, first_rows = np.unique(row_numbers, return_index=True)
    wide = np.full((len(first_rows), len(groups), len(measures)), _cell(None, 0), dtype=object)
    wide[row_numbers, group_numbers] = cells[measures].to_numpy()
    names = cells[row_names].to_numpy(dtype=object)[first_rows]
    return pd.DataFrame(np.hstack([names, wide.reshape(len(first_rows), -1)])), list(groups)


def _pivoted_header(groups: Sequence[str], row_names: Sequence[str], measures: Sequence[str]) -> list[str]:
    """Write two lines of headers: the one measure over its groups, or each group over its several measures."""
    upper, lower = (measures, groups) if len(measures) == 1 else (groups, measures)
    spans = [rf"\multicolumn{{{len(lower)}}}{{c}}{{{name}}}" for name in upper]
    starts = [len(row_names) + 1 + index * len(lower) for index in range(len(upper))]
    rules = " ".join(rf"\cmidrule(lr){{{start}-{start + len(lower) - 1}}}" for start in starts)
    return [_line([""] * len(row_names) + spans), rules, _line([*row_names, *list(lower) * len(upper)])]


def _cell(value: object, digits: int) -> str:
    if pd.isna(value):
        return "--"
    if isinstance(value, float):
        return f"{value:z.{digits}f}".replace("-", "$-$")
    return escape(str(value))


def _p_value_cell(value: object, digits: int) -> str:
    if not isinstance(value, float) or pd.isna(value):
        return _cell(value, digits)
    places = max(3, digits)
    smallest = 10**-places
    if value < smallest:
        return f"$<$ {smallest:.{places}f}"
    return f"{value:.{places}f}"


def _as_float(tabular: str, caption: str, label: str | None) -> str:
    """Put a tabular in a `table`. That always has a caption, or it would have no number for a label to refer to."""
    if label is not None and not re.fullmatch(r"[^\\{}%#~^$&\r\n]+", label):
        raise InterpError(
            f"label must be a name such as 'tab:heads', without LaTeX's special characters, not {label!r}."
        )
    escaped_caption = escape(" ".join(caption.split()))
    lines = [r"\begin{table}", r"\centering", f"\\caption{{{escaped_caption}}}"]
    if label:
        lines.append(f"\\label{{{label}}}")
    return "\n".join([*lines, tabular.rstrip(), r"\end{table}", ""])
