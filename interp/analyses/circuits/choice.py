"""Choosing a circuit's edges: by their effects, or by learning."""

import heapq
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from interp import stats
from interp.analyses.circuits.curves import Fold
from interp.data.dataset import Dataset, Mask
from interp.engine.edges import Edges, Graph, Link
from interp.engine.experiment import Experiment
from interp.engine.learning import learn_scores
from interp.engine.screen import largest
from interp.engine.sweep import Swept, sweep
from interp.errors import NotApplicableError
from interp.metrics import Metric
from interp.results.summaries import ranks_by_size

FOLDS, STEPS = 4, 200
_RESAMPLES = 200


@dataclass(frozen=True)
class Choice:
    swept: Swept  # every edge's effect
    chosen: Sequence[int]
    ranks: np.ndarray
    columns: Mapping[str, np.ndarray]  # that describe each edge further
    folds: Callable[[], list[Fold]]  # choices of the same kind, each with pairs that can score it
    sample: Sequence[int] = ()  # the edges that a screen checked at random


def by_effects(
    experiment: Experiment,
    graph: Graph,
    links: Sequence[Link],
    pairs: Dataset,
    metric: Metric,
    size: int,
    method: str,
    greedy: bool,
) -> Choice:
    seed, edges = experiment.options.seed, Edges(graph, links)
    clusters, choose = pairs.shuffled_clusters(seed), partial(best_edges, graph, links, greedy=greedy)
    screening = Screening(max(100, 3 * size), clusters % FOLDS, seed)
    method = "exact" if method == "screen" and screening.covers(len(links)) else method
    swept = sweep(experiment, pairs, edges, [metric], method, leaders=screening.leaders)

    effects, rng, n = swept.effects, np.random.default_rng(seed), clusters.max() + 1
    counts = np.array([np.bincount(rng.integers(n, size=n), minlength=n)[clusters] for _ in range(_RESAMPLES)])
    kept = np.bincount(np.concatenate([choose(each, size) for each in counts @ effects]).astype(int), None, len(links))
    stability = kept / _RESAMPLES if n > 1 else np.nan * kept

    def folds() -> list[Fold]:
        held_out = [clusters % FOLDS == fold for fold in range(min(FOLDS, n))] * bool(n > 1)
        fewest = min((len(np.unique(clusters[~held])) for held in held_out), default=0)
        return [fold(held, [2**power for power in range(20) if 2**power < fewest]) for held in held_out]

    def fold(held: Mask, fewer: Sequence[int]) -> Fold:
        means = screening.means(swept, ~held)
        parts = [np.isin(clusters, np.unique(clusters[~held])[:count]) for count in fewer]
        return Fold(
            held,
            edges.links[choose(means, len(links))],
            edges.links[np.argsort(-metric.as_harm(means), kind="stable")],
            [edges.links[choose(screening.means(swept, part), size)] for part in parts],
            [part.sum() for part in (*parts, ~held)],
        )

    ranked_by = effects.mean(0)
    chosen = choose(ranked_by, size)
    columns = {"stability": stability}
    if method in ("gradient", "integrated"):
        columns["estimate"] = ranked_by
    measured = _with_measured(experiment, swept, edges, chosen)
    return Choice(measured, chosen, ranks_by_size(ranked_by), columns, folds, screening.sample)


def _with_measured(experiment: Experiment, swept: Swept, edges: Edges, chosen: Sequence[int]) -> Swept:
    """Measure each chosen edge that has only an estimate. Estimates rank well, but their sizes can be far off."""
    numbers = np.setdiff1d(np.array(chosen, dtype=int), np.flatnonzero(swept.is_measured))
    if not len(numbers):
        return swept
    exact = sweep(experiment, swept.dataset, Edges(edges.graph, edges.links[numbers]), swept.metrics)
    values = swept.values.copy()
    values[:, 1 + numbers] = values[:, :1] + exact.values[:, 1:] - exact.values[:, :1]
    methods = swept.methods.copy()
    methods[numbers] = "exact"
    return replace(swept, values=values, methods=methods)


