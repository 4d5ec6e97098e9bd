"""CSV and TSV, whatever the delimiter."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from interp import limits
from interp.errors import InterpError, first_line
from interp.io.rows import HEADER_WITHIN, Columns, Row, no_header, require_size

_DELIMITERS = ",\t;|"
_QUOTED = r'"(?:[^"]++|"")*+"'  # a value in quotes, inside which a quote is doubled
_SEARCHED_FOR_HEADER = 2**22  # characters


def delimited_rows(text: str, path: Path, columns: Columns) -> Iterator[Row]:
    """Yield the rows below the header, and refuse a row that has more values than there are columns."""
    header_line, delimiter = _find_header(text, path, columns)
    padded = _is_padded(text, header_line, delimiter, columns)
    if text.count("\n") > limits.ROWS:  # the rows are counted first, which keeps none of them
        _require_few_rows(_parse(text, header_line, delimiter, padded, path), path)
    rows = _parse(text, header_line, delimiter, padded, path)
    _, header = next(rows)
    require_size(path, columns=len(header))

    last_may_be_empty = columns.named(header[-1]) not in columns.required
    first_row_width = 0
    for line, cells in rows:
        if not first_row_width:
            first_row_width = max(len(header), len(cells))
        # An empty value too many is a stray delimiter, unless it may be an empty last column that was pushed along.
        is_pushed_along = last_may_be_empty and len(cells) > first_row_width and any(cells)
        has_surplus_text = any(cell.strip() for cell in cells[len(header) :])
        if is_pushed_along or has_surplus_text:
            raise InterpError(
                f"{path}, line {line}: {len(cells)} values under {len(header)} columns. "
                f"Put quotes around a value that holds {delimiter!r}."
            )
        yield f"line {line}", list(zip(header, cells, strict=False))


def _require_few_rows(rows: Iterator[tuple[int, list[str]]], path: Path) -> None:
    filled_lines = (line for line, cells in rows if any(cells))
    below_header = itertools.islice(filled_lines, 1, limits.ROWS + 2)  # one row too many is enough to refuse
    require_size(path, sum(1 for _ in below_header))


def _is_padded(text: str, header_line: int, delimiter: str, columns: Columns) -> bool:
    """Say whether a space after a delimiter is only layout. Otherwise it is text, as in the answer ` Mary`."""
    mark = re.escape(delimiter)
    table = text.split("\n", header_line)[-1]
    # With each quoted value out of the way, a quote that is left after a space opens a value too.
    header, *rows = re.sub(rf"(?m)(?:^|(?<={mark})){_QUOTED}", "x", table).split("\n", HEADER_WITHIN)
    if re.search(rf"(?m){mark} +{_QUOTED}(?:{mark}|$)", "\n".join(rows)):
        return True

    header_is_spaced, *rows_are_spaced = [_is_spaced(line, delimiter) for line in (header, *rows) if line]
    if header_is_spaced:
        return True
    # A space before an answer belongs to the answer, so only other columns can show that the rows are padded.
    later_columns = columns.mapped([(heading, None) for heading in header.split(delimiter)[1:]])
    only_answers = all(columns.named(heading) in (None, *columns.lists) for heading, _ in later_columns)
    return all(rows_are_spaced) and not only_answers


def _is_spaced(line: str, delimiter: str) -> bool:
    """Say whether every value of a line starts with a space, except the first value and the empty ones."""
    mark = re.escape(delimiter)
    return delimiter in line and not re.search(rf"^ |{mark}[^ {mark}]", line)


def _parse(text: str, header_line: int, delimiter: str, padded: bool, path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the cells of the header and of each row, with the number of the line on which that row starts."""
    lines = (match[0] for match in re.finditer(r".*\n|.+", text))
    from_header = itertools.islice(lines, header_line, None)
    reader = csv.reader(from_header, delimiter=delimiter, strict=True, skipinitialspace=padded)
    line = header_line + 1
    try:
        for cells in reader:
            if cells:
                yield line, cells
            line = header_line + 1 + reader.line_num
    except csv.Error as error:
        problem = first_line(error)
        if "field limit" in problem:
            problem = f"a value is longer than the limit of {limits.CELL_CHARACTERS:,} characters, or a quote is open"
        raise InterpError(f'{path}, line {line}: {problem}. In a quoted value, write " as "".') from None


def _find_header(text: str, path: Path, columns: Columns) -> tuple[int, str]:
    """Return the index of the first line that names the needed columns, and the delimiter that makes it do so.

    Any lines above it are a title.
    """
    first_lines = text[:_SEARCHED_FOR_HEADER].split("\n")[:HEADER_WITHIN]
    candidates = []
    for index, line in enumerate(first_lines):
        for delimiter in _DELIMITERS:
            reader = csv.reader([line[: limits.CELL_CHARACTERS]], delimiter=delimiter, skipinitialspace=True)
            cells = next(reader, [])
            if columns.is_header(cells):
                return index, delimiter
            candidates.append(cells)
    raise no_header(path, candidates, columns)
