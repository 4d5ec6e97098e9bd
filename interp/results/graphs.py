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

    graph, edges = networkx.MultiDiGraph(), _of_model(tables, "circuit", model).query("in_circuit")
    for edge in edges.to_dict("records"):
        node, part = split_receiver(edge["receiver"])
        described = {name: edge[name] for name in ("effect", "method", "stability", "score") if name in edge}
        graph.add_edge(edge["sender"], node, key=part, **described)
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
    """The edges that are in the graph of a circuit in MIB's JSON, under our names."""
    edges, nodes = circuit.get("edges"), circuit.get("nodes", {})
    if not isinstance(edges, dict) or not all(isinstance(each, dict) and "in_graph" in each for each in edges.values()):
        raise InterpError("A circuit in JSON must be in MIB's form: under edges, each has its name and in_graph.")
    if any("neurons" in each for each in nodes.values() if isinstance(each, dict)):
        raise InterpError("This circuit chooses among neurons, and only a circuit of edges can be scored.")
    names = (re.sub(r"\ba(\d+)\.h", r"\1.", name) for name, edge in edges.items() if edge["in_graph"])
    names = (re.sub(r"<(\w)>", r".\1", re.sub(r"\bm(?=\d)", "mlp", name.replace("input", "embed"))) for name in names)
    return [name.partition("->")[::2] for name in names]


def split_receiver(receiver: str) -> tuple[str, str]:
    """`9.6.q` is the input `q` of the node `9.6`."""
    return (receiver[:-2], receiver[-1]) if receiver.endswith((".q", ".k", ".v")) else (receiver, "")


def _of_model(tables: Tables, name: str, model: str | None) -> pd.DataFrame:
    if name not in tables:
        raise InterpError("This result holds no circuit. Get one from interp.circuit.")
    rows = tables[name].query("rule == 'all'") if "rule" in tables[name] else tables[name]
    names = list(rows.model.unique())
    require_choice("model", names[0] if model is None and len(names) == 1 else model, names)
    return rows[rows.model == (model or names[0])]


def _mib_name(node: str) -> str:
    return "input" if node == "embed" else re.sub(r"^(\d+)\.", r"a\1.h", node.replace("mlp", "m"))
