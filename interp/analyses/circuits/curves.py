"""How faithful circuits of each size are, on pairs that had no part in choosing them."""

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
from interp.results.catalogue import chart
from interp.results.summaries import Measure, mean_by_rule, summarise_by_rule
from interp.results.tables import Tables

MIB_SHARES = np.array([0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1])  # of the edges (arXiv 2504.13151)
Links = np.ndarray  # [edge, 2]: each one's sender and receiver


@dataclass(frozen=True)
class Fold:
    """Some pairs, and what was chosen without them."""

    held_out: Mask
    by_size: Links  # every edge, in the order in which circuits take them
    by_sign: Links  # the same, with the most needed first and those that oppose the behaviour last
    from_fewer: Sequence[Links] = ()  # circuits of the chosen size, from ever more pairs
    n_pairs: Sequence[int] = ()  # that chose each of those, and then `by_size`


@dataclass(frozen=True)
class Scored:
    """Circuits on pairs. The values are [pair, ...], in the metric unless they say otherwise."""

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
    """Each part is some of the pairs, and the circuits of each kind that they score."""
    metrics, rows, found = list(dict.fromkeys([metric, KL])), [], []
    for mask, kinds in parts:
        circuits = [np.empty((0, 2), dtype=int), *(each for own in kinds.values() for each in own)]
        keys = [np.unique(each @ [len(graph.receivers), 1]).tobytes() for each in circuits]
        distinct = dict(zip(keys, circuits, strict=True))  # rankings often agree, and each runs the whole model
        variants = Circuits(map(graph.circuit, distinct.values()))
        values = sweep(experiment, pairs.take(np.flatnonzero(mask)), variants, metrics).values[..., [0, -1]]
        found.append(values[:, [0, *(1 + list(distinct).index(key) for key in keys)]])
        rows += np.flatnonzero(mask).tolist()
    values, ends = np.concatenate(found)[np.argsort(rows)], np.cumsum([len(own) for own in kinds.values()])
    by_kind = dict(zip(kinds, np.split(values[:, 2:], ends[:-1], axis=1), strict=True))
    scored = Scored(pairs.take(np.sort(rows)).paired_trials, metric, values[:, 0, 0], values[:, 1, 0], by_kind)
    if np.isnan(_pooled_share(scored, scored.whole, "share")["share"]):
        experiment.note("the prompts and their donors barely differ in the metric, so faithfulness is left empty.")
    return scored


def random_order(graph: Graph, seed: int) -> Links:
    return np.random.default_rng(seed).permutation(np.array(graph.links))


def curves(
    experiment: Experiment, graph: Graph, pairs: Dataset, metric: Metric, folds: Sequence[Fold], size: int
) -> tuple[Tables, dict[str, Any]]:
    """The tables of faithfulness, and MIB's two areas under it."""
    n_edges = len(graph.links)
    steps = (step * 10**power for power in range(7) for step in (1, 2, 4))
    sizes = sorted({size, n_edges, *(each for each in steps if n_edges / 4000 <= each < n_edges)})
    of_mib = (MIB_SHARES * n_edges).astype(int)

    def circuits(number: int, fold: Fold) -> dict[str, Sequence[Links]]:
        drawn = random_order(graph, experiment.options.seed + number)
        return {
            "chosen": [fold.by_size[:count] for count in sizes],
            "random": [drawn[:count] for count in sizes],
            "by_size": [fold.by_size[:count] for count in of_mib],
            "by_sign": [fold.by_sign[:count] for count in of_mib],
            "grown": [*fold.from_fewer, fold.by_size[:size]],
        }

    parts = [(fold.held_out, circuits(number, fold)) for number, fold in enumerate(folds)]
    scored = score_circuits(experiment, graph, pairs, metric, parts)
    grown = pd.DataFrame({"pairs": np.mean([fold.n_pairs for fold in folds], axis=0), "edges": size})
    tables = {
        "circuit_faithfulness": scored.table("chosen", pd.DataFrame({"edges": sizes}), random="random"),
        "circuit_growth": scored.table("grown", grown),
        "circuit_mib": scored.table("by_size", pd.DataFrame({"share": MIB_SHARES, "edges": of_mib}), by_sign="by_sign"),
    }
    by_size = tables["circuit_mib"].query("rule == 'all'").faithfulness
    above_empty = scored.circuits["by_sign"][..., 0] - scored.empty[:, None]
    area = scored.empty + np.trapezoid(above_empty, MIB_SHARES)
    return tables, {"cmd": np.trapezoid((1 - by_size).abs(), MIB_SHARES)} | _pooled_share(scored, area, "cpr")


def _pooled_share(scored: Scored, values: stats.Array, name: str) -> dict[str, Any]:
    summary = summarise_by_rule(scored.trials, pd.DataFrame(index=[0]), {name: scored.faithfulness(values[:, None])})
    return summary[summary.rule == POOLED].filter(like=name).iloc[0].to_dict()


@chart("faithfulness", "circuit_faithfulness")
def draw_faithfulness(tables: Mapping[str, pd.DataFrame]) -> Figure:
    panels = []
    for name, x, label in (
        ("circuit_faithfulness", "edges", "edges in the circuit"),
        ("circuit_growth", "pairs", "pairs that ranked the edges"),
    ):
        if len(table := tables.get(name, pd.DataFrame())) and table[x].nunique() > 1:
            pooled, styles = table[table.rule == POOLED], styles_of(table.model)
            models = pooled.groupby("model", sort=False)
            series = [curve(model, rows, x, "faithfulness", *styles[model], band=True) for model, rows in models]
            if "random" in pooled:
                series += [curve("random edges", rows, x, "random", GREY, "none") for _, rows in models]
            base = 10 if x == "edges" else 2
            ticks = [base**power for power in range(20) if pooled[x].min() <= base**power <= pooled[x].max()]
            title = "" if x == "edges" else f"at {counts(pooled.edges)} edges"
            panels.append(
                Plot(title=title, x_label=label, y_label="faithfulness", series=series, log_x=True, x_ticks=ticks)
            )
    scoring = tables["circuit_faithfulness"].query("rule == 'all'").n
    caption = (
        "How much of the difference between the prompt and its donor a circuit gives alone: 1 is the whole model, "
        f"and 0 no edges. Each of {counts(scoring)} pairs is scored by a circuit "
        "that other pairs chose. Bands are 95% intervals."
    )
    return Figure("Faithfulness", caption, panels, len(panels))
