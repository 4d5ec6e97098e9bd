"""Choosing a circuit's edges: by their effects, or by learning."""

import heapq
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from interp import stats
from interp.analyses.circuits.curves import Fold, Links
from interp.data.dataset import Dataset, Mask
from interp.data.holdout import ClusterOrder
from interp.engine.edges import Edges, Graph, Link
from interp.engine.experiment import Experiment
from interp.engine.learning import learn_scores
from interp.engine.screen import largest
from interp.engine.sweep import Swept, sweep
from interp.errors import NotApplicableError
from interp.metrics import Metric
from interp.results.summaries import ranks_by_size

FOLDS = 4
STEPS = 200  # of learning, by default
_RESAMPLES = 200

# Takes every edge's effect and a number of edges, and gives the indices of that many, in order.
Choose = Callable[[stats.Array, int], list[int]]


@dataclass(frozen=True)
class Choice:
    """A choice holds the edges of a circuit, and what was measured in choosing them."""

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
    """Choose the `size` edges with the largest mean effects, as the method measures or estimates those."""
    seed = experiment.options.seed
    edges = Edges(graph, links)
    order = ClusterOrder.shuffled(pairs, seed)
    screening = Screening(max(100, 3 * size), order, seed)
    if method == "screen" and screening.covers(len(links)):
        method = "exact"
    swept = sweep(experiment, pairs, edges, [metric], method, leaders=screening.leaders)

    choose = partial(best_edges, graph, links, greedy=greedy)
    effects = swept.effects
    mean_effects = effects.mean(0)
    chosen = choose(mean_effects, size)
    columns = {"stability": _stability(effects, order, choose, size, seed)}
    if method in ("gradient", "integrated"):
        columns["estimate"] = mean_effects
    return Choice(
        swept=_with_measured(experiment, swept, edges, chosen),
        chosen=chosen,
        ranks=ranks_by_size(mean_effects),
        columns=columns,
        folds=partial(_folds, swept, edges.links, screening, choose, size),
        sample=screening.sample,
    )


def _stability(effects: stats.Array, order: ClusterOrder, choose: Choose, size: int, seed: int) -> stats.Array:
    """From effects [pair, edge], give each edge the share of resamples of the clusters in which it is chosen."""
    n_edges = effects.shape[1]
    n_clusters = order.n_clusters
    if n_clusters == 1:
        return np.full(n_edges, np.nan)
    rng = np.random.default_rng(seed)
    times_drawn = []  # [resample, pair]
    for _ in range(_RESAMPLES):
        drawn_clusters = rng.integers(n_clusters, size=n_clusters)
        times_drawn.append(np.bincount(drawn_clusters, minlength=n_clusters)[order.places])
    times_chosen = np.zeros(n_edges)
    for total_effects in np.array(times_drawn) @ effects:
        times_chosen[choose(total_effects, size)] += 1
    return times_chosen / _RESAMPLES


