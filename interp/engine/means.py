"""Activations from other prompts: the means that `Mean` edits write, and random donors for resampling."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from interp.data.prompts import Positions, Prompt
from interp.data.tables import read_prompts
from interp.data.workload import settled_order
from interp.edits import Mean
from interp.engine.changes import likeness
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.engine.shards import split
from interp.engine.variants import Step, Steps, Target, Z
from interp.errors import InterpError
from interp.models.nn.sites import Site

_TOKENS_PER_SHARD = 2048


def with_means(
    experiment: Experiment,
    variants: Sequence[Steps],
    prompts: Sequence[Prompt],
    reference: Sequence[Prompt] | None = None,
) -> list[Steps]:
    """The variants, with each `Mean` step's means filled in. `reference` serves the edits that name none."""
    model, default = experiment.model, reference or [prompt.donor or prompt for prompt in prompts]

    def whole(step: Step) -> Target:
        return replace(step.target, units=None)

    # Sites are read in one pass if they have the same reference, and if the same prompts correspond at them.
    passes: dict[tuple[object, ...], tuple[Mean, dict[Target, None]]] = {}
    for step in (step for steps in variants for step in steps if isinstance(step.edit, Mean)):
        key = step.edit.action, step.target.positions, step.target.needs_one_length(model)
        passes.setdefault(key, (cast(Mean, step.edit), {}))[1][whole(step)] = None
    planned = [
        (
            edit,
            list(targets),
            _groups(experiment, next(iter(targets)), prompts, _reference(experiment, edit) or default),
        )
        for edit, targets in passes.values()
    ]

    means: dict[tuple[object, Target], dict[object, Tensor]] = {}
    for edit, targets, groups in planned:
        for kind, group in groups.items():
            shards = split(group, max(1, _TOKENS_PER_SHARD // max(len(prompt.tokens) for prompt in group)))
            totals = [torch.zeros((), dtype=torch.float64)] * len(targets)
            for sums in experiment.map(partial(_sums, targets=targets), shards, "means"):
                totals = [total + each for total, each in zip(totals, sums, strict=True)]
            for target, total in zip(targets, totals, strict=True):
                means.setdefault((edit.action, target), {})[kind] = (total / len(group)).float()[None]
    return [
        tuple(
            replace(step, means=means[step.edit.action, whole(step)]) if isinstance(step.edit, Mean) else step
            for step in steps
        )
        for steps in variants
    ]


def with_random_donors(
    experiment: Experiment, prompts: Sequence[Prompt], others: Sequence[Prompt], positions: Positions
) -> list[Prompt]:
    """Give each prompt a donor from `others`, among those whose outputs at `positions` correspond to its own."""
    seed, target = experiment.options.seed, Target(Z, 0, None, positions)
    groups = _groups(experiment, target, prompts, [others[row] for row in settled_order(others, seed)])
    rng, resampled = np.random.default_rng(seed), list(prompts)
    for row in settled_order(prompts, seed):
        prompt = prompts[row]
        candidates = [
            other for other in groups[likeness(experiment.model, target, prompt)] if other.tokens != prompt.tokens
        ]
        resampled[row] = replace(prompt, donor=candidates[rng.integers(len(candidates))])
    return resampled


def _reference(experiment: Experiment, edit: Mean) -> list[Prompt] | None:
    if edit.reference is None:
        return None
    if isinstance(edit.reference, Sequence) and not isinstance(edit.reference, str):
        return experiment.from_texts(edit.reference)
    return read_prompts(edit.reference, experiment.model, experiment.options.bos, needs=())


def _groups(
    experiment: Experiment, target: Target, prompts: Sequence[Prompt], reference: Sequence[Prompt]
) -> dict[object, list[Prompt]]:
    """For each kind of prompt, the prompts of the reference that correspond to it."""
    kinds = [likeness(experiment.model, target, prompt) for prompt in prompts]
    groups: dict[object, list[Prompt]] = {kind: [] for kind in kinds}
    for other in reference:
        groups.get(likeness(experiment.model, target, other), []).append(other)
    for prompt, kind in zip(prompts, kinds, strict=True):
        if all(other.tokens == prompt.tokens for other in groups[kind]):
            raise InterpError(
                f"No other prompt can give a mean or a resample for a prompt of {len(prompt.tokens)} tokens. At all "
                "positions, that needs others of the same length. Add some, choose a position, or ablate to zero."
            )
    if len(groups) > 1:
        fewest = min(map(len, groups.values()))
        experiment.note(
            f"the prompts differ in length, so each mean or resample draws on one length: on as few as {fewest}."
        )
    return groups


def _sums(engine: Engine, prompts: Sequence[Prompt], targets: Sequence[Target]) -> list[Tensor]:
    """For each target, the sum over prompts [position, unit, width]. The final position is added after the others."""
    sites, shapes = [target.site(engine.model) for target in targets], list[torch.Size]()

    def flattened(seen: Mapping[Site, Tensor], _: Tensor) -> Tensor:
        shapes[:] = [seen[site].shape[1:] for site in sites]
        return torch.cat([seen[site].flatten(1) for site in sites], dim=1)

    total = engine.read(prompts, sites, (*targets[0].positions, -1), flattened).double().sum(0)
    return [
        part.view(shape) for part, shape in zip(total.split([each.numel() for each in shapes]), shapes, strict=True)
    ]
