"""`interp.generate`: continuing a text while edits hold."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
import torch
from annotated_types import Interval
from torch import Tensor

from interp.arguments import Count, Seed, checked
from interp.data.dataset import Dataset
from interp.data.prompts import Prompt
from interp.edits import At, Patch, Scale, Variant, as_edits
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.engine.sweep import prepare
from interp.engine.variants import Steps
from interp.errors import InterpError
from interp.io.rows import is_chat
from interp.models.heads import HeadNames, parse_heads
from interp.models.loading.load import ModelSource, load
from interp.models.model import HookedModel, Tokens
from interp.models.text import Ids, chat_text


@checked
@torch.no_grad()
def generate(
    model: ModelSource,
    prompt: Tokens,
    *,
    max_new_tokens: Count = 20,
    edits: Variant | None = None,
    donor: Tokens | None = None,
    heads: HeadNames | None = None,
    scale: float | None = None,
    positions: Literal["all", "final"] = "all",
    temperature: Annotated[float, Interval(ge=0)] = 0.0,
    bos: bool | None = None,
    seed: Seed = 0,
) -> str | list[str] | Tensor:
    """Continue a prompt, token by token, while some edits hold. Hooks that are attached to the model hold too.

    Args:
        model: What `interp.load` takes.
        prompt: A text, or a list of chat messages; a list of those, of any lengths; or token ids, a row a prompt.
        max_new_tokens: How many tokens to add. A text stops earlier at an end-of-text token.
        edits: An edit from `interp.edits`, or a list. Positions are those of the prompt. `all` includes the
            generated tokens, and the name `continuation` means those alone.
        donor: What a `Patch` takes its activations from, in the form of `prompt`. It is given the generated tokens too.
        heads: A short way to scale some heads' outputs, such as `"9.6,9.9"`.
        scale: What those are multiplied by. By default 0.
        positions: Where those are scaled: `all`, or `final` for the prompt's last position and every generated one.
        temperature: 0 takes the top token. Above that, tokens are sampled.
        bos: Whether a text starts with the beginning-of-sequence token. By default, if the tokenizer adds one.
        seed: For the sampling, and for random edits.

    Returns:
        For a text, its continuation, and for several, a list of those. For ids, the new ones, [batch, max_new_tokens].

    Example:
        >>> import interp
        >>> from interp.edits import Zero
        >>> interp.generate("dat-tiny", "la^li^la\\nbo^bu^", max_new_tokens=1)
        'bo'
        >>> edited = interp.generate("dat-tiny", "la^li^la\\nbo^bu^", max_new_tokens=1, edits=Zero("1.1"))
    """
    if heads is None and (scale is not None or positions != "all"):
        raise InterpError("A scale or positions has no effect without heads. Name them, such as heads='9.6,9.9'.")
    hooked = load(model)
    hooked.require_text("Generating")
    variant = [] if edits is None else as_edits(edits)
    if donor is not None and not any(type(edit) is Patch for edit in variant):
        raise InterpError("donor has no effect without a Patch among the edits. Add one, or leave it out.")
    if heads is not None:
        where = ("final", "continuation") if positions == "final" else "all"
        variant += [Scale(At("z", *head, where), scale or 0.0) for head in parse_heads(heads, hooked.cfg)]

    prompts, are_texts = _read_prompts(hooked, prompt, bos)
    if donor is not None:
        prompts = _with_donors(prompts, _read_prompts(hooked, donor, bos)[0])
    hooked.require_fit(max(len(row.tokens) for row in prompts) + max_new_tokens - 1)
    prompts, _, variants = prepare(Experiment.alone(hooked, seed=seed), Dataset(prompts), [variant] if variant else [])

    choose = partial(_choose_tokens, temperature=temperature, generator=torch.Generator().manual_seed(seed))
    end_tokens = hooked.end_tokens if are_texts else frozenset()
    new_ids = _continue(hooked, prompts, variants, max_new_tokens, choose, end_tokens)
    if not are_texts:
        return torch.tensor(new_ids)
    texts = [_decode_after(hooked, row.ids, ids) for row, ids in zip(prompts, new_ids, strict=True)]
    return texts[0] if isinstance(prompt, str) or is_chat(prompt) else texts


def _with_donors(prompts: Sequence[Prompt], donors: Sequence[Prompt]) -> list[Prompt]:
    if len(donors) != len(prompts):
        raise InterpError(f"There are {len(prompts)} prompts and {len(donors)} donors. Give one donor a prompt.")
    return [replace(prompt, donor=donor) for prompt, donor in zip(prompts, donors, strict=True)]


def _continue(
    model: HookedModel,
    prompts: Sequence[Prompt],
    variants: Sequence[Steps],
    max_new_tokens: int,
    choose: Callable[[Tensor], list[int]],
    end_tokens: frozenset[int],
) -> list[list[int]]:
    """Return the ids that follow each prompt, up to and without an end token."""
    engine = Engine(model)
    new_ids: list[list[int]] = [[] for _ in prompts]
    unfinished = list(prompts)
    for _ in range(max_new_tokens):
        sequences = [prompt.continued(tuple(new_ids[prompt.row])) for prompt in unfinished]
        logits = engine.sweep(sequences, lambda residual, *_: model.read_logits(residual), variants=variants)[:, -1]
        going_on = []
        for prompt, token in zip(unfinished, choose(logits), strict=True):
            if token not in end_tokens:
                new_ids[prompt.row].append(token)
                going_on.append(prompt)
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


def _decode_after(model: HookedModel, prompt_ids: Ids, new_ids: Sequence[int]) -> str:
    """Decode new ids together with their prompt, since some tokenizers drop the space at the start of a text."""
    return model.describe((*prompt_ids, *new_ids))[len(model.describe(prompt_ids)) :]


def _read_prompts(model: HookedModel, argument: Any, bos: bool | None) -> tuple[list[Prompt], bool]:
    """Return the prompts, and whether all of them were given as text."""
    is_list = isinstance(argument, list | tuple) and len(argument) > 0 and not is_chat(argument)
    rows = list(argument) if is_list and not isinstance(argument[0], int | np.integer) else [argument]
    prompts = []
    for row in rows:
        if is_chat(row):  # its template adds BOS, if the model takes one
            tokens = model.to_tokens(chat_text(model.tokenizer, row), bool(bos))
        else:
            tokens = model.to_tokens(row, bos)
        prompts += [Prompt(ids) for ids in model.split([tokens])]
    return prompts, all(isinstance(row, str) or is_chat(row) for row in rows)
