"""Finding what reaches the receivers of a path patch. `paths.py` says which those are."""

from collections.abc import Sequence

import torch
from torch import Tensor

from interp.data.prompts import Prompt
from interp.engine.actions import Sources
from interp.engine.batches import even_parts, grouped
from interp.engine.changes import Changes
from interp.engine.runner import Runner
from interp.engine.steps import Forks, Step, in_running_order
from interp.engine.where import Where, in_batch, narrow
from interp.models.model import HookedModel


def arrivals(
    model: HookedModel,
    runner: Runner,
    prompts: Sequence[Prompt],
    sources: Sources,
    steps: Sequence[Step],
    tokens_at_once: int,
) -> dict[Step, Tensor]:
    """Give what each of these `Arrive` steps writes, [prompt, position, unit, width]."""
    by_senders = grouped(dict.fromkeys(steps), lambda step: step.senders)
    senders = [group[0].senders for group in by_senders]
    patched = {step.target.positions for group in senders for step in group}
    n_positions = len({index for places in patched for indices in in_batch(prompts, places) for index in indices})
    variants_at_once = max(1, tokens_at_once // (len(prompts) * max(1, n_positions)))
    arrived: dict[Step, Tensor] = {}
    for numbers in even_parts(in_running_order(senders), variants_at_once):
        arrived |= _send(model, runner, prompts, sources, [by_senders[number] for number in numbers])
    return arrived


def _send(
    model: HookedModel, runner: Runner, prompts: Sequence[Prompt], sources: Sources, by_senders: list[list[Step]]
) -> dict[Step, Tensor]:
    """Make one pass, with a variant for each group of steps that have the same senders."""
    forks = Forks.of([group[0].senders for group in by_senders])
    changes = Changes.of(model, forks, prompts, sources)
    variant_of = {step: variant for group, variant in zip(by_senders, forks.asked, strict=True) for step in group}
    sites = list(dict.fromkeys(step.target.site(model) for step in variant_of))
    patched = torch.tensor(sorted(changes.positions()), dtype=torch.long, device=model.device)
    received = runner.send(changes, sites) if len(patched) else {}

    arrived: dict[Step, Tensor] = {}
    for steps in grouped(variant_of, lambda step: step.target):
        target = steps[0].target
        site = target.site(model)
        where = Where.of(prompts, target.positions, model.device)
        clean = narrow(runner.read([site], where)[site], target, prompts)
        values = clean[:, None].expand(-1, len(steps), -1, -1, -1)
        if received:
            at_patched = narrow(received[site][:, [variant_of[step] for step in steps]], target, prompts)
            values = _filled_in(values, where, at_patched, patched)
        arrived.update(zip(steps, values.unbind(1), strict=True))
    return arrived


def _filled_in(clean: Tensor, where: Where, at_patched: Tensor, patched: Tensor) -> Tensor:
    """A direct path stays at its token, so only the `patched` positions differ from `clean`, which is read at `where`.

    Both tensors of activations are [prompt, variant, position, unit, width].
    """
    columns = torch.searchsorted(patched, where.indices).clamp(max=len(patched) - 1)  # [prompt, position]
    is_patched = patched[columns] == where.indices
    changed = at_patched.take_along_dim(columns[:, None, :, None, None], dim=2)
    return torch.where(is_patched[:, None, :, None, None], changed, clean)
