"""Where in a model a dictionary reads and writes, from its metadata and from the user's `at` and `reads`."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from interp.errors import InterpError
from interp.models.features.dictionary import Dictionary
from interp.models.nn.sites import EMBED, Site, Tap

_MLP_INPUTS = ("hook_resid_mid", "hook_mlp_in", "ln2.hook_normalized", "hook_mlp_normed")
_SHARED_BY_HEADS = ("attn.hook_k", "attn.hook_rot_k", "attn.hook_v")

# `sae-lens` names a site as the model that it ran did: by a hook of TransformerLens, or by a module of `transformers`.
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

_AFTER_VALUES = ("attn.hook_v", "attn.hook_z", "attn.hook_result")
_CHANGED_BY = {  # options of TransformerLens that rewrite a model's weights, and the sites that they change
    "fold_value_biases": _AFTER_VALUES,
    "refactor_factored_attn_matrices": ("attn.hook_q", "attn.hook_k", *_AFTER_VALUES),
}


class Place(NamedTuple):
    """One site of one layer, or some of its units."""

    hook: str  # its name within a block
    layer: int
    units: tuple[int, ...] | None = None  # counted from 0

    def site(self, model: Any) -> Site:
        return model.hook_dict[model.hook_name(self.layer, self.hook)]

    def __str__(self) -> str:
        name = self.hook if self.hook == EMBED else f"blocks.{self.layer}.{self.hook}"
        return f"{name}, units {list(self.units)}" if self.units else name


def find_places(model: Any, dictionary: Dictionary, at: Any, reads: Any) -> tuple[Place, Place]:
    """Return the place that the dictionary reads, and the place that it writes."""
    metadata = dictionary.metadata
    host = None if at is None else _from_argument(model, at)
    source = None if reads is None else _from_argument(model, reads)

    if not dictionary.is_transcoder:
        name = metadata.get("hook_name")
        host = _as_trained(model, name, _trained_units(metadata), host)
        source = _as_trained(model, name, _trained_units(metadata), source or host)
    else:
        source = _as_trained(model, metadata.get("hook_name"), None, source)
        host = _as_trained(model, metadata.get("hook_name_out"), None, host)
        if host is None and source is not None:
            host = _checked(model, Place("hook_mlp_out", source.layer))
        if source is None and host is not None:
            source = _checked(model, Place("hook_mlp_normed", host.layer))
    if host is None:
        raise InterpError("The dictionary does not say where it belongs. Give at, such as At('resid_post', 3).")

    source = source or host
    spans_an_mlp = source.hook in _MLP_INPUTS and host == Place("hook_mlp_out", source.layer)
    if source != host and not spans_an_mlp:
        raise InterpError(
            f"A transcoder reads an MLP's input and writes that MLP's output, and this one would go from {source} to "
            f"{host}."
        )
    _require_same_heads(model, metadata, host)
    return _after_folding(model, dictionary, source), _after_folding(model, dictionary, host)


def require_readable(model: Any, site: Site) -> None:
    if site.axes[:2] != ("batch", "pos") or site in model.dictionaries or not site.acts:
        raise InterpError(f"A dictionary needs a vector of the model's own for each token, which {site.name} is not.")


@torch.no_grad()
def sample_activation(model: Any, place: Place) -> Tensor:
    """Return the activation at a place on a fixed input, as [1, position, unit, width]."""
    site = place.site(model)
    seen = []

    def keep(x: Tensor) -> Tensor:
        seen.append(site.to_units(x))
        return x

    model.residual(_sample_input(model), Tap({site: keep}))
    return seen[0][:, :, list(place.units)] if place.units else seen[0]


def _sample_input(model: Any) -> Tensor:
    image = model.cfg.image
    if image is None:
        return torch.arange(2, device=model.device)[None]
    return torch.zeros(1, image.channels, image.height, image.width, dtype=model.activation_dtype, device=model.device)


def _trained_units(metadata: Mapping[str, Any]) -> tuple[int, ...] | None:
    if metadata.get("hook_units"):
        return tuple(metadata["hook_units"])
    head = metadata.get("hook_head_index")
    return None if head is None else (head,)


def _as_trained(model: Any, name: str | None, units: tuple[int, ...] | None, asked: Place | None) -> Place | None:
    """Return the place that the metadata names, which must be the one that the user `asked` for, if any."""
    if not name:
        return asked
    trained = _from_name(model, name, units, asked)
    if asked is not None and asked != trained:
        raise InterpError(f"This dictionary was trained at {trained}, and not at {asked}.")
    return trained


def _from_name(model: Any, name: str, units: tuple[int, ...] | None = None, asked: Place | None = None) -> Place:
    """Find the place of a hook or a module. The user's `asked` stands in for a module that we do not know."""
    in_block = _IN_A_BLOCK.fullmatch(name)
    layer = int(in_block[1]) if in_block else 0
    part = (in_block[2] or "hook_out") if in_block else name
    if name in model.hook_dict and (in_block or name == EMBED):
        return _checked(model, Place(part, layer, units))

    hook = _our_hook(model.cfg, part)
    if hook is not None:
        place = _checked(model, Place(hook, layer, units))
    elif "hook_" in part or part in _MODULES_WITH_NO_SITE or _look_up(_BEFORE_ANY_NORM, part):
        raise _no_site(model, name)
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
        raise _no_site(model, name)
    if (named.flatten().to(ours) - ours).norm() > 1e-4 * ours.norm():
        raise _no_site(model, name)


