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
from interp.engine.metrics import KL, scorers_of
from interp.engine.rewiring import circuit_tap
from interp.engine.screen import largest
from interp.engine.sweep import sweep
from interp.stats import Array

_PAIRS_A_STEP, _CHECKS = 8, 10
_RATE, _SOFTNESS = 0.1, 0.5  # both in the logarithm of a score
_GOOD_ENOUGH = 0.05  # nats, below which a lower KL counts for little
_NEAR = 1.5  # half of the steps keep between the circuit's size over this, and times this


def learn_scores(
    experiment: Experiment, graph: Graph, fitting: Dataset, checking: Dataset, start: Array, size: int, steps: int
) -> Array:
    """A positive score for each edge, starting from the size of its estimated effect.

    Each step keeps some number of the leading edges, and lowers the logarithm of their KL from the whole model. The
    choice has no gradient, so that of a sigmoid around the cut stands in for it. The rate falls to zero, and of the
    rankings on the way, that with the lowest KL at `size` on the pairs `checking` is returned.
    """
    links, rng = np.array(graph.links), np.random.default_rng(experiment.options.seed)
    pairs = list(map(with_differing, fitting))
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
        (slopes,) = experiment.executor.map(experiment.model, partial(_slopes, links=links), [shard])
        soft = ((scores - leading.values[-1]) / _SOFTNESS).sigmoid()
        scores.grad = slopes * soft * (1 - soft) / _SOFTNESS
        optimiser.param_groups[0]["lr"] = _RATE * (1 + math.cos(math.pi * step / steps)) / 2
        optimiser.step()
        if (step + 1) * _CHECKS // steps > step * _CHECKS // steps:
            kept.append(scores.exp().numpy())
    circuits = Circuits(graph.circuit(links[largest(each, size)]) for each in kept)
    return kept[int(sweep(experiment, checking, circuits, [KL]).values[:, 1:, 0].mean(0).argmin())].astype(float)


def _slopes(engine: Engine, shard: tuple[Sequence[Prompt], list[int]], links: np.ndarray) -> Tensor:
    """Of the logarithm of a circuit's mean KL, along each edge's share in it."""
    (pairs, inside), model, graph = shard, engine.model, engine.graph
    (scorer,), (senders, receivers) = scorers_of(engine, pairs, [KL]), torch.from_numpy(links).T
    kept, slopes = torch.zeros(graph.shape, device=model.device), []
    kept[receivers[inside], senders[inside]] = 1

    def run(indices: list[int]) -> Tensor:
        chosen, shares = [pairs[each] for each in indices], kept.clone().requires_grad_()
        engine.run_with_donors(chosen)
        donated, batch = engine.sources(chosen, Reads([], {Circuit})).donated, engine.batch(chosen)
        whole = batch.final()
        with torch.enable_grad():
            output = batch.rerun(circuit_tap(model, graph, shares, donated), len(chosen[0].resolve(graph.positions)))
            kl = scorer.read(output[:, None], whole, torch.tensor(indices, device=model.device)).flatten()
            slopes.append(torch.autograd.grad(kl.sum(), shares)[0].cpu())
        return kl.detach()

    pads = engine.can_pad([], [graph.positions])
    kl = engine.in_batches(pairs, [graph.positions], run, every_layer=True, pads=pads)
    return torch.stack(slopes).sum(0)[receivers, senders] / (len(pairs) * (kl.mean() + _GOOD_ENOUGH))
