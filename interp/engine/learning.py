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
from interp.engine.core import Engine, Reads
from interp.engine.edges import Circuit, Circuits, Graph, with_differing
from interp.engine.experiment import Experiment
from interp.engine.rewiring import circuit_tap
from interp.engine.scoring import scorers_of
from interp.engine.screen import largest
from interp.engine.sweep import sweep
from interp.metrics import KL, Metric
from interp.stats import Array

_PAIRS_A_STEP, _CHECKS = 8, 10
_RATE, _SOFTNESS = 0.1, 0.5  # both in the logarithm of a score
_GOOD_ENOUGH = 0.05  # nats, below which a lower KL counts for little
_OF_THE_METRIC = 3  # nats that it costs to miss the metric by the whole gap between prompt and donor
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
    """A positive score for each edge, starting from the size of its estimated effect on the metric.

    Each step keeps some number of the leading edges, and lowers the logarithm of their `_distance` from the whole
    model. The choice has no gradient, so that of a sigmoid around the cut stands in for it. The rate falls to zero, and
    of the rankings on the way, the one that is nearest at `size` on the pairs `checking` is returned.
    """
    links, rng = np.array(graph.links), np.random.default_rng(experiment.options.seed)
    pairs = list(map(with_differing, fitting))
    # Every change starts at the embedding, so its edges' effects add up to the gap between prompt and donor.
    gap = abs(float(start[links[:, 0] == 0].sum()))
    is_matched = metric.has_slope and not metric.whole_text and gap > 0 and not _has_long_answers([*fitting, *checking])
    metrics = [KL, metric] if is_matched else [KL]
    groups = alike(pairs, [graph.positions], pads=graph.positions != ("all",))  # each can run as one batch
    scores = torch.from_numpy(np.log(np.abs(start) + 1e-6 * np.abs(start).max() + 1e-30)).float()
    optimiser, kept = torch.optim.Adam([scores], _RATE), [scores.exp().numpy()]
    widest = min(size / 3, len(links) / 500), max(2 * size, len(links) / 10)
    for step in experiment.progress.track(range(steps), steps, f"{experiment.name}: learning the circuit"):
        low, high = (size / _NEAR, size * _NEAR) if step % 2 else widest
        count = int(np.clip(np.exp(rng.uniform(math.log(low), math.log(high))), 1, len(links)))
        leading = scores.topk(count)
        group = groups[rng.choice(len(groups), p=[len(each) / len(pairs) for each in groups])]
        shard = [pairs[each] for each in rng.permutation(group)[:_PAIRS_A_STEP]], leading.indices.tolist()
        (slopes,) = experiment.executor.map(
            experiment.model, partial(_slopes, links=links, metrics=metrics, gap=gap), [shard]
        )
        soft = ((scores - leading.values[-1]) / _SOFTNESS).sigmoid()
        scores.grad = slopes * soft * (1 - soft) / _SOFTNESS
        optimiser.param_groups[0]["lr"] = _RATE * (1 + math.cos(math.pi * step / steps)) / 2
        optimiser.step()
        if (step + 1) * _CHECKS // steps > step * _CHECKS // steps:
            kept.append(scores.exp().numpy())
    circuits = Circuits(graph.circuit(links[largest(each, size)]) for each in kept)
    values = torch.from_numpy(sweep(experiment, checking, circuits, metrics).values)
    return kept[int(_distance(values[:, 1:], values[:, :1], gap).mean(0).argmin())].astype(float)


def _has_long_answers(pairs: Sequence[Prompt]) -> bool:
    return any(len(answer) > 1 for pair in pairs for answer in (*pair.correct, *pair.wrong))


def _distance(values: Tensor, whole: Tensor, gap: float) -> Tensor:
    """From [..., metric], KL first. KL alone hardly sees an unlikely wrong answer, and lets the margin overshoot."""
    return values[..., 0] + _OF_THE_METRIC * ((values[..., 1:] - whole[..., 1:]) / gap).square().sum(-1)


def _slopes(
    engine: Engine, shard: tuple[Sequence[Prompt], list[int]], links: np.ndarray, metrics: Sequence[Metric], gap: float
) -> Tensor:
    """Of the logarithm of a circuit's mean distance, along each edge's share in it."""
    (pairs, inside), model, graph = shard, engine.model, engine.graph
    senders, receivers = torch.from_numpy(links).T
    kept, slopes = torch.zeros(graph.shape, dtype=model.activation_dtype, device=model.device), []
    kept[receivers[inside], senders[inside]] = 1

    def run(indices: list[int]) -> Tensor:
        chosen, shares = [pairs[each] for each in indices], kept.clone().requires_grad_()
        engine.run_with_donors(chosen)
        donated, batch = engine.sources(chosen, Reads([], {Circuit})).donated, engine.batch(chosen)
        whole, rows = batch.final(), torch.arange(len(chosen), device=model.device)
        scorers = scorers_of(engine, chosen, metrics)

        def values(output: Tensor) -> Tensor:
            return torch.stack([each.combine(each.read(output[:, None], whole, rows))[:, 0] for each in scorers], -1)

        intact = values(whole)
        with torch.enable_grad():
            output = batch.rerun(circuit_tap(model, graph, shares, donated), len(chosen[0].resolve(graph.positions)))
            distance = _distance(values(output), intact, gap)
            slopes.append(torch.autograd.grad(distance.sum(), shares)[0].cpu())
        return distance.detach()

    pads = engine.can_pad([], [graph.positions])
    distance = engine.in_batches(pairs, [graph.positions], run, every_layer=True, pads=pads)
    return (torch.stack(slopes).sum(0)[receivers, senders] / (len(pairs) * (distance.mean() + _GOOD_ENOUGH))).float()
