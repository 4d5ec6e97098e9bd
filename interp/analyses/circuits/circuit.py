"""Which edges carry a behaviour, and how much of it do they give alone?"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Unpack

import numpy as np
import pandas as pd

from interp import stats
from interp.analyses.circuits.choice import STEPS, Choice, by_effects, by_learning
from interp.analyses.circuits.curves import curves, random_order, score_circuits
from interp.analyses.circuits.diagram import diagram
from interp.analyses.circuits.edge_lists import EdgesLike, parse_edges
from interp.analyses.pairs import find_pairs
from interp.analyses.wording import describe_donors, describe_scores
from interp.arguments import Count, Pairs, Shots
from interp.data.columns import Data, Renaming
from interp.data.dataset import Dataset
from interp.data.options import Shared
from interp.data.sampler import Stage
from interp.engine.edges import Graph
from interp.engine.experiment import Experiment
from interp.engine.sweep import Method, full_effects, require_method
from interp.errors import InterpError
from interp.metrics import ACCURACY, Metric, MetricLike
from interp.plots.evidence import is_estimated
from interp.plots.facets import by_model
from interp.plots.figure import Figure
from interp.plots.wording import words
from interp.results.catalogue import chart
from interp.results.declaration import analysis, run_analysis
from interp.results.effects import effects_table
from interp.results.overview import Printed
from interp.results.result import Result
from interp.results.session import Models
from interp.results.statements import setup_table
from interp.results.summaries import per_prompt, with_unit_columns
from interp.results.tables import Tables

_DRAWN_EDGES = 30
_ONE_EDGE = "each edge is patched in turn, at all positions: its receiver reads its sender's output from the donor"
_OTHER_EDGES = "every edge outside the circuit is patched, at all positions"


@analysis(
    tables={
        "circuit": "rule sender receiver",
        "circuit_faithfulness": "rule edges",
        "circuit_growth": "rule pairs",
        "circuit_mib": "rule share",
        "circuit_summary": "",
        "circuit_setup": "",
        "circuit_faithfulness_setup": "",
    },
    printed=Printed(
        "model sender receiver metric n clusters baseline effect effect_normalised p_fwer method stability score",
        "rule == 'all' and in_circuit",
    ),
    excludes={"edges": "curve steps"},
)
def circuit(
    model: Models,
    *,
    method: Method | Literal["learned"] | None = None,
    metric: MetricLike = "margin",
    size: Count | None = None,
    steps: Count | None = None,
    greedy: bool = False,
    edges: EdgesLike | None = None,
    curve: bool = True,
    data: Data | None = None,
    columns: Renaming | None = None,
    stage: Stage | None = None,
    shots: Shots = 4,
    pairs: Pairs = 32,
    unfiltered: bool = False,
    **options: Unpack[Shared],
) -> Result:
    """Score every edge of a model, choose a circuit, and measure how faithful it is on held-out pairs.

    Whatever method ranks the edges, each edge of the circuit is then measured exactly.

    An edge's effect is the change in the metric when one receiver reads one sender's output from the donor, and
    everything later is recomputed. Senders are `embed`, a head (`9.6`) and an MLP (`mlp3`). Receivers are `9.6.q`,
    `9.6.k`, `9.6.v`, `mlp3` and `logits`; in a DAT also `relations1.q`, `relations1.k` and `symbols1`.

    Args:
        method: `exact`; `gradient`; `integrated`, which averages the gradient over five points; `screen`, which
            makes the largest of those estimates exact (three times the circuit's size), and checks a sample of the
            rest; or `learned`, which trains a ranking until its first edges give the whole model's predictions. That
            keeps a third of the pairs apart, and all of its tables are from those. By default `integrated`, or for
            named `edges`, `screen`.
        size: How many edges the circuit has. By default a thirtieth of all, from 30 to 1,000.
        steps: Of learning, each on eight pairs. By default 200.
        greedy: Grow the circuit from the logits, so that every edge leads there. Otherwise take the largest effects.
        edges: Score only these, and skip the curve: pairs such as `("8.6", "9.9.q")`, or text such as
            `8.6->9.9.q,9.9->logits`.
        curve: Measure faithfulness.
        stage: Without data, which of the task's pairs. For `induction` (the default) and `abstraction`, the donor has
            the same query under the other rule. For `retrieval`, it has another query.

    Returns:
        `circuit`: each edge's `effect`, its `method`, its `rank`, whether it is `in_circuit`, and its `stability`, the
        share of resamples of the pairs in which it is. A learned circuit has each edge's `score` in place of that.
        Only measured edges have an interval and a `p_fwer`. `estimate` is the effect that gradients predicted.
        `circuit_faithfulness`: by the number of `edges`, the `faithfulness`, the `kl` from the whole model, and the
        faithfulness of as many `random` edges. `circuit_growth`: faithfulness by the number of `pairs` that ranked
        them. `circuit_mib`: the same at MIB's sizes. `circuit_summary`: MIB's `cmd` and `cpr`, the model's shape and,
        for a screen, how many of the circuit's edges it may have `missed`. `circuit_setup` and
        `circuit_faithfulness_setup`: what was patched and scored, in words. The result has `to_networkx` and `to_mib`.

    Example:
        >>> import interp
        >>> result = interp.circuit("dat-tiny", shots=2, pairs=8, method="integrated", size=20)
        >>> result.to_networkx().number_of_edges()
        20
    """
    measured = Metric.of(metric)
    named = None if edges is None else parse_edges(edges)
    if not method:
        method = "integrated" if named is None and measured != ACCURACY else "screen"
    learns = method == "learned"
    require_method([measured], "integrated" if learns else method)
    _refuse_unused(method, {"edges": named, "greedy": greedy} if learns else {"steps": steps})

    def analyse(experiment: Experiment) -> Tables:
        graph = Graph(experiment.model)
        links = graph.links if named is None else named.links(graph)
        dataset = _pairs_for_edges(experiment, stage, shots, pairs, unfiltered, measured)
        usual_size = len(links) if named else min(1000, max(30, len(links) // 30))
        count = min(len(links), size or usual_size)
        if learns:
            choice = by_learning(experiment, graph, dataset, measured, count, steps or STEPS)
        else:
            choice = by_effects(experiment, graph, links, dataset, measured, count, method, greedy)

        tables = {"circuit": _edge_table(experiment, graph, links, choice)}
        setups = _setup("circuit", _ONE_EDGE, dataset, measured)
        areas: dict[str, Any] = {}
        if curve and named is None:
            if folds := choice.folds():
                curve_tables, areas = curves(experiment, graph, dataset, measured, folds, count)
                tables |= curve_tables
                setups |= _setup("circuit_faithfulness", _OTHER_EDGES, dataset, measured)
            else:
                experiment.note("faithfulness needs at least two independent pairs, so that one can be held out.")
        tables["circuit_summary"] = _summary(experiment, choice).assign(**areas)
        return tables | setups

    return run_analysis(analyse)


@analysis(
    tables={"faithfulness": "rule", "faithfulness_prompts": "trial", "faithfulness_setup": ""},
    printed=Printed("model rule edges n clusters faithfulness kl random circuit whole empty"),
)
def faithfulness(
    model: Models,
    *,
    edges: EdgesLike,
    metric: MetricLike = "margin",
    data: Data | None = None,
    columns: Renaming | None = None,
    stage: Stage | None = None,
    shots: Shots = 4,
    pairs: Pairs = 32,
    unfiltered: bool = False,
    **options: Unpack[Shared],
) -> Result:
    """Measure how much of a behaviour your own list of edges gives alone.

    Every other edge reads the donor's output. Faithfulness is (circuit − empty) / (whole − empty), in the metric. Use
    pairs that did not choose the edges.

    Args:
        edges: Pairs such as `("8.6", "9.9.q")`; text such as `8.6->9.9.q,9.9->logits`; the result of `interp.circuit`,
            which explains the names; your own table with the columns sender, receiver and perhaps in_circuit; a
            circuit's whole table, for the rows that are `in_circuit`; or a circuit in MIB's JSON.
        stage: Without data, which of the task's pairs. For `induction` (the default) and `abstraction`, the donor has
            the same query under the other rule. For `retrieval`, it has another query.

    Returns:
        `faithfulness`: for each rule, the metric of the `circuit`, the `whole` model and the `empty` circuit; the
        `faithfulness`, and that of as many `random` edges; and the circuit's `kl` from the whole model.
        `faithfulness_prompts`: the metrics and KL for each pair. `faithfulness_setup`: what was patched and scored,
        in words.

    Example:
        >>> import interp
        >>> interp.faithfulness("dat-tiny", edges=[("embed", "logits")], pairs=8).table.edges.tolist()
        [1, 1, 1]
    """
    measured = Metric.of(metric)
    named = parse_edges(edges, may_be_empty=True)

    def analyse(experiment: Experiment) -> Tables:
        graph = Graph(experiment.model)
        links = named.links(graph)
        dataset = _pairs_for_edges(experiment, stage, shots, pairs, unfiltered, measured)
        circuits = {
            "given": [np.reshape(links, (-1, 2)).astype(int)],
            "random": [random_order(graph, experiment.options.seed)[: len(links)]],
        }
        every_pair = np.ones(len(dataset), dtype=bool)
        scored = score_circuits(experiment, graph, dataset, measured, [(every_pair, circuits)])

        units = pd.DataFrame({"edges": [len(links)]})
        of_circuit, kl = scored.circuits["given"][:, 0].T
        values = {"whole": scored.whole, "empty": scored.empty, "circuit": of_circuit, "kl": kl}
        return {
            "faithfulness": scored.table("given", units, random="random"),
            "faithfulness_prompts": per_prompt(dataset.trials, units, values),
            **_setup("faithfulness", _OTHER_EDGES, dataset, measured),
        }

    return run_analysis(analyse)


def _refuse_unused(method: str, arguments: Mapping[str, object]) -> None:
    """Refuse any of these arguments that was given, since the method has no use for them."""
    for name, value in arguments.items():
        if value:
            raise InterpError(f"{name} has no effect with the method {method}. Leave it out.")


def _pairs_for_edges(
    experiment: Experiment, stage: str | None, shots: int, count: int, unfiltered: bool, metric: Metric
) -> Dataset:
    """Find pairs whose donors have another answer, so that a circuit with no edges gives that answer."""
    pairs = find_pairs(experiment, stage, shots, count, unfiltered, ("donor", *metric.reads))
    return pairs.with_counterfactual_donors()


def _setup(described: str, edit: str, pairs: Dataset, metric: Metric) -> Tables:
    return setup_table(described, edit=edit, donor=describe_donors(pairs), score=describe_scores([metric]))


def _edge_table(experiment: Experiment, graph: Graph, links: Sequence[tuple[int, int]], choice: Choice) -> pd.DataFrame:
    """Make a row for each rule and edge, in the order of the edges' ranks."""
    senders, receivers = np.transpose(links)
    sender_names = np.array(graph.senders, dtype=object)
    receiver_names = np.array([receiver.name for receiver in graph.receivers], dtype=object)
    names = pd.DataFrame({"sender": sender_names[senders], "receiver": receiver_names[receivers]})
    swept = choice.swept
    table = effects_table(swept, names, full_effects(experiment, swept))
    in_circuit = np.isin(np.arange(len(links)), choice.chosen)
    table = with_unit_columns(table, method=swept.methods, rank=choice.ranks, in_circuit=in_circuit, **choice.columns)
    return table.sort_values("rank", kind="stable", ignore_index=True)


def _summary(experiment: Experiment, choice: Choice) -> pd.DataFrame:
    """Describe the model and its circuit in one row. For a screen, estimate how many edges it missed."""
    cfg = experiment.model.cfg
    swept = choice.swept
    strengths = np.abs(swept.effects.mean(0))
    weakest = strengths[choice.chosen].min(initial=np.inf)
    n_exact = int(swept.is_measured.sum())
    row: dict[str, Any] = {
        "layers": cfg.n_layers,
        "heads": cfg.n_heads,
        "sensory_heads": cfg.sensory.n_heads,
        "d_model": cfg.d_model,
        "parallel": cfg.parallel,
        "metric": swept.metrics[0].name,
        "n": len(swept.dataset),
        "edges": len(strengths),
        "size": len(choice.chosen),
        "weakest": weakest,
        "exact": n_exact,
    }
    if choice.sample:
        # The share of the sample that is as strong as the circuit's weakest edge, applied to the unchecked edges.
        share = stats.proportion(strengths[choice.sample] >= weakest, choice.sample)
        missed, low, high = np.multiply([share.value, *share.interval()], len(strengths) - n_exact)
        row |= {"missed": missed, "missed_low": low, "missed_high": high, "checked": len(choice.sample)}
    return pd.DataFrame([row])


@chart("circuit", "circuit")
def draw_circuit(tables: Mapping[str, pd.DataFrame], column: str = "effect") -> Figure:
    """Draw a diagram of each model's strongest edges."""
    edges = tables["circuit"].query("rule == 'all'")
    has_streams = bool(tables["circuit_summary"].eval("sensory_heads < heads").any())
    panels = []
    for summary in tables["circuit_summary"].itertuples():
        rows = edges[(edges.model == summary.model) & edges.in_circuit]
        strongest = rows.loc[rows.effect.abs().nlargest(_DRAWN_EDGES).index]
        title = f"{summary.model}\n{len(strongest)} of {summary.edges:,} edges, {summary.n} pairs"
        panels.append(diagram(strongest, title, summary.layers, summary.sensory_heads, has_streams, column))
    width = "effect when the receiver reads that sender from the donor prompt" if column == "effect" else words(column)
    caption = (
        "The circuit's strongest edges, from the embedding at the bottom to the logits. Width is the size of the "
        f"{width}. Dashed edges raise the metric when patched, so they work against the answer."
    )
    if is_estimated(edges[edges.in_circuit]).any():  # as in a run that an earlier release saved
        caption += " These effects are estimates from gradients, and were not measured."
    if any(link.kind == "shared by a layer's heads" for panel in panels for link in panel.links):
        caption += " A layer's relations (rel) and symbols (sym) serve all of its relational heads."
    return by_model("Circuit", caption, panels, note="" if column == "effect" else f"width shows the {width}")
