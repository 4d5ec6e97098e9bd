"""A study's verdicts, as a LaTeX table that fits one column of a paper, or two."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from interp.plots.latex import escape
from interp.plots.wording import p_value
from interp.results.catalogue import Tables
from interp.results.saved import paper_table
from interp.stats import ALPHA
from interp.studies.identity_rules.findings import applicable, models_of_pair, written_evidence
from interp.studies.identity_rules.thresholds import beside_threshold
from interp.studies.identity_rules.verdicts import CLAIMS, CORRECTED_P, PAIR_CLAIMS

# The shares of the line that the columns take. In a narrow table, the evidence has a line of its own.
_WIDE_SHARES = (0.25, 0.12, 0.08, 0.52)
_NARROW_SHARES = (0.56, 0.22, 0.19)
_CAPTION = (
    "The verdict on each claim, and the evidence that decided it. Brackets are 95% intervals, and n counts prompts. "
    "A claim is supported or contradicted only at p ≤ 0.05, where p has Holm's correction."
)


@paper_table("verdicts")
def verdict_table(tables: Tables, is_wide: bool, captions: bool) -> str:
    """Write the table. Its columns are shares of the line and wrap their text, so it never runs over the margin."""
    shares = _WIDE_SHARES if is_wide else _NARROW_SHARES
    columns = "@{}".join(rf"p{{{share}\linewidth}}" for share in shares)
    environment = "table*" if is_wide else "table"
    lines = [r"% It needs \usepackage{booktabs}.", rf"\begin{{{environment}}}[tp]"]
    if captions:
        lines += [rf"\caption{{{escape(_CAPTION)}}}", r"\label{tab:verdicts}", r"\smallskip"]
    lines += [
        r"\footnotesize" if is_wide else r"\scriptsize",
        rf"\begin{{tabular*}}{{\linewidth}}{{@{{\extracolsep{{\fill}}}}{columns}@{{}}}}",
        r"\toprule",
        _line(["Model", "Verdict", "p", "What decided it"][: len(shares)]),
        *_body(tables, len(shares)),
        r"\end{tabular*}",
        rf"\end{{{environment}}}",
    ]
    return "\n".join([*lines, ""])


def _body(tables: Tables, n_columns: int) -> list[str]:
    """Write each claim, and under it each model's verdict. A study's only pair is named once, at the foot."""
    verdicts = applicable(tables["verdicts"])
    pairs = [name for name in verdicts.model[verdicts.claim.isin(PAIR_CLAIMS)].unique() if all(models_of_pair(name))]
    lines = []
    for number, claim in CLAIMS.items():
        rows = verdicts[verdicts.claim == number].to_dict("records")
        if rows:
            lines += [r"\midrule", _across(f"{number}. {claim.statement}", n_columns, r"\bfseries")]
        for row in rows:
            model = "the pair" if [row["model"]] == pairs else row["model"]
            cells = [", ".join(filter(None, [model, row["part"]])), row["verdict"], _written_p(row["p_holm"])]
            evidence = _what_decided(row, tables["verdicts_evidence"])
            if n_columns > len(cells):
                lines.append(_line([*cells, evidence]))
            else:
                lines += [_line(cells), _across(evidence, n_columns, r"\leftskip=1em")]
    lines.append(r"\bottomrule")
    if len(pairs) == 1:
        lines.append(_across(f"The pair is {pairs[0]}.", n_columns))
    return lines


def _written_p(p: float) -> str:
    return p_value(p) if pd.isna(p) or p < 0.001 else beside_threshold(p, [ALPHA])


def _line(cells: Sequence[str]) -> str:
    return " & ".join(rf"\raggedright {_as_latex(cell)}" for cell in cells) + r" \tabularnewline"


def _across(text: str, n_columns: int, style: str = "") -> str:
    cell = rf"\raggedright{style} {_as_latex(text)}"
    return rf"\multicolumn{{{n_columns}}}{{@{{}}p{{\linewidth}}@{{}}}}{{{cell}}} \tabularnewline"


def _as_latex(text: str) -> str:
    return escape(text).replace(" = ", "~=~")


def _what_decided(verdict: Mapping[Any, Any], evidence: pd.DataFrame) -> str:
    """Give the deciding evidence. An earlier release did not mark that, and gives its first statistic and reason."""
    for key in ("claim", "model", "part"):
        evidence = evidence[evidence[key] == verdict[key]]
    if evidence.empty:
        return verdict["reason"]
    is_marked = "decides" in evidence and evidence.decides.notna().all()
    deciding = evidence[evidence.decides.astype(bool)] if is_marked else evidence.head(1)
    clauses: list[str] = []
    for row in deciding[~deciding.statistic.str.startswith(CORRECTED_P)].to_dict("records"):
        remarks = [f"needs {row['threshold']}"] if row["threshold"] else []
        if not clauses and pd.notna(row.get("n")):
            remarks.append(f"n = {row['n']:,.0f}")
        in_brackets = f" ({', '.join(remarks)})" if remarks else ""
        clauses.append(f"{row['statistic']}: {written_evidence(row)}{in_brackets}")
    return "; ".join(clauses) + ("" if is_marked else f". {verdict['decided_by']}")