@torch.no_grad()
def _output_of(model: Any, name: str) -> Tensor | None:
    """Return what a hook point or a module of a bridged model gives on the fixed input, if it is run at all."""
    runner = model.runner
    seen = []

    def keep(output: Any) -> Any:
        seen.append(output[0] if isinstance(output, tuple) else output)
        return output

    if name in runner.points:
        runner.residual(_sample_input(model), {name: keep})
        return seen[0] if seen else None
    try:
        module = runner.module.get_submodule(name)
    except AttributeError:
        return None
    with module.register_forward_hook(lambda _module, _inputs, output: keep(output)):
        runner.residual(_sample_input(model), {})
    return seen[0] if seen else None


def _no_site(model: Any, name: object) -> InterpError:
    return InterpError(
        f"{model.origin.name} has no site that holds what {name} does, so the dictionary has no place in it. "
        "interp.check lists its sites. Use a dictionary of one of those."
    )


def _from_argument(model: Any, at: Any) -> Place:
    if isinstance(at, str):
        return _from_name(model, at)
    if not isinstance(getattr(at, "layer", None), int) or at.positions != ("all",):
        raise InterpError(f"A dictionary goes at one site of one layer, such as At('resid_post', 3), not at {at!r}.")
    hook, numbers = model.find_site(at.site)
    if not all(unit in numbers for unit in at.units or ()):
        raise InterpError(f"A unit of {at} is out of range: that site has units {numbers[0]} to {numbers[-1]}.")
    layer = at.layer + model.cfg.n_layers if at.layer < 0 else at.layer
    units = tuple(unit - numbers[0] for unit in at.units) if at.units else None
    return _checked(model, Place(hook, layer, units))


def _checked(model: Any, place: Place) -> Place:
    if model.hook_name(place.layer, place.hook) not in model.hook_dict:
        raise _no_site(model, place)
    require_readable(model, place.site(model))
    if not all(0 <= unit < model.n_units(place.hook) for unit in place.units or ()):
        raise _no_site(model, place)
    return place


def _require_same_heads(model: Any, metadata: Mapping[str, Any], place: Place) -> None:
    """Refuse a head's number that counts shared keys or values, where our site has a copy for every head."""
    heads = model.cfg.sensory
    are_shared = heads.n_kv_heads not in (None, heads.n_heads) and place.hook in _SHARED_BY_HEADS
    if are_shared and metadata.get("hook_head_index") is not None:
        raise InterpError(
            f"This dictionary was trained on keys or values that several heads of {model.origin.name} share, and "
            "interp has a site for each head's alone. Use a dictionary of another site, such as z."
        )


def _after_folding(model: Any, dictionary: Dictionary, place: Place) -> Place:
    """Return the place that holds what the dictionary saw, once TransformerLens had rewritten its model's weights."""
    options = dictionary.loading_options
    for option, hooks in _CHANGED_BY.items():
        if options.get(option) and place.hook in hooks:
            raise InterpError(
                f"This dictionary was trained on a model loaded with {option}, which changes {place}. "
                "Use one that was trained on the weights as they are stored."
            )
    if options.get("fold_ln") and place.hook == "hook_mlp_normed" and model.cfg.norm_inputs:
        # The norm's gain and bias had moved into the MLP.
        return _checked(model, place._replace(hook="ln2.hook_normalized"))
    return place
