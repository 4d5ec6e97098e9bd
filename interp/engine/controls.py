"""Sets of heads that resemble a target set, and share no head with it."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter

import numpy as np
import scipy  # which imports each of its parts on first use
import torch
from torch import Tensor

from interp.data.dataset import Dataset
from interp.data.prompts import Positions, Prompt
from interp.edits import At, Mean
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.engine.means import with_means
from interp.engine.steps import Steps
from interp.engine.targets import Z
from interp.engine.variants import bind
from interp.engine.where import alignment
from interp.models.config import ModelConfig
from interp.models.heads import Head, all_heads
from interp.models.nn.sites import Site

# Costs so far apart that a match is by stream first, then by layer, then by norm.
_OTHER_STREAM = 1e8
_PER_LAYER = 1e3
_FURTHEST = 1e3  # how many times larger or smaller an edit may be made
_SMALLEST_NORM = 1e-12


@dataclass(frozen=True)
class Control:
    """A control is a set of heads, with how closely it matches the target set."""

    heads: tuple[Head, ...]
    same_layer: float  # the share of its heads that are in their counterpart's layer
    same_stream: float
    norm_ratio: float  # the geometric mean of larger output norm over smaller, before edits are scaled


def output_norms(
    experiment: Experiment, prompts: Dataset, positions: Positions, centred: bool = False
) -> dict[Head, float]:
    """Measure the mean length of what each head writes there or, if `centred`, of what mean ablation changes."""
    by_prompt = []
    for draw, rows in experiment.by_draw(prompts.prompts):
        of_draw = prompts.take(rows)
        means: Steps = ()
        if centred:
            ablation = bind(draw.model, [Mean(At("z", positions=positions))], of_draw)
            (means,) = with_means(draw, ablation, of_draw)
        by_prompt.append(draw.rows(partial(_norms, positions=positions, means=means), of_draw.prompts, "output norms"))
    norms = torch.cat(by_prompt).mean(0).tolist()
    return dict(zip(all_heads(experiment.model.cfg), norms, strict=True))


def _norms(engine: Engine, prompts: Sequence[Prompt], positions: Positions, means: Steps) -> Tensor:
    """Give the lengths [prompt, head]. `means` is empty, or has a step for each layer, whose means are subtracted."""
    model = engine.model
    sites = model.sites(Z)

    def reader(seen: Mapping[Site, Tensor], rows: Tensor) -> Tensor:
        outputs = [seen[site] for site in sites]
        first_prompt = prompts[int(rows[0])]
        for layer, step in enumerate(means):
            assert step.means is not None
            with_final_position = step.means[alignment(model, step.target, first_prompt)]
            outputs[layer] = outputs[layer] - with_final_position[:, :-1].to(model.device)
        by_layer = [model.output_norms(site.layer(), z).mean(1) for site, z in zip(sites, outputs, strict=True)]
        return torch.cat(by_layer, dim=1)

    return engine.read(prompts, sites, positions, reader)


def equalising_shares(heads: Sequence[Head], target: Sequence[Head], norms: Mapping[Head, float]) -> list[float]:
    """Say how far to edit each head, so that it changes by as much as the target's head that it stands for."""

    def cost(head: Head, other: Head) -> float:
        share = equalising_share(norms[other], norms[head])
        return _PER_LAYER * abs(head.layer - other.layer) + np.log(share) ** 2

    _, matched = scipy.optimize.linear_sum_assignment([[cost(head, other) for other in target] for head in heads])
    return [equalising_share(norms[target[index]], norms[head]) for head, index in zip(heads, matched, strict=True)]


def equalising_share(wanted: float, actual: float) -> float:
    """Give the factor that turns a change of the `actual` size into one of the `wanted` size.

    It is kept within limits, since a head that does nothing has only rounding to enlarge.
    """
    return float(np.clip(wanted / max(actual, _SMALLEST_NORM), 1 / _FURTHEST, _FURTHEST))


def matched_controls(
    target: Sequence[Head], norms: Mapping[Head, float], cfg: ModelConfig, count: int
) -> list[Control]:
    """Find the `count` distinct sets that are nearest in output norm, or all that exist.

    Each target head is replaced by one of its layer and stream. Only where those run out is it replaced from the
    nearest layer, and then from the other stream; the match is never loosened to reach `count`.
    """
    others = [head for head in all_heads(cfg) if head not in target]
    if not count or len(others) < len(target):
        return []
    log_norms = {head: float(np.log(max(norm, _SMALLEST_NORM))) for head, norm in norms.items()}

    def cost(head: Head, other: Head) -> float:
        of_stream = 0 if head.stream(cfg) == other.stream(cfg) else _OTHER_STREAM
        of_layer = _PER_LAYER * abs(head.layer - other.layer) ** 0.9
        return of_stream + of_layer + abs(log_norms[head] - log_norms[other])

    # The best single assignment decides from which layer and stream each target head's stand-ins come.
    _, assigned = scipy.optimize.linear_sum_assignment([[cost(head, other) for other in others] for head in target])
    stand_ins = [others[index] for index in assigned]
    pools = [
        [other for other in others if other.layer == stand_in.layer and other.stream(cfg) == stand_in.stream(cfg)]
        for stand_in in stand_ins
    ]
    matches = list(zip(target, stand_ins, strict=True))
    same_layer = float(np.mean([head.layer == stand_in.layer for head, stand_in in matches]))
    same_stream = float(np.mean([head.stream(cfg) == stand_in.stream(cfg) for head, stand_in in matches]))
    return [
        Control(tuple(sorted(heads)), same_layer, same_stream, norm_ratio=float(np.exp(distance / len(target))))
        for heads, distance in _nearest_sets(target, pools, log_norms, count)
    ]


def _nearest_sets(
    target: Sequence[Head], pools: Sequence[Sequence[Head]], log_norms: Mapping[Head, float], count: int
) -> list[tuple[frozenset[Head], float]]:
    """Search with a beam for sets that have one head from each pool, and give each with its distance in log norm."""
    beam_width = max(8 * count, 1024)  # wider than `count`, because different partial sets can grow into the same set
    beam: list[tuple[frozenset[Head], float]] = [(frozenset(), 0.0)]
    for head, pool in zip(target, pools, strict=True):
        distances: dict[frozenset[Head], float] = {}
        for chosen, distance in beam:
            for other in pool:
                if other not in chosen:
                    grown = chosen | {other}
                    grown_distance = distance + abs(log_norms[head] - log_norms[other])
                    distances[grown] = min(distances.get(grown, np.inf), grown_distance)
        beam = heapq.nsmallest(beam_width, distances.items(), key=itemgetter(1))
    return beam[:count]
