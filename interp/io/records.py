"""From a file of any format, or a DataFrame, to checked rows of text."""

import itertools
import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias, cast

import pandas as pd

from interp import limits
from interp.errors import InterpError, suggest
from interp.io.delimited import delimited_rows
from interp.io.files import PathLike, as_path, as_text, read_bytes
from interp.io.frames import frame_rows, read_parquet
from interp.io.json_tables import json_rows
from interp.io.outputs import unescape
from interp.io.rows import Cell, Columns, Listed, NotText, Row, column_name
from interp.io.workbooks import workbook_rows

Table: TypeAlias = PathLike | pd.DataFrame
_FilledCell: TypeAlias = str | Listed | NotText

# The first bytes of each binary format.
_ZIP = b"PK\x03\x04"
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"
_PARQUET = b"PAR1"
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*[{\["])')
# A table that interp saved is known by one of these sets of columns, wherever it lies.
_SAVED_TABLE_COLUMNS = ({"model", "set", "trial"}, {"model", "set", "pair"})


@dataclass(frozen=True)
class Record:
    """One checked row of a user's table."""

    values: dict[str, str | Listed]  # by column. Empty cells are left out
    headings: dict[str, str]  # by column: what the table calls it
    cells: dict[str, str]  # the whole row as text, by heading
    place: str  # the file and row, for messages

    def text(self, column: str) -> str:
        return cast(str, self.values[column])

    def label(self, column: str) -> str:
        """Return the column's text without the space around it, or empty text if the row has none."""
        return self.text(column).strip() if column in self.values else ""


def read_records(table: Table, columns: Columns) -> list[Record]:
    """Read and check every row of a file or a DataFrame. Blank rows and repeated headers are passed over."""
    if isinstance(table, pd.DataFrame):
        source = "The DataFrame"
        rows: Iterable[Row] = frame_rows(table, columns, source)
    elif isinstance(table, str | os.PathLike):
        source = str(table)
        rows = _file_rows(as_path(table), columns)
    else:
        raise InterpError(f"Expected a file or a DataFrame with {columns}, not {type(table).__name__}.")

    records: list[Record] = []
    for place, nested_cells in rows:
        cells = list(_flattened(nested_cells))
        if _is_blank(cells) or _repeats_the_header(cells):
            continue
        headings = dict.fromkeys(column_name(heading) for heading, _ in cells).keys()
        if any(saved_columns <= headings for saved_columns in _SAVED_TABLE_COLUMNS):
            cells = [(heading, unescape(cell) if isinstance(cell, str) else cell) for heading, cell in cells]
        if not records:
            _require_mapped_headings(headings, columns, source)
        records.append(_record(f"{source}, {place}", columns.mapped(cells), columns))
    if not records:
        raise InterpError(f"{source} has no rows. Each row needs {columns}.")
    return records


def _is_blank(cells: list[tuple[str, Cell]]) -> bool:
    return all(cell is None or (isinstance(cell, str) and not cell.strip()) for _, cell in cells)


def _repeats_the_header(cells: list[tuple[str, Cell]]) -> bool:
    """Say whether a row is the header again, as it is where files were joined."""
    return len(cells) > 1 and all(column_name(cell) == column_name(heading) for heading, cell in cells)


def _require_mapped_headings(headings: Collection[str], columns: Columns, source: str) -> None:
    """Refuse a table that lacks a heading which the user has mapped to one of our columns."""
    for heading in columns.mapping.values():
        if heading and heading not in headings:
            raise InterpError(f"{source} has no column {heading!r}.{suggest(heading, headings)} {_listed(headings)}")


def preview_rows(table: Table, columns: Columns, n_first: int) -> tuple[pd.DataFrame, int]:
    """Return the first rows and the number of all rows, many times faster than `read_records` reads them."""
    if isinstance(table, pd.DataFrame):
        return table.head(n_first), len(table)
    rows = (dict(cells) for _, cells in _file_rows(as_path(table), columns))
    filled_rows = (row for row in rows if any(row.values()))
    first_rows = list(itertools.islice(filled_rows, n_first))
    n_others = sum(1 for _ in filled_rows)
    return pd.DataFrame(first_rows), len(first_rows) + n_others


def require_clear_groups(records: Sequence[Record], column: str) -> None:
    """Refuse a label that is left out, or typed in two ways, since either would split its group unnoticed."""
    if not any(record.label(column) for record in records):
        return
    first_spellings: dict[str, str] = {}
    for record in records:
        label = record.label(column)
        if not label:
            raise InterpError(f"{record.place}: the {column} is empty, and other rows have one. Fill it in.")
        normalised = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        first = first_spellings.setdefault(normalised, label)
        if label != first:
            raise InterpError(
                f"{record.place}: the {column} {label!r} is nearly {first!r}. Make them the same, or differ more."
            )


def _flattened(cells: Iterable[tuple[str, Cell]]) -> Iterator[tuple[str, Cell]]:
    """Turn the fields of an object in a cell into columns, with names such as `metadata.subject`."""
    for heading, cell in cells:
        if isinstance(cell, dict):
            yield from _flattened((f"{heading}.{name}", field) for name, field in cell.items())
        else:
            yield heading, cell


def _listed(headings: Iterable[str]) -> str:
    first_headings = itertools.islice(headings, 20)
    return f"It has {', '.join(map(repr, first_headings))}."


def _record(place: str, cells: list[tuple[str, Cell]], columns: Columns) -> Record:
    cells_by_column = _group_by_column(place, cells, columns)
    values = {}
    headings = {}
    for column, cells_by_heading in cells_by_column.items():
        heading = _choose_heading(place, column, cells_by_heading, columns)
        try:
            value = _checked_value(cells_by_heading[heading], column, columns)
        except InterpError as error:
            raise InterpError(f"{place}: {heading} {error}.") from None
        if value:
            values[column] = value
            headings[column] = heading

    texts = {column_name(heading): _as_text(cell) for heading, cell in cells}
    for column in columns.required:
        if column not in values and column not in map(columns.implied.get, headings.values()):
            empty_headings = list(cells_by_column.get(column, [column]))
            name = columns.mapping.get(column) or empty_headings[0]
            raise InterpError(f"{place}: {name} is missing or empty. {_listed(texts)} Each row needs {columns}.")
    return Record(values, headings, texts, place)


def _group_by_column(place: str, cells: list[tuple[str, Cell]], columns: Columns) -> dict[str, dict[str, _FilledCell]]:
    """Return a row's cells by column, and then by heading, since several headings can stand for one column."""
    cells_by_column: dict[str, dict[str, _FilledCell]] = {}
    for written_heading, cell in cells:
        if not isinstance(cell, str | tuple | NotText):
            continue
        column = columns.named(written_heading)
        if not column:
            continue
        heading = column_name(written_heading)
        cells_by_heading = cells_by_column.setdefault(column, {})
        if heading in cells_by_heading:
            raise InterpError(f"{place}: the column {heading!r} appears twice. Remove one.")
        cells_by_heading[heading] = cell
    return cells_by_column


def _choose_heading(place: str, column: str, cells_by_heading: dict[str, _FilledCell], columns: Columns) -> str:
    """Return the best of the headings that a row has for a column, and refuse another whose cell disagrees."""
    best, *others = (heading for heading in columns.headings_of(column) if heading in cells_by_heading)
    for other in others:
        holds_ids = other.endswith("_idx")  # ids beside an answer's text add nothing to it
        if cells_by_heading[other] != cells_by_heading[best] and not holds_ids:
            raise InterpError(
                f"{place}: {best} and {other} both name the column {column}, and they differ. "
                f"Choose one, as in columns={{{column!r}: {best!r}}} or --columns {column}={best}."
            )
    return best


def _as_text(cell: Cell) -> str:
    if isinstance(cell, NotText):
        return cell.label
    if isinstance(cell, tuple):
        return str(list(cell))
    return str(cell or "")


def _checked_value(cell: _FilledCell, column: str, columns: Columns) -> str | Listed:
    """Return a cell's text or list. The message of any error is to follow the cell's place and heading."""
    if isinstance(cell, tuple) and column not in columns.lists and not column.startswith(columns.prefixes):
        cell = NotText(str(list(cell)), "must be text, not a list")
    if isinstance(cell, NotText):
        if column in columns.required or (cell.label and column not in columns.labels):
            raise InterpError(cell.problem)
        cell = cell.label
    text = "".join(cell)
    if len(text) > limits.CELL_CHARACTERS:
        raise InterpError(f"is longer than the limit of {limits.CELL_CHARACTERS:,} characters")
    if re.search("[\ud800-\udfff]", text):
        raise InterpError("holds half of a character. Type it again")
    if column in columns.labels:  # two labels that look the same must be one group, however their accents are stored
        return unicodedata.normalize("NFC", text)
    return cell


def _file_rows(path: Path, columns: Columns) -> Iterable[Row]:
    """Read a file's rows, in the format that its first bytes or its suffix show."""
    raw = read_bytes(path, limits.TABLE_BYTES)
    if raw.startswith(_OLD_OFFICE):
        raise InterpError(f"{path} is an xls workbook, or has a password. Save it as xlsx or CSV, without one.")
    if raw.startswith(_ZIP):
        return workbook_rows(raw, path, columns)
    if raw.startswith(_PARQUET) and raw.endswith(_PARQUET):
        return frame_rows(read_parquet(raw, path), columns, str(path))
    text = as_text(raw, path)
    if path.suffix.lower() in _JSON_SUFFIXES or _JSON_START.match(text):
        return json_rows(text, path, columns)
    return delimited_rows(text, path, columns)
