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


def delimited_rows(text: str, path: Path, columns: Columns) -> Iterator[Row]:
    start, delimiter = _find_header(text, path, columns)
    padded = _is_padded(text, start, delimiter, columns)
    if text.count("\n") > limits.ROWS:  # counted first, which keeps nothing
        filled = (line for line, cells in _parse(text, start, delimiter, padded, path) if any(cells))
        require_size(path, sum(1 for _ in itertools.islice(filled, 1, limits.ROWS + 2)))
    rows = _parse(text, start, delimiter, padded, path)
    _, header = next(rows)
    require_size(path, columns=len(header))
    first_width, last_may_be_empty = 0, columns.named(header[-1]) not in columns.required
    for line, cells in rows:
        first_width = first_width or max(len(header), len(cells))
        # An empty value too many is a stray delimiter, unless it may be an empty last column that was pushed along.
        pushed = last_may_be_empty and len(cells) > first_width and any(cells)
        if pushed or any(cell.strip() for cell in cells[len(header) :]):
            raise InterpError(
                f"{path}, line {line}: {len(cells)} values under {len(header)} columns. "
                f"Put quotes around a value that holds {delimiter!r}."
            )
        yield f"line {line}", list(zip(header, cells, strict=False))


def _is_padded(text: str, start: int, delimiter: str, columns: Columns) -> bool:
    """Whether a space after a delimiter is only layout. Otherwise it is text, as at the start of the answer ` Mary`."""
    mark, lines = re.escape(delimiter), text.split("\n", start)[-1]
    # With each quoted value out of the way, a quote that is left after a space opens a value too.
    header, *rows = re.sub(rf'(?m)(?:^|(?<={mark}))"(?:[^"]++|"")*+"', "x", lines).split("\n", HEADER_WITHIN)
    if re.search(rf'(?m){mark} +"(?:[^"]++|"")*+"(?:{mark}|$)', "\n".join(rows)):
        return True
    names = columns.mapped([(name, None) for name in header.split(delimiter)[1:]])
    only_answers = all(columns.named(name) in (None, *columns.lists) for name, _ in names)  # whose space is their own
    spaced = [delimiter in line and not re.search(rf"^ |{mark}[^ {mark}]", line) for line in (header, *rows) if line]
    return spaced[0] or (all(spaced[1:]) and not only_answers)


def _parse(text: str, start: int, delimiter: str, padded: bool, path: Path) -> Iterator[tuple[int, list[str]]]:
    lines = (match[0] for match in re.finditer(r".*\n|.+", text))
    reader = csv.reader(itertools.islice(lines, start, None), delimiter=delimiter, strict=True, skipinitialspace=padded)
    line = start + 1
    try:
        for cells in reader:
            if cells:
                yield line, cells
            line = start + 1 + reader.line_num
    except csv.Error as error:
        problem = first_line(error)
        if "field limit" in problem:
            problem = f"a value is longer than the limit of {limits.CELL_CHARACTERS:,} characters, or a quote is open"
        raise InterpError(f'{path}, line {line}: {problem}. In a quoted value, write " as "".') from None


def _find_header(text: str, path: Path, columns: Columns) -> tuple[int, str]:
    """The first line, below any title, that names the needed columns, and the delimiter that makes it do so."""
    lines, candidates = [line[: limits.CELL_CHARACTERS] for line in text[: 2**22].split("\n")[:HEADER_WITHIN]], []
    for number, delimiter in itertools.product(range(len(lines)), _DELIMITERS):
        candidates.append(next(csv.reader([lines[number]], delimiter=delimiter, skipinitialspace=True), []))
        if columns.is_header(candidates[-1]):
            return number, delimiter
    raise no_header(path, candidates, columns)
