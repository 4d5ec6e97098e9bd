"""`interp.patch_heads`: mediation for tensors."""

from typing import Any

import torch
from torch import Tensor

from interp.analyses.pairs import patch_of
from interp.arguments import checked
from interp.data.dataset import Dataset
from interp.data.prompts import Positions, PositionsLike, Prompt, is_array, parse_positions, single
from interp.engine.experiment import Experiment
from interp.engine.memory import parse_memory
from interp.engine.sweep import Method, sweep
from interp.errors import InterpError
from interp.models.heads import all_heads
from interp.models.loading.load import ModelSource, load
from interp.models.model import HookedModel, Tokens
from interp.models.tokens import as_ids


@checked
@torch.inference_mode(False)
def patch_heads(
    model: ModelSource,
    donor: Any,
    recipient: Any,
    positions: PositionsLike = "final",
    *,
    target: Tokens | int,
    answer: Tokens | int,
    method: Method = "exact",
    memory: int | str | None = None,
    stack: str | None = None,
) -> Tensor:
    """Measure, for every head, the change in logit(target) − logit(answer) when its output comes from the donor.

    This is `interp.mediate` for tensors, without its tables and tests.

    Args:
        model: What `interp.load` takes.
        donor: Token ids [pair, pos]; images; or for an encoder-decoder, `(source, target)`.
        recipient: The prompts that are patched, in the same form and shape.
        positions: Where the output `z` is patched, in every pair alike: indices, which count from the end if negative;
            `all`; or `final`, where the model's output is read. A tensor [pair, k] gives each pair its own.
        target: For each pair, the token id or class that the patch should favour.
        answer: For each pair, the recipient's own.
        method: `exact`; `gradient`, a first-order estimate; `integrated`, a slower estimate that also holds where the
            model is saturated; or `screen`, which makes the largest estimates exact.
        memory: A budget for activations, such as `"2GB"`. By default, half of what is free.
        stack: Of an encoder-decoder: `encoder` (the default), `decoder` or `cross`.

    Returns:
        The effects, [pair, layer, head], on the CPU. A layer without attention has NaN.

    Example:
        >>> import interp
        >>> model = interp.load("dat-tiny")
        >>> donor, recipient = model.to_tokens("li^la^la\\nbu^bo^"), model.to_tokens("la^li^la\\nbo^bu^")
        >>> interp.patch_heads(model, donor, recipient, [4], target=recipient[:, -2], answer=recipient[:, -4]).shape
        torch.Size([1, 3, 8])
    """
    hooked = load(model).within(stack)
    pairs = _make_pairs(hooked, donor, recipient, target, answer)
    pairs, where = _with_positions(pairs, positions)
    experiment = Experiment.alone(hooked, None if memory is None else parse_memory(memory))
    cfg = hooked.cfg
    variants = [patch_of([head], where) for head in all_heads(cfg)]
    swept = sweep(experiment, Dataset(pairs), variants, method=method)

    by_head = torch.from_numpy(swept.effects).float()  # [pair, head of any layer]
    effects = by_head.new_full((len(pairs), cfg.n_layers, cfg.n_heads), torch.nan)
    effects[:, cfg.attention_layers] = by_head.view(len(pairs), -1, cfg.n_heads)
    return effects


def _make_pairs(
    model: HookedModel, donor: Any, recipient: Any, target: Tokens | int, answer: Tokens | int
) -> list[Prompt]:
    """Turn the arguments of `patch_heads` into pairs whose correct answer is the target."""
    donor_inputs = model.prepare(donor)
    recipient_inputs = model.prepare(recipient)
    for of_donor, of_recipient in zip(donor_inputs, recipient_inputs, strict=True):
        if of_donor.shape != of_recipient.shape:
            raise InterpError(
                f"donor has shape {list(of_donor.shape)} and recipient {list(of_recipient.shape)}. "
                "Both must be [pair, pos]."
            )
    n_pairs = len(donor_inputs[0])
    target_ids = _id_for_each_pair(model, "target", target, n_pairs)
    answer_ids = _id_for_each_pair(model, "answer", answer, n_pairs)
    rows = zip(model.split(recipient_inputs), model.split(donor_inputs), target_ids, answer_ids, strict=True)
    return [
        Prompt(tokens, single(target_id), single(answer_id), donor=Prompt(donor_tokens))
        for tokens, donor_tokens, target_id, answer_id in rows
    ]


def _with_positions(pairs: list[Prompt], positions: Any) -> tuple[list[Prompt], Positions]:
    """Parse the positions. A tensor [pair, k] becomes a named position, which each pair has at its own indices."""
    if getattr(positions, "ndim", 0) == 2 and len(positions) == len(pairs):
        named_pairs = []
        for pair, row in zip(pairs, positions.tolist(), strict=True):
            indices = pair.resolve(parse_positions(row))
            named_pairs.append(pair.naming("own", tuple(indices)))
        return named_pairs, ("own",)
    if is_array(positions) and len(positions) == len(pairs):
        raise InterpError(
            "There are as many positions as pairs, which can be read in two ways. For one in each pair, give "
            "positions[:, None]. For the same set in all, give positions.tolist()."
        )
    return pairs, parse_positions(positions.tolist() if is_array(positions) else positions)


def _id_for_each_pair(model: HookedModel, name: str, ids: Tokens | int, n_pairs: int) -> list[int]:
    try:
        column = torch.as_tensor(ids).reshape(-1, 1)
    except (TypeError, ValueError, RuntimeError):
        raise InterpError(f"{name} must be token ids, one for each pair.") from None
    if len(column) != n_pairs:
        raise InterpError(f"{name} has {len(column)} ids for {n_pairs} pairs. Give one for each pair.")
    listed = as_ids(column, model.origin.name).flatten().tolist()
    last_id = model.n_outputs - 1
    for extreme in (min(listed), max(listed)):
        if not 0 <= extreme <= last_id:
            raise InterpError(f"{name} {extreme} is out of range: {model.origin.name} has ids 0 to {last_id}.")
    return listed
