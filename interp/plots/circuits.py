"""Figures of circuits: the graph, its faithfulness, pairs of heads, and subspaces."""

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd

from interp.plots.behaviour import UNIT_RANGE, counts, styles_of
from interp.plots.facets import by_model
from interp.plots.figure import Figure
from interp.plots.heads import describe_cells
from interp.plots.panels import (
    BLACK,
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PURPLE,
    SKY,
    VERMILION,
    Bars,
    ColourScale,
    Heatmap,
    Link,
    Network,
    Node,
    Plot,
    Series,
)
from interp.plots.wording import are_tiny, number

DRAWN_EDGES, _DRAWN_HEADS = 30, 24
_INPUTS = {"q": ("query", GREEN), "k": ("key", PURPLE), "v": ("value", SKY), "": ("other input", GREY)}


def circuit(tables: Mapping[str, pd.DataFrame]) -> Figure:
    edges, panels = _pooled(tables["circuit"]), []
    streams = bool(tables["circuit_summary"].eval("sensory_heads < heads").any())
    for summary in tables["circuit_summary"].itertuples():
        rows = edges[(edges.model == summary.model) & edges.in_circuit]
        strongest = rows.loc[rows.effect.abs().nlargest(DRAWN_EDGES).index]
        title = f"{summary.model}\n{len(strongest)} of {summary.edges:,} edges, {summary.n} pairs"
        panels.append(_network(strongest, title, summary.layers, summary.sensory_heads, streams))
    caption = (
        "The circuit's strongest edges, from the embedding at the bottom to the logits. Width is the size of the "
        "effect when the receiver reads that sender from the donor prompt. Dashed edges raise the metric when patched, "
        "so they work against the answer."
    )
    if any(link.kind == "shared by a layer's heads" for panel in panels for link in panel.links):
        caption += " A layer's relations (rel) and symbols (sym) serve all of its relational heads."
    return by_model("Circuit", caption, panels)


def split_receiver(receiver: str) -> tuple[str, str]:
    """`9.6.q` is the input `q` of the node `9.6`."""
    return (receiver[:-2], receiver[-1]) if receiver.endswith((".q", ".k", ".v")) else (receiver, "")


def _network(edges: pd.DataFrame, title: str, n_layers: int, n_sensory: int, streams: bool) -> Network:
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


def faithfulness(tables: Mapping[str, pd.DataFrame]) -> Figure:
    panels = []
    for name, x, label in (
        ("circuit_faithfulness", "edges", "edges in the circuit"),
        ("circuit_growth", "pairs", "pairs that ranked the edges"),
    ):
        if len(table := tables.get(name, pd.DataFrame())):
            pooled, styles = _pooled(table), styles_of(table.model)
            series = [
                Series(
                    model,
                    rows[x],
                    rows.faithfulness,
                    styles[model][0],
                    rows.faithfulness_low,
                    rows.faithfulness_high,
                    styles[model][1],
                    "solid",
                    band=True,
                )
                for model, rows in pooled.groupby("model", sort=False)
            ]
            base = 10 if x == "edges" else 2
            ticks = [base**power for power in range(20) if pooled[x].min() <= base**power <= pooled[x].max()]
            title = "" if x == "edges" else f"at {counts(pooled.edges)} edges"
            panels.append(
                Plot(title=title, x_label=label, y_label="faithfulness", series=series, log_x=True, x_ticks=ticks)
            )
    caption = (
        "How much of the difference between the prompt and its donor a circuit gives alone: 1 is the whole model, "
        f"and 0 no edges. Each of {counts(_pooled(tables['circuit_faithfulness']).n)} pairs is scored by a circuit "
        "that other pairs chose. Bands are 95% intervals."
    )
    return Figure("Faithfulness", caption, panels, len(panels))


def interactions(table: pd.DataFrame) -> Figure:
    pooled, panels = _pooled(table), []
    scale = ColourScale.fitted("interaction", [pooled.interaction.to_numpy(dtype=float)], signed=True)
    for model, rows in pooled.groupby("model", sort=False):
        both = pd.concat([rows, rows.rename(columns={"first": "second", "second": "first"})])
        strongest = both.interaction.abs().groupby(both["first"]).max().nlargest(_DRAWN_HEADS).index
        heads = sorted(strongest, key=lambda head: tuple(map(int, head.split("."))))
        names = [f"heads {first} and {second}" for first, second in zip(both["first"], both.second, strict=True)]
        both["text"] = describe_cells(both, names, "interaction", scale)
        grid, marked, texts = (
            both.pivot(index="first", columns="second", values=name).reindex(index=heads, columns=heads)
            for name in ("interaction", "significant", "text")
        )
        y, x = np.nonzero(marked.eq(True).to_numpy())
        marks = [Series("significant (two-sided)", x, y, BLACK, marker="square")] if len(x) else []
        title = f"{model}\n{len(heads)} of {both['first'].nunique()} heads"
        panels.append(
            Heatmap(
                title=title,
                x_label="head",
                y_label="head",
                values=grid.to_numpy(dtype=float),
                x_ticks=heads,
                y_ticks=heads,
                scale=scale,
                marks=marks,
                named="xy",
                descriptions=texts.to_numpy(dtype=object),
            )
        )
    caption = (
        "The effect of removing two heads together, less their separate effects, for the heads with the largest "
        "interactions. On the margin, a negative value means that one stands in for the other. Squares mark a "
        f"two-sided sign-flip test, family-wise at 0.05 over all pairs; n = {counts(pooled.n)} prompts."
    )
    return by_model("Interactions between heads", caption, panels)


def subspace(table: pd.DataFrame) -> Figure:
    panels = []
    for model, rows in _pooled(table).groupby("model", sort=False):
        series = [
            Series(name, range(len(rows)), rows[column], colour, rows[f"{column}_low"], rows[f"{column}_high"], "none")
            for column, name, colour in (
                ("flipped", "the target is the top token", BLUE),
                ("forced_choice", "the target beats the answer", SKY),
            )
        ]
        names = [each.replace(" ", "\n") for each in rows.condition]
        title = f"{model}\nrank {rows['rank'].iloc[0]}"
        panels.append(
            Bars(
                title=title,
                y_label="share of held-out pairs",
                series=series,
                categories=names,
                y_range=(0, UNIT_RANGE[1]),
            )
        )
    caption = (
        "How often patching within a subspace makes the model give the donor's target, with 95% intervals, on "
        f"{counts(_pooled(table).n)} pairs that the fit did not see. Random is the mean of random "
        "subspaces. The last two bars are the same model with untrained weights."
    )
    return by_model("A learned subspace, and its controls", caption, panels, min(2, len(panels)))


def _pooled(table: pd.DataFrame) -> pd.DataFrame:
    return table[table.rule == "all"]
