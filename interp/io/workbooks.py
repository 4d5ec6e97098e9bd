"""Excel workbooks."""

import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from interp import limits
from interp.errors import InterpError, first_line
from interp.io.rows import (
    HEADER_WITHIN,
    Cell,
    Columns,
    NotText,
    Row,
    SheetNumber,
    no_header,
    require_size,
    under_header,
)

_AS_TEXT = "Format the column as Text, and type it again"
_LAST_ROW = 2**20  # that a sheet can have


def workbook_rows(raw: bytes, path: Path, columns: Columns) -> list[Row]:
    try:
        _require_unpacked_size(raw, path)
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which hold no values
            sheets = _sheets(raw)
            tops = {name: list(itertools.islice(_grid(*each, path), HEADER_WITHIN)) for name, each in sheets.items()}
            names = [name for name, rows in tops.items() if any(columns.is_header(cells) for _, cells in rows)]
            if not names:
                raise no_header(path, (cells for rows in tops.values() for _, cells in rows), columns)
            if len(names) > 1:
                raise InterpError(f"{path} has the table on several sheets: {', '.join(names)}. Keep or show only one.")
            return list(under_header(path, _grid(*sheets[names[0]], path), columns))
    except InterpError:
        raise
    except Exception as error:  # a damaged archive fails in many ways
        raise InterpError(f"{path} is not a readable workbook ({first_line(error)}). Save it as xlsx or CSV.") from None


def _require_unpacked_size(raw: bytes, path: Path) -> None:
    with zipfile.ZipFile(io.BytesIO(raw)) as archive:
        if sum(member.file_size for member in archive.infolist()) > limits.TABLE_BYTES:
            raise InterpError(f"{path} unpacks to more than the limit of {limits.TABLE_BYTES // limits.MB} MB.")
        for name in archive.namelist():
            require_size(path, archive.read(name).count(b"</row>") - HEADER_WITHIN)


def _sheets(raw: bytes) -> dict[str, tuple[Any, Any]]:
    """Each visible sheet twice: with its formulas' results, and with the formulas."""
    import openpyxl

    books = [openpyxl.load_workbook(io.BytesIO(raw), read_only=True, data_only=each) for each in (True, False)]
    both = zip(books[0].worksheets, books[1].worksheets, strict=True)
    return {pair[0].title: pair for pair in both if pair[0].sheet_state == "visible"}


def _grid(results: Any, formulas: Any, path: Path) -> Iterator[tuple[str, list[Cell]]]:
    for sheet in (results, formulas):
        sheet.reset_dimensions()  # a sheet may claim any size
    merged, held = _merged(results), dict[int, tuple[int, Cell]]()
    for number, (values, typed) in enumerate(zip(results.rows, formulas.rows, strict=True), 1):
        require_size(path, number if number > _LAST_ROW else 0, len(values))
        if any(cell.value is not None for cell in typed):
            cells = dict(enumerate(map(_cell, values, typed)))
            held |= {column: (last, cells.get(column)) for column, last in merged.get(number, ())}
            cells |= {column: cell for column, (last, cell) in held.items() if number <= last}
            yield f"sheet {results.title}, row {number}", [cells.get(column) for column in range(max(cells) + 1)]


def _merged(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """For each row in which merged cells start, their column and last row. Only the first of them holds the value."""
    from openpyxl.utils import range_boundaries

    with sheet._get_source() as source:  # a sheet that is read row by row does not list them
        ranges = re.findall(rb'mergeCell ref="(\w+:\w+)"', source.read())
    merged: dict[int, list[tuple[int, int]]] = {}
    for column, first, _, last in (range_boundaries(each.decode()) for each in ranges):
        merged.setdefault(first, []).append((column - 1, last))
    return merged


def _cell(cell: Any, typed: Any) -> Cell:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None:
        unsaved = f"is the formula {typed.value!r}, with no saved result. {_AS_TEXT}"
        return None if typed.value is None or cell.data_type == "str" else NotText(str(typed.value), unsaved)
    if cell.data_type == "e":
        return NotText(value, f"is the spreadsheet error {value}. {_AS_TEXT}")
    if isinstance(value, str):
        return str(unescape(value)).replace("\r\n", "\n")
    if type(value) in (int, float) and cell.number_format in ("General", "@"):
        return SheetNumber(value)
    if type(value) is int and re.fullmatch("0+", cell.number_format):
        return str(value).zfill(len(cell.number_format))
    kind = "a date" if cell.is_date else "a formatted number"
    if isinstance(value, bool):
        kind = "a truth value"
    return NotText(str(value), f"was turned into {kind}, {value}, so its spelling is lost. {_AS_TEXT}")
