"""How faithful circuits of each size are, on pairs that had no part in choosing them."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from interp import stats
from interp.data.dataset import Dataset, Mask
from interp.data.prompts import POOLED
from interp.engine.edges import Circuits, Graph
from interp.engine.experiment import Experiment
from interp.engine.sweep import sweep
from interp.metrics import KL, Metric
from interp.plots.figure import Figure
from interp.plots.panels import GREY, Plot
from interp.plots.series import counts, curve, styles_of
from interp.plots.wording import words
from interp.results.catalogue import chart
from interp.results.summaries import Measure, mean_by_rule, summarise_by_rule
from interp.results.tables import Tables

MIB_SHARES = np.array([0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1])  # of the edges (arXiv 2504.13151)
Links = np.ndarray  # [edge, 2]: each one's sender and receiver


@dataclass(frozen=True)
class Fold:
    """A fold holds some pairs out, and has the edges that were chosen without them."""

    held_out: Mask
    by_size: Links  # every edge, in the order in which circuits take them
    by_sign: Links  # the same, with the most needed first and those that oppose the behaviour last
    from_fewer: Sequence[Links] = ()  # circuits of the chosen size, from ever more pairs
    n_pairs: Sequence[int] = ()  # that chose each of those, and then `by_size`


@dataclass(frozen=True)
class Scored:
    """These are circuits' scores on pairs. The values are [pair, ...], in the metric unless they say otherwise."""

    trials: pd.DataFrame
    metric: Metric
    whole: stats.Array
    empty: stats.Array
    circuits: Mapping[str, stats.Array]  # for each kind, [pair, circuit, 2]: the metric, and KL from the whole model

    def faithfulness(self, values: stats.Array) -> Measure:
        """Describe each column of `values` as a share of the way from the empty circuit to the whole model."""
        return Measure(values - self.empty[:, None], denominator=self.whole - self.empty)

    def table(self, kind: str, units: pd.DataFrame, **beside: str) -> pd.DataFrame:
        """Summarise one kind of circuit. `beside` names further columns of faithfulness, each for another kind."""
        measures = {"circuit": Measure(self.circuits[kind][..., 0], self.metric.bounds)}
        for name, of_kind in {"faithfulness": kind, **beside}.items():
            measures[name] = self.faithfulness(self.circuits[of_kind][..., 0])
        measures["kl"] = Measure(self.circuits[kind][..., 1], KL.bounds)
        table = summarise_by_rule(self.trials, units, measures)
        whole = table.rule.map(mean_by_rule(self.trials, self.whole))
        empty = table.rule.map(mean_by_rule(self.trials, self.empty))
        return table.assign(whole=whole, empty=empty)


def score_circuits(
    experiment: Experiment,
    graph: Graph,
    pairs: Dataset,
    metric: Metric,
    parts: Sequence[tuple[Mask, Mapping[str, Sequence[Links]]]],
) -> Scored:
    """Score circuits on pairs. Each part has a mask of the pairs, and the circuits of each kind that those score."""
    no_edges = np.empty((0, 2), dtype=int)
    rows: list[int] = []
    of_parts = []
    for mask, kinds in parts:
        circuits = [no_edges, *itertools.chain.from_iterable(kinds.values())]
        of_parts.append(_measure_circuits(experiment, graph, pairs.where(mask), metric, circuits))
        rows += np.flatnonzero(mask).tolist()
    values = np.concatenate(of_parts)[np.argsort(rows)]

    # Every part has the same kinds, and as many circuits of each.
    _, kinds = parts[0]
    ends = np.cumsum([len(circuits) for circuits in kinds.values()])
    by_kind = dict(zip(kinds, np.split(values[:, 2:], ends[:-1], axis=1), strict=True))
    trials = pairs.take(np.sort(rows)).paired_trials
    scored = Scored(trials, metric, whole=values[:, 0, 0], empty=values[:, 1, 0], circuits=by_kind)
    if np.isnan(_pooled_share(scored, scored.whole, "share")["share"]):
        experiment.note("the prompts and their donors barely differ in the metric, so faithfulness is left empty.")
    return scored


def _measure_circuits(
    experiment: Experiment, graph: Graph, pairs: Dataset, metric: Metric, circuits: Sequence[Links]
) -> stats.Array:
    """Give the metric and KL of the whole model and then of each circuit, [pair, 1 + circuit, 2]."""
    # Rankings often agree, and each circuit runs the whole model, so a set of edges is run only once.
    keys = [_key_of(graph, links) for links in circuits]
    distinct = dict(zip(keys, circuits, strict=True))
    variants = Circuits(map(graph.circuit, distinct.values()))
    metrics = list(dict.fromkeys([metric, KL]))
    values = sweep(experiment, pairs, variants, metrics).values[..., [0, -1]]  # the metric may be KL itself
    column_of = {key: column for column, key in enumerate(distinct, 1)}
    return values[:, [0, *(column_of[key] for key in keys)]]


def _key_of(graph: Graph, links: Links) -> bytes:
    """Identify a set of edges, whatever their order."""
    senders, receivers = links.T
    return np.unique(senders * len(graph.receivers) + receivers).tobytes()


