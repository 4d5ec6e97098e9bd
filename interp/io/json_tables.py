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

_SPACE = re.compile(r"[\s,]*")


class _Object(dict[str, Any]):
    """Keeps the keys that are given twice, which JSON would drop."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.repeats = pairs if len(pairs) > len(self) else None


# Numbers keep their spelling: an answer of 1.50 is not the token 1.5.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, object_pairs_hook=_Object)


def json_rows(text: str, path: Path, columns: Columns) -> Iterator[Row]:
    require_size(path, text.lower().count(f'"{columns.required[0]}"') if len(text) > limits.ROWS else 0)
    documents = list(_documents(text, path))
    if len(documents) == 1 and (rows := _unwrap(documents[0][1], path, columns)) is not None:
        require_size(path, len(rows))
        documents = [(f"row {number}", row) for number, row in enumerate(rows, 1)]
    if documents and all(isinstance(row, list) for _, row in documents):
        yield from under_header(path, ((place, list(map(_cell, row))) for place, row in documents), columns)
        return
    for place, row in documents:
        if isinstance(row, str) and len(columns.required) == 1:
            yield place, [(columns.required[0], row)]
        elif isinstance(row, dict):
            yield place, [(key, _cell(value)) for key, value in getattr(row, "repeats", None) or row.items()]
        elif row is not None:
            raise InterpError(f"{path}, {place}: not an object. Each row needs the keys {columns}.")


def _documents(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    line, counted, end = 1, 0, 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            with nesting_guard(path):
                document, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}, column {error.colno}"
            begun = f" The value begins on line {line}." if 1 < line < error.lineno else ""
            raise InterpError(f"{path}, {where}: not valid JSON ({error.msg}).{begun}") from None
        yield f"line {line}", require_shallow(document, path)


def _unwrap(document: Any, path: Path, columns: Columns) -> list[Any] | None:
    """A document's rows, or None if it is one row."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else None
    if columns.has_any(document):
        wanted = [
            value for key, value in columns.mapped(list(document.items())) if columns.named(key) in columns.required
        ]
        are_columns = all(isinstance(each, list | dict) and not is_chat(each) for each in wanted)
        return _from_columns(document, path) if wanted and are_columns else None
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        return [document["columns"], *document["data"]]
    if document and all(isinstance(each, dict) and columns.has_any(each) for each in document.values()):
        return list(document.values())
    inner = {key: _unwrap(value, path, columns) for key, value in document.items()}
    tables = {key: rows for key, rows in inner.items() if rows and _is_table(rows, columns)}
    if len(tables) > 1:
        raise InterpError(f"{path} holds several tables: {', '.join(tables)}. Keep one.")
    return next(iter(tables.values()), None)


def _is_table(rows: list[Any], columns: Columns) -> bool:
    return columns.has_any(rows[0]) if isinstance(rows[0], dict | list) else len(columns.required) == 1


def _from_columns(document: dict[str, Any], path: Path) -> list[Any]:
    columns = {
        name: values if isinstance(values, dict) else dict(enumerate(values))
        for name, values in document.items()
        if isinstance(values, list | dict)
    }
    require_size(path, max(map(len, columns.values())), len(columns))
    rows: dict[object, dict[str, Any]] = {}
    for name, values in columns.items():
        for key, value in values.items():
            rows.setdefault(str(key), {})[name] = value
    return list(rows.values())


def _cell(value: Any) -> Cell:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return tuple(value)
    if isinstance(value, dict):
        return {key: _cell(each) for key, each in value.items()}
    text = json.dumps(value)
    return text if is_chat(value) else NotText(text, f"must be text, not {text[:40]}. Put it in quotes")
