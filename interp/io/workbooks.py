"""Excel workbooks."""

import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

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
    require_unpacked_size,
    under_header,
)

_AS_TEXT = "Format the column as Text, and type it again"
_LAST_ROW = 2**20  # that a sheet can have


def workbook_rows(raw: bytes, path: Path, columns: Columns) -> list[Row]:
    """Return the rows of the one visible sheet that has the needed columns."""
    try:
        _require_within_limits(raw, path)
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which hold no values
            results, formulas = _sheet_with_table(raw, path, columns)
            return list(under_header(path, _grid(results, formulas, path), columns))
    except InterpError:
        raise
    except Exception as error:  # noqa: BLE001 - a damaged archive fails in many ways
        raise InterpError(f"{path} is not a readable workbook ({first_line(error)}). Save it as xlsx or CSV.") from None


def _require_within_limits(raw: bytes, path: Path) -> None:
    with zipfile.ZipFile(io.BytesIO(raw)) as archive:
        require_unpacked_size(path, sum(member.file_size for member in archive.infolist()))
        for name in archive.namelist():
            n_rows = archive.read(name).count(b"</row>")
            require_size(path, n_rows - HEADER_WITHIN)


def _sheet_with_table(raw: bytes, path: Path, columns: Columns) -> tuple[Any, Any]:
    sheets = _sheets(raw)
    candidates = []
    names_with_header = []
    for name, (results, formulas) in sheets.items():
        first_rows = [cells for _, cells in itertools.islice(_grid(results, formulas, path), HEADER_WITHIN)]
        candidates += first_rows
        if any(columns.is_header(cells) for cells in first_rows):
            names_with_header.append(name)
    if not names_with_header:
        raise no_header(path, candidates, columns)
    if len(names_with_header) > 1:
        names = ", ".join(names_with_header)
        raise InterpError(f"{path} has the table on several sheets: {names}. Keep or show only one.")
    return sheets[names_with_header[0]]


def _sheets(raw: bytes) -> dict[str, tuple[Any, Any]]:
    """Open each visible sheet twice: with its formulas' results, and with the formulas."""
    import openpyxl

    with_results = openpyxl.load_workbook(io.BytesIO(raw), read_only=True, data_only=True)
    with_formulas = openpyxl.load_workbook(io.BytesIO(raw), read_only=True, data_only=False)
    return {
        results.title: (results, formulas)
        for results, formulas in zip(with_results.worksheets, with_formulas.worksheets, strict=True)
        if results.sheet_state == "visible"
    }


def _grid(results: Any, formulas: Any, path: Path) -> Iterator[tuple[str, list[Cell]]]:
    """Yield the place and the cells of each filled row. A cell that is merged downwards fills all of its rows."""
    for sheet in (results, formulas):
        sheet.reset_dimensions()  # a sheet may claim any size
    merges = _merges_by_first_row(results)
    merged_cells: dict[int, tuple[int, Cell]] = {}  # by column: the last row of its latest merge, and the value
    for number, (result_row, formula_row) in enumerate(zip(results.rows, formulas.rows, strict=True), 1):
        if number > _LAST_ROW:
            require_size(path, rows=number)
        require_size(path, columns=len(result_row))
        if all(cell.value is None for cell in formula_row):
            continue
        cells = dict(enumerate(map(_cell, result_row, formula_row)))
        for column, last_row in merges.get(number, ()):
            merged_cells[column] = (last_row, cells.get(column))
        for column, (last_row, cell) in merged_cells.items():
            if number <= last_row:
                cells[column] = cell
        n_columns = max(cells) + 1
        yield f"sheet {results.title}, row {number}", [cells.get(column) for column in range(n_columns)]


def _merges_by_first_row(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """Return the column and the last row of each range of merged cells. Only its first cell holds the value."""
    from openpyxl.utils import range_boundaries

    with sheet._get_source() as source:  # a sheet that is read row by row does not list them
        cell_ranges = re.findall(rb'mergeCell ref="(\w+:\w+)"', source.read())
    merges: dict[int, list[tuple[int, int]]] = {}
    for cell_range in cell_ranges:
        column, first_row, _, last_row = range_boundaries(cell_range.decode())
        merges.setdefault(first_row, []).append((column - 1, last_row))
    return merges


def _cell(cell: Any, typed: Any) -> Cell:
    """Read one cell. `cell` holds its saved result, and `typed` what was typed into it, which may be a formula."""
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None:
        if typed.value is None or cell.data_type == "str":  # the cell is empty, or its formula gives empty text
            return None
        return NotText(str(typed.value), f"is the formula {typed.value!r}, with no saved result. {_AS_TEXT}")
    if cell.data_type == "e":
        return NotText(value, f"is the spreadsheet error {value}. {_AS_TEXT}")
    if isinstance(value, str):
        return str(unescape(value)).replace("\r\n", "\n")
    if type(value) in (int, float) and cell.number_format in ("General", "@"):
        return SheetNumber(value)
    if type(value) is int and re.fullmatch("0+", cell.number_format):
        return str(value).zfill(len(cell.number_format))
    if isinstance(value, bool):
        kind = "a truth value"
    elif cell.is_date:
        kind = "a date"
    else:
        kind = "a formatted number"
    return NotText(str(value), f"was turned into {kind}, {value}, so its spelling is lost. {_AS_TEXT}")
