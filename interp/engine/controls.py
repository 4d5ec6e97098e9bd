"""Sets of heads that resemble a target set, and share no head with it."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from interp.data.dataset import Dataset
from interp.data.prompts import Positions, Prompt
from interp.edits import At, Mean
from interp.engine.changes import alignment
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.engine.means import with_means
from interp.engine.variants import Steps, Z, bind
from interp.models.config import ModelConfig
from interp.models.heads import Head, all_heads
from interp.models.nn.sites import Site

# Costs so far apart that a match is by stream first, then by layer, then by norm.
_OTHER_STREAM, _PER_LAYER = 1e8, 1e3
_FURTHEST = 1e3


@dataclass(frozen=True)
class Control:
    heads: tuple[Head, ...]
    same_layer: float  # the share of its heads that are in their counterpart's layer
    same_stream: float
    norm_ratio: float  # the geometric mean of larger output norm over smaller, before edits are scaled


def output_norms(
    experiment: Experiment, prompts: Dataset, positions: Positions, centred: bool = False
) -> dict[Head, float]:
    """The mean length of what each head writes at these positions or, if `centred`, of what mean ablation changes."""
    by_prompt = []
    for draw, rows in experiment.by_draw(prompts.prompts):
        of_draw = prompts.take(rows)
        means: Steps = ()
        if centred:
            (means,) = with_means(draw, bind(draw.model, [Mean(At("z", positions=positions))], of_draw), of_draw)
        by_prompt.append(draw.rows(partial(_norms, positions=positions, means=means), of_draw.prompts, "output norms"))
    return dict(zip(all_heads(experiment.model.cfg), torch.cat(by_prompt).mean(0).tolist(), strict=True))


def _norms(engine: Engine, prompts: Sequence[Prompt], positions: Positions, means: Steps) -> Tensor:
    model, sites = engine.model, engine.model.sites(Z)

    def reader(seen: Mapping[Site, Tensor], rows: Tensor) -> Tensor:
        outputs, first = [seen[site] for site in sites], prompts[int(rows[0])]
        for layer, step in enumerate(means):
            assert step.means is not None
            outputs[layer] = outputs[layer] - step.means[alignment(model, step.target, first)][:, :-1].to(model.device)
        return torch.cat([model.output_norms(s.layer(), z).mean(1) for s, z in zip(sites, outputs, strict=True)], dim=1)

    return engine.read(prompts, sites, positions, reader)


def equalising_shares(heads: Sequence[Head], target: Sequence[Head], norms: Mapping[Head, float]) -> list[float]:
    """How far to edit each head, so that it changes by as much as the target's head that it stands for."""

    def cost(head: Head, other: Head) -> float:
        return _PER_LAYER * abs(head.layer - other.layer) + np.log(equalising_share(norms[other], norms[head])) ** 2

    _, matched = linear_sum_assignment([[cost(head, other) for other in target] for head in heads])
    return [equalising_share(norms[target[index]], norms[head]) for head, index in zip(heads, matched, strict=True)]


def equalising_share(wanted: float, own: float) -> float:
    """Within limits, since a head that does nothing has only rounding to enlarge."""
    return float(np.clip(wanted / max(own, 1e-12), 1 / _FURTHEST, _FURTHEST))


def matched_controls(
    target: Sequence[Head], norms: Mapping[Head, float], cfg: ModelConfig, count: int
) -> list[Control]:
    """The `count` distinct sets that are nearest in output norm, or all that exist.

    Each target head is replaced by one of its layer and stream. Only where those run out is it replaced from the
    nearest layer, and then from the other stream; the match is never loosened to reach `count`.
    """
    others = [head for head in all_heads(cfg) if head not in target]
    if not count or len(others) < len(target):
        return []
    sizes = {head: float(np.log(max(norm, 1e-12))) for head, norm in norms.items()}

    def cost(head: Head, other: Head) -> float:
        unlike = (
            _OTHER_STREAM * (head.stream(cfg) != other.stream(cfg)) + _PER_LAYER * abs(head.layer - other.layer) ** 0.9
        )
        return unlike + abs(sizes[head] - sizes[other])

    _, assigned = linear_sum_assignment([[cost(head, other) for other in others] for head in target])
    places = [(others[index].layer, others[index].stream(cfg)) for index in assigned]
    pools = [[other for other in others if (other.layer, other.stream(cfg)) == place] for place in places]

    # A beam over the target's heads; wider than `count`, because different partial sets can grow into the same set.
    beam: dict[frozenset[Head], float] = {frozenset(): 0.0}
    for head, pool in zip(target, pools, strict=True):
        grown: dict[frozenset[Head], float] = {}
        for chosen, distance in beam.items():
            for other in pool:
                if other not in chosen:
                    key = chosen | {other}
                    grown[key] = min(grown.get(key, np.inf), distance + abs(sizes[head] - sizes[other]))
        beam = dict(heapq.nsmallest(max(8 * count, 1024), grown.items(), key=lambda item: item[1]))

    same_layer = float(np.mean([head.layer == layer for head, (layer, _) in zip(target, places, strict=True)]))
    same_stream = float(np.mean([head.stream(cfg) == stream for head, (_, stream) in zip(target, places, strict=True)]))
    return [
        Control(tuple(sorted(heads)), same_layer, same_stream, float(np.exp(distance / len(target))))
        for heads, distance in list(beam.items())[:count]
    ]
