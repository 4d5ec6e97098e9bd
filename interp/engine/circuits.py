"""Finding a circuit: the pairs that it is found on, every edge's effect, and the choice among the edges."""

import hashlib
import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from interp.data.prompts import Prompt
from interp.edits import Patch
from interp.engine.data import DataChoice
from interp.engine.edges import Graph, Link
from interp.engine.experiment import Experiment
from interp.engine.metrics import ACCURACY, LOGPROB, Measure
from interp.engine.patching import POINTS
from interp.engine.rewiring import DIFFERING, edge_positions, edge_slopes
from interp.engine.sweep import effects_of, numbered, run_variants
from interp.engine.variants import bind
from interp.io.records import Table
from interp.stats import Array

FOLDS = 4
Mask = NDArray[np.bool_]


def choose_pairs(
    data: Table | None,
    stage: str | None,
    shots: int,
    pairs: int,
    unfiltered: bool,
    experiment: Experiment | None = None,
) -> DataChoice:
    """With no data or stage, a language model gets the induction stage, and any other model its one kind of pair."""
    if data is None and stage is None and (experiment is None or experiment.model.reads_text):
        stage = "induction"
    return DataChoice.of(data, stage, shots, -(-pairs // 2), pairs, unfiltered)


def with_other_answer(prompts: Iterable[Prompt]) -> list[Prompt]:
    """A task's donor that follows the other rule keeps the answer. Here it is the same query under that rule."""
    return [replace(prompt, donor=prompt.swing) if prompt.swing else prompt for prompt in prompts]


def pairs_for_edges(experiment: Experiment, choice: DataChoice, measure: Measure) -> list[Prompt]:
    pairs = numbered(with_other_answer(choice.prompts_for(experiment, [], measure.reads, donors=True)))
    bind(experiment.model, [Patch("0.0")], pairs)  # every pair has a donor, of its own length
    return list(map(_with_differing, pairs)) if experiment.model.reads_text else pairs


def _with_differing(pair: Prompt) -> Prompt:
    assert pair.donor is not None
    length = len(pair.ids)
    first = next((at for at in range(length) if pair.ids[at] != pair.donor.ids[at]), length - 1)
    return pair.naming(DIFFERING, tuple(range(first, length)))


def shuffled_sets(pairs: Sequence[Prompt], seed: int) -> NDArray[np.int64]:
    """For each pair, its set's place in a random order that follows from the sets' contents, not from their rows."""
    contents: dict[int, list[str]] = {}
    for pair in pairs:
        contents.setdefault(pair.cluster, []).append(repr((pair.tokens, pair.donor and pair.donor.tokens)))
    order = sorted(contents, key=lambda each: hashlib.sha256(repr((seed, sorted(contents[each]))).encode()).digest())
    place = {each: index for index, each in enumerate(order)}
    return np.array([place[pair.cluster] for pair in pairs])


@dataclass(frozen=True)
class Scores:
    """Each edge's effect on each pair, [pair, edge]."""

    effects: Array
    methods: NDArray[np.str_]  # how each edge's were found
    estimates: Array | None = None  # of a screen, which made `leaders` edges exact on the strength of these
    leaders: int = 0
    checked: NDArray[np.int64] | None = None  # the random sample of the other edges that it made exact too

    def from_pairs(self, chosen: Mask) -> Array:
        """Mean effects, as they would have been found from these pairs alone."""
        means = self.effects[chosen].mean(0)
        if self.estimates is None:
            return means
        estimated = self.estimates[chosen].mean(0)
        own = _largest(estimated, self.leaders)
        estimated[own] = means[own]
        return estimated


def score_edges(
    experiment: Experiment,
    pairs: Sequence[Prompt],
    graph: Graph,
    links: Sequence[Link],
    measure: Measure,
    method: str,
    leaders: int,
) -> Scores:
    def exact(chosen: Sequence[Link]) -> Array:
        variants = graph.edits(chosen, edge_positions(experiment.model))
        return effects_of(run_variants(experiment, pairs, variants, [measure])).numpy()

    checks = max(100, leaders // 10)
    if method == "exact" or (method == "screen" and leaders + checks >= len(links)):
        return Scores(exact(links), np.full(len(links), "exact"))
    kind, column = "integrated" if method == "screen" else method, {link: at for at, link in enumerate(graph.links)}
    work = partial(edge_slopes, measure=LOGPROB if measure == ACCURACY else measure, points=POINTS[kind])
    estimates = experiment.rows(work, pairs, "gradients").numpy()[:, [column[link] for link in links]]
    methods = np.full(len(links), kind)
    if method != "screen":
        return Scores(estimates, methods)

    # Each fold's own leaders are made exact too, so that no held-out pair has a say in the circuit that it scores.
    folds = shuffled_sets(pairs, experiment.options.seed) % FOLDS
    parts = [np.ones(len(pairs), dtype=bool), *(folds != fold for fold in range(FOLDS))]
    leading = np.unique([_largest(estimates[part].mean(0), leaders) for part in parts if part.any()])
    rest = np.setdiff1d(np.arange(len(links)), leading)
    checked = np.random.default_rng(experiment.options.seed).choice(rest, min(checks, len(rest)), replace=False)
    made_exact = np.union1d(leading, checked)
    effects = estimates * (measure != ACCURACY)  # which is ranked by log-probability, and whose own slope is zero
    effects[:, made_exact], methods[made_exact] = exact([links[each] for each in made_exact]), "exact"
    return Scores(effects, methods, estimates, leaders, checked)


def best_edges(graph: Graph, links: Sequence[Link], effects: Array, count: int, greedy: bool) -> list[int]:
    """The indices of the `count` edges with the largest absolute effects, in order.

    With `greedy`, an edge is eligible only once the circuit connects its receiver to the logits (Hanna et al.).
    """
    if not greedy:
        return _largest(effects, count).tolist()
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


def _largest(effects: Array, count: int) -> NDArray[np.int64]:
    return np.argsort(-np.abs(effects), kind="stable")[:count]
