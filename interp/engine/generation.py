"""Generating as a sweep does its other work: checked first, and then in shards that can be saved and run anywhere."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from interp import limits
from interp.data.dataset import Dataset, Mask
from interp.data.prompts import Prompt
from interp.edits import Block, Edit, Variant
from interp.engine.batches import even_parts
from interp.engine.core import Engine
from interp.engine.decoding.choice import Dictation, Sampling
from interp.engine.decoding.latest import followed_by
from interp.engine.decoding.loop import decode
from interp.engine.decoding.runs import Job, Run, covers_continuation
from interp.engine.experiment import Experiment
from interp.engine.keys import distinct_layouts, require_keys_left
from interp.engine.steps import Step, Steps, in_running_order, with_senders
from interp.engine.sweep import Part
from interp.errors import InterpError
from interp.models.model import HookedModel
from interp.models.text import Ids

_ENDED = -1  # stands in the place of each token after a text's end
_RUNS_PER_SHARD = 1024  # enough to fill a batch, and few enough that a stop loses little


@dataclass(frozen=True)
class Decoding:
    """How each prompt is continued."""

    max_new_tokens: int
    samples: int = 1
    temperature: float = 0  # 0 takes the top token
    end_tokens: tuple[int, ...] = ()


@dataclass(frozen=True)
class Continuations:
    """The tokens that were generated under the baseline, and then under each variant."""

    tokens: NDArray[np.int32]  # [1 + variant, prompt, sample, step]
    reads_donors: Mask  # [1 + variant]

    def __iter__(self) -> Iterator[tuple[int, Ids]]:
        """Yield each text's row in the data, and its ids with any end token, in the order of the axes."""
        for of_variant in self.tokens:
            for row, samples in enumerate(of_variant.tolist()):
                for ids in samples:
                    yield row, tuple(token for token in ids if token != _ENDED)


def end_tokens_of(model: HookedModel) -> tuple[int, ...]:
    """List the ids that end a text. A chat model's tokenizer may name another one than its configuration does."""
    of_tokenizer = {model.tokenizer.eos_token_id} - {None}
    return tuple(sorted(model.end_tokens | of_tokenizer))


def continue_prompts(
    experiment: Experiment, dataset: Dataset, variants: Sequence[Variant], base: Sequence[Edit], decoding: Decoding
) -> Continuations:
    """Continue each prompt under the baseline and each variant. What cannot be done is refused first."""
    experiment.model.require_text("Generating")
    shape = 1 + len(variants), len(dataset), decoding.samples, decoding.max_new_tokens
    _require_few_tokens(*shape)
    require_context(experiment.model, dataset, decoding.max_new_tokens)
    seeded = dataset.seeded(experiment.options.seed)
    parts = [Part.of(draw, seeded, rows, variants, (), base, None) for draw, rows in experiment.by_draw(seeded.prompts)]
    for part in parts:
        _require_sources(part, decoding.max_new_tokens)
        _require_keys_left(part, decoding.max_new_tokens)

    tokens = np.empty(shape, np.int32)
    for part in parts:
        tokens[:, list(part.rows)] = _continue_in_shards(part, decoding)
    return Continuations(tokens, parts[0].reads_donors())


def _require_few_tokens(n_variants: int, n_prompts: int, n_samples: int, n_steps: int) -> None:
    n_texts = n_variants * n_prompts * n_samples
    if n_texts * n_steps > limits.VALUES:
        raise InterpError(
            f"{n_texts:,} texts of {n_steps:,} tokens are above the limit of {limits.VALUES:,} tokens. "
            "Use fewer variants, prompts, samples or new tokens, or run them in parts."
        )


def room_after(model: HookedModel, prompt: Prompt) -> int:
    """Count the tokens that can be generated after a prompt. The last of them is never run, and so needs no place."""
    return model.whole_cfg.max_length - len(prompt.ids) + 1


def require_context(model: HookedModel, prompts: Sequence[Prompt], max_new_tokens: int, side: str = "prompt") -> None:
    """Refuse a text that would pass the model's context. `side` says what the prompts are to their rows."""
    row, longest = max(enumerate(prompts), key=lambda numbered: len(numbered[1].ids))
    room = room_after(model, longest)
    if max_new_tokens > room:
        raise InterpError(
            f"The {side} of row {row} has {len(longest.ids):,} tokens, so {max_new_tokens:,} more would pass the "
            f"context of {model.origin.name}, which is {model.whole_cfg.max_length:,} tokens. "
            f"Set max_new_tokens to {room:,} or fewer, or shorten the {side}."
        )


