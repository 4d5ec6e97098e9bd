"""`interp.generate`: continuing a text while edits hold."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
import torch
from annotated_types import Interval
from torch import Tensor

from interp.analyses.pairs import reads_donors
from interp.arguments import Count, Seed, checked
from interp.data.columns import Data, Renaming, as_table
from interp.data.dataset import Dataset
from interp.data.prompts import Prompt
from interp.data.tables import read_table
from interp.edits import Patch, Variant, as_edits
from interp.engine.experiment import Experiment
from interp.engine.generation import Decoding, continue_prompts, end_tokens_of
from interp.errors import InterpError
from interp.io.rows import is_chat
from interp.models.loading.load import ModelSource, load
from interp.models.model import HookedModel, Tokens
from interp.models.text import Ids, chat_text


@checked
@torch.no_grad()
def generate(
    model: ModelSource,
    prompt: Tokens | None = None,
    *,
    data: Data | None = None,
    columns: Renaming | None = None,
    max_new_tokens: Count = 20,
    edits: Variant | None = None,
    donor: Tokens | None = None,
    temperature: Annotated[float, Interval(ge=0)] = 0.0,
    bos: bool | None = None,
    seed: Seed = 0,
) -> str | list[str] | Tensor:
    """Continue a prompt, token by token, while some edits hold. Hooks that are attached to the model hold too.

    To compare the texts of many variants, give `interp.sweep` the metric `interp.metrics.Generated`.

    Args:
        model: What `interp.load` takes.
        prompt: A text, or a list of chat messages; a list of those, of any lengths; or token ids, a row a prompt.
        data: In place of `prompt`, a table as `interp.sweep` takes it, which can have donors and name positions.
        columns: Your table's names for interp's columns, as in `{"prompt": "question"}`.
        max_new_tokens: How many tokens to add. A text stops earlier at an end-of-text token.
        edits: An edit from `interp.edits`, or a list. Positions are those of the prompt. `continuation` means the
            generated tokens, `prompt` means the others, and `all` covers both.
        donor: What a `Patch` takes its activations from, in the form of `prompt`. It is given the generated tokens too.
        temperature: 0 takes the top token. Above that, tokens are sampled.
        bos: Whether a text starts with the beginning-of-sequence token. By default, if the tokenizer adds one.
        seed: For the sampling, and for random edits.

    Returns:
        For a text, its continuation, and for several or for `data`, a list of those. For ids, the new ones,
        [batch, max_new_tokens].

    Example:
        >>> import interp
        >>> from interp.edits import Zero
        >>> interp.generate("dat-tiny", "la^li^la\\nbo^bu^", max_new_tokens=1)
        'bo'
        >>> edited = interp.generate("dat-tiny", "la^li^la\\nbo^bu^", max_new_tokens=1, edits=Zero("1.1"))
    """
    variant = [] if edits is None else as_edits(edits)
    _require_one_source(prompt, donor, data, columns)
    if donor is not None and not any(type(edit) is Patch for edit in variant):
        raise InterpError("donor has no effect without a Patch among the edits. Add one, or leave it out.")
    hooked = load(model)
    hooked.require_text("Generating")

    are_texts = True
    if data is not None:
        uses = ["donor"] if any(map(reads_donors, variant)) else []
        dataset = read_table(as_table(data), hooked, bos, columns, uses=uses)
    else:
        prompts, are_texts = _read_prompts(hooked, prompt, bos)
        dataset = Dataset(prompts if donor is None else _with_donors(prompts, _read_prompts(hooked, donor, bos)[0]))

    decoding = Decoding(max_new_tokens, temperature=temperature, end_tokens=end_tokens_of(hooked) if are_texts else ())
    continuations = continue_prompts(Experiment.alone(hooked, seed=seed), dataset, [], variant, decoding)
    if not are_texts:
        return torch.tensor([ids for _, ids in continuations])
    reader = TextReader(hooked, dataset)
    texts = [reader.read(row, ids) for row, ids in continuations]
    return texts[0] if isinstance(prompt, str) or is_chat(prompt) else texts


class TextReader:
    """A reader turns the ids that follow some prompts into text."""

    def __init__(self, model: HookedModel, prompts: Sequence[Prompt]) -> None:
        self._model = model
        self._prompts = prompts
        self._end_tokens = end_tokens_of(model)
        self._describe_prompt = functools.cache(model.describe)
        self.read = functools.cache(self._read)

    def _read(self, row: int, new_ids: Ids) -> str:
        """Decode new ids together with their prompt, since some tokenizers drop the space at the start of a text."""
        if new_ids[-1] in self._end_tokens:
            new_ids = new_ids[:-1]
        prompt_ids = self._prompts[row].ids
        prompt_text = self._describe_prompt(prompt_ids)
        whole_text = self._model.describe(prompt_ids + new_ids)
        # A decoder that meets a broken character may garble the whole ones before it, and the prompt's among them.
        return whole_text[len(prompt_text) :] if whole_text.startswith(prompt_text) else self._model.describe(new_ids)


def _require_one_source(prompt: object, donor: object, data: object, columns: object) -> None:
    if (prompt is None) == (data is None):
        raise InterpError("Give either a prompt or data, and not both.")
    if data is None and columns is not None:
        raise InterpError("columns has no effect without data. Leave it out.")
    if data is not None and donor is not None:
        raise InterpError("donor has no effect when data is given. Give the data a column donor.")


def _with_donors(prompts: Sequence[Prompt], donors: Sequence[Prompt]) -> list[Prompt]:
    if len(donors) != len(prompts):
        raise InterpError(f"There are {len(prompts)} prompts and {len(donors)} donors. Give one donor a prompt.")
    return [replace(prompt, donor=donor) for prompt, donor in zip(prompts, donors, strict=True)]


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
