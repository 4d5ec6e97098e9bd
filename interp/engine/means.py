"""Activations from other prompts: the means that `Mean` edits write, and random donors for resampling."""

import itertools
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from interp.data.columns import as_table
from interp.data.dataset import Dataset
from interp.data.prompts import Positions, Prompt
from interp.data.tables import read_table
from interp.edits import Mean
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.engine.shards import split
from interp.engine.steps import Step, Steps
from interp.engine.targets import Target, Z
from interp.engine.where import alignment, narrow
from interp.errors import InterpError
from interp.models.model import HookedModel
from interp.models.nn.sites import Site

_TOKENS_PER_SHARD = 2048


def with_means(
    experiment: Experiment,
    variants: Sequence[Steps],
    prompts: Dataset,
    reference: Sequence[Prompt] | None = None,
) -> list[Steps]:
    """Return the variants with each `Mean` step's means filled in. `reference` serves the edits that name none."""
    passes = _passes(experiment.model, variants)
    if not passes:
        return list(variants)
    default_reference = reference or prompts.reference
    # Every reference is checked before any is run.
    groups_of_passes = [
        _groups(experiment, targets[0], prompts, _reference(experiment, edit) or default_reference)
        for edit, targets in passes
    ]

    means: dict[tuple[object, Target], dict[object, Tensor]] = {}  # by action and target, and then by kind of prompt
    for (edit, targets), groups in zip(passes, groups_of_passes, strict=True):
        for kind, group in groups.items():
            for target, mean in zip(targets, _means(experiment, group, targets), strict=True):
                means.setdefault((edit.action, target), {})[kind] = mean

    def filled(step: Step) -> Step:
        if not isinstance(step.edit, Mean):
            return step
        return replace(step, means=means[step.edit.action, _with_all_units(step.target)])

    return [tuple(map(filled, steps)) for steps in variants]


def with_random_donors(experiment: Experiment, dataset: Dataset, others: Dataset, positions: Positions) -> Dataset:
    """Give each prompt a donor from `others`, among those whose outputs at these positions correspond to its own."""
    seed = experiment.options.seed
    target = Target(Z, 0, None, positions)
    pool = others.prompts if others.drawn else others.reference
    groups = _groups(experiment, target, dataset, [pool[row] for row in others.settled_order(seed)])

    # A prompt is never its own donor. So for each copy of it in a group, count the other prompts that come before.
    others_before_copies: dict[tuple[object, object], list[int]] = {}
    for kind, group in groups.items():
        for index, candidate in enumerate(group):
            copies = others_before_copies.setdefault((kind, candidate.tokens), [])
            copies.append(index - len(copies))

    rng = np.random.default_rng(seed)
    resampled = list(dataset)
    for row in dataset.settled_order(seed):
        prompt = dataset[row]
        kind = alignment(experiment.model, target, prompt)
        copies = others_before_copies.get((kind, prompt.tokens), [])
        drawn = int(rng.integers(len(groups[kind]) - len(copies)))
        n_passed_over = bisect_right(copies, drawn)
        resampled[row] = replace(prompt, donor=groups[kind][drawn + n_passed_over])
    return dataset.with_prompts(resampled)


def _passes(model: HookedModel, variants: Sequence[Steps]) -> list[tuple[Mean, list[Target]]]:
    """Group the targets of the `Mean` steps by the pass that reads them, and give each group with one of its edits.

    Sites are read in one pass if they have the same reference, and if the same prompts correspond at them.
    """
    edits: dict[object, Mean] = {}
    targets: dict[object, list[Target]] = {}
    for step in itertools.chain.from_iterable(variants):
        if isinstance(step.edit, Mean):
            key = (step.edit.action, step.target.positions, step.target.keys, step.target.needs_one_length(model))
            edits.setdefault(key, step.edit)
            targets.setdefault(key, []).append(_with_all_units(step.target))
    return [(edit, list(dict.fromkeys(targets[key]))) for key, edit in edits.items()]


def _with_all_units(target: Target) -> Target:
    return replace(target, units=None)


def _means(experiment: Experiment, prompts: Sequence[Prompt], targets: list[Target]) -> list[Tensor]:
    """Give, for each target, the mean [1, position, unit, width] of what `_sums` adds up."""
    longest = max(len(prompt.tokens) for prompt in prompts)
    shards = split(prompts, max(1, _TOKENS_PER_SHARD // longest))
    totals = [torch.zeros((), dtype=torch.float64)] * len(targets)
    for sums in experiment.map(partial(_sums, targets=targets), shards, "means"):
        totals = [total + of_shard for total, of_shard in zip(totals, sums, strict=True)]
    return [(total / len(prompts)).float()[None] for total in totals]


def _reference(experiment: Experiment, edit: Mean) -> Dataset | None:
    if edit.reference is None:
        return None
    with experiment.noting_code_pages():
        return read_table(as_table(edit.reference), experiment.model, experiment.options.bos)


def _groups(
    experiment: Experiment, target: Target, prompts: Sequence[Prompt], reference: Sequence[Prompt]
) -> dict[object, list[Prompt]]:
    """Give, for each kind of prompt, the prompts of the reference that correspond to it."""
    kinds = [alignment(experiment.model, target, prompt) for prompt in prompts]
    groups: dict[object, list[Prompt]] = {kind: [] for kind in kinds}
    for other in reference:
        kind = alignment(experiment.model, target, other)
        if kind in groups:
            groups[kind].append(other)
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
    """Sum each target over the prompts, to [position, unit, width]. The final position comes after the target's."""
    sites = [target.site(engine.model) for target in targets]

    def sums_of_batch(activations: Mapping[Site, Tensor], indices: Tensor) -> list[Tensor]:
        batch = [prompts[index] for index in indices.tolist()]
        narrowed = (narrow(activations[site], target, batch) for site, target in zip(sites, targets, strict=True))
        return [values.cpu().double().sum(0) for values in narrowed]

    batches = engine.read_batches(prompts, sites, (*targets[0].positions, -1), sums_of_batch)
    by_batch = [sums for _, sums in batches]
    totals = [torch.stack(of_site).sum(0) for of_site in zip(*by_batch, strict=True)]
    for total in totals:
        engine.require_finite(total)
    return totals
