"""JSON Lines, and the usual ways to lay a table out as one JSON document."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from interp import limits
from interp.errors import InterpError
from interp.io.files import nesting_guard, require_shallow
from interp.io.rows import Cell, Columns, NotText, Row, is_chat, require_size, under_header

_BETWEEN_DOCUMENTS = re.compile(r"[\s,]*")


class _Object(dict[str, Any]):
    """A JSON object that also keeps its pairs if a key is given twice, where a dictionary would drop one."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.repeats = pairs if len(pairs) > len(self) else None


# Numbers keep their spelling: an answer of 1.50 is not the token 1.5.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, object_pairs_hook=_Object)


def json_rows(text: str, path: Path, columns: Columns) -> Iterator[Row]:
    """Yield the rows of a text that holds one JSON document for each row, or one for the whole table."""
    if len(text) > limits.ROWS:  # counting a required key estimates the rows before any is parsed
        require_size(path, text.lower().count(f'"{columns.required[0]}"'))
    rows = _placed_rows(text, path, columns)
    if rows and all(isinstance(row, list) for _, row in rows):
        grid = ((place, list(map(_cell, row))) for place, row in rows)
        yield from under_header(path, grid, columns)
        return
    for place, row in rows:
        if isinstance(row, str) and len(columns.required) == 1:
            yield place, [(columns.required[0], row)]
        elif isinstance(row, dict):
            pairs = getattr(row, "repeats", None) or row.items()
            yield place, [(key, _cell(value)) for key, value in pairs]
        elif row is not None:
            raise InterpError(f"{path}, {place}: not an object. Each row needs the keys {columns}.")


def _placed_rows(text: str, path: Path, columns: Columns) -> list[tuple[str, Any]]:
    """Return each row as it was parsed, after its place, such as "line 3"."""
    documents = list(_documents(text, path))
    if len(documents) != 1:
        return documents
    _, document = documents[0]
    rows = _unwrap(document, path, columns)
    if rows is None:
        return documents
    require_size(path, len(rows))
    return [(f"row {number}", row) for number, row in enumerate(rows, 1)]


def _documents(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """Yield each JSON document of a text, after the line on which it starts."""
    line = 1
    previous_start = 0
    start = _next_start(text, 0)
    while start < len(text):
        line += text.count("\n", previous_start, start)
        try:
            with nesting_guard(path):
                document, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise _invalid_json(error, path, line) from None
        yield f"line {line}", require_shallow(document, path)
        previous_start = start
        start = _next_start(text, end)


def _next_start(text: str, position: int) -> int:
    gap = _BETWEEN_DOCUMENTS.match(text, position)
    return gap.end() if gap else position


def _invalid_json(error: json.JSONDecodeError, path: Path, start_line: int) -> InterpError:
    message = f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg})."
    if 1 < start_line < error.lineno:
        message += f" The value begins on line {start_line}."
    return InterpError(message)


def _unwrap(document: Any, path: Path, columns: Columns) -> list[Any] | None:
    """Return the rows that a document holds, or None if the document is itself one row."""
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        return None
    if columns.has_any(document):
        return _from_columns(document, path) if _holds_whole_columns(document, columns) else None
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        return [document["columns"], *document["data"]]
    if document and all(isinstance(value, dict) and columns.has_any(value) for value in document.values()):
        return list(document.values())  # each row lies under a key, such as its id
    return _nested_table(document, path, columns)


def _holds_whole_columns(document: dict[str, Any], columns: Columns) -> bool:
    """Say whether each required key holds a column of values, and not the value of one row."""
    cells = columns.mapped(list(document.items()))
    values = [value for key, value in cells if columns.named(key) in columns.required]
    return bool(values) and all(isinstance(value, list | dict) and not is_chat(value) for value in values)


def _nested_table(document: dict[str, Any], path: Path, columns: Columns) -> list[Any] | None:
    """Return the rows of the one table that lies under some key of the document, if there is one."""
    tables = {}
    for key, value in document.items():
        rows = _unwrap(value, path, columns)
        if rows and _is_table(rows, columns):
            tables[key] = rows
    if len(tables) > 1:
        raise InterpError(f"{path} holds several tables: {', '.join(tables)}. Keep one.")
    return next(iter(tables.values()), None)


def _is_table(rows: list[Any], columns: Columns) -> bool:
    if isinstance(rows[0], dict | list):
        return columns.has_any(rows[0])
    return len(columns.required) == 1  # bare values can fill only one column


def _from_columns(document: dict[str, Any], path: Path) -> list[Any]:
    """Turn whole columns into rows. A column is a list of values, or an object with a key for each row."""
    columns: dict[str, dict[Any, Any]] = {}
    for name, values in document.items():
        if isinstance(values, dict):
            columns[name] = values
        elif isinstance(values, list):
            columns[name] = dict(enumerate(values))
    n_rows = max(map(len, columns.values()))
    require_size(path, n_rows, len(columns))

    rows: dict[str, dict[str, Any]] = {}
    for name, values in columns.items():
        for row_key, value in values.items():
            row = rows.setdefault(str(row_key), {})
            row[name] = value
    return list(rows.values())


def _cell(value: Any) -> Cell:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, list) and all(isinstance(element, str) for element in value):
        return tuple(value)
    if isinstance(value, dict):
        return {key: _cell(field) for key, field in value.items()}
    text = json.dumps(value)
    if is_chat(value):
        return text
    return NotText(text, f"must be text, not {text[:40]}. Put it in quotes")