def random_order(graph: Graph, seed: int) -> Links:
    """Shuffle all the edges of the graph."""
    return np.random.default_rng(seed).permutation(np.array(graph.links))


def curves(
    experiment: Experiment, graph: Graph, pairs: Dataset, metric: Metric, folds: Sequence[Fold], size: int
) -> tuple[Tables, dict[str, Any]]:
    """Make the tables of faithfulness, and give MIB's two areas under it."""
    n_edges = len(graph.links)
    round_sizes = (digit * 10**power for power in range(7) for digit in (1, 2, 4))
    sizes = sorted({size, n_edges, *(count for count in round_sizes if n_edges / 4000 <= count < n_edges)})
    mib_sizes = (MIB_SHARES * n_edges).astype(int)

    def circuits(number: int, fold: Fold) -> dict[str, Sequence[Links]]:
        shuffled = random_order(graph, experiment.options.seed + number)
        return {
            "chosen": [fold.by_size[:count] for count in sizes],
            "random": [shuffled[:count] for count in sizes],
            "by_size": [fold.by_size[:count] for count in mib_sizes],
            "by_sign": [fold.by_sign[:count] for count in mib_sizes],
            "grown": [*fold.from_fewer, fold.by_size[:size]],
        }

    parts = [(fold.held_out, circuits(number, fold)) for number, fold in enumerate(folds)]
    scored = score_circuits(experiment, graph, pairs, metric, parts)
    growth_rows = pd.DataFrame({"pairs": np.mean([fold.n_pairs for fold in folds], axis=0), "edges": size})
    mib_rows = pd.DataFrame({"share": MIB_SHARES, "edges": mib_sizes})
    tables = {
        "circuit_faithfulness": scored.table("chosen", pd.DataFrame({"edges": sizes}), random="random"),
        "circuit_growth": scored.table("grown", growth_rows),
        "circuit_mib": scored.table("by_size", mib_rows, by_sign="by_sign"),
    }
    return tables, _mib_areas(scored, tables["circuit_mib"])


def _mib_areas(scored: Scored, mib_table: pd.DataFrame) -> dict[str, Any]:
    """CMD is the area between faithfulness and 1, for edges taken by size. CPR is the area under it, by sign."""
    by_size = mib_table.query("rule == 'all'").faithfulness
    cmd = np.trapezoid((1 - by_size).abs(), MIB_SHARES)
    above_empty = scored.circuits["by_sign"][..., 0] - scored.empty[:, None]
    area_of_pair = scored.empty + np.trapezoid(above_empty, MIB_SHARES)
    return {"cmd": cmd} | _pooled_share(scored, area_of_pair, "cpr")


def _pooled_share(scored: Scored, values: stats.Array, name: str) -> dict[str, Any]:
    """Give the faithfulness of `values` [pair] over all rules, with its interval, as columns under this name."""
    measures = {name: scored.faithfulness(values[:, None])}
    summary = summarise_by_rule(scored.trials, pd.DataFrame(index=[0]), measures)
    pooled = summary[summary.rule == POOLED]
    return pooled.filter(like=name).iloc[0].to_dict()


@chart("faithfulness", "circuit_faithfulness")
def draw_faithfulness(tables: Mapping[str, pd.DataFrame], column: str = "faithfulness") -> Figure:
    panels = []
    by_edges = tables["circuit_faithfulness"]
    if by_edges.edges.nunique() > 1:
        panels.append(_faithfulness_panel(by_edges, column, "edges", "edges in the circuit", tick_base=10))
    by_pairs = tables.get("circuit_growth", pd.DataFrame())
    if column in by_pairs and len(by_pairs) and by_pairs.pairs.nunique() > 1:
        sizes = by_pairs[by_pairs.rule == POOLED].edges
        title = f"at {counts(sizes)} edges"
        label = "pairs that ranked the edges"
        panels.append(_faithfulness_panel(by_pairs, column, "pairs", label, tick_base=2, title=title))
    n_pairs = by_edges.query("rule == 'all'").n
    caption = (
        "Faithfulness is how much of the difference between the prompt and its donor a circuit gives alone: 1 is the "
        f"whole model, and 0 no edges. Each of {counts(n_pairs)} pairs is scored by a circuit "
        "that other pairs chose. Bands are 95% intervals."
    )
    return Figure("Faithfulness", caption, panels, len(panels))


def _faithfulness_panel(
    table: pd.DataFrame, column: str, axis: str, label: str, tick_base: int, title: str = ""
) -> Plot:
    """Plot each model's values of a column against the column `axis`, which is logarithmic."""
    pooled = table[table.rule == POOLED]
    styles = styles_of(table.model)
    models = pooled.groupby("model", sort=False)
    series = [curve(model, rows, axis, column, *styles[model], band=True) for model, rows in models]
    if column == "faithfulness" and "random" in pooled:
        series += [curve("random edges", rows, axis, "random", GREY, "none") for _, rows in models]
    powers = (tick_base**power for power in range(20))
    ticks = [tick for tick in powers if pooled[axis].min() <= tick <= pooled[axis].max()]
    return Plot(title=title, x_label=label, y_label=words(column), series=series, log_x=True, x_ticks=ticks)
