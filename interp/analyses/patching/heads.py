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
    """The change in logit(target) − logit(answer) when one head's output comes from the donor, for every head.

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
    donors, recipients = hooked.prepare(donor), hooked.prepare(recipient)
    for given, taking in zip(donors, recipients, strict=True):
        if given.shape != taking.shape:
            raise InterpError(
                f"donor has shape {list(given.shape)} and recipient {list(taking.shape)}. Both must be [pair, pos]."
            )
    targets, answers = (
        _one_each(hooked, name, ids, len(donors[0])) for name, ids in (("target", target), ("answer", answer))
    )
    rows = zip(hooked.split(recipients), targets, answers, hooked.split(donors), strict=True)
    pairs = [Prompt(own, single(toward), single(away), donor=Prompt(other)) for own, toward, away, other in rows]
    pairs, where = _with_positions(pairs, positions)
    experiment = Experiment.alone(hooked, None if memory is None else parse_memory(memory))
    swept = sweep(
        experiment, Dataset(pairs), [patch_of([head], where) for head in all_heads(hooked.cfg)], method=method
    )
    cfg, found = hooked.cfg, torch.from_numpy(swept.effects).float()
    effects = found.new_full((len(pairs), cfg.n_layers, cfg.n_heads), torch.nan)
    effects[:, cfg.attention_layers] = found.view(len(pairs), -1, cfg.n_heads)
    return effects


def _with_positions(pairs: list[Prompt], positions: Any) -> tuple[list[Prompt], Positions]:
    """A tensor [pair, k] becomes a position that each pair names for itself."""
    if getattr(positions, "ndim", 0) == 2 and len(positions) == len(pairs):
        own = [tuple(pair.resolve(parse_positions(row))) for pair, row in zip(pairs, positions.tolist(), strict=True)]
        return [pair.naming("own", each) for pair, each in zip(pairs, own, strict=True)], ("own",)
    if is_array(positions) and len(positions) == len(pairs):
        raise InterpError(
            "There are as many positions as pairs, which can be read in two ways. For one in each pair, give "
            "positions[:, None]. For the same set in all, give positions.tolist()."
        )
    return pairs, parse_positions(positions.tolist() if is_array(positions) else positions)


def _one_each(model: HookedModel, name: str, ids: Tokens | int, n_pairs: int) -> list[int]:
    try:
        column = torch.as_tensor(ids).reshape(-1, 1)
    except (TypeError, ValueError, RuntimeError):
        raise InterpError(f"{name} must be token ids, one for each pair.") from None
    if len(column) != n_pairs:
        raise InterpError(f"{name} has {len(column)} ids for {n_pairs} pairs. Give one for each pair.")
    ids, count = as_ids(column, model.origin.name).flatten().tolist(), model.n_outputs
    for index in (min(ids), max(ids)):
        if not 0 <= index < count:
            raise InterpError(f"{name} {index} is out of range: {model.origin.name} has ids 0 to {count - 1}.")
    return ids
