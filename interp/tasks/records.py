"""The one reader of users' tables: CSV, TSV and JSON Lines. Every value stays text, spaces included."""

import codecs
import csv
import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from interp.errors import InterpError, first_line, warn

_DELIMITERS = ",\t;|"
_HEADER_WITHIN = 20  # rows


@dataclass(frozen=True)
class Record:
    values: dict[str, str]
    place: str  # the file and line, for messages


def read_records(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> list[Record]:
    text = _read_text(path)
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or text.lstrip().startswith("{")
    records = []
    for line, cells in _json_rows(text, path) if is_json else _delimited_rows(text, path, required):
        place, values = f"{path}, line {line}", {}
        for key, value in cells:
            column = _column_name(key)
            if column not in (*required, *optional) or value is None:
                continue
            if column in values:
                raise InterpError(f"{place}: the column {column!r} appears twice. Remove one.")
            if not isinstance(value, str):
                raise InterpError(f"{place}: {column} must be text, not {json.dumps(value)[:40]}. Put it in quotes.")
            values[column] = value
        for column in required:
            if not values.get(column):
                raise InterpError(f"{place}: {column} is missing or empty. Each row needs {', '.join(required)}.")
        records.append(Record(values, place))
    if not records:
        raise InterpError(f"{path} has no rows. Each row needs {', '.join(required)}.")
    return records


def _column_name(cell: str) -> str:
    return cell.strip().casefold()


def _read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InterpError(f"Cannot read {path}: {error.strerror}.") from None
    try:
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InterpError(f"{path} is not UTF-8 text. Save it as CSV, TSV or JSON Lines, in UTF-8.")
    # A line end inside a quoted prompt is a token, and must not depend on where the file was saved.
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _json_rows(text: str, path: Path) -> Iterator[tuple[int, list[tuple[str, object]]]]:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            # Numbers keep their spelling: an answer of 1.50 is not the token 1.5.
            row = json.loads(line, parse_int=str, parse_float=str, object_pairs_hook=tuple)
        except json.JSONDecodeError as error:
            raise InterpError(
                f"{path}, line {number}: {error.msg}. JSON Lines holds one whole object a line."
            ) from None
        if not isinstance(row, tuple):
            raise InterpError(f"{path}, line {number}: not an object. JSON Lines holds one object a line.")
        yield number, list(row)


def _delimited_rows(text: str, path: Path, required: Sequence[str]) -> Iterator[tuple[int, list[tuple[str, object]]]]:
    lines = text.split("\n", _HEADER_WITHIN)
    start, delimiter, header = _find_header(lines[:_HEADER_WITHIN], path, required)
    if len(header) > 1 and all(cell.startswith(" ") for cell in header[1:]):
        warn(f"{path} has a space after each {delimiter!r} of its header. In its values, such spaces count as text.")
    reader = csv.reader(io.StringIO("\n".join(lines[start + 1 :])), delimiter=delimiter, strict=True)
    line = start + 2
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise InterpError(
                    f"{path}, line {line}: {len(cells)} values under {len(header)} columns. "
                    f"Put quotes around a value that holds {delimiter!r}."
                )
            if any(cell.strip() for cell in cells):
                yield line, list(zip(header, cells, strict=False))
            line = start + 2 + reader.line_num
    except csv.Error as error:
        raise InterpError(f'{path}, line {line}: {first_line(error)}. In a quoted value, write " as "".') from None


def _find_header(lines: list[str], path: Path, required: Sequence[str]) -> tuple[int, str, list[str]]:
    """The first line, below any title, that names the required columns, and the delimiter that makes it do so."""
    nearest: set[str] = set()
    for number, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            header = next(csv.reader([line[:10_000]], delimiter=delimiter), [])
            found = set(required) & set(map(_column_name, header))
            if len(found) == len(required):
                return number, delimiter, header
            nearest = max(nearest, found, key=len)
    missing = [column for column in required if column not in nearest]
    raise InterpError(f"{path} lacks the column {', '.join(missing)}. Its header needs {', '.join(required)}.")
