"""From a file of any format, or a DataFrame, to checked rows of text."""

import io
import itertools
import json
import numbers
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias, cast

import pandas as pd

from interp import limits
from interp.errors import InterpError, first_line, suggest
from interp.io.delimited import delimited_rows
from interp.io.files import PathLike, as_path, as_text, read_bytes
from interp.io.json_tables import json_rows
from interp.io.outputs import unescape
from interp.io.rows import Cell, Columns, Listed, NotText, Row, column_name, is_chat, no_header, require_size
from interp.io.workbooks import workbook_rows

Table: TypeAlias = PathLike | pd.DataFrame
_AS_TEXT = "Read it with dtype=str and keep_default_na=False"
_ZIP, _OLD_OFFICE, _PARQUET = b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1"
_OF_A_SAVED_TABLE = ({"model", "set", "trial"}, {"model", "set", "pair"})  # by which one is known, wherever it lies


@dataclass(frozen=True)
class Record:
    values: dict[str, str | Listed]  # by column. Empty cells are left out
    headings: dict[str, str]  # by column: what the table calls it
    cells: dict[str, str]  # the whole row as text, by heading
    place: str  # the file and row, for messages

    def text(self, column: str) -> str:
        return cast(str, self.values[column])

    def label(self, column: str) -> str:
        return self.text(column).strip() if column in self.values else ""


def read_records(table: Table, columns: Columns) -> list[Record]:
    if not isinstance(table, pd.DataFrame | str | os.PathLike):
        raise InterpError(f"Expected a file or a DataFrame with {columns}, not {type(table).__name__}.")
    is_frame = isinstance(table, pd.DataFrame)
    source = "The DataFrame" if is_frame else str(table)
    records: list[Record] = []
    for place, nested in _frame_rows(table, columns, source) if is_frame else _file_rows(as_path(table), columns):
        cells = list(_flattened(nested))
        if all(value is None or (isinstance(value, str) and not value.strip()) for _, value in cells):
            continue
        if len(cells) > 1 and all(column_name(value) == column_name(key) for key, value in cells):
            continue  # the header again, where files were joined
        names = dict.fromkeys(column_name(key) for key, _ in cells)
        if any(each <= names.keys() for each in _OF_A_SAVED_TABLE):
            cells = [(key, unescape(value) if isinstance(value, str) else value) for key, value in cells]
        if not records and (absent := [name for name in columns.mapping.values() if name and name not in names]):
            raise InterpError(f"{source} has no column {absent[0]!r}.{suggest(absent[0], names)} {_listed(names)}")
        records.append(_record(f"{source}, {place}", columns.mapped(cells), columns))
    if not records:
        raise InterpError(f"{source} has no rows. Each row needs {columns}.")
    return records


def preview_rows(table: Table, columns: Columns, n_first: int) -> tuple[pd.DataFrame, int]:
    """Return the first rows and the number of all rows, many times faster than `read_records` reads them."""
    if isinstance(table, pd.DataFrame):
        return table.head(n_first), len(table)
    rows = (dict(cells) for _, cells in _file_rows(as_path(table), columns))
    filled = (row for row in rows if any(row.values()))
    first_rows = list(itertools.islice(filled, n_first))
    return pd.DataFrame(first_rows), len(first_rows) + sum(1 for _ in filled)


def require_clear_groups(records: Sequence[Record], column: str) -> None:
    """A label that is left out, or typed in two ways, would split its group unnoticed."""
    spellings: dict[str, str] = {}
    for record in records if any(record.label(column) for record in records) else ():
        if not (label := record.label(column)):
            raise InterpError(f"{record.place}: the {column} is empty, and other rows have one. Fill it in.")
        if label != (other := spellings.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)):
            raise InterpError(
                f"{record.place}: the {column} {label!r} is nearly {other!r}. Make them the same, or differ more."
            )


def _flattened(cells: Iterable[tuple[str, Cell]]) -> Iterator[tuple[str, Cell]]:
    """The fields of an object in a cell become columns, with names such as `metadata.subject`."""
    for key, value in cells:
        if isinstance(value, dict):
            yield from _flattened((f"{key}.{name}", each) for name, each in value.items())
        else:
            yield key, value


def _listed(headings: Iterable[str]) -> str:
    return f"It has {', '.join(map(repr, list(headings)[:20]))}."