def _folds(swept: Swept, links: Links, screening: "Screening", choose: Choose, size: int) -> list[Fold]:
    """Choose again without each fold of the pairs: from all the other clusters, and from 1, 2, 4, … of them."""
    order = screening.order
    metric = swept.metrics[0]
    masks = order.folds(FOLDS)
    fewest = min((order.count(~held_out) for held_out in masks), default=0)
    cluster_counts = [2**power for power in range(20) if 2**power < fewest]
    folds = []
    for held_out in masks:
        choosing = ~held_out
        means = screening.means(swept, choosing)
        subsets = [order.first(count, among=choosing) for count in cluster_counts]
        fold = Fold(
            held_out,
            by_size=links[choose(means, len(links))],
            by_sign=links[np.argsort(-metric.as_harm(means), kind="stable")],
            from_fewer=[links[choose(screening.means(swept, subset), size)] for subset in subsets],
            n_pairs=[subset.sum() for subset in (*subsets, choosing)],
        )
        folds.append(fold)
    return folds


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
    order = ClusterOrder.shuffled(pairs, experiment.options.seed)
    if order.n_clusters < 3:
        raise NotApplicableError("Learning a circuit takes at least three independent pairs, and better a hundred.")
    is_held_out = order.fold(0, of=3)
    is_checking = order.fold(1, of=9)
    fitting = pairs.where(~is_held_out & ~is_checking)

    edges = Edges(graph, graph.links)
    start = sweep(experiment, fitting, edges, [metric], "integrated").effects.mean(0)
    scores = learn_scores(experiment, graph, fitting, pairs.where(is_checking), metric, start, size, steps)
    scores = np.where(metric.as_harm(start) < 0, -scores, scores)
    ranking = largest(scores, len(scores))
    chosen = ranking[:size].tolist()

    estimated = sweep(experiment, pairs.where(is_held_out), edges, [metric], "integrated")
    fold = Fold(
        is_held_out,
        by_size=edges.links[ranking],
        by_sign=edges.links[np.argsort(-scores, kind="stable")],
        n_pairs=[(~is_held_out).sum()],
    )
    return Choice(
        swept=_with_measured(experiment, estimated, edges, chosen),
        chosen=chosen,
        ranks=ranks_by_size(scores),
        columns={"score": scores},
        folds=lambda: [fold],
    )


@dataclass
class Screening:
    """A screening says which edges a screen makes exact."""

    count: int  # of the largest estimates
    order: ClusterOrder  # of the pairs, which gives their folds
    seed: int
    sample: Sequence[int] = ()  # of the other edges, at random, which tells how many the estimates missed

    def covers(self, n_edges: int) -> bool:
        """Say whether the screen would make all of so many edges exact."""
        return self.count + self._sample_size >= n_edges

    def leaders(self, estimates: stats.Array) -> np.ndarray:
        """From estimates [pair, edge, metric], choose the edges to measure: the largest, and a sample of the rest.

        Each fold's own leaders are among them, so that no held-out pair has a say in the circuit that it scores.
        """
        all_pairs = np.ones(len(estimates), dtype=bool)
        subsets = [all_pairs, *(~held_out for held_out in self.order.folds(FOLDS))]
        leading = np.unique([largest(estimates[subset, :, 0].mean(0), self.count) for subset in subsets])
        rest = np.setdiff1d(np.arange(estimates.shape[1]), leading)
        rng = np.random.default_rng(self.seed)
        self.sample = rng.choice(rest, min(self._sample_size, len(rest)), replace=False).tolist()
        return np.union1d(leading, self.sample)

    def means(self, swept: Swept, chosen: Mask) -> stats.Array:
        """Give the edges' mean effects, as they would have been found from the `chosen` pairs alone."""
        means = swept.effects[chosen].mean(0)
        if swept.estimates is None:
            return means
        estimated = swept.estimates[chosen, :, 0].mean(0)
        leading = largest(estimated, self.count)
        estimated[leading] = means[leading]
        return estimated

    @property
    def _sample_size(self) -> int:
        return max(100, self.count // 10)


def best_edges(graph: Graph, links: Sequence[Link], effects: stats.Array, count: int, greedy: bool) -> list[int]:
    """Give the indices of the `count` edges with the largest absolute effects, in order.

    With `greedy`, an edge is eligible only once the circuit connects its receiver to the logits (Hanna et al.).
    """
    if not greedy:
        return largest(effects, count).tolist()
    incoming: dict[int, list[tuple[float, int]]] = {}  # for each receiver: its edges, as entries of the heap
    sizes = np.abs(effects).tolist()
    for index, (_, receiver) in enumerate(links):
        incoming.setdefault(receiver, []).append((-sizes[index], index))

    logits = len(graph.receivers) - 1
    eligible = sorted(incoming.pop(logits, []))  # a sorted list is a heap
    chosen: list[int] = []
    while eligible and len(chosen) < count:
        _, index = heapq.heappop(eligible)
        chosen.append(index)
        sender, _ = links[index]
        for receiver in graph.feeding[sender]:
            for entry in incoming.pop(receiver, ()):
                heapq.heappush(eligible, entry)
    return chosen
