"""Learning a ranking of edges, such that its first few alone give the whole model's predictions."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from interp.data.dataset import Dataset
from interp.data.prompts import Prompt
from interp.engine.batches import alike
from interp.engine.core import Engine
from interp.engine.descent import descend
from interp.engine.edges import Circuit, Circuits, Graph, with_differing
from interp.engine.experiment import Experiment
from interp.engine.gradients import DifferentiableRun, Differentiated, Scope, summed_gradient
from interp.engine.rewiring import circuit_tap
from interp.engine.scoring import scorers_of
from interp.engine.screen import largest
from interp.engine.sweep import sweep
from interp.metrics import KL, Metric
from interp.stats import Array

_PAIRS_PER_STEP = 8
_CHECKPOINTS = 10  # how many rankings are kept on the way, besides the first
_RATE = 0.1  # in the logarithm of a score
_SOFTNESS = 0.5  # the width of the sigmoid around the cut, in the logarithm of a score
_GOOD_ENOUGH = 0.05  # nats, below which a lower KL counts for little
_COST_OF_MISSING = 3  # nats that it costs to miss the metric by the whole gap between prompt and donor
_NEAR = 1.5  # half of the steps keep between the circuit's size over this, and times this


def learn_scores(
    experiment: Experiment,
    graph: Graph,
    fitting: Dataset,
    checking: Dataset,
    metric: Metric,
    start: Array,
    size: int,
    steps: int,
) -> Array:
    """Learn a positive score for each edge, starting from the size of its estimated effect on the metric.

    Each step keeps some number of the leading edges, and lowers the logarithm of their `_distance` from the whole
    model. The choice has no gradient, so that of a sigmoid around the cut stands in for it. The rate falls to zero, and
    of the rankings on the way, the one that is nearest at `size` on the pairs `checking` is returned.
    """
    links = np.array(graph.links)
    # Every change starts at the embedding, so its edges' effects add up to the gap between prompt and donor.
    is_from_embedding = links[:, 0] == 0
    gap = abs(float(start[is_from_embedding].sum()))
    metrics = _metrics_to_match(metric, gap, [*fitting, *checking])
    work = partial(_slopes, links=links, metrics=metrics, gap=gap)

    pairs = [with_differing(pair) for pair in fitting]
    groups = alike(pairs, [graph.positions], pads=graph.positions != ("all",))  # each can run as one batch
    rng = np.random.default_rng(experiment.options.seed)
    log_scores = torch.from_numpy(np.log(np.abs(start) + 1e-6 * np.abs(start).max() + 1e-30)).float()

    def gradient_at(step: int) -> Tensor:
        leading = log_scores.topk(_draw_size(rng, step, size, len(links)))
        shard = (_draw_pairs(rng, pairs, groups), leading.indices.tolist())
        (slopes,) = experiment.executor.map(experiment.model, work, [shard])
        cut = leading.values[-1]
        soft_shares = ((log_scores - cut) / _SOFTNESS).sigmoid()
        return slopes * soft_shares * (1 - soft_shares) / _SOFTNESS

    checkpoints = [log_scores.exp().numpy()]
    steps_taken = descend(log_scores, gradient_at, steps, _RATE, decays=True)
    for step in experiment.progress.track(steps_taken, steps, f"{experiment.name}: learning the circuit"):
        if (step + 1) * _CHECKPOINTS // steps > step * _CHECKPOINTS // steps:
            checkpoints.append(log_scores.exp().numpy())

    circuits = Circuits(graph.circuit(links[largest(scores, size)]) for scores in checkpoints)
    values = torch.from_numpy(sweep(experiment, checking, circuits, metrics).values)
    distances = _distance(values[:, 1:], values[:, :1], gap).mean(0)
    return checkpoints[int(distances.argmin())].astype(float)


def _metrics_to_match(metric: Metric, gap: float, pairs: Sequence[Prompt]) -> list[Metric]:
    """A circuit always learns from KL, and also from the metric if the final position gives that with a slope."""
    if metric.has_slope and not metric.whole_text and gap > 0 and not _has_long_answers(pairs):
        return [KL, metric]
    return [KL]


def _has_long_answers(pairs: Sequence[Prompt]) -> bool:
    return any(len(answer) > 1 for pair in pairs for answer in (*pair.correct, *pair.wrong))


def _draw_size(rng: np.random.Generator, step: int, size: int, n_edges: int) -> int:
    """Draw how many edges a step keeps, evenly in the logarithm. Odd steps stay near `size`, and even ones roam."""
    if step % 2:
        fewest = size / _NEAR
        most = size * _NEAR
    else:
        fewest = min(size / 3, n_edges / 500)
        most = max(2 * size, n_edges / 10)
    count = np.exp(rng.uniform(math.log(fewest), math.log(most)))
    return int(np.clip(count, 1, n_edges))


def _draw_pairs(rng: np.random.Generator, pairs: Sequence[Prompt], groups: Sequence[list[int]]) -> list[Prompt]:
    """Draw one step's pairs from one of the groups, which is chosen in proportion to its size."""
    chances = [len(group) / len(pairs) for group in groups]
    group = groups[rng.choice(len(groups), p=chances)]
    return [pairs[row] for row in rng.permutation(group)[:_PAIRS_PER_STEP]]


def _distance(values: Tensor, whole: Tensor, gap: float) -> Tensor:
    """Say how far a circuit's `values` are from the `whole` model's. Both are [..., metric], with KL first.

    KL alone hardly sees an unlikely wrong answer, and lets the margin overshoot.
    """
    kl = values[..., 0]
    misses = (values[..., 1:] - whole[..., 1:]) / gap
    return kl + _COST_OF_MISSING * misses.square().sum(-1)


def _slopes(
    engine: Engine, shard: tuple[Sequence[Prompt], list[int]], links: np.ndarray, metrics: Sequence[Metric], gap: float
) -> Tensor:
    """Give the slope of the logarithm of a circuit's mean distance, along each edge's share in the circuit.

    The shard holds the pairs, and the numbers of the circuit's edges among the `links`.
    """
    pairs, in_circuit = shard
    model = engine.model
    graph = engine.graph
    senders, receivers = torch.from_numpy(links).T
    shares = torch.zeros(graph.shape, dtype=model.activation_dtype, device=model.device)
    shares[receivers[in_circuit], senders[in_circuit]] = 1

    def differentiate_distance(run: DifferentiableRun) -> Differentiated:
        unedited = run.unedited_output()
        rows = torch.arange(len(run.prompts), device=model.device)
        scorers = scorers_of(engine, run.prompts, metrics)

        def values_of(output: Tensor) -> Tensor:
            by_metric = [scorer.combine(scorer.read(output[:, None], unedited, rows))[:, 0] for scorer in scorers]
            return torch.stack(by_metric, dim=-1)

        whole = values_of(unedited)
        return run.differentiate(
            shares,
            tap_of=partial(circuit_tap, model, graph, donated=run.sources.donated),
            value_of=lambda output: _distance(values_of(output), whole, gap).sum(),
        )

    distance, gradient = summed_gradient(engine, pairs, Scope.of_graph(graph, Circuit), differentiate_distance)
    mean_distance = distance / len(pairs)
    return (gradient[receivers, senders] / (len(pairs) * (mean_distance + _GOOD_ENOUGH))).float()
