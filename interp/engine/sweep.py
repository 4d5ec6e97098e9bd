"""The one way to intervene: variants of a model, measured on prompts. Every analysis and `interp.sweep` call this."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from interp.data.prompts import Prompt
from interp.engine import metrics
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.engine.means import with_means
from interp.engine.metrics import MARGIN, Measure
from interp.engine.paths import Receivers
from interp.engine.shards import split
from interp.engine.variants import Steps, Variant, bind, in_running_order

# A shard is the unit of progress and of resuming, so a sweep of thousands of variants is split along them too.
_VARIANTS_PER_SHARD = 512


def run_variants(
    experiment: Experiment,
    prompts: Sequence[Prompt],
    variants: Sequence[Variant],
    measures: Sequence[Measure] = (MARGIN,),
    *,
    reference: Sequence[Prompt] | None = None,
    receivers: Receivers | None = None,
) -> Tensor:
    """Each measure of the unedited run and then of each variant, [prompt, 1 + variant, measure], in float64.

    Args:
        reference: What a `Mean` averages over if it names nothing, in place of the donors or the prompts.
        receivers: Let edits of z act only along their direct paths to these.
    """
    prompts = numbered(prompts)
    bound = with_means(experiment, bind(experiment.model, variants, prompts), prompts, reference)

    by_length = sorted(prompts, key=lambda prompt: len(prompt.tokens))  # only prompts of one length share a batch
    by_entry = in_running_order(bound)
    blocks = [
        (each, numbers)
        for each in split(by_length, experiment.shard_size)
        for numbers in split(by_entry, _VARIANTS_PER_SHARD) or [[]]
    ]
    shards = [(some, [bound[number] for number in numbers]) for some, numbers in blocks]
    scores = experiment.map(partial(_score, measures=measures, receivers=receivers), shards, f"{len(bound):,} variants")

    values = torch.empty(len(prompts), 1 + len(bound), len(measures), dtype=torch.float64)
    for (some, numbers), scored in zip(blocks, scores, strict=True):
        rows = torch.tensor([prompt.row for prompt in some])
        values[rows[:, None], torch.tensor([-1, *numbers]) + 1] = scored
    return values


def effects_of(values: Tensor) -> Tensor:
    """From what `run_variants` gives for one measure: each variant less the unedited run, [prompt, variant]."""
    return values[:, 1:, 0] - values[:, :1, 0]


def numbered(prompts: Sequence[Prompt]) -> list[Prompt]:
    """With each one's place in the list as its `row`, by which users' values and functions know it."""
    return [replace(prompt, row=row) for row, prompt in enumerate(prompts)]


def _score(
    engine: Engine,
    shard: tuple[Sequence[Prompt], Sequence[Steps]],
    measures: Sequence[Measure],
    receivers: Receivers | None,
) -> Tensor:
    prompts, variants = shard
    return metrics.score(
        engine.model,
        prompts,
        measures,
        lambda sequences, readout: engine.sweep(sequences, variants, readout, receivers),
    )
