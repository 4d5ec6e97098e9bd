"""The rows and cells that every format of table is read into, and the columns that a reader asks for."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from interp import limits
from interp.errors import InterpError

HEADER_WITHIN = 50  # rows


@dataclass(frozen=True)
class NotText:
    """A value whose spelling was lost. It will do as a label, but not as a prompt or an answer."""

    label: str
    problem: str


class SheetNumber(str):
    """The text of a number in a spreadsheet, which has lost any zeros that were typed after its last decimal."""


Listed = tuple[str, ...]  # a list in one cell
Cell: TypeAlias = "str | Listed | NotText | dict[str, Cell] | None"
Row = tuple[str, list[tuple[str, Cell]]]  # where it is, such as "line 3", and its cells under their headings


def column_name(heading: object) -> str:
    """Give a heading its standard spelling. People write `In Circuit` or `in-circuit`, and mean `in_circuit`."""
    visible = str(heading).replace("\ufeff", "").replace("\u200b", "")
    return re.sub(r"[\s-]+", "_", visible.strip().casefold())


@dataclass(frozen=True)
class Columns:
    """The columns to read from a table."""

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()  # optional too, and a date or a number will do as their text
    headings: Mapping[str, Sequence[str]] = field(default_factory=dict)  # where a column has several, the best first
    lists: tuple[str, ...] = ()  # the columns whose cells may hold a list
    prefixes: tuple[str, ...] = ()  # every column whose name starts so is read too, and may hold lists
    mapping: Mapping[str, str] = field(default_factory=dict)  # the user's: for our heading, the table's, or "" for none
    implied: Mapping[str, str] = field(default_factory=dict)  # for a heading: a further column that it may hold

    def named(self, heading: object) -> str | None:
        """Return the column that a heading stands for, or None if that heading is not read."""
        name = column_name(heading)
        return name if name.startswith(self.prefixes) else self._by_heading.get(name)

    def mapped(self, cells: Sequence[tuple[str, Cell]]) -> list[tuple[str, Cell]]:
        """Return a row's cells under our headings. A mapped column takes the place of any other that has its name."""
        if not self.mapping:
            return list(cells)
        renamed_cells = []
        for our_heading, their_heading in self.mapping.items():
            if their_heading:
                renamed_cells += [(our_heading, cell) for key, cell in cells if column_name(key) == their_heading]

        replaced_columns = set(map(self.named, self.mapping))
        moved_headings = {theirs for ours, theirs in self.mapping.items() if not ours.startswith(self.prefixes)}
        other_cells = [
            (heading, cell)
            for heading, cell in cells
            if column_name(heading) not in moved_headings and self.named(heading) not in replaced_columns
        ]
        return renamed_cells + other_cells

    def headings_of(self, column: str) -> Sequence[str]:
        return self.headings.get(column, (column,))

    def missing(self, cells: Iterable[object]) -> list[str]:
        """Return the required columns that a row of headings lacks."""
        headings = list(map(column_name, cells))
        for their_heading in self.mapping.values():
            # A field such as `metadata.subject` may be inside the cells under `metadata`.
            outer_heading = their_heading.partition(".")[0]
            if "." in their_heading and outer_heading in headings:
                headings.append(their_heading)
        present = set()
        for our_heading, _ in self.mapped([(heading, None) for heading in headings]):
            present.add(self.named(our_heading))
            present.add(self.implied.get(our_heading))
        return [self.mapping.get(column) or column for column in self.required if column not in present]

    def is_header(self, cells: Iterable[object]) -> bool:
        """Say whether a row of headings has all of the required columns."""
        return not self.missing(cells)

    def has_any(self, cells: Iterable[object]) -> bool:
        """Say whether a row of headings has at least one of the required columns."""
        return len(self.missing(cells)) < len(self.required)

    def __str__(self) -> str:
        return ", ".join(self.missing(()))

    @functools.cached_property
    def _by_heading(self) -> dict[str, str]:
        columns = (*self.required, *self.optional, *self.labels)
        return {heading: column for column in columns for heading in self.headings_of(column)}


def no_header(source: object, candidates: Iterable[Sequence[object]], columns: Columns) -> InterpError:
    """Return the error for a table that lacks a column. It quotes the candidate row that is most like a header."""

    def similarity(headings: list[str]) -> tuple[int, int]:
        n_required = len(columns.required) - len(columns.missing(headings))
        n_identifiers = sum(heading.isidentifier() for heading in headings)
        return n_required, n_identifiers

    nearest = max(map(_short_headings, candidates), key=similarity, default=[])
    message = f"{source} lacks the column {', '.join(columns.missing(nearest))}."
    if any(similarity(nearest)):
        message += f" It has {', '.join(map(repr, nearest[:12]))}."
    message += f" Its header needs {columns}."
    if columns.prefixes:
        message += " If it has another name there, say so with columns (--columns)."
    return InterpError(message)


def _short_headings(cells: Sequence[object]) -> list[str]:
    return [column_name(cell)[:50] for cell in cells[:100]]


def under_header(source: object, grid: Iterable[tuple[str, Sequence[Cell]]], columns: Columns) -> Iterator[Row]:
    """Yield the rows of a grid that come after its header, which may stand below a title."""
    rows = iter(grid)
    headings = [str(cell) for cell in _read_to_header(source, rows, columns)]
    for place, cells in rows:
        yield place, list(zip(headings, cells, strict=False))


def _read_to_header(source: object, rows: Iterator[tuple[str, Sequence[Cell]]], columns: Columns) -> Sequence[Cell]:
    """Advance `rows` past the header, and return the header's cells."""
    candidates = []
    for _, cells in itertools.islice(rows, HEADER_WITHIN):
        if columns.is_header(cells):
            return cells
        candidates.append(cells)
    raise no_header(source, candidates, columns)


def require_size(source: object, rows: int = 0, columns: int = 0) -> None:
    for count, most, what in ((rows, limits.ROWS, "rows"), (columns, limits.COLUMNS, "columns")):
        if count > most:
            raise InterpError(f"{source} has more than the limit of {most:,} {what}. Use a part of it.")


def require_unpacked_size(source: object, n_bytes: int) -> None:
    if n_bytes > limits.TABLE_BYTES:
        raise InterpError(f"{source} unpacks to more than the limit of {limits.TABLE_BYTES // limits.MB} MB.")


def is_chat(value: object) -> bool:
    """Say whether a value is a list of messages. A cell holds those as JSON, so that every format gives them alike."""
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(isinstance(message, dict) and {"role", "content"} <= message.keys() for message in value)
