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


@dataclass(frozen=True)
class EdgeList:
    """Each edge's sender and receiver, and the size of each circuit's table from which `in_circuit` chose."""

    names: Sequence[tuple[str, str]]
    chosen_from: tuple[int, ...] = ()
    numbers: tuple[tuple[str, str], ...] = ()  # the senders that a spreadsheet holds as numbers, each after its place

    def links(self, graph: Graph) -> list[Link]:
        self._require_clear_numbers(graph)
        for count in self.chosen_from:
            if count == len(graph.links):
                continue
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
    sources = [edges] if isinstance(edges, Result | pd.DataFrame) else as_list(edges)
    parts = [_edges_in(source) for source in sources]
    names = [(sender.strip(), receiver.strip()) for part in parts for sender, receiver in part.names]
    if not names and not may_be_empty:
        raise InterpError("edges is empty. Name some, or leave it out to score them all.")
    chosen_from = tuple(count for part in parts for count in part.chosen_from)
    numbers = tuple(number for part in parts for number in part.numbers)
    return EdgeList(names, chosen_from, numbers)


def _edges_in(given: Any) -> EdgeList:
    if isinstance(given, Result):  # which means its circuit, however few edges it scored
        return EdgeList(_of_table(given.tables.get("circuit", given.table)).names)
    if isinstance(given, pd.DataFrame):
        return _of_table(given)
    if isinstance(given, os.PathLike) or (
        isinstance(given, str) and "->" not in given and re.search(r"\.[a-z]{3,7}$", given, re.I)
    ):
        path = as_path(given)
        is_mib = path.suffix.lower() == ".json"
        return EdgeList(from_mib(read_json(path, limits.TABLE_BYTES))) if is_mib else _of_table(path)
    listed = [each.split("->") for each in given.split(",")] if isinstance(given, str) else [as_list(given)]
    if not all(len(names) == 2 and all(isinstance(name, str | Head) for name in names) for names in listed):
        raise InterpError(
            f"{given!r} is not an edge. Write a sender and a receiver, as ('8.6', '9.9.q') or 8.6->9.9.q."
        )
    return EdgeList([(str(sender), str(receiver)) for sender, receiver in listed])


def _of_table(table: pd.DataFrame | Path) -> EdgeList:
    """Read a table of edges. A circuit's own table lists every edge, so only its rows `in_circuit` count."""
    columns = Columns(("sender", "receiver"), labels=("in_circuit", "model", "rank"))
    if isinstance(table, pd.DataFrame) and columns.is_header(table):
        if table.empty:
            return EdgeList([])
        table = table[list(filter(columns.named, table))]  # the rest of a circuit's table would take long to read
    records = read_records(table, columns)
    if len(models := {record.label("model") for record in records}) > 1:
        raise InterpError(f"edges holds the circuits of {' and '.join(sorted(models))}. Keep the rows of one model.")
    chosen = [record for record in records if _is_in_circuit(record)]
    names = [_edge_of(record) for record in chosen]
    numbers = tuple(
        (record.place, record.text("sender")) for record in chosen if isinstance(record.text("sender"), SheetNumber)
    )
    # Flags that users wrote say what they mean. Those beside a rank came from `circuit`, before any rows were picked.
    inherited = any("rank" in record.cells for record in records)
    chosen_from = (len(set(map(_edge_of, records))),) if inherited and len(chosen) < len(records) else ()
    return EdgeList(names, chosen_from, numbers)


def _edge_of(record: Record) -> tuple[str, str]:
    return record.text("sender"), record.text("receiver")


def _is_in_circuit(record: Record) -> bool:
    if "in_circuit" not in record.cells:
        return True
    flag = record.label("in_circuit")
    if flag.casefold() not in ("true", "1", "yes", "false", "0", "no"):
        raise InterpError(f"{record.place}: in_circuit must be true or false, not {flag!r}.")
    return flag.casefold() in ("true", "1", "yes")
