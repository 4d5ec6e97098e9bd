"""The contents of a graph's page, from its tables alone."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from interp.analyses.graphs import wording
from interp.engine.frozen import FEATURE, LOGIT, TOKEN
from interp.plots.graph import render
from interp.plots.maps import visible
from interp.results.tables import Tables

BUDGET = 7_500_000  # bytes, so that a page stays under 8 MB
_PAIR_TABLES = ("relation_pairs", "score_pairs")
_MOST_NODES = 4000  # besides the tokens and the logits
_LISTED_EDGES = 12  # into each node, and out of it
_LEADING_EDGES = 3000  # of the whole graph, besides those
_ACTIVE_POSITIONS = 30  # of each feature in the prompt
_LONGEST_TOKEN = 40  # characters


def render_page(tables: Tables) -> str:
    """Make the page. If all the nodes would not fit in it, the least influential are left out, and it says so."""
    most_nodes = _MOST_NODES
    page = render(_contents(tables, most_nodes))
    while len(page.encode()) > BUDGET and most_nodes:
        most_nodes //= 2
        page = render(_contents(tables, most_nodes))
    return page


def _contents(tables: Tables, most_nodes: int) -> dict[str, Any]:
    all_nodes = tables["graph_nodes"].sort_values("influence", ascending=False, kind="stable")
    is_an_end = all_nodes.kind.isin([TOKEN, LOGIT])
    nodes = all_nodes[is_an_end | ((~is_an_end).cumsum() <= most_nodes)]
    indices = {name: index for index, name in enumerate(nodes.node)}
    (summary,) = tables["graph_summary"].itertuples()
    checks = wording.checks(summary)
    if len(nodes) < len(all_nodes):
        checks.append(f"This page has the leading {len(nodes):,} of the {len(all_nodes):,} nodes in the tables.")
    return {
        "heading": wording.heading(summary),
        "checks": checks,
        "answer": _shown(summary.answer),
        "scanned": "graph_examples" in tables,
        "nodes": [_describe_node(node) for node in nodes.itertuples()],
        "edges": _edges(tables["graph_edges"], indices),
        "features": _features(tables, nodes[nodes.kind == FEATURE]),
        "comparisons": _comparisons(tables),
    }


def _shown(token: str) -> str:
    return visible(token)[:_LONGEST_TOKEN]


def _rounded(value: Any) -> float | None:
    return None if pd.isna(value) else float(f"{value:.4g}")


def _describe_node(node: Any) -> dict[str, Any]:
    numbers = ("activation", "influence", "predicted", "effect", "probability", "bias")
    return {
        "name": node.node,
        "kind": node.kind,
        "layer": None if pd.isna(node.layer) else int(node.layer),
        "unit": None if pd.isna(node.unit) else int(node.unit),
        "position": int(node.position),
        "token": _shown(node.token),
        "misleads": bool(node.misleads),
        **{name: _rounded(getattr(node, name)) for name in numbers},
    }


def _edges(edges: pd.DataFrame, indices: dict[str, int]) -> list[list[Any]]:
    """List the leading edges and each node's strongest, by their influence, as [sender, receiver, weight]."""
    edges = edges.assign(sender=edges.sender.map(indices), receiver=edges.receiver.map(indices)).dropna()
    sizes = edges.weight.abs()
    is_kept = edges.influence.rank(method="first", ascending=False) <= _LEADING_EDGES
    for end in (edges.sender, edges.receiver):
        is_kept |= sizes.groupby(end).rank(method="first", ascending=False) <= _LISTED_EDGES
    kept = edges[is_kept].sort_values("influence", ascending=False, kind="stable")
    return [[int(edge.sender), int(edge.receiver), _rounded(edge.weight)] for edge in kept.itertuples()]


def _features(tables: Tables, nodes: pd.DataFrame) -> dict[str, dict[str, Any]]:
    """Describe each feature under its layer and unit, such as `1:204`."""
    features: dict[str, dict[str, Any]] = {}
    for node in nodes.itertuples():
        features[f"{node.layer}:{node.unit}"] = {"promotes": [], "suppresses": [], "activity": [], "examples": {}}

    def with_features(rows: pd.DataFrame) -> Iterable[tuple[Any, dict[str, Any]]]:
        for row in rows.itertuples():
            if feature := features.get(f"{row.layer}:{row.unit}"):
                yield row, feature

    for row, feature in with_features(tables["graph_promoted"]):
        feature["promotes" if row.rank > 0 else "suppresses"].append(_shown(row.token))
    activity = tables["graph_activity"].sort_values("activation", ascending=False)
    for row, feature in with_features(activity.groupby(["layer", "unit"]).head(_ACTIVE_POSITIONS)):
        feature["activity"].append([int(row.position), _rounded(row.activation)])
    for row, feature in with_features(tables.get("graph_examples", pd.DataFrame())):
        feature["examples"].setdefault(int(row.rank), []).append([_shown(row.token), _rounded(row.value)])
    return features


def _comparisons(tables: Tables) -> list[dict[str, Any]]:
    comparisons = []
    for name in _PAIR_TABLES:
        for rows in wording.by_comparison(tables[name]) if name in tables else ():
            first = next(rows.itertuples())
            comparison = {
                "name": wording.comparison_name(name, first),
                "value": _rounded(first.value),
                "effect": _rounded(first.effect),
                "pairs": [[pair.query_node, pair.key_node, _rounded(pair.weight)] for pair in rows.itertuples()],
            }
            comparisons.append(comparison)
    return comparisons
