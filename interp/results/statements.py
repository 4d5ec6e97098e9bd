"""Stating what an experiment edited, at which positions, from which donor, and what it scored.

The words are kept in a small table of their own: `mediation_setup` describes `mediation`. Like any other table, it is
saved, reopened, combined and labelled by model. A result without such a table simply states nothing.
"""

import itertools
from collections.abc import Mapping, Sequence

import pandas as pd

from interp.results.tables import Tables

_CLAUSES = ("edit", "donor", "score")
# The columns that can tell the rows of a setup apart, in order of preference, and how a sentence names their values.
_LABELS = {"stage": "{}", "selection": "the selection {}", "run": "{}", "entry": "entry {:.0f}", "model": "{}"}


def setup_table(described: str, *, edit: str, donor: str, score: str, **labels: object) -> Tables:
    """Make the table that says how the table named `described` was measured.

    Each clause becomes a sentence, and so is given with neither its capital letter nor its full stop.

    Args:
        described: The name of the table that holds the numbers.
        edit: What was edited, and at which positions.
        donor: Where the new activations came from.
        score: What was scored, and with which sign.
        **labels: The `stage` or the `selection`, if the clauses hold for only that part of the table.
    """
    return {f"{described}_setup": pd.DataFrame([{**labels, "edit": edit, "donor": donor, "score": score}])}


def statement(tables: Mapping[str, pd.DataFrame], name: str, rows: pd.DataFrame) -> str:
    """Say how these rows of the table `name` were measured. The text is empty if the result does not record that."""
    setup = tables.get(f"{name}_setup")
    if setup is None:
        return ""
    of_cells = [column for column in setup if column not in (*_CLAUSES, *_LABELS, "stack", "step")]
    labels = [label for label in (*_LABELS, *of_cells) if label in setup and label in rows]
    for label in labels:
        is_of_no_grid = setup[label].isna() & (label in of_cells)  # it is a plain run that was combined with a grid
        setup = setup[setup[label].isin(rows[label].unique()) | is_of_no_grid]

    # A combined result may include runs that have no setup, and the others' sentences must not seem to cover those.
    must_name_runs = "run" in labels and setup.run.nunique() < rows.run.nunique()
    sentences = []
    for column in _CLAUSES:
        deciding = _deciding_labels(setup, column, labels)
        if must_name_runs and "run" not in deciding:
            deciding.append("run")
        for clause, cases in setup.groupby(column, sort=False):
            sentences.append(_sentence(clause, cases[deciding]))
    return " ".join(sentences)


def listed(words: Sequence[str]) -> str:
    """Join words as prose does: `a, b and c`."""
    if len(words) == 1:
        return words[0]
    return f"{', '.join(words[:-1])} and {words[-1]}"


def _deciding_labels(setup: pd.DataFrame, column: str, labels: Sequence[str]) -> list[str]:
    """Find the fewest labels that decide which clause a row has in this column."""
    if setup[column].nunique() <= 1:
        return []
    for size in range(1, len(labels)):
        for chosen in itertools.combinations(labels, size):
            distinct = setup[[*chosen, column]].drop_duplicates()
            if not distinct.duplicated(list(chosen)).any():
                return list(chosen)
    return list(labels)


def _sentence(clause: str, cases: pd.DataFrame) -> str:
    """Make a sentence of a clause. It names the cases for which it holds, if those have any labels."""
    names = [_name_of_case(case) for case in cases.drop_duplicates().to_dict("records")]
    if not any(names):
        return f"{clause[0].upper()}{clause[1:]}."
    return f"For {listed(names)}, {clause}."


def _name_of_case(case: Mapping[str, object]) -> str:
    names = []
    for label, value in case.items():
        if pd.notna(value):
            of_cell = f"{label.removeprefix('vary_')} {value}"
            names.append(_LABELS[label].format(value) if label in _LABELS else of_cell)
    return " of ".join(names)
