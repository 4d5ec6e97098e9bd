"""A graph's figures for print: its leading nodes, its predictions against the exact effects, and its pairs."""

import itertools
import math
from collections import Counter
from typing import Any

import pandas as pd

from interp.analyses.graphs import wording
from interp.analyses.graphs.tables import MISLEADING_GAP
from interp.engine.frozen import ERROR, FEATURE, LOGIT, SYMBOL, TOKEN
from interp.plots.figure import Figure
from interp.plots.maps import visible
from interp.plots.panels import (
    BLACK,
    BLUE,
    GREEN,
    GREY,
    PURPLE,
    VERMILION,
    Intervals,
    Link,
    Marker,
    Network,
    Node,
    Plot,
    Series,
)
from interp.plots.wording import number
from interp.results.catalogue import chart
from interp.results.tables import Tables

# What fits on a page and can still be read
_MOST_NODES = 18  # besides the tokens and the logits
_MOST_SLOTS = 12  # across the page. A token takes as many as it has nodes in one layer
_MOST_IN_A_CELL = 3
_LARGEST_EFFECTS = 2  # nodes that are drawn for their exact effects, whatever their influence
_MOST_LOGITS = 3
_MOST_LINKS = 36
_LONGEST_TOKEN = 7  # characters
_CHARACTERS_ACROSS = 48  # a single column
_MOST_COMPARISONS = 4
_LEAST_INFLUENCE = 0.03  # of a node that is drawn, relative to the leading one

# In rows
_BETWEEN_LEVELS = 1.4
_RISE = 0.7
_RISE_OF_TOKENS = 1.05

_FAINTEST = 0.1  # the strength of the weakest link
_COLOURS = {TOKEN: BLACK, FEATURE: GREEN, ERROR: GREY, SYMBOL: PURPLE, LOGIT: BLACK}
_MARKERS: dict[str, Marker] = {TOKEN: "triangle", FEATURE: "circle", ERROR: "diamond", SYMBOL: "square"}
_MISLEADS = f"the two differ by more than {MISLEADING_GAP} and by more than half of the larger"


@chart("graph", "graph_nodes")
def draw_graph(tables: Tables) -> Figure:
    all_summaries = tables["graph_summary"]
    summaries = list(all_summaries[all_summaries.model.isin(tables["graph_nodes"].model)].itertuples())
    panels = []
    for summary in summaries:
        nodes, edges = (tables[name][tables[name].model == summary.model] for name in ("graph_nodes", "graph_edges"))
        panels.append(_network(nodes, edges, wording.heading(summary) if len(summaries) > 1 else ""))
    caption = (
        "The leading nodes, by token from left to right and by layer from the bottom. A token has its position below "
        "it, and 1:204 is feature 204 of layer 1. An edge is as wide as its influence."
    )
    if any(summary.measured_nodes for summary in summaries):
        caption += f" A star marks a node whose exact effect contradicts the graph's prediction: {_MISLEADS}."
    if len(summaries) > 1:
        return Figure("Attribution graphs", caption, panels, 1)
    return Figure(wording.heading(summaries[0]), " ".join([caption, *wording.checks(summaries[0])]), panels, 1)


def _network(nodes: pd.DataFrame, edges: pd.DataFrame, title: str) -> Network:
    drawn = _nodes_to_draw(nodes)
    places = _lay_out(drawn)
    edges = edges[edges.sender.isin(places) & edges.receiver.isin(places)]
    edges = edges.sort_values("influence", ascending=False, kind="stable")
    # Every node keeps its leading edge in and out, so that none seems to hang loose.
    is_leading = ~edges.sender.duplicated() | ~edges.receiver.duplicated()
    edges = edges[is_leading | ((~is_leading).cumsum() <= _MOST_LINKS - is_leading.sum())]

    largest = edges.influence.max() or 1.0
    links = []
    for edge in edges[::-1].itertuples():  # the strongest on top
        kind, colour = ("raises", BLUE) if edge.weight > 0 else ("lowers (dashed)", VERMILION)
        strength = _FAINTEST + (1 - _FAINTEST) * edge.influence / largest
        label = f"{edge.sender} → {edge.receiver}\nweight: {number(edge.weight)}"
        links.append(Link(places[edge.sender], places[edge.receiver], kind, colour, strength, edge.weight < 0, label))
    boxes = []
    for node in drawn:
        legend_entry = "" if node.kind in (TOKEN, LOGIT) else node.kind
        boxes.append(Node(_label(node), places[node.node], legend_entry, _COLOURS[node.kind]))
    return Network(title=title, nodes=boxes, links=links)


def _nodes_to_draw(nodes: pd.DataFrame) -> list[Any]:
    """Take nodes by their influence, while there is room for them. Each position that is used gets its token."""
    by_influence = nodes.sort_values("influence", ascending=False, kind="stable")
    logits = list(by_influence[by_influence.kind == LOGIT].head(_MOST_LOGITS).itertuples())
    senders = by_influence[by_influence.kind != LOGIT]
    has_large_effect = senders.effect.abs().rank(method="first", ascending=False) <= _LARGEST_EFFECTS
    is_influential = senders.influence >= _LEAST_INFLUENCE * senders.influence.max()
    slots = Counter({logit.position: 1 for logit in logits})  # by position
    in_cell: Counter[tuple[float, int]] = Counter()
    inner = []
    for node in pd.concat([senders[has_large_effect], senders[is_influential & ~has_large_effect]]).itertuples():
        cell = _level(node), node.position
        with_node = slots | Counter({node.position: in_cell[cell] + 1})
        if with_node.total() > _MOST_SLOTS or in_cell[cell] == _MOST_IN_A_CELL:
            continue
        slots = with_node
        in_cell[cell] += 1
        if node.kind != TOKEN:
            inner.append(node)
        if len(inner) == _MOST_NODES:
            break
    tokens = nodes[(nodes.kind == TOKEN) & nodes.position.isin(list(slots))]
    return [*tokens.itertuples(), *inner, *logits]


