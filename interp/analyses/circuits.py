"""Which edges carry a behaviour, and how much of it do they give alone?"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Unpack

import numpy as np
import pandas as pd

from interp import stats
from interp.analyses.circuit_diagram import diagram
from interp.analyses.edge_choice import FOLDS, EdgesLike, Screening, best_edges, parse_edges
from interp.analyses.effects import shares_of_full_effect
from interp.analyses.pairs import find_pairs
from interp.arguments import Count, Pairs, Shots
from interp.data.columns import Data, Renaming
from interp.data.dataset import Dataset, Mask
from interp.data.options import Shared
from interp.data.sampler import Stage
from interp.engine.edges import Circuits, Edges, Graph, Link
from interp.engine.experiment import Experiment
from interp.engine.metrics import Metric, MetricLike
from interp.engine.sweep import Method, Swept, require_method, sweep
from interp.plots.facets import by_model
from interp.plots.figure import Figure
from interp.plots.panels import Plot
from interp.plots.series import counts, curve, styles_of
from interp.results.catalogue import chart
from interp.results.declaration import Printed, analysis, run_analysis
from interp.results.result import Result
from interp.results.session import Models
from interp.results.summaries import per_prompt, ranks_by_size, summarise
from interp.results.tables import Tables

_RESAMPLES, _DRAWN_EDGES = 200, 30


@analysis(
    tables={
        "circuit": "rule sender receiver",
        "circuit_faithfulness": "rule edges",
        "circuit_growth": "rule pairs",
        "circuit_summary": "",
    },
    printed=Printed(
        "model sender receiver effect effect_low effect_high method stability", "rule == 'all' and rank <= 20"
    ),
    excludes={"edges": "curve"},
)
def circuit(
    model: Models,
    *,
    method: Method = "screen",
    metric: MetricLike = "margin",
    size: Count | None = None,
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

    An edge's effect is the change in the metric when one receiver reads one sender's output from the donor, and
    everything later is recomputed. Senders are `embed`, a head (`9.6`) and an MLP (`mlp3`). Receivers are `9.6.q`,
    `9.6.k`, `9.6.v`, `mlp3` and `logits`; in a DAT also `relations1.q`, `relations1.k` and `symbols1`.

    Args:
        method: `exact`; `gradient`; `integrated`, which averages the gradient over five points; or `screen`, which
            makes the largest of those estimates exact (three times the circuit's size), and checks a sample of the
            rest.
        size: How many edges the circuit has. By default a thirtieth of all, from 30 to 1,000.
        greedy: Grow the circuit from the logits, so that every edge leads there. Otherwise take the largest effects.
        edges: Score only these, and skip the curve: pairs such as `("8.6", "9.9.q")`, or text such as
            `8.6->9.9.q,9.9->logits`.
        curve: Measure faithfulness.
        stage: Without data, which of the task's pairs. For `induction` (the default) and `abstraction`, the donor has
            the same query under the other rule. For `retrieval`, it has another query.

    Returns:
        `circuit`: each edge's `effect`, its `method`, its `rank`, whether it is `in_circuit`, and its `stability`, the
        share of resamples of the pairs in which it is. `circuit_faithfulness`: `faithfulness` by the number of `edges`.
        `circuit_growth`: the same by the number of `pairs` that ranked them. `circuit_summary`: the model's shape and,
        for a screen, how many of the circuit's edges it may have `missed`. The result has `to_networkx` and `to_mib`.

    Example:
        >>> import interp
        >>> result = interp.circuit("dat-tiny", shots=2, pairs=8, method="integrated", size=20)
        >>> result.to_networkx().number_of_edges()
        20
    """
    measured, named = Metric.of(metric), None if edges is None else parse_edges(edges)
    require_method([measured], method)

    def analyse(experiment: Experiment) -> Tables:
        graph, seed = Graph(experiment.model), experiment.options.seed
        links = graph.links if named is None else graph.find(named)
        given = find_pairs(
            experiment, stage, shots, pairs, unfiltered, ("donor", *measured.reads)
        ).with_counterfactual_donors()
        count = min(len(links), size or (len(links) if named else min(1000, max(30, len(links) // 30))))
        clusters, choose = given.shuffled_clusters(seed), partial(best_edges, graph, links, greedy=greedy)
        screening = Screening(max(100, 3 * count), clusters % FOLDS, seed)
        how = "exact" if method == "screen" and screening.covers(len(links)) else method
        swept = sweep(experiment, given, Edges(graph, links), [measured], how, leaders=screening.leaders)

        effects, rng, n = swept.effects, np.random.default_rng(seed), clusters.max() + 1
        chosen, kept = choose(effects.mean(0), count), np.zeros(len(links))
        for _ in range(_RESAMPLES):
            kept[choose(np.bincount(rng.integers(n, size=n), minlength=n)[clusters] @ effects, count)] += 1 / _RESAMPLES
        names = pd.DataFrame(
            [(graph.senders[sender], graph.receivers[receiver].name) for sender, receiver in links],
            columns=["sender", "receiver"],
        )
        of_edges = {
            "method": swept.methods,
            "rank": ranks_by_size(effects),
            "in_circuit": np.isin(range(len(links)), chosen),
            "stability": kept.round(6) if n > 1 else np.nan * kept,
        }
        table = summarise(swept.trials, names, {"effect": effects}, lambda *_: of_edges, swept.noise)
        tables = {"circuit": table.sort_values("rank", kind="stable", ignore_index=True)}
        if curve and named is None:

            def circuit_from(part: Mask, n_edges: int) -> list[Link]:
                return [links[each] for each in choose(screening.means(swept, part), n_edges)]

            tables |= _curves(experiment, graph, given, clusters, measured, circuit_from, count)
        return tables | {"circuit_summary": _summary(experiment, swept, chosen, screening)}

    return run_analysis(analyse)


@analysis(
    tables={"faithfulness": "rule", "faithfulness_prompts": "trial"},
    printed=Printed("model rule edges n faithfulness faithfulness_low faithfulness_high circuit whole empty"),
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
            which explains the names; a table with the columns sender, receiver and perhaps in_circuit; or a circuit
            in MIB's JSON.
        stage: Without data, which of the task's pairs. For `induction` (the default) and `abstraction`, the donor has
            the same query under the other rule. For `retrieval`, it has another query.

    Returns:
        `faithfulness`: for each rule, the metric of the `circuit`, the `whole` model and the `empty` circuit, and the
        `faithfulness`. `faithfulness_prompts`: those three for each pair.

    Example:
        >>> import interp
        >>> interp.faithfulness("dat-tiny", edges=[("embed", "logits")], pairs=8).table.edges.tolist()
        [1, 1, 1]
    """
    measured, named = Metric.of(metric), parse_edges(edges, may_be_empty=True)

    def analyse(experiment: Experiment) -> Tables:
        graph = Graph(experiment.model)
        links = graph.find(named)
        given = find_pairs(
            experiment, stage, shots, pairs, unfiltered, ("donor", *measured.reads)
        ).with_counterfactual_donors()
        values = sweep(experiment, given, Circuits(map(graph.circuit, ([], links))), [measured]).values[..., 0]
        units = pd.DataFrame({"edges": [len(links)]})
        by_prompt = per_prompt(given.trials, units, dict(zip(("whole", "empty", "circuit"), values.T, strict=True)))
        return {
            "faithfulness": _summarise(experiment, given.paired_trials, units, values),
            "faithfulness_prompts": by_prompt,
        }

    return run_analysis(analyse)


def _curves(
    experiment: Experiment,
    graph: Graph,
    pairs: Dataset,
    clusters: np.ndarray,
    metric: Metric,
    choose: Callable[[np.ndarray, int], list[Link]],
    size: int,
) -> Tables:
    """Each fold of the pairs is scored by circuits that `choose` makes from the other folds."""
    if not clusters.max():
        experiment.note("faithfulness needs at least two independent pairs, so that one can be held out.")
        return {}
    n_edges = len(graph.links)
    steps = (step * 10**power for power in range(7) for step in (1, 2, 4))
    sizes = sorted({size, n_edges, *(each for each in steps if n_edges / 4000 <= each < n_edges)})
    folds = [clusters % FOLDS == fold for fold in range(min(FOLDS, clusters.max() + 1))]
    others = [np.unique(clusters[~held]) for held in folds]
    fewer = [2**power for power in range(20) if 2**power < min(map(len, others))]

    values, used = np.empty((len(pairs), 2 + len(sizes) + len(fewer))), []
    for held, own in zip(folds, others, strict=True):
        ranked, parts = choose(~held, n_edges), [np.isin(clusters, own[:count]) for count in fewer]
        circuits = [[], *(ranked[:count] for count in sizes), *(choose(part, size) for part in parts)]
        variants = Circuits(map(graph.circuit, circuits))
        values[held] = sweep(experiment, pairs.take(np.flatnonzero(held)), variants, [metric]).values[..., 0]
        used.append([part.sum() for part in (*parts, ~held)])
    by_size = [0, 1, *range(2, 2 + len(sizes))]
    by_pairs = [0, 1, *range(2 + len(sizes), values.shape[1]), 2 + sizes.index(size)]
    grown = pd.DataFrame({"pairs": np.mean(used, axis=0), "edges": size})
    return {
        "circuit_faithfulness": _summarise(
            experiment, pairs.paired_trials, pd.DataFrame({"edges": sizes}), values[:, by_size]
        ),
        "circuit_growth": _summarise(experiment, pairs.paired_trials, grown, values[:, by_pairs]),
    }


def _summarise(experiment: Experiment, trials: pd.DataFrame, units: pd.DataFrame, values: np.ndarray) -> pd.DataFrame:
    """`values` [pair, 2 + unit] are the metric of the whole model, the empty circuit, and each unit's circuit."""
    whole, empty, circuits = values[:, 0], values[:, 1], values[:, 2:]
    noise = 1e-5 * np.abs(whole - empty).max()
    sign = np.sign((whole - empty).mean())  # KL falls as a circuit grows

    def shares(mask: np.ndarray, clusters: np.ndarray) -> dict[str, Any]:
        gains = sign * (circuits - empty[:, None])[mask]
        ends = {"whole": whole[mask].mean(), "empty": empty[mask].mean()}
        return shares_of_full_effect(gains, sign * (whole - empty)[mask], clusters, "faithfulness", noise) | ends

    table = summarise(trials, units, {"circuit": circuits}, shares)
    if table.faithfulness.isna().any():
        experiment.note("the prompts and their donors barely differ in the metric, so faithfulness is left empty.")
    return table


def _summary(experiment: Experiment, swept: Swept, chosen: list[int], screening: Screening) -> pd.DataFrame:
    cfg, sizes = experiment.model.cfg, np.abs(swept.effects.mean(0))
    row: dict[str, Any] = {"layers": cfg.n_layers, "heads": cfg.n_heads, "sensory_heads": cfg.sensory.n_heads}
    row |= {
        "d_model": cfg.d_model,
        "parallel": cfg.parallel,
        "metric": swept.metrics[0].name,
        "n": len(swept.dataset),
        "edges": len(sizes),
    }
    row |= {
        "size": len(chosen),
        "weakest": sizes[chosen].min(initial=np.inf),
        "exact": int((swept.methods == "exact").sum()),
    }
    if screening.sample:
        # The share of the sample that is as strong as the circuit's weakest edge, applied to the unchecked edges.
        share = stats.proportion(sizes[screening.sample] >= row["weakest"], screening.sample)
        missed = np.multiply([share.value, *share.interval()], row["edges"] - row["exact"])
        row |= dict(zip(("missed", "missed_low", "missed_high"), missed, strict=True), checked=len(screening.sample))
    return pd.DataFrame([row])


@chart("circuit", "circuit")
def draw_circuit(tables: Mapping[str, pd.DataFrame]) -> Figure:
    edges, panels = _pooled(tables["circuit"]), []
    streams = bool(tables["circuit_summary"].eval("sensory_heads < heads").any())
    for summary in tables["circuit_summary"].itertuples():
        rows = edges[(edges.model == summary.model) & edges.in_circuit]
        strongest = rows.loc[rows.effect.abs().nlargest(_DRAWN_EDGES).index]
        title = f"{summary.model}\n{len(strongest)} of {summary.edges:,} edges, {summary.n} pairs"
        panels.append(diagram(strongest, title, summary.layers, summary.sensory_heads, streams))
    caption = (
        "The circuit's strongest edges, from the embedding at the bottom to the logits. Width is the size of the "
        "effect when the receiver reads that sender from the donor prompt. Dashed edges raise the metric when patched, "
        "so they work against the answer."
    )
    if any(link.kind == "shared by a layer's heads" for panel in panels for link in panel.links):
        caption += " A layer's relations (rel) and symbols (sym) serve all of its relational heads."
    return by_model("Circuit", caption, panels)


@chart("faithfulness", "circuit_faithfulness")
def draw_faithfulness(tables: Mapping[str, pd.DataFrame]) -> Figure:
    panels = []
    for name, x, label in (
        ("circuit_faithfulness", "edges", "edges in the circuit"),
        ("circuit_growth", "pairs", "pairs that ranked the edges"),
    ):
        if len(table := tables.get(name, pd.DataFrame())):
            pooled, styles = _pooled(table), styles_of(table.model)
            models = pooled.groupby("model", sort=False)
            series = [curve(model, rows, x, "faithfulness", *styles[model], band=True) for model, rows in models]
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


def _pooled(table: pd.DataFrame) -> pd.DataFrame:
    return table[table.rule == "all"]