def _require_sources(part: Part, max_new_tokens: int) -> None:
    """Refuse a patch whose source does not grow with the text, or has no room to."""
    steps = list(with_senders(itertools.chain(part.base, *part.variants)))
    for step in steps:
        _require_growing_alike(step)
    for followed, (source, *_) in followed_by(steps).items():
        model = followed.other.model if followed.other else part.experiment.model
        side = "donor" if followed.prefers_donor and part.prompts[0].donor else "prompt"
        require_context(model, list(map(source.prompt_of, part.prompts)), max_new_tokens, side)


def _require_keys_left(part: Part, max_new_tokens: int) -> None:
    """Refuse blocks that would leave a generated token with nothing to attend to."""
    model = part.experiment.model
    variants = [part.base + steps for steps in ((), *part.variants)]
    with_blocks = [steps for steps in variants if any(type(step.edit) is Block for step in steps)]
    if with_blocks:
        any_tokens = (0,) * (max_new_tokens - 1)
        texts = [prompt.continued(any_tokens) for prompt in distinct_layouts(model, part.prompts)]
        require_keys_left(model, with_blocks, texts)


def _require_growing_alike(step: Step) -> None:
    if step.elsewhere is None:
        return
    source = step.elsewhere.target
    for written, read in ((step.target.positions, source.positions), (step.target.keys, source.keys)):
        if written and read and covers_continuation(written) != covers_continuation(read):
            raise InterpError(
                f"In {step.edit}, only one of the place and its source covers the generated tokens, so they would "
                'soon differ in length. Write "prompt" in place of "all", or let both cover those tokens.'
            )


def _continue_in_shards(part: Part, decoding: Decoding) -> NDArray[np.int32]:
    """Give the generated tokens, [1 + variant, prompt, sample, step]."""
    prompts = part.prompts
    variants: list[Steps] = [(), *part.variants]
    by_length = sorted(range(len(prompts)), key=lambda row: len(prompts[row].ids))
    by_entry = [0, *(1 + number for number in in_running_order(part.variants))]
    # A shard has all the variants if it can, since they share their prompts' runs.
    variant_groups = list(even_parts(by_entry, max(1, _RUNS_PER_SHARD // decoding.samples)))
    runs_of_a_prompt = len(variant_groups[-1]) * decoding.samples
    row_groups = even_parts(by_length, max(1, _RUNS_PER_SHARD // runs_of_a_prompt))
    blocks = list(itertools.product(row_groups, variant_groups))
    shards = []
    for rows, numbers in blocks:
        shards.append(([prompts[row] for row in rows], [variants[number] for number in numbers]))

    work = partial(_continue, base=part.base, decoding=decoding)
    tokens = np.empty((len(variants), len(prompts), decoding.samples, decoding.max_new_tokens), np.int32)
    for (rows, numbers), of_shard in zip(blocks, part.experiment.map(work, shards, "generating"), strict=True):
        tokens[np.ix_(numbers, rows)] = of_shard.numpy()
    return tokens


def _continue(
    engine: Engine, shard: tuple[Sequence[Prompt], Sequence[Steps]], base: Steps, decoding: Decoding
) -> Tensor:
    prompts, variants = shard
    job = Job(prompts, decoding.max_new_tokens, variants, base)
    runs = [Run(*run) for run in np.ndindex(len(prompts), len(variants), decoding.samples)]
    sampling = Sampling(decoding.temperature, frozenset(decoding.end_tokens), [prompt.seed for prompt in prompts])
    tokens = np.full((len(variants), len(prompts), decoding.samples, job.n_steps), _ENDED, np.int32)
    for run, ids in decode(engine, job, runs, sampling).items():
        tokens[run.variant, run.prompt, run.sample, : len(ids)] = ids
    return torch.from_numpy(tokens)


def losses_of(experiment: Experiment, texts: Sequence[Prompt]) -> NDArray[np.float64]:
    """Give the unedited model's mean loss on each prompt's continuation."""
    by_prompt = sorted(range(len(texts)), key=lambda number: (len(texts[number].ids), texts[number].ids))
    in_large_shards = replace(experiment, shard_size=_RUNS_PER_SHARD)
    losses = in_large_shards.rows(_losses, [texts[number] for number in by_prompt], "loss on the texts")
    return losses.numpy()[np.argsort(by_prompt)]


def _losses(engine: Engine, shard: Sequence[Prompt]) -> Tensor:
    places = {ids: place for place, ids in enumerate(dict.fromkeys(text.ids for text in shard))}
    texts = {Run(places[text.ids], 0, number): text.continuation for number, text in enumerate(shard)}
    job = Job(list(map(Prompt, places)), n_steps=max(map(len, texts.values())))
    by_token = decode(engine, job, list(texts), Dictation(texts))
    return torch.tensor([np.mean(by_token[run]) for run in texts], dtype=torch.float64)
