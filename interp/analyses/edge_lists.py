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
from interp.io.records import read_records
from interp.io.rows import Columns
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

    def links(self, graph: Graph) -> list[Link]:
        for count in (count for count in self.chosen_from if count != len(graph.links)):
            raise InterpError(
                f"edges is a table of {count:,} edges, where the model has {len(graph.links):,}, and some are not "
                "in_circuit. That could mean all of its rows or only the circuit's. For all, give "
                "table[['sender', 'receiver']]. For the circuit's, give table.query('in_circuit')."
            )
        return graph.find(self.names)


def parse_edges(edges: EdgesLike, may_be_empty: bool = False) -> EdgeList:
    parts = [_edges_in(each) for each in ([edges] if isinstance(edges, Result | pd.DataFrame) else as_list(edges))]
    names = [(sender.strip(), receiver.strip()) for part in parts for sender, receiver in part.names]
    if not names and not may_be_empty:
        raise InterpError("edges is empty. Name some, or leave it out to score them all.")
    return EdgeList(names, tuple(count for part in parts for count in part.chosen_from))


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
    """Of a circuit's own table, which lists every edge, only the rows that are `in_circuit`."""
    columns = Columns(("sender", "receiver"), labels=("in_circuit", "model", "rank"))
    if isinstance(table, pd.DataFrame) and columns.is_header(table):
        if table.empty:
            return EdgeList([])
        table = table[list(filter(columns.named, table))]  # the rest of a circuit's table would take long to read
    records = read_records(table, columns)
    if len(models := {record.label("model") for record in records}) > 1:
        raise InterpError(f"edges holds the circuits of {' and '.join(sorted(models))}. Keep the rows of one model.")
    meanings = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
    flags = [record.label("in_circuit").casefold() if "in_circuit" in record.cells else "true" for record in records]
    for record in (record for record, flag in zip(records, flags, strict=True) if flag not in meanings):
        raise InterpError(f"{record.place}: in_circuit must be true or false, not {record.label('in_circuit')!r}.")
    listed = [(record.text("sender"), record.text("receiver")) for record in records]
    chosen = [edge for edge, flag in zip(listed, flags, strict=True) if meanings[flag]]
    # Flags that users wrote say what they mean. Those beside a rank came from `circuit`, before any rows were picked.
    inherited = any("rank" in record.cells for record in records)
    return EdgeList(chosen, (len(set(listed)),) if inherited and len(chosen) < len(listed) else ())
