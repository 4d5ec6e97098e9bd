"""A user's list of edges, in any of the forms in which it can be given."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from interp import limits
from interp.engine.edges import Graph, Link
from interp.errors import InterpError
from interp.io.files import PathLike, as_path, read_json
from interp.io.records import Record, read_records
from interp.io.rows import Columns, SheetNumber
from interp.models.heads import Head
from interp.results.graphs import from_mib
from interp.results.result import Result
from interp.results.session import as_list

EdgesLike: TypeAlias = Result | pd.DataFrame | PathLike | Iterable[str | tuple[str, str]]

_TRUE = ("true", "1", "yes")
_FALSE = ("false", "0", "no")


@dataclass(frozen=True)
class EdgeList:
    """An edge list holds the edges that a user named, until there is a model to check them against."""

    names: Sequence[tuple[str, str]]  # each edge's sender and receiver
    chosen_from: tuple[int, ...] = ()  # the size of each circuit's table from which `in_circuit` chose
    numbers: tuple[tuple[str, str], ...] = ()  # the senders that a spreadsheet holds as numbers, each after its place

    def links(self, graph: Graph) -> list[Link]:
        self._require_clear_numbers(graph)
        for count in self.chosen_from:
            if count != len(graph.links):
                raise InterpError(
                    f"edges is a table of {count:,} edges, where the model has {len(graph.links):,}, and some are not "
                    "in_circuit. That could mean all of its rows or only the circuit's. For all, give "
                    "table[['sender', 'receiver']]. For the circuit's, give table.query('in_circuit')."
                )
        return graph.find(self.names)

    def _require_clear_numbers(self, graph: Graph) -> None:
        """Refuse the number 1.1 if the model has a head 1.10, which a spreadsheet stores in the same way."""
        senders = set(graph.senders)
        for place, number in self.numbers:
            if f"{number}0" in senders:
                raise InterpError(
                    f"{place}: the sender is the number {number}, which could be head {number} or head {number}0. "
                    "Format the column as Text, and type it again."
                )


def parse_edges(edges: EdgesLike, may_be_empty: bool = False) -> EdgeList:
    """Read edges from a result, a table, a file, text or pairs, or from a list of any of those."""
    sources = [edges] if isinstance(edges, Result | pd.DataFrame) else as_list(edges)
    parts = [_edges_in(source) for source in sources]
    names = [(sender.strip(), receiver.strip()) for part in parts for sender, receiver in part.names]
    if not names and not may_be_empty:
        raise InterpError("edges is empty. Name some, or leave it out to score them all.")
    chosen_from = tuple(count for part in parts for count in part.chosen_from)
    numbers = tuple(number for part in parts for number in part.numbers)
    return EdgeList(names, chosen_from, numbers)


def _edges_in(source: Any) -> EdgeList:
    if isinstance(source, Result):  # which means its circuit, however few edges it scored
        table = source.tables.get("circuit", source.table)
        return EdgeList(_of_table(table).names)
    if isinstance(source, pd.DataFrame):
        return _of_table(source)
    if _names_a_file(source):
        return _of_file(as_path(source))
    return _of_names(source)


def _names_a_file(source: object) -> bool:
    if isinstance(source, str):
        has_suffix = re.search(r"\.[a-z]{3,7}$", source, re.IGNORECASE) is not None
        return has_suffix and "->" not in source
    return isinstance(source, os.PathLike)


def _of_file(path: Path) -> EdgeList:
    if path.suffix.lower() == ".json":
        return EdgeList(from_mib(read_json(path, limits.TABLE_BYTES)))
    return _of_table(path)


def _of_names(source: Any) -> EdgeList:
    """Read text such as `8.6->9.9.q,9.9->logits`, or one pair of a sender and a receiver."""
    edges = [edge.split("->") for edge in source.split(",")] if isinstance(source, str) else [as_list(source)]
    for ends in edges:
        if len(ends) != 2 or not all(isinstance(end, str | Head) for end in ends):
            raise InterpError(
                f"{source!r} is not an edge. Write a sender and a receiver, as ('8.6', '9.9.q') or 8.6->9.9.q."
            )
    return EdgeList([(str(sender), str(receiver)) for sender, receiver in edges])


def _of_table(table: pd.DataFrame | Path) -> EdgeList:
    """Read a table of edges. A circuit's own table lists every edge, so only its rows `in_circuit` count."""
    columns = Columns(("sender", "receiver"), labels=("in_circuit", "model", "rank"))
    if isinstance(table, pd.DataFrame) and columns.is_header(table):
        if table.empty:
            return EdgeList([])
        table = table[list(filter(columns.named, table))]  # the rest of a circuit's table would take long to read
    records = read_records(table, columns)
    models = {record.label("model") for record in records}
    if len(models) > 1:
        raise InterpError(f"edges holds the circuits of {' and '.join(sorted(models))}. Keep the rows of one model.")
    chosen = [record for record in records if _is_in_circuit(record)]
    names = [_edge_of(record) for record in chosen]
    numbers = tuple(
        (record.place, record.text("sender")) for record in chosen if isinstance(record.text("sender"), SheetNumber)
    )
    # Flags that users wrote say what they mean. Those beside a rank came from `circuit`, before any rows were picked.
    flags_are_inherited = any("rank" in record.cells for record in records)
    if flags_are_inherited and len(chosen) < len(records):
        n_edges = len({_edge_of(record) for record in records})
        return EdgeList(names, chosen_from=(n_edges,), numbers=numbers)
    return EdgeList(names, numbers=numbers)


def _edge_of(record: Record) -> tuple[str, str]:
    return record.text("sender"), record.text("receiver")


def _is_in_circuit(record: Record) -> bool:
    if "in_circuit" not in record.cells:
        return True
    flag = record.label("in_circuit")
    if flag.casefold() not in (*_TRUE, *_FALSE):
        raise InterpError(f"{record.place}: in_circuit must be true or false, not {flag!r}.")
    return flag.casefold() in _TRUE
