"""Translating the name that `sae-lens` recorded for a dictionary's site into one of our places.

It names a site as the model that it ran did: by a hook of TransformerLens, or by a module of `transformers`.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from interp.errors import InterpError
from interp.models.features.places import Place, checked_place, no_site, sample_activation, sample_input
from interp.models.nn.sites import EMBED

_IN_A_BLOCK = re.compile(r"(?:.+\.)?(?:blocks|h|layers)\.(\d{1,9})(?:\.(.+))?")
_OTHER_NAMES = {
    EMBED: "embed.hook_out",
    "hook_resid_pre": "hook_in",
    "attn.hook_z": "attn.o.hook_in",
    "hook_attn_out": "ln1_post.hook_out",
    "hook_resid_mid": "ln2.hook_in",
    "hook_mlp_normed": "mlp.hook_in ln2.hook_out ln_2 pre_feedforward_layernorm",
    "mlp.hook_post": "mlp.out.hook_in",
    "hook_mlp_out": "ln2_post.hook_out post_feedforward_layernorm",
    "hook_resid_post": "hook_out",
}
# These are our sites only in a model that adds them to the stream as they are. Gemma normalises them first.
_BEFORE_ANY_NORM = {
    "hook_attn_out": "attn.hook_out attn.o.hook_out attn attention self_attn self_attention attn.c_proj "
    "attention.dense self_attn.o_proj",
    "hook_mlp_out": "mlp.hook_out mlp.out.hook_out mlp feed_forward mlp.c_proj mlp.dense_4h_to_h mlp.down_proj",
}
_MODULES_WITH_NO_SITE = ("ln_1", "input_layernorm")


def recorded_place(model: Any, name: str, units: tuple[int, ...] | None, asked: Place | None) -> Place:
    """Find the place of a hook or a module. The user's `asked` stands in for a module that we do not know."""
    in_block = _IN_A_BLOCK.fullmatch(name)
    if in_block:
        layer = int(in_block[1])
        part = in_block[2] or "hook_out"  # a block's own name means its output
    else:
        layer = 0
        part = name
    if name in model.hook_dict and (in_block or name == EMBED):
        return checked_place(model, Place(part, layer, units))

    hook = _our_hook(model.cfg, part)
    if hook is not None:
        place = checked_place(model, Place(hook, layer, units))
    elif "hook_" in part or part in _MODULES_WITH_NO_SITE or _look_up(_BEFORE_ANY_NORM, part):
        raise no_site(model, name)
    elif asked is None:
        raise InterpError(
            f"This dictionary was trained at {name}, which interp does not know by that name. Say which site of "
            f"{model.origin.name} holds that output, as in at=At('resid_post', 3)."
        )
    else:
        place = asked._replace(layer=layer) if in_block else asked

    if not model.native and part != "hook_out":
        _require_same_values(model, name, place)
    return place


def _our_hook(cfg: Any, part: str) -> str | None:
    """Return our name for a part of a block, or None if that part is not known to be one of our sites."""
    if part == "post_attention_layernorm":
        return "hook_attn_out" if cfg.norm_outputs else "hook_mlp_normed"
    if part.startswith("ln2.") and not cfg.norm_inputs:
        return None
    hook = _look_up(_OTHER_NAMES, part)
    if hook is None and not cfg.norm_outputs:
        hook = _look_up(_BEFORE_ANY_NORM, part)
    return hook


def _look_up(names_by_hook: Mapping[str, str], part: str) -> str | None:
    return next((hook for hook, names in names_by_hook.items() if part in names.split()), None)


def _require_same_values(model: Any, name: str, place: Place) -> None:
    """Run a bridged model to see that the name means this place, since each family arranges its blocks its own way."""
    named = _output_of(model, name)
    ours = sample_activation(model, place._replace(units=None)).flatten().float()
    if named is None or named.numel() != ours.numel():
        raise no_site(model, name)
    distance = (named.flatten().to(ours) - ours).norm()
    if distance > 1e-4 * ours.norm():
        raise no_site(model, name)


@torch.no_grad()
def _output_of(model: Any, name: str) -> Tensor | None:
    """Return what a hook point or a module of a bridged model gives on the fixed input, if it is run at all."""
    runner = model.runner
    seen = []

    def keep(output: Any) -> Any:
        seen.append(output[0] if isinstance(output, tuple) else output)
        return output

    if name in runner.points:
        runner.residual(sample_input(model), {name: keep})
    else:
        try:
            module = runner.module.get_submodule(name)
        except AttributeError:
            return None
        with module.register_forward_hook(lambda _module, _inputs, output: keep(output)):
            runner.residual(sample_input(model), {})
    return seen[0] if seen else None
