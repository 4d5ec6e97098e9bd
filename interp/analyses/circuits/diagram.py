"""Laying a circuit out as a graph."""

import itertools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from interp.plots.panels import BLACK, BLUE, GREEN, GREY, ORANGE, PURPLE, SKY, VERMILION, Link, Network, Node
from interp.plots.wording import are_tiny, number, words
from interp.results.graphs import split_receiver

_INPUTS = {"q": ("query", GREEN), "k": ("key", PURPLE), "v": ("value", SKY), "": ("other input", GREY)}
_RELATIONAL_HEAD = "relational head"
_FAINTEST = 0.15  # the strength of a link that has no effect
_ROUNDS = 4  # in which each node tries each slot of its row

Ends = tuple[str, str]  # the names of a link's lower node and its upper node


class _Look(NamedTuple):
    """A node is drawn at this level from the bottom, with this entry in the legend and this colour."""

    level: int
    kind: str
    colour: str


def diagram(edges: pd.DataFrame, title: str, n_layers: int, n_sensory: int, streams: bool, column: str) -> Network:
    """Draw a table of edges, which has the columns sender, receiver and effect. Widths show `column`."""
    receivers = [split_receiver(name) for name in edges.receiver]  # each one's node, and which input of that it is
    ends = [(sender, node) for sender, (node, _) in zip(edges.sender, receivers, strict=True)]
    looks = {name: _look_of(name, n_layers, n_sensory, streams) for pair in ends for name in pair}
    shared = _shared_by_heads(looks)
    places = _lay_out({name: look.level for name, look in looks.items()}, [*ends, *shared])

    values = edges[column].astype(float)
    sizes = values.abs().fillna(0)
    largest = sizes.max() or 1.0
    values_are_tiny = are_tiny(values)
    links = []
    for edge, (node, part), value, size in zip(edges.itertuples(), receivers, values, sizes, strict=True):
        kind, colour = _INPUTS[part]
        strength = _FAINTEST + (1 - _FAINTEST) * size / largest
        label = f"{edge.sender} → {edge.receiver}\n{words(column)}: {number(value, values_are_tiny)}"
        links.append(Link(places[edge.sender], places[node], kind, colour, strength, edge.effect > 0, label))
    links += [Link(places[name], places[head], "shared by a layer's heads", ORANGE, _FAINTEST) for name, head in shared]
    nodes = [Node(_shortened(name), places[name], look.kind, look.colour) for name, look in looks.items()]
    return Network(title=title, nodes=nodes, links=links)


def _shortened(name: str) -> str:
    return re.sub("(rel|sym)[a-z]+", r"\1", name)


def _look_of(name: str, n_layers: int, n_sensory: int, streams: bool) -> _Look:
    """A layer has three levels: its relations and symbols, its heads, and its MLP."""
    if name == "embed":
        return _Look(-1, "", BLACK)
    if name == "logits":
        return _Look(3 * n_layers, "", BLACK)
    layer, *head = map(int, re.findall(r"\d+", name))
    if name.startswith("mlp"):
        return _Look(3 * layer + 2, "", GREY)
    if not head:
        return _Look(3 * layer, "", ORANGE)
    if head[0] >= n_sensory:
        return _Look(3 * layer + 1, _RELATIONAL_HEAD, VERMILION)
    return _Look(3 * layer + 1, "sensory head" if streams else "head", BLUE)


def _shared_by_heads(looks: Mapping[str, _Look]) -> list[Ends]:
    """Join a layer's relations and symbols to its relational heads, through which they reach the residual stream."""
    heads = [name for name, look in looks.items() if look.kind == _RELATIONAL_HEAD]
    shared = []
    for name, look in looks.items():
        if name.startswith(("relations", "symbols")):
            shared += [(name, head) for head in heads if looks[head].level == look.level + 1]
    return shared


def _lay_out(levels: Mapping[str, int], links: Sequence[Ends]) -> dict[str, tuple[float, float]]:
    """Give a row to each level that has a node. Nodes move toward their neighbours, and away from passing links."""
    row_of_level = {level: row for row, level in enumerate(sorted(set(levels.values())))}
    rows = {name: row_of_level[level] for name, level in levels.items()}
    widest = max(Counter(rows.values()).values())
    slots = np.linspace(0.1, 0.9, max(5, widest))

    across: dict[str, float] = {}
    n_placed: Counter[int] = Counter()
    for name, row in rows.items():
        across[name] = slots[n_placed[row]]
        n_placed[row] += 1

    clutter = _clutter(rows, across, links)
    for _, name, slot in itertools.product(range(_ROUNDS), rows, slots):
        moved = _with_node_at(slot, name, rows, across)
        clutter_if_moved = _clutter(rows, moved, links)
        if clutter_if_moved < clutter:
            across = moved
            clutter = clutter_if_moved
    return {name: (float(across[name]), float(row)) for name, row in rows.items()}


def _with_node_at(slot: float, name: str, rows: Mapping[str, int], across: Mapping[str, float]) -> dict[str, float]:
    """Move a node to a slot of its row. A node that was there takes its old slot."""
    moved = dict(across)
    for other, row in rows.items():
        if row == rows[name] and across[other] == slot:
            moved[other] = across[name]
    moved[name] = slot
    return moved


def _clutter(rows: Mapping[str, int], across: Mapping[str, float], links: Sequence[Ends]) -> float:
    """Score a layout by how slanted its links are, how many nodes they run over, and how far it is off centre."""
    slant = sum((across[low] - across[high]) ** 2 for low, high in links)
    n_run_over = 0
    for low, high in links:
        for name, row in rows.items():
            if rows[low] < row < rows[high]:
                link_in_row = np.interp(row, (rows[low], rows[high]), (across[low], across[high]))
                if abs(link_in_row - across[name]) < 0.1:
                    n_run_over += 1
    off_centre = sum((place - 0.5) ** 2 for place in across.values())
    return float(slant + 0.5 * n_run_over + 0.05 * off_centre)