def _level(node: Any) -> float:
    """Order the nodes from the bottom. A layer's symbols come before its MLP."""
    if node.kind == TOKEN:
        return -1
    return node.layer if node.kind == SYMBOL else node.layer + 0.5


def _lay_out(nodes: list[Any]) -> dict[str, tuple[float, float]]:
    """Give each level a row, and each position as many slots as its fullest cell needs. The logits are at the top."""
    logits = [node for node in nodes if node.kind == LOGIT]
    cells: dict[tuple[float, int], list[Any]] = {}
    for node in nodes:
        if node.kind != LOGIT:
            cells.setdefault((_level(node), node.position), []).append(node)
    widths: Counter[int] = Counter()
    for (_, position), members in cells.items():
        widths[position] = max(widths[position], len(members))
    n_slots = max(widths.total(), 2 * len(logits), 1)

    places = {}
    row = 0.2  # a token's box is two lines high
    for level in sorted({level for level, _ in cells}):
        in_row = []
        left = n_slots - widths.total()
        for position, width in sorted(widths.items()):
            members = cells.get((level, position), [])
            first_slot = left + (width - len(members)) / 2
            in_row += [(node, (first_slot + index + 0.5) / n_slots) for index, node in enumerate(members)]
            left += width
        rises = _rises(in_row, _RISE_OF_TOKENS if level < 0 else _RISE)
        for (node, x), rise in zip(in_row, rises, strict=True):
            places[node.node] = x, row + rise
        row += max(rises) + _BETWEEN_LEVELS
    top_row = float(math.ceil(row))
    return places | {node.node: (1 - (2 * index + 1) / n_slots, top_row) for index, node in enumerate(logits)}


def _rises(in_row: list[tuple[Any, float]], rise: float) -> list[float]:
    """Raise each node of a row whose label would touch its neighbour's in a narrow figure. Each comes with its x."""
    rises = [0.0]
    for (previous, previous_x), (node, x) in itertools.pairwise(in_row):
        lengths = [max(map(len, _label(neighbour).splitlines())) for neighbour in (previous, node)]
        would_touch = sum(lengths) / 2 + 1 > (x - previous_x) * _CHARACTERS_ACROSS
        rises.append(rise if would_touch and not rises[-1] else 0.0)
    return rises


def _label(node: Any) -> str:
    token = visible(node.token)
    if len(token) > _LONGEST_TOKEN:
        token = f"{token[: _LONGEST_TOKEN - 1]}…"
    star = "*" if node.misleads else ""
    labels = {
        TOKEN: f"{token}{star}\n{node.position}",
        FEATURE: f"{node.layer}:{node.unit}{star}",
        ERROR: f"err {node.layer}{star}",
        SYMBOL: f"sym {node.layer}{star}",
        LOGIT: f"→ {token}",
    }
    return labels[node.kind]


@chart("graph-check", "graph_nodes", when=lambda nodes: nodes.effect.notna().any())
def draw_check(table: pd.DataFrame) -> Figure:
    panels = []
    for model, nodes in table.dropna(subset="effect").groupby("model", sort=False, observed=True):
        reach = [nodes[["predicted", "effect"]].min(axis=None), nodes[["predicted", "effect"]].max(axis=None)]
        series = [Series("equal", reach, reach, GREY, marker="none", line="dashed")]
        for kind, marker in _MARKERS.items():
            rows = nodes[nodes.kind == kind]
            if len(rows):
                labels = rows.node.tolist()
                series.append(Series(kind, rows.predicted, rows.effect, _COLOURS[kind], marker=marker, labels=labels))
        panels.append(Plot(title=model, x_label="predicted", y_label="exact effect", series=series, zero_lines=True))
    caption = "Each point is a node. The further it is from the diagonal, the more the frozen graph misleads about it."
    return Figure("The graph's predictions against exact effects", caption, panels, min(2, len(panels)))


@chart("relation-pairs", "relation_pairs")
def draw_relation_pairs(table: pd.DataFrame) -> Figure:
    return _draw_pairs("relation_pairs", table, "What the relations compare")


@chart("score-pairs", "score_pairs")
def draw_score_pairs(table: pd.DataFrame) -> Figure:
    return _draw_pairs("score_pairs", table, "Why the heads look where they do")


def _draw_pairs(name: str, table: pd.DataFrame, title: str) -> Figure:
    panels = []
    for model, of_model in table.groupby("model", sort=False, observed=True):
        for rows in wording.by_comparison(of_model)[:_MOST_COMPARISONS]:
            first = next(rows.itertuples())
            names = [f"{pair.query_node} × {pair.key_node}" for pair in rows[:-1].itertuples()]
            heading = f"{wording.comparison_name(name, first)}: {number(first.value)}"
            if table.model.nunique() > 1:
                heading = f"{model}: {heading}"
            series = [Series("", range(len(rows)), rows.weight, BLUE)]
            panels.append(Intervals(title=heading, x_label="weight", names=[*names, "all other pairs"], series=series))
    caption = "Each row pairs a node that the query reads with one that the key reads. A panel's rows sum to its value."
    return Figure(title, caption, panels, 1)