def by_learning(experiment: Experiment, graph: Graph, pairs: Dataset, metric: Metric, size: int, steps: int) -> Choice:
    """A third of the pairs are held out, a ninth choose among the rankings on the way, and the rest teach it."""
    clusters, edges = pairs.shuffled_clusters(experiment.options.seed), Edges(graph, graph.links)
    if clusters.max() < 2:
        raise NotApplicableError("Learning a circuit takes at least three independent pairs, and better a hundred.")
    held, checks = clusters % 3 == 0, clusters % 9 == 1
    held_out, checking, fitting = (pairs.take(np.flatnonzero(part)) for part in (held, checks, ~held & ~checks))
    start = sweep(experiment, fitting, edges, [metric], "integrated").effects.mean(0)
    scores = learn_scores(experiment, graph, fitting, checking, metric, start, size, steps)
    scores = np.where(metric.as_harm(start) < 0, -scores, scores)
    order = largest(scores, len(scores))

    chosen = order[:size].tolist()
    swept = _with_measured(experiment, sweep(experiment, held_out, edges, [metric], "integrated"), edges, chosen)
    fold = Fold(held, edges.links[order], edges.links[np.argsort(-scores, kind="stable")], (), [(~held).sum()])
    return Choice(swept, chosen, ranks_by_size(scores), {"score": scores}, lambda: [fold])


@dataclass
class Screening:
    """Which edges a screen makes exact."""

    count: int  # of the largest estimates
    folds: np.ndarray  # each pair's
    seed: int
    sample: Sequence[int] = ()  # of the other edges, at random, which tells how many the estimates missed

    def covers(self, n_edges: int) -> bool:
        return self.count + self._checks >= n_edges

    def leaders(self, estimates: stats.Array) -> np.ndarray:
        """Each fold's own leaders are among them, so that no held-out pair has a say in the circuit that it scores."""
        parts = [np.ones(len(self.folds), dtype=bool), *(self.folds != fold for fold in range(FOLDS))]
        leading = np.unique([largest(estimates[part, :, 0].mean(0), self.count) for part in parts if part.any()])
        rest = np.setdiff1d(np.arange(estimates.shape[1]), leading)
        self.sample = (
            np.random.default_rng(self.seed).choice(rest, min(self._checks, len(rest)), replace=False).tolist()
        )
        return np.union1d(leading, self.sample)

    def means(self, swept: Swept, chosen: Mask) -> stats.Array:
        """Mean effects, as they would have been found from these pairs alone."""
        means = swept.effects[chosen].mean(0)
        if swept.estimates is None:
            return means
        estimated = swept.estimates[chosen, :, 0].mean(0)
        own = largest(estimated, self.count)
        estimated[own] = means[own]
        return estimated

    @property
    def _checks(self) -> int:
        return max(100, self.count // 10)


def best_edges(graph: Graph, links: Sequence[Link], effects: stats.Array, count: int, greedy: bool) -> list[int]:
    """The indices of the `count` edges with the largest absolute effects, in order.

    With `greedy`, an edge is eligible only once the circuit connects its receiver to the logits (Hanna et al.).
    """
    if not greedy:
        return largest(effects, count).tolist()
    incoming: dict[int, list[tuple[float, int]]] = {}
    for index, ((_, receiver), size) in enumerate(zip(links, np.abs(effects).tolist(), strict=True)):
        incoming.setdefault(receiver, []).append((-size, index))
    eligible, chosen = sorted(incoming.pop(len(graph.receivers) - 1, [])), list[int]()
    while eligible and len(chosen) < count:
        chosen.append(heapq.heappop(eligible)[1])
        for receiver in graph.feeding[links[chosen[-1]][0]]:
            for edge in incoming.pop(receiver, ()):
                heapq.heappush(eligible, edge)
    return chosen
