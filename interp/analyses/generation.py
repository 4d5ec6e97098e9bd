"""`interp.generate`: continuing a text while edits hold."""

import itertools
from dataclasses import replace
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
from interp.errors import InterpError
from interp.io.rows import is_chat
from interp.models.heads import HeadNames, parse_heads
from interp.models.loading.load import ModelSource, load
from interp.models.model import HookedModel, Tokens
from interp.models.text import chat_text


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
    hooked, variant = load(model), [] if edits is None else as_edits(edits)
    hooked.require_text("Generating")
    if donor is not None and not any(type(edit) is Patch for edit in variant):
        raise InterpError("donor has no effect without a Patch among the edits. Add one, or leave it out.")
    (given, of_text) = _prompts(hooked, prompt, bos)
    (donors, _) = ([], False) if donor is None else _prompts(hooked, donor, bos)
    if donors and len(donors) != len(given):
        raise InterpError(f"There are {len(given)} prompts and {len(donors)} donors. Give one donor a prompt.")
    hooked.require_fit(max(len(each.tokens) for each in given) + max_new_tokens - 1)
    where = ("final", "continuation") if positions == "final" else "all"
    variant += [
        Scale(At("z", *head, where), scale or 0.0) for head in (() if heads is None else parse_heads(heads, hooked.cfg))
    ]
    dataset = Dataset([replace(each, donor=other) for each, other in itertools.zip_longest(given, donors)])
    prompts, _, variants = prepare(Experiment.alone(hooked, seed=seed), dataset, [variant] if variant else [])

    engine, generator = Engine(hooked), torch.Generator().manual_seed(seed)
    new, ends = [list[int]() for _ in prompts], hooked.end_tokens if of_text else ()
    for _ in range(max_new_tokens):
        sequences = [each.continued(tuple(new[each.row])) for each in prompts]
        logits = engine.sweep(sequences, lambda residual, *_: hooked.read_logits(residual), variants=variants)[:, -1]
        chosen = (
            torch.multinomial((logits / temperature).softmax(-1), 1, generator=generator)
            if temperature
            else logits.argmax(-1)
        )
        going = [
            (each, token) for each, token in zip(prompts, chosen.flatten().tolist(), strict=True) if token not in ends
        ]
        for each, token in going:
            new[each.row].append(token)
        if not (prompts := [each for each, _ in going]):
            break
    if not of_text:
        return torch.tensor(new)
    # Decoded with the prompt, since some tokenizers drop the space at the start of a text.
    texts = [
        hooked.describe((*each.ids, *ids))[len(hooked.describe(each.ids)) :]
        for each, ids in zip(given, new, strict=True)
    ]
    return texts[0] if isinstance(prompt, str) or is_chat(prompt) else texts


def _prompts(model: HookedModel, given: Any, bos: bool | None) -> tuple[list[Prompt], bool]:
    """And whether they were given as text."""
    several = (
        isinstance(given, list | tuple) and given and not is_chat(given) and not isinstance(given[0], int | np.integer)
    )
    rows = list(given) if several else [given]
    if all(isinstance(row, str) or is_chat(row) for row in rows):
        texts = [(chat_text(model.tokenizer, row), bool(bos)) if is_chat(row) else (row, bos) for row in rows]
        return [Prompt(model.split([model.to_tokens(*each)])[0]) for each in texts], True
    return [Prompt(ids) for row in rows for ids in model.split([model.to_tokens(row, bos)])], False
