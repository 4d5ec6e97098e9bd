"""Tables for papers."""

import re
from functools import partial

import pandas as pd

from interp.errors import InterpError
from interp.plots.wording import is_p_value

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
        "−": "$-$",
        "±": r"$\pm$",
    }
)


def to_latex(table: pd.DataFrame, digits: int, caption: str | None = None, label: str | None = None) -> str:
    """Write a `booktabs` tabular. An estimate and its `_low` and `_high` columns become one, as `0.40 [0.35, 0.45]`.

    A p value, whose column is `p` or starts with `p_`, has three decimals at least, and is never rounded to zero.
    With a caption or a label, the tabular is inside a `table`.
    """
    cells = table.astype(object).map(_cell, digits=digits)
    for name in map(str, table.columns):
        if is_p_value(name):
            cells[name] = table[name].astype(object).map(partial(_p_value_cell, digits=digits))
    for name in table.columns:
        low, high = f"{name}_low", f"{name}_high"
        if low in table and high in table:
            with_interval = cells[name] + " [" + cells[low] + ", " + cells[high] + "]"
            cells[name] = with_interval.where(table[low].notna(), cells[name])
            cells = cells.drop(columns=[low, high])

    alignment = "".join("r" if pd.api.types.is_numeric_dtype(table[name]) else "l" for name in cells)
    cells = cells.rename(columns=partial(_cell, digits=digits))
    tabular = cells.style.hide().to_latex(hrules=True, column_format=alignment)
    if caption is None and label is None:
        return tabular
    return _as_float(tabular, caption or "", label)


def _cell(value: object, digits: int) -> str:
    if pd.isna(value):
        return "--"
    if isinstance(value, float):
        return f"{value:z.{digits}f}".replace("-", "$-$")
    return str(value).translate(_ESCAPES)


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
    escaped_caption = " ".join(caption.split()).translate(_ESCAPES)
    lines = [r"\begin{table}", r"\centering", f"\\caption{{{escaped_caption}}}"]
    if label:
        lines.append(f"\\label{{{label}}}")
    return "\n".join([*lines, tabular.rstrip(), r"\end{table}", ""])