def _record(place: str, cells: list[tuple[str, Cell]], columns: Columns) -> Record:
    by_column: dict[str, dict[str, str | Listed | NotText]] = {}
    for key, value in cells:
        if isinstance(value, str | tuple | NotText) and (column := columns.named(key)):
            if column_name(key) in by_column.setdefault(column, {}):
                raise InterpError(f"{place}: the column {column_name(key)!r} appears twice. Remove one.")
            by_column[column][column_name(key)] = value

    values, headings = {}, {}
    for column, found in by_column.items():
        heading, *others = (each for each in columns.headings_of(column) if each in found)
        # Ids beside an answer's text add nothing to it.
        for other in (each for each in others if found[each] != found[heading] and not each.endswith("_idx")):
            raise InterpError(
                f"{place}: {heading} and {other} both name the column {column}, and they differ. "
                f"Choose one, as in columns={{{column!r}: {heading!r}}} or --columns {column}={heading}."
            )
        try:
            if value := _value(found[heading], column, columns):
                values[column], headings[column] = value, heading
        except InterpError as error:
            raise InterpError(f"{place}: {heading} {error}.") from None
    texts = {column_name(key): _as_text(value) for key, value in cells}
    for column in columns.required:
        if column not in values and column not in map(columns.implied.get, headings.values()):
            name = columns.mapping.get(column) or next(iter(by_column.get(column, [column])))
            raise InterpError(f"{place}: {name} is missing or empty. {_listed(texts)} Each row needs {columns}.")
    return Record(values, headings, texts, place)


def _as_text(cell: Cell) -> str:
    return cell.label if isinstance(cell, NotText) else str(list(cell) if isinstance(cell, tuple) else cell or "")


def _value(cell: str | Listed | NotText, column: str, columns: Columns) -> str | Listed:
    if isinstance(cell, tuple) and column not in columns.lists and not column.startswith(columns.prefixes):
        cell = NotText(str(list(cell)), "must be text, not a list")
    if isinstance(cell, NotText):
        if column in columns.required or (cell.label and column not in columns.labels):
            raise InterpError(cell.problem)
        cell = cell.label
    if len(text := "".join(cell)) > limits.CELL_CHARACTERS:
        raise InterpError(f"is longer than the limit of {limits.CELL_CHARACTERS:,} characters")
    if re.search("[\ud800-\udfff]", text):
        raise InterpError("holds half of a character. Type it again")
    # Two labels that look the same must be one group, however their accents are stored.
    return unicodedata.normalize("NFC", text) if column in columns.labels else cell


def _file_rows(path: Path, columns: Columns) -> Iterable[Row]:
    raw = read_bytes(path, limits.TABLE_BYTES)
    if raw.startswith(_OLD_OFFICE):
        raise InterpError(f"{path} is an xls workbook, or has a password. Save it as xlsx or CSV, without one.")
    if raw.startswith(_ZIP):
        return workbook_rows(raw, path, columns)
    if raw.startswith(_PARQUET) and raw.endswith(_PARQUET):
        return _frame_rows(_parquet(raw, path), columns, str(path))
    text = as_text(raw, path)
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or re.match(r'\s*(\{\s*"|\[\s*[{\["])', text):
        return json_rows(text, path, columns)
    return delimited_rows(text, path, columns)


def _parquet(raw: bytes, path: Path) -> pd.DataFrame:
    from pyarrow import ArrowException, parquet

    try:
        file = parquet.ParquetFile(io.BytesIO(raw))
        about = file.metadata
        require_size(path, about.num_rows, about.num_columns)
        if sum(about.row_group(each).total_byte_size for each in range(about.num_row_groups)) > limits.TABLE_BYTES:
            raise InterpError(f"{path} unpacks to more than the limit of {limits.TABLE_BYTES // limits.MB} MB.")
        return pd.DataFrame(file.read().to_pylist(), dtype=object)
    except (ArrowException, OSError) as error:
        raise InterpError(f"{path} is not a readable Parquet file ({first_line(error)}). Copy it again.") from None


def _frame_rows(frame: pd.DataFrame, columns: Columns, source: str) -> Iterator[Row]:
    require_size(source, *frame.shape)
    if not columns.is_header(frame.columns):
        raise no_header(source, [list(frame.columns)], columns)
    for (label, *values), missing in zip(frame.itertuples(name=None), frame.isna().to_numpy(), strict=True):
        if not missing.all():
            yield (
                f"row {label}",
                [(str(key), _frame_cell(*each)) for key, *each in zip(frame.columns, values, missing, strict=True)],
            )


def _frame_cell(value: object, missing: bool) -> Cell:
    if missing:
        return NotText("", f"is missing. pandas reads NA and null that way. {_AS_TEXT}")
    if _keeps_its_spelling(value):
        return str(value)
    if isinstance(value, dict):
        return {key: _frame_cell(each, each is None) for key, each in value.items()}
    listed = value.tolist() if hasattr(value, "tolist") else value
    if is_chat(listed):
        return json.dumps(listed, default=str)
    if isinstance(listed, list | tuple | range) and all(map(_keeps_its_spelling, listed)):
        return tuple(map(str, listed))
    return NotText(str(value), f"is the {type(value).__name__} {str(value)[:40]}, so its spelling is lost. {_AS_TEXT}")


def _keeps_its_spelling(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, numbers.Integral) and not isinstance(value, bool))
