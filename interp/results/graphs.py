"""A circuit's table, in the forms that other tools read."""

import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import pandas as pd

from interp.errors import InterpError, require_choice
from interp.metrics import Metric
from interp.results.tables import Tables

if TYPE_CHECKING:
    import networkx

_MIB_NODE = re.compile(r"input|logits|m\d+|a\d+\.h\d+")


def to_networkx(tables: Tables, model: str | None) -> "networkx.MultiDiGraph":
    import networkx

    graph = networkx.MultiDiGraph()
    edges = _of_model(tables, "circuit", model).query("in_circuit")
    for edge in edges.to_dict("records"):
        node, part = split_receiver(edge["receiver"])
        attributes = {name: edge[name] for name in ("effect", "method", "stability", "score") if name in edge}
        graph.add_edge(edge["sender"], node, key=part, **attributes)
    return graph


def to_mib(tables: Tables, model: str | None) -> str:
    edges = _of_model(tables, "circuit", model)
    summary = _of_model(tables, "circuit_summary", model).iloc[0]
    if "score" not in edges:
        # MIB ranks from the highest score down, so an edge that the behaviour needs must score above zero.
        ranked_by = edges.get("estimate", edges.effect)  # so that the highest scores are the circuit's edges
        edges = edges.assign(score=Metric(summary.metric).as_harm(ranked_by))

    nodes_in_graph = {"logits": True}
    mib_edges = {}
    for sender, receiver, score, in_circuit in edges[["sender", "receiver", "score", "in_circuit"]].to_numpy().tolist():
        node, part = split_receiver(receiver)
        parent = _mib_name(sender)
        child = _mib_name(node)
        for name in (parent, child):
            if not _MIB_NODE.fullmatch(name):
                raise InterpError(
                    f"MIB knows only heads and MLPs, and {summary.model} is a DAT, with nodes such as {name}. "
                    "Export this circuit with to_networkx(), or as its table. interp.faithfulness reads that table."
                )
            nodes_in_graph[name] = nodes_in_graph.get(name, False) or in_circuit
        edge_name = f"{parent}->{child}<{part}>" if part else f"{parent}->{child}"
        mib_edges[edge_name] = {"score": score, "in_graph": in_circuit}

    cfg = {
        "n_layers": int(summary.layers),
        "n_heads": int(summary.heads),
        "d_model": int(summary.d_model),
        "parallel_attn_mlp": bool(summary.parallel),
    }
    nodes = {name: {"in_graph": in_graph} for name, in_graph in nodes_in_graph.items()}
    return json.dumps({"cfg": cfg, "nodes": nodes, "edges": mib_edges})


def from_mib(circuit: Mapping[str, Any]) -> list[tuple[str, str]]:
    """List the edges that are in the graph of a circuit in MIB's JSON, under our names."""
    edges = circuit.get("edges")
    nodes = circuit.get("nodes", {})
    if not isinstance(edges, dict) or not all(isinstance(edge, dict) and "in_graph" in edge for edge in edges.values()):
        raise InterpError("A circuit in JSON must be in MIB's form: under edges, each has its name and in_graph.")
    if any("neurons" in node for node in nodes.values() if isinstance(node, dict)):
        raise InterpError("This circuit chooses among neurons, and only a circuit of edges can be scored.")
    return [_edge_from_mib(name) for name, edge in edges.items() if edge["in_graph"]]


def _edge_from_mib(name: str) -> tuple[str, str]:
    """Turn a name such as `m0->a9.h6<q>` into our sender and receiver, here `mlp0` and `9.6.q`."""
    name = re.sub(r"\ba(\d+)\.h", r"\1.", name)  # a9.h6 becomes 9.6
    name = name.replace("input", "embed")
    name = re.sub(r"\bm(?=\d)", "mlp", name)  # m0 becomes mlp0
    name = re.sub(r"<(\w)>", r".\1", name)  # <q> becomes .q
    sender, _, receiver = name.partition("->")
    return sender, receiver


def split_receiver(receiver: str) -> tuple[str, str]:
    """Split a receiver into its node and its input, if it names one: `9.6.q` is the input `q` of the node `9.6`."""
    if receiver.endswith((".q", ".k", ".v")):
        return receiver[:-2], receiver[-1]
    return receiver, ""


def _of_model(tables: Tables, name: str, model: str | None) -> pd.DataFrame:
    if name not in tables:
        raise InterpError("This result holds no circuit. Get one from interp.circuit.")
    rows = tables[name]
    if "rule" in rows:
        rows = rows.query("rule == 'all'")
    models = list(rows.model.unique())
    if model is None and len(models) == 1:
        model = models[0]
    require_choice("model", model, models)
    return rows[rows.model == model]


def _mib_name(node: str) -> str:
    """Give MIB's name for a node: `input` for `embed`, `m0` for `mlp0`, and `a9.h6` for `9.6`."""
    if node == "embed":
        return "input"
    return re.sub(r"^(\d+)\.", r"a\1.h", node.replace("mlp", "m"))
