"""Reading activations into memory: several places in one pass, under edits, or as means over spans."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from interp.data.dataset import Dataset
from interp.data.prompts import Prompt
from interp.edits import At, Edit
from interp.engine.batches import in_order
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.engine.extent import Extent, Reads
from interp.engine.keys import SCORES, distinct_layouts, require_tokens
from interp.engine.shards import split
from interp.engine.steps import Source, Steps
from interp.engine.sweep import prepare
from interp.engine.targets import Target, targets_of
from interp.engine.where import alignment, mean_over_tokens
from interp.errors import InterpError
from interp.models.model import HookedModel
from interp.models.nn.sixteen_bits import at_least_float32

_PROMPTS_PER_SHARD = 256


def read_activations(
    experiment: Experiment,
    dataset: Dataset,
    ats: Sequence[At],
    edits: Sequence[Edit] = (),
    pool: bool = False,
    donors: bool = False,
) -> list[dict[int, Tensor]]:
    """Read some places in one pass. Give, for each, its activations [prompt, position, unit, width] by layer.

    Args:
        edits: Made in the run that is read.
        pool: Average over the positions, and over any named keys.
        donors: Read each prompt's donor in its place.
    """
    if donors:
        dataset = _donors_of(dataset)
    targets_by_place = require_readable(experiment.model, dataset, ats, pool)
    targets = [target for of_place in targets_by_place for target in of_place]
    prompts, _, variants = prepare(experiment, dataset, [list(edits)] if edits else [])

    by_length = sorted(range(len(dataset)), key=lambda row: len(prompts[row].tokens))
    row_groups = [list(rows) for rows in split(by_length, _PROMPTS_PER_SHARD)]
    shards = [[prompts[row] for row in rows] for rows in row_groups]
    work = partial(_read, targets=targets, steps=variants[0] if variants else (), pool=pool)
    by_target = zip(*experiment.map(work, shards, "activations"), strict=True)
    joined = {target: in_order(list(parts), row_groups) for target, parts in zip(targets, by_target, strict=True)}
    return [{target.layer: joined[target] for target in of_place} for of_place in targets_by_place]


def _donors_of(dataset: Dataset) -> Dataset:
    for prompt in dataset:
        if prompt.donor is None:
            raise InterpError(
                f"Row {prompt.row} has no donor to read. Give the data a column donor or, with a task, name a stage, "
                "such as stage='induction'."
            )
    return Dataset(dataset.reference)


def require_readable(
    model: HookedModel, prompts: Sequence[Prompt], ats: Sequence[At], pool: bool
) -> list[list[Target]]:
    """Find each place in the model, and refuse it unless its activations in all the prompts fit in one tensor."""
    targets_by_place = [targets_of(model, at) for at in ats]
    layouts = distinct_layouts(model, prompts)
    for at, (target, *_) in zip(ats, targets_by_place, strict=True):
        require_tokens(model, target, layouts, at)
        has_whole_rows = not target.keys and target.has_every_key(model)
        if pool and not has_whole_rows:
            continue
        if len({alignment(model, target, prompt) for prompt in layouts}) > 1:
            advice = "name the keys" if pool else 'average with pool="mean"'
            raise InterpError(
                f"The prompts differ in length, so their activations at {at} do not fit in one tensor. "
                f"Choose positions such as 'final', {advice}, or read each length on its own."
            )
    return targets_by_place


def _read(
    engine: Engine, prompts: Sequence[Prompt], targets: Sequence[Target], steps: Steps, pool: bool
) -> list[Tensor]:
    model = engine.model
    if not steps:
        engine = engine.shallow(1 + max(target.layer for target in targets))

    def run(indices: list[int]) -> list[Tensor]:
        batch = [prompts[index] for index in indices]
        by_target = []
        for target, activations in zip(targets, engine.under_edits(batch, steps, targets), strict=True):
            activations = at_least_float32(activations)
            by_target.append((mean_over_tokens(activations, model, target, batch) if pool else activations).cpu())
        return by_target

    extent = Extent.of(model, steps, targets)
    reads = Reads.of(model, steps)
    batches = engine.run_batches(
        prompts,
        extent.counted,
        run,
        every_layer=engine.takes_much([*reads.taken, *(Source(target, False) for target in targets)], prompts[0]),
        runs_each=2 if reads.of_donors else 1,
        pads=engine.can_pad_for(extent, prompts),
        runs_ahead=not reads.of_donors,
    )
    groups, by_batch = zip(*batches, strict=True)
    joined = [in_order(list(parts), list(groups)) for parts in zip(*by_batch, strict=True)]
    for target, activations in zip(targets, joined, strict=True):
        is_masked = target.hook.endswith(SCORES)  # a blocked or hidden key's score may be −∞
        engine.require_finite(activations.nan_to_num(nan=torch.nan) if is_masked else activations)
    return joined
