"""What every format gives the reader."""

import functools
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
    """People head a column `In Circuit` or `in-circuit`, and mean `in_circuit`."""
    return re.sub(r"[\s-]+", "_", str(heading).replace("\ufeff", "").replace("\u200b", "").strip().casefold())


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
        """The column that a heading stands for."""
        name = column_name(heading)
        return name if name.startswith(self.prefixes) else self._by_heading.get(name)

    def mapped(self, cells: Sequence[tuple[str, Cell]]) -> list[tuple[str, Cell]]:
        """A row's cells under our headings. A mapped column takes the place of any other that has its name."""
        if not self.mapping:
            return list(cells)
        replaced = set(map(self.named, self.mapping))
        moved = {theirs for ours, theirs in self.mapping.items() if not ours.startswith(self.prefixes)}
        chosen = [(ours, cell) for ours, theirs in self.mapping.items() for key, cell in cells if _is(key, theirs)]
        return chosen + [
            cell for cell in cells if column_name(cell[0]) not in moved and self.named(cell[0]) not in replaced
        ]

    def headings_of(self, column: str) -> Sequence[str]:
        return self.headings.get(column, (column,))

    def missing(self, cells: Iterable[object]) -> list[str]:
        """The required columns that a row of headings lacks."""
        names = list(map(column_name, cells))
        names += [theirs for theirs in self.mapping.values() if theirs.partition(".")[0] in set(names) - {theirs}]
        ours = [key for key, _ in self.mapped([(name, None) for name in names])]
        found = {*map(self.named, ours), *map(self.implied.get, ours)}
        return [self.mapping.get(column) or column for column in self.required if column not in found]

    def is_header(self, cells: Iterable[object]) -> bool:
        return not self.missing(cells)

    def has_any(self, cells: Iterable[object]) -> bool:
        return len(self.missing(cells)) < len(self.required)

    def __str__(self) -> str:
        return ", ".join(self.missing(()))

    @functools.cached_property
    def _by_heading(self) -> dict[str, str]:
        columns = (*self.required, *self.optional, *self.labels)
        return {heading: column for column in columns for heading in self.headings_of(column)}


def _is(heading: str, name: str) -> bool:
    return bool(name) and column_name(heading) == name


def no_header(source: object, candidates: Iterable[Sequence[object]], columns: Columns) -> InterpError:
    """The error for a table that lacks a column. It quotes the candidate row that is most like a header."""

    def similarity(names: list[str]) -> tuple[int, int]:
        found = len(columns.required) - len(columns.missing(names))
        return found, sum(name.isidentifier() for name in names)

    nearest = max(([column_name(cell)[:50] for cell in each[:100]] for each in candidates), key=similarity, default=[])
    found = f" It has {', '.join(map(repr, nearest[:12]))}." if any(similarity(nearest)) else ""
    missing = ", ".join(columns.missing(nearest))
    advice = " If it has another name there, say so with columns (--columns)." * bool(columns.prefixes)
    return InterpError(f"{source} lacks the column {missing}.{found} Its header needs {columns}.{advice}")


def under_header(source: object, grid: Iterable[tuple[str, Sequence[Cell]]], columns: Columns) -> Iterator[Row]:
    """The rows of a grid that come after its header, which may stand below a title."""
    rows, above = iter(grid), list[Sequence[Cell]]()
    for _, header in rows:
        if columns.is_header(header):
            yield from ((place, list(zip(map(str, header), cells, strict=False))) for place, cells in rows)
            return
        above.append(header)
        if len(above) == HEADER_WITHIN:
            break
    raise no_header(source, above, columns)


def require_size(source: object, rows: int = 0, columns: int = 0) -> None:
    for count, most, what in ((rows, limits.ROWS, "rows"), (columns, limits.COLUMNS, "columns")):
        if count > most:
            raise InterpError(f"{source} has more than the limit of {most:,} {what}. Use a part of it.")


def is_chat(value: object) -> bool:
    """Whether this is a list of messages. A cell holds those as JSON, so that every format gives them alike."""
    messages = value if isinstance(value, list | tuple) else ()
    return bool(messages) and all(isinstance(each, dict) and {"role", "content"} <= each.keys() for each in messages)
