"""Which of a user's columns is which. Where that could be read in two ways, the table is refused."""

import difflib
import itertools
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import pandas as pd

from interp.data.positions import OF_THE_DONOR, PREFIXES, SAVED_POSITIONS
from interp.errors import InterpError, suggest
from interp.io.records import Record, Table, require_clear_groups
from interp.io.rows import Columns, column_name, is_chat

Data: TypeAlias = Table | Iterable[Any]  # a table, its rows, or a list of texts
Renaming: TypeAlias = Mapping[str, str | None] | Sequence[str] | str  # as text: prompt=clean_prefix
ANSWERS = ("correct", "wrong")

# Each column's headings, in order of preference. The later ones are those of circuit papers.
_HEADINGS = {
    "prompt": ("prompt", "clean", "recipient"),
    "donor": ("donor", "corrupted", "corrupt"),
    "correct": ("correct", "answers", "answer", "correct_idx"),
    "wrong": ("wrong", "wrong_answers", "target", "incorrect_idx"),
    "set": ("set", "cluster"),
}
_LABELS = ("rule", "set", "verbatim", SAVED_POSITIONS, OF_THE_DONOR + SAVED_POSITIONS)
_OF_A_DONOR = re.compile(r"donor|corrupt|counterfactual|(^|[\W_])(patch|cf)([\W_]|$)")
_SPLIT = re.compile(r"train(ing)?|test(ing)?|val(id(ation)?)?|dev|eval(uation)?|held.?out|hold.?out|discovery", re.I)


def as_table(data: Data) -> Table | tuple[Any, ...]:
    """Return the data as a file, a DataFrame, or a tuple of prompts, each a text or a list of chat messages."""
    if isinstance(data, pd.DataFrame | str | os.PathLike):
        return data
    rows = list(data) if isinstance(data, Iterable) and not isinstance(data, Mapping) else []
    if is_chat(rows):
        return (rows,)
    if rows and all(isinstance(row, Mapping) for row in rows):
        return pd.DataFrame(rows, dtype=object)
    if not rows or not all(_is_prompt(row) for row in rows):
        raise InterpError("data must be a DataFrame, a file, a list of rows, or a list of texts, none of them empty.")
    for row in rows:
        require_no_file_name(row)
    return tuple(rows)


def _is_prompt(row: object) -> bool:
    return bool(row.strip()) if isinstance(row, str) else is_chat(row)


def require_no_file_name(text: object) -> None:
    if isinstance(text, str) and re.fullmatch(r"\S+\.(txt|md|csv|tsv|jsonl?|xlsx|parquet)", text, re.IGNORECASE):
        raise InterpError(
            f"{text!r} is a file's name, given where a text belongs. Give the file's contents or, for a table, "
            "data=FILE. If the name is the prompt, put it in a table."
        )


def columns_to_read(needs: Sequence[str], renaming: Renaming | None) -> Columns:
    """Describe the columns to read. `needs` are the columns that every row must have, besides the prompt."""
    mapping = _parse_renaming(renaming)
    known = [*itertools.chain.from_iterable(_HEADINGS.values()), *_LABELS]
    for ours in mapping:
        if ours not in known and not ours.startswith(PREFIXES):
            raise InterpError(
                f"columns has the key {ours!r}.{suggest(ours, known)} Its keys are our names, such as prompt, donor, "
                "correct, wrong, rule, set, at_NAME, span_NAME and donor_at_NAME, and its values are the table's."
            )
    return Columns(
        required=("prompt", *needs),
        optional=("donor", *ANSWERS),
        labels=_LABELS,
        headings=_HEADINGS,
        lists=ANSWERS,
        prefixes=PREFIXES,
        mapping=mapping,
        implied={"answers": "wrong"},
    )


def _parse_renaming(renaming: Any) -> dict[str, str]:
    """Return the table's heading for each of our columns, or empty text where the user says that there is none."""
    if renaming is None:
        return {}
    pairs: list[Sequence[str]] = []
    if isinstance(renaming, Mapping):
        pairs = [(ours, theirs or "") for ours, theirs in renaming.items()]
    else:
        texts = renaming if isinstance(renaming, list | tuple) else [renaming]
        for text in texts:
            assignments = re.split(r",(?=[^,]*=)", str(text))  # a heading may itself hold a comma
            pairs += [assignment.split("=", 1) for assignment in assignments]
    mapping = {column_name(pair[0]): column_name(pair[1]) for pair in pairs if len(pair) == 2}
    if len(mapping) < len(pairs):
        raise InterpError(
            f"columns must name each of ours once, as in {{'prompt': 'text'}} or prompt=text, not {renaming!r}."
        )
    return mapping


def require_clear_columns(records: Sequence[Record], columns: Columns, uses: Collection[str]) -> None:
    """Refuse a table whose columns could be read in two ways.

    `uses` are the optional columns that would change this analysis if they were there.
    """
    first = records[0]
    source = first.place.rpartition(", ")[0]
    headings = dict.fromkeys(name for record in records for name in record.cells)
    read = {columns.named(heading) for heading in headings}
    renamed = {columns.named(ours) for ours in columns.mapping}
    unread = [heading for heading in headings if not columns.named(heading)]
    donors_positions = [OF_THE_DONOR + heading for heading in headings if heading.startswith(("at_", "span_"))]
    missing = {*uses, "rule", "set", "verbatim", *donors_positions} - read - renamed
    for column, heading in itertools.product(missing, unread):
        if _resembles(heading, column, columns):
            raise InterpError(
                f"{source} has no column {column}, and {heading!r} may be meant. {_choose(column, heading)}"
            )

    has_answer_and_donor = first.headings.get("correct") == "answer" and "donor" in read
    is_table_of_pairs = first.headings["prompt"] == "recipient" or has_answer_and_donor
    if first.headings.get("wrong") == "target" and not is_table_of_pairs:
        raise InterpError(f"{source}: a column named target could be either answer. {_choose('wrong', 'target')}")
    if "set" not in columns.mapping and any(_SPLIT.fullmatch(record.label("set")) for record in records):
        raise InterpError(
            f"{source}: the column set holds splits, such as train and test, but a set is rows that count as one piece "
            "of evidence. To summarise the splits apart, add columns={'rule': 'set'}, or --columns rule=set. To pass "
            "the column over, add columns={'set': None}, or --columns set=."
        )
    require_clear_groups(records, "rule")


def _resembles(heading: str, column: str, columns: Columns) -> bool:
    """Return whether a heading that is not read may have been meant as `column`."""
    if column.startswith(OF_THE_DONOR):  # as corrupted_at_x resembles donor_at_x
        prefix = heading.removesuffix(column.removeprefix(OF_THE_DONOR))
        return prefix != heading and bool(_OF_A_DONOR.search(prefix))
    names = columns.headings_of(column)
    long_names = [name for name in names if len(name) > 4]
    is_misspelt = bool(difflib.get_close_matches(heading[:50], long_names, 1, cutoff=0.8))
    is_plural = heading.removesuffix("s") in names
    names_a_donor = column == "donor" and bool(_OF_A_DONOR.search(heading))
    return is_misspelt or is_plural or names_a_donor


def _choose(column: str, heading: str) -> str:
    """Tell the user how to say whether the heading is that column."""
    return (
        f"If it is the column {column}, add columns={{{column!r}: {heading!r}}}, or --columns {column}={heading}. "
        f"If there is none, add columns={{{column!r}: None}}, or --columns {column}=."
    )
