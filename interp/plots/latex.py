"""Tables for papers."""

import re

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
    """A `booktabs` tabular. An estimate and its `_low` and `_high` columns become one, as `0.40 [0.35, 0.45]`.

    A p value, whose column is `p` or starts with `p_`, has three decimals at least, and is never rounded to zero.
    With a caption or a label, the tabular is inside a `table`.
    """

    def cell(value: object) -> str:
        if pd.isna(value):
            return "--"
        return (
            f"{value:z.{digits}f}".replace("-", "$-$") if isinstance(value, float) else str(value).translate(_ESCAPES)
        )

    def p_value(value: object) -> str:
        if not isinstance(value, float) or pd.isna(value):
            return cell(value)
        places = max(3, digits)
        return f"$<$ {10**-places:.{places}f}" if value < 10**-places else f"{value:.{places}f}"

    cells = table.astype(object).map(cell)
    for name in filter(is_p_value, map(str, table.columns)):
        cells[name] = table[name].astype(object).map(p_value)
    for name in table.columns:
        low, high = f"{name}_low", f"{name}_high"
        if low in table and high in table:
            cells[name] = (cells[name] + " [" + cells[low] + ", " + cells[high] + "]").where(
                table[low].notna(), cells[name]
            )
            cells = cells.drop(columns=[low, high])
    alignment = "".join("r" if pd.api.types.is_numeric_dtype(table[name]) else "l" for name in cells)
    tabular = cells.rename(columns=cell).style.hide().to_latex(hrules=True, column_format=alignment)
    return tabular if caption is None and label is None else _as_float(tabular, caption or "", label)


def _as_float(tabular: str, caption: str, label: str | None) -> str:
    """There is always a caption, since without one the table has no number for a label to refer to."""
    if label is not None and not re.fullmatch(r"[^\\{}%#~^$&\r\n]+", label):
        raise InterpError(
            f"label must be a name such as 'tab:heads', without LaTeX's special characters, not {label!r}."
        )
    lines = [r"\begin{table}", r"\centering", f"\\caption{{{' '.join(caption.split()).translate(_ESCAPES)}}}"]
    lines += [f"\\label{{{label}}}"] if label else []
    return "\n".join([*lines, tabular.rstrip(), r"\end{table}", ""])
