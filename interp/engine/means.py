"""Activations from other prompts: the means that `Mean` edits write, and random donors for resampling."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from interp.data.columns import as_table
from interp.data.dataset import Dataset
from interp.data.prompts import Positions, Prompt
from interp.data.tables import read_table
from interp.edits import Mean
from interp.engine.changes import alignment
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
    prompts: Dataset,
    reference: Sequence[Prompt] | None = None,
) -> list[Steps]:
    """The variants, with each `Mean` step's means filled in. `reference` serves the edits that name none."""
    model, default = experiment.model, reference or prompts.reference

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

    if not planned:
        return list(variants)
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


def with_random_donors(experiment: Experiment, dataset: Dataset, others: Dataset, positions: Positions) -> Dataset:
    """Give each prompt a donor from `others`, among those whose outputs at these positions correspond to its own."""
    seed, target = experiment.options.seed, Target(Z, 0, None, positions)
    pool = others.prompts if others.drawn else others.reference
    groups = _groups(experiment, target, dataset, [pool[row] for row in others.settled_order(seed)])
    repeats: dict[tuple[object, object], list[int]] = {}  # for a prompt: how many others come before each copy of it
    for kind, group in groups.items():
        for index, other in enumerate(group):
            copies = repeats.setdefault((kind, other.tokens), [])
            copies.append(index - len(copies))
    rng, resampled = np.random.default_rng(seed), list(dataset)
    for row in dataset.settled_order(seed):
        kind = alignment(experiment.model, target, prompt := dataset[row])
        copies = repeats.get((kind, prompt.tokens), [])  # which are passed over
        drawn = int(rng.integers(len(groups[kind]) - len(copies)))
        resampled[row] = replace(prompt, donor=groups[kind][drawn + bisect_right(copies, drawn)])
    return dataset.with_prompts(resampled)


def _reference(experiment: Experiment, edit: Mean) -> Dataset | None:
    if edit.reference is None:
        return None
    with experiment.noting_code_pages():
        return read_table(as_table(edit.reference), experiment.model, experiment.options.bos)


def _groups(
    experiment: Experiment, target: Target, prompts: Sequence[Prompt], reference: Sequence[Prompt]
) -> dict[object, list[Prompt]]:
    """For each kind of prompt, the prompts of the reference that correspond to it."""
    kinds = [alignment(experiment.model, target, prompt) for prompt in prompts]
    groups: dict[object, list[Prompt]] = {kind: [] for kind in kinds}
    for other in reference:
        groups.get(alignment(experiment.model, target, other), []).append(other)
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
