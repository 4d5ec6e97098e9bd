"""`interp.generate`: continuing a text while edits hold."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
import torch
from annotated_types import Interval
from torch import Tensor

from interp.arguments import Count, Seed, checked
from interp.data.dataset import Dataset
from interp.data.prompts import Prompt
from interp.edits import Patch, Variant, as_edits
from interp.engine.decoding import Decoding, continue_prompts
from interp.engine.experiment import Experiment
from interp.errors import InterpError
from interp.io.rows import is_chat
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
    hooked = load(model)
    hooked.require_text("Generating")
    variant = [] if edits is None else as_edits(edits)
    if donor is not None and not any(type(edit) is Patch for edit in variant):
        raise InterpError("donor has no effect without a Patch among the edits. Add one, or leave it out.")

    prompts, are_texts = _read_prompts(hooked, prompt, bos)
    if donor is not None:
        donors, _ = _read_prompts(hooked, donor, bos)
        prompts = _with_donors(prompts, donors)

    end_tokens = hooked.end_tokens if are_texts else frozenset()
    decoding = Decoding(max_new_tokens, temperature, end_tokens)
    new_ids = continue_prompts(Experiment.alone(hooked, seed=seed), Dataset(prompts), variant, decoding)
    if not are_texts:
        return torch.tensor(new_ids)
    texts = [_decode_after(hooked, row.ids, ids) for row, ids in zip(prompts, new_ids, strict=True)]
    return texts[0] if isinstance(prompt, str) or is_chat(prompt) else texts


def _with_donors(prompts: Sequence[Prompt], donors: Sequence[Prompt]) -> list[Prompt]:
    if len(donors) != len(prompts):
        raise InterpError(f"There are {len(prompts)} prompts and {len(donors)} donors. Give one donor a prompt.")
    return [replace(prompt, donor=donor) for prompt, donor in zip(prompts, donors, strict=True)]


def _decode_after(model: HookedModel, prompt_ids: Ids, new_ids: Sequence[int]) -> str:
    """Decode new ids together with their prompt, since some tokenizers drop the space at the start of a text."""
    whole_text = model.describe((*prompt_ids, *new_ids))
    prompt_text = model.describe(prompt_ids)
    return whole_text[len(prompt_text) :]


def _read_prompts(model: HookedModel, argument: Any, bos: bool | None) -> tuple[list[Prompt], bool]:
    """Return the prompts, and whether all of them were given as text."""
    rows = list(argument) if _is_list_of_prompts(argument) else [argument]
    prompts = []
    for row in rows:
        if is_chat(row):  # its template adds BOS, if the model takes one
            tokens = model.to_tokens(chat_text(model.tokenizer, row), bool(bos))
        else:
            tokens = model.to_tokens(row, bos)
        prompts += [Prompt(ids) for ids in model.split([tokens])]
    are_texts = all(isinstance(row, str) or is_chat(row) for row in rows)
    return prompts, are_texts


def _is_list_of_prompts(argument: Any) -> bool:
    """Tell a list of prompts from one prompt, which may itself be a list of chat messages or of ids."""
    if not isinstance(argument, list | tuple) or not argument or is_chat(argument):
        return False
    return not isinstance(argument[0], int | np.integer)
