"""`interp.generate`: continuing a text while edits hold."""

from typing import Annotated, Literal

import torch
from annotated_types import Interval
from torch import Tensor

from interp.arguments import Count, Seed, checked
from interp.data.prompts import Prompt
from interp.edits import At, Scale
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.engine.means import with_means
from interp.engine.variants import Variant, as_edits, bind
from interp.errors import InterpError
from interp.models import readout
from interp.models.heads import HeadNames, parse_heads
from interp.models.loading.load import ModelSource, load
from interp.models.model import Tokens
from interp.models.text import decode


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
    seed: Seed = 0,
) -> str | Tensor:
    """Continue a prompt, token by token, while some edits hold. Hooks that are attached to the model hold too.

    Args:
        model: What `interp.load` takes.
        prompt: One text, or token ids [batch, pos].
        max_new_tokens: How many tokens to add. A text stops earlier at an end-of-text token.
        edits: An edit from `interp.edits`, or a list. Positions are those of the prompt. `all` includes the generated
            tokens, and the name `continuation` means those alone.
        donor: What a `Patch` takes its activations from, in the form of `prompt`. It is given the generated tokens too.
        heads: A short way to scale some heads' outputs, such as `"9.6,9.9"`.
        scale: What those are multiplied by. By default 0.
        positions: Where those are scaled: `all`, or `final` for the prompt's last position and every generated one.
        temperature: 0 takes the top token. Above that, tokens are sampled.
        seed: For the sampling.

    Returns:
        For a text, its continuation. For ids, the new ones, [batch, max_new_tokens].

    Example:
        >>> import interp
        >>> from interp.edits import Zero
        >>> interp.generate("dat-tiny", "la^li^la\\nbo^bu^", max_new_tokens=1)
        'bo'
        >>> edited = interp.generate("dat-tiny", "la^li^la\\nbo^bu^", max_new_tokens=1, edits=Zero("1.1"))
    """
    if heads is None and (scale is not None or (edits and positions != "all")):
        raise InterpError("A scale or positions has no effect without heads. Name them, such as heads='9.6,9.9'.")
    hooked = load(model)
    hooked.require_text("Generating")
    tokens = hooked.to_tokens(prompt).cpu()
    donors = [None] * len(tokens) if donor is None else list(map(Prompt, hooked.split([hooked.to_tokens(donor)])))
    if len(donors) != len(tokens):
        raise InterpError(f"There are {len(tokens)} prompts and {len(donors)} donors. Give one donor a prompt.")
    prompts = [Prompt(ids, donor=donors[row], row=row) for row, ids in enumerate(hooked.split([tokens]))]
    hooked.require_fit(tokens.shape[1] + max_new_tokens - 1)

    variant = [] if edits is None else as_edits(edits)
    where = ("final", "continuation") if positions == "final" else "all"
    for head in () if heads is None else parse_heads(heads, hooked.cfg):
        variant.append(Scale(At("z", *head, where), scale or 0.0))
    experiment = Experiment.alone(hooked)
    variants = with_means(experiment, bind(hooked, [variant] if variant else [], prompts), prompts)

    engine, generator, new = Engine(hooked), torch.Generator().manual_seed(seed), tokens[:, :0]
    for _ in range(max_new_tokens):
        sequences = [each.continued(tuple(ids)) for each, ids in zip(prompts, new.tolist(), strict=True)]
        logits = engine.sweep(sequences, variants, lambda residual, *_: readout.logits(hooked, residual))[:, -1]
        if temperature:
            chosen = torch.multinomial((logits / temperature).softmax(-1), 1, generator=generator)
        else:
            chosen = logits.argmax(-1, keepdim=True)
        if isinstance(prompt, str) and int(chosen) in hooked.end_tokens:
            break
        new = torch.cat([new, chosen], dim=1)
    if not isinstance(prompt, str):
        return new
    # Decoded with the prompt, since some tokenizers drop the space at the start of a text.
    whole, given = (decode(hooked.tokenizer, ids.tolist()) for ids in (torch.cat([tokens[0], new[0]]), tokens[0]))
    return whole[len(given) :]
