"""Continuing prompts token by token, while the edits of one variant hold."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from interp.data.dataset import Dataset
from interp.data.prompts import Prompt
from interp.edits import Edit
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.engine.sweep import prepare
from interp.engine.variants import Steps


@dataclass(frozen=True)
class Decoding:
    """How the next token is chosen, and when a continuation ends."""

    max_new_tokens: int
    temperature: float  # 0 takes the top token
    end_tokens: frozenset[int]


def continue_prompts(
    experiment: Experiment, dataset: Dataset, edits: Sequence[Edit], decoding: Decoding
) -> list[list[int]]:
    """Return the ids that follow each prompt under these edits, up to and without an end token."""
    longest = max(len(prompt.tokens) for prompt in dataset)
    experiment.model.require_fit(longest + decoding.max_new_tokens - 1)  # the last new token is never run
    prompts, _, variants = prepare(experiment, dataset, [list(edits)] if edits else [])
    work = partial(_continue, variants=variants, decoding=decoding, seed=experiment.options.seed)
    # All prompts sample from one stream of random numbers, so they make one shard.
    (new_ids,) = experiment.map(work, [prompts], "generating")
    return new_ids


def _continue(
    engine: Engine, prompts: Sequence[Prompt], variants: Sequence[Steps], decoding: Decoding, seed: int
) -> list[list[int]]:
    """Continue the prompts under the one variant in `variants` or, if there is none, unedited."""

    def read_logits(residual: Tensor, *_: Tensor) -> Tensor:
        return engine.model.read_logits(residual)

    generator = torch.Generator().manual_seed(seed)
    new_ids: list[list[int]] = [[] for _ in prompts]
    unfinished = list(range(len(prompts)))
    for _ in range(decoding.max_new_tokens):
        sequences = [prompts[index].continued(tuple(new_ids[index])) for index in unfinished]
        logits = engine.sweep(sequences, read_logits, variants=variants)[:, -1]
        tokens = _choose_tokens(logits, decoding.temperature, generator)
        going_on = []
        for index, token in zip(unfinished, tokens, strict=True):
            if token not in decoding.end_tokens:
                new_ids[index].append(token)
                going_on.append(index)
        unfinished = going_on
        if not unfinished:
            break
    return new_ids


def _choose_tokens(logits: Tensor, temperature: float, generator: torch.Generator) -> list[int]:
    """Choose the next token for each row of logits [prompt, vocab]."""
    if not temperature:
        return logits.argmax(-1).tolist()
    # With the top logit at zero, and in float64, no temperature above zero can overflow or round to zero.
    below_top = logits.double() - logits.amax(-1, keepdim=True)
    probabilities = (below_top / temperature).softmax(-1).to(logits.dtype)
    return torch.multinomial(probabilities, 1, generator=generator).flatten().tolist()
