"""Path patching, after Wang et al. (arXiv 2211.00593), as an edit of the receivers.

A `Patch` that has receivers becomes a step at each of them. What such a step writes is found in a run of its own, in
which the patch is made and every other head is frozen. Then the model runs freely, with any other edits.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import combinations
from typing import cast

from interp.data.prompts import Positions, Prompt, format_positions
from interp.edits import At, Patch
from interp.edits.kinds import LOGITS
from interp.engine.steps import Arrive, Step, Steps
from interp.engine.targets import Finder, Target
from interp.errors import InterpError, NotApplicableError
from interp.models.model import HookedModel
from interp.models.nn.sites import EMBED, short_name

_INPUTS_OF_ATTENTION = ("q", "k", "v", "k_group", "v_group", "relation_q", "relation_k", "symbols")
_BEFORE_ATTENTION = (EMBED, "hook_resid_pre")
_BEFORE_MLP = ("attn.hook_z", "attn.hook_result", "hook_attn_out", "hook_resid_mid")


def receivers_of(finder: Finder, patch: Patch) -> list[Target]:
    """Find where a patch's paths end. The logits receive the last residual stream."""
    model = finder.model
    if model.stack:
        raise NotApplicableError(f"Direct paths are defined within one stack, and {model.origin.name} has two.")
    if patch.to == LOGITS:
        return finder.targets(At("resid_post", -1))
    receivers = []
    for at in cast(Sequence[At], patch.to):
        targets = finder.targets(at)
        if short_name(targets[0].hook) not in (*_INPUTS_OF_ATTENTION, "mlp_in"):
            raise InterpError(
                f'{at} cannot receive a path. Give an input of a head or of an MLP, such as At("q", 9, 6) or '
                'At("mlp_in", 3), or else "logits".'
            )
        receivers += targets
    return receivers


def comes_before(model: HookedModel, sender: Target, receiver: Target) -> bool:
    """Say whether the receiver reads the residual stream after the sender has written to it."""
    if sender.layer != receiver.layer:
        return sender.layer < receiver.layer
    hook = sender.host or sender.hook
    if hook in _BEFORE_ATTENTION or receiver.hook == "hook_resid_post":
        return True
    return receiver.hook == "hook_mlp_in" and hook in _BEFORE_MLP and not model.whole_cfg.parallel


def at_receivers(finder: Finder, steps: Sequence[Step]) -> Steps:
    """Replace a variant's patches that have receivers. Those that have the same receivers are sent together."""
    senders_by_ends: dict[object, list[Step]] = {}
    for step in steps:
        if _has_receivers(step):
            senders_by_ends.setdefault(cast(Patch, step.edit).to, []).append(step)
    if not senders_by_ends:
        return tuple(steps)

    replaced: list[Step] = []
    for step in steps:
        if not _has_receivers(step):
            replaced.append(step)
        elif senders := senders_by_ends.pop(cast(Patch, step.edit).to, None):
            replaced += _arrivals(finder, tuple(senders))
    _require_apart([step for step in replaced if step.senders])
    return tuple(replaced)


def _has_receivers(step: Step) -> bool:
    return isinstance(step.edit, Patch) and step.edit.to is not None


def _arrivals(finder: Finder, senders: Steps) -> list[Step]:
    model = finder.model
    receivers = receivers_of(finder, cast(Patch, senders[0].edit))
    for edit in dict.fromkeys(step.edit for step in senders):
        targets = [step.target for step in senders if step.edit == edit]
        if not targets[0].after_attention and (targets[0].host or targets[0].hook) not in _BEFORE_ATTENTION:
            raise InterpError(
                f"No direct path starts at {edit.at}, which is inside a head. Patch what is written to the residual "
                "stream, such as z, mlp_out or embed."
            )
        if not any(comes_before(model, sender, receiver) for sender in targets for receiver in receivers):
            raise InterpError(f"{edit} has no path, since none of its receivers comes after it.")

    changed = _positions_reached(model, senders)
    arrive = Arrive(senders[0].edit.at)
    steps = []
    for receiver in receivers:
        target = replace(receiver, positions=changed) if "all" in receiver.positions else receiver
        steps.append(Step(target, arrive, senders=senders))
    return steps


def _positions_reached(model: HookedModel, senders: Steps) -> Positions:
    """Name the positions from the first patched one on.

    A receiver is held at all of them, or one receiver's change would reach the next by way of a later token.
    """
    patched = _patched_positions(senders)
    if "all" in patched or not (model.reads_text and model.whole_cfg.causal):
        return ("all",)
    return _onward_from(patched), "continuation"


def _patched_positions(senders: Steps) -> Positions:
    return tuple(dict.fromkeys(place for step in senders for place in step.target.positions))


def _onward_from(positions: Positions) -> str:
    return f"from {format_positions(positions)} on".casefold()


def with_onward_positions(prompts: Sequence[Prompt], steps: Iterable[Step]) -> Sequence[Prompt]:
    """Give the prompts the names by which these steps' receivers know their positions."""
    starts: dict[str, Positions] = {}
    for step in steps:
        patched = _patched_positions(step.senders) if step.senders else ()
        if patched and _onward_from(patched) in step.target.positions:
            starts[_onward_from(patched)] = patched
    for name, patched in starts.items():
        named = []
        for prompt in prompts:
            length = len(prompt.tokens)
            first = min(prompt.resolve(patched), default=length)
            named.append(prompt.naming(name, tuple(range(first, length))))
        prompts = named
    return prompts


def _require_apart(arrivals: Sequence[Step]) -> None:
    """Refuse two sets of paths that share a receiver, since the second would overwrite the first."""
    if len({step.senders for step in arrivals}) == 1:
        return
    for first, second in combinations(arrivals, 2):
        if first.senders != second.senders and first.target.shares_units_with(second.target):
            raise InterpError(
                f"{first.senders[0].edit} and {second.senders[0].edit} share only some of their receivers. In one "
                "variant, give two patches the same receivers, or wholly different ones."
            )
