"""Laying a circuit out as a graph."""

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd

from interp.plots.panels import BLACK, BLUE, GREEN, GREY, ORANGE, PURPLE, SKY, VERMILION, Link, Network, Node
from interp.plots.wording import are_tiny, number
from interp.results.graphs import split_receiver

_INPUTS = {"q": ("query", GREEN), "k": ("key", PURPLE), "v": ("value", SKY), "": ("other input", GREY)}


def diagram(edges: pd.DataFrame, title: str, n_layers: int, n_sensory: int, streams: bool) -> Network:
    ends = list(map(split_receiver, edges.receiver))
    pairs = [(sender, node) for sender, (node, _) in zip(edges.sender, ends, strict=True)]
    described = {name: _describe(name, n_layers, n_sensory, streams) for pair in pairs for name in pair}
    # A layer's relations and symbols reach the residual stream through its relational heads.
    shared = [
        (name, head)
        for name, (level, _, _) in described.items()
        for head, (above, kind, _) in described.items()
        if name.startswith(("relations", "symbols")) and kind == "relational head" and above == level + 1
    ]
    places = _lay_out({name: level for name, (level, _, _) in described.items()}, [*pairs, *shared])
    largest = edges.effect.abs().max() or 1.0
    links = [
        Link(
            places[sender],
            places[node],
            *_INPUTS[part],
            0.15 + 0.85 * abs(effect) / largest,
            effect > 0,
            f"{sender} → {name}\neffect: {number(effect, are_tiny(edges.effect))}",
        )
        for (sender, node), (_, part), effect, name in zip(pairs, ends, edges.effect, edges.receiver, strict=True)
    ]
    links += [Link(places[name], places[head], "shared by a layer's heads", ORANGE, 0.15) for name, head in shared]
    nodes = [
        Node(re.sub("(rel|sym)[a-z]+", r"\1", name), places[name], kind, colour)
        for name, (_, kind, colour) in described.items()
    ]
    return Network(title=title, nodes=nodes, links=links)


def _describe(name: str, n_layers: int, n_sensory: int, streams: bool) -> tuple[int, str, str]:
    """A node's level from the bottom, its kind and its colour."""
    if name in ("embed", "logits"):
        return -1 if name == "embed" else 3 * n_layers, "", BLACK
    layer, *head = map(int, re.findall(r"\d+", name))
    if name.startswith("mlp"):
        return 3 * layer + 2, "", GREY
    if not head:
        return 3 * layer, "", ORANGE
    if head[0] >= n_sensory:
        return 3 * layer + 1, "relational head", VERMILION
    return 3 * layer + 1, "sensory head" if streams else "head", BLUE


def _lay_out(levels: Mapping[str, int], pairs: list[tuple[str, str]]) -> dict[str, tuple[float, float]]:
    """A row for each level that has a node. Nodes move toward their neighbours, and away from edges that pass by."""
    rows = {level: row for row, level in enumerate(sorted(set(levels.values())))}
    height = {name: rows[level] for name, level in levels.items()}
    widest = max(list(height.values()).count(row) for row in rows.values())
    slots = np.linspace(0.1, 0.9, max(5, widest))
    across = {name: slots[[each for each in height if height[each] == row].index(name)] for name, row in height.items()}

    def clutter() -> float:
        length = sum((across[low] - across[high]) ** 2 for low, high in pairs)
        crossed = sum(
            abs(np.interp(row, (height[low], height[high]), (across[low], across[high])) - across[name]) < 0.1
            for low, high in pairs
            for name, row in height.items()
            if height[low] < row < height[high]
        )
        return float(length + 0.5 * crossed + 0.05 * sum((each - 0.5) ** 2 for each in across.values()))

    for name in [*height] * 4:
        for slot in slots:
            before, previous = clutter(), dict(across)
            for other in (each for each in height if height[each] == height[name] and across[each] == slot):
                across[other] = previous[name]
            across[name] = slot
            if clutter() >= before:
                across.update(previous)
    return {name: (float(across[name]), float(height[name])) for name in height}
