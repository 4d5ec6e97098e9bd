"""`model.with_features`: the copy of a model that has a dictionary, applied as it was trained."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from interp.errors import InterpError
from interp.models.copies import sharing_weights
from interp.models.features.dictionary import Dictionary, refuse_cross_layer
from interp.models.features.places import Place, sample_activation
from interp.models.features.placing import find_places
from interp.models.features.provenance import require_its_model
from interp.models.features.several import Member, members_of
from interp.models.features.splice import FEATURE_AXES, Spliced
from interp.models.nn.sites import AXES, EMBED, Site
from interp.models.text import bos_prefix

# The residual stream, and what is added to it.
_IN_THE_STREAM = (
    EMBED,
    "hook_resid_pre",
    "attn.hook_result",
    "hook_attn_out",
    "hook_resid_mid",
    "hook_mlp_in",
    "hook_mlp_out",
    "hook_resid_post",
)


def with_features(model: Any, source: Any, at: Any, reads: Any, name: str, any_model: bool) -> Any:
    if model.stack:
        raise InterpError(f"{model.origin.name} is {model.form}. A dictionary needs a model with one stack.")
    members = members_of(source, model.cfg.n_layers, at, reads)
    placed = [_place(model, member, at, reads, any_model) for member in members]

    model = sharing_weights(model)
    for dictionary, read, written in placed:
        spliced = _splice(model, dictionary, read, written, name)
        _add_sites(model, written.layer, name, spliced.sites)
        for site in {spliced.source, spliced.host}:
            site.splices += (spliced,)
        model.dictionaries |= dict.fromkeys(spliced.sites, spliced)
        _follow_bos(model, dictionary.metadata.get("prepend_bos"))
    model.origin = replace(model.origin, source=None)  # a worker would load it without the dictionary
    return model


def _place(model: Any, member: Member, at: Any, reads: Any, any_model: bool) -> tuple[Dictionary, Place, Place]:
    """Open one dictionary, and return it with the place that it reads and the place that it writes."""
    dictionary = Dictionary(member.source, model.device)
    if not any_model:
        require_its_model(model, dictionary.metadata)
    read, written = find_places(model, dictionary, member.narrow(at), member.narrow(reads))
    if member.layer not in (None, written.layer):
        raise InterpError(f"The dictionary that is given for layer {member.layer} was trained at {written}.")
    decoders = getattr(dictionary.module, "W_dec", None)
    if read != written and getattr(decoders, "ndim", 2) == 3:  # [feature, layer, width]
        raise refuse_cross_layer(type(dictionary.module).__name__)
    return dictionary, read, written


def _splice(model: Any, dictionary: Dictionary, read: Place, written: Place, name: str) -> Spliced:
    """Try the dictionary on the model's activations, and make the splice that applies it between these places."""
    inputs = sample_activation(model, read)
    outputs = sample_activation(model, written)
    dictionary.head_width = inputs.shape[-1]
    features, rebuilt = dictionary.probe(inputs.flatten(2), outputs.flatten(2).shape[-1])
    feature_site = Site(FEATURE_AXES, (features.shape[-1], 1))
    error_site = Site(AXES["hook_resid_pre"], (1, rebuilt.shape[-1]))

    centres = bool(dictionary.loading_options.get("center_writing_weights")) and _can_be_centred(model)
    centred = [place for place in (read, written) if place.hook in _IN_THE_STREAM] if centres else []
    n_skipped = _count_skipped(model, dictionary.metadata)

    settings = repr((name, read, written, centred, n_skipped))
    label = torch.tensor(list(settings.encode()))
    weights = list(dictionary.module.state_dict().values()) if isinstance(dictionary.module, nn.Module) else []
    contents = weights or [features, rebuilt]  # an object that shows no weights is known by what it computes
    return Spliced(
        dictionary,
        source=read.site(model),
        host=written.site(model),
        units=written.units,
        centred=tuple(place.site(model) for place in centred),
        skips_first=n_skipped,
        sites=(feature_site, error_site),
        signature=[label, *contents],
    )


def _can_be_centred(model: Any) -> bool:
    """Say whether TransformerLens centres a model when asked to. It does so only where LayerNorm removes the mean."""
    if model.native:
        return model.cfg.norm == "layernorm" and model.cfg.norm_first
    bridge = model.runner.bridge
    has_layer_norms = bridge.cfg.normalization_type in ("LN", "LNPre") and not bridge.cfg.final_rms
    return has_layer_norms and getattr(bridge.adapter, "supports_center_writing_weights", True)


def _count_skipped(model: Any, metadata: Mapping[str, Any]) -> int:
    """Count the tokens at the start of a text that the dictionary's training left out."""
    if not model.reads_text:
        return 0
    slice_arguments = metadata.get("seqpos_slice") or [None]
    start = slice(*slice_arguments).start
    if start:
        return max(start, 1)  # one that is counted from the end leaves out at least the first token

    # A published dictionary that says nothing of BOS has usually left it out, as its activations are huge.
    excluded = metadata.get("exclude_special_tokens", True)
    if isinstance(excluded, list) and model.has_tokenizer:
        excluded = model.tokenizer.bos_token_id in excluded
    return 1 if metadata.get("prepend_bos") and excluded else 0


def _add_sites(model: Any, layer: int, name: str, sites: tuple[Site, Site]) -> None:
    hooks = f"hook_{name}", f"hook_{name}_error"
    is_taken = any(hook in AXES or hasattr(model.blocks[layer], hook) for hook in hooks)
    if is_taken or not name.isidentifier():
        raise InterpError(f"The name {name!r} is taken in layer {layer}, or is not one word. Give another as name=.")
    for hook, site in zip(hooks, sites, strict=True):
        if hook in model.block_hooks and model.sites(hook)[0].sizes != site.sizes:
            raise InterpError(f"Another layer's dictionary {name!r} has another size. Give this one its own name=.")
        model.blocks[layer].add_module(hook, site)
    model.setup()


def _follow_bos(model: Any, wanted: bool | None) -> None:
    """Make the tokenizer add BOS just if the dictionary's texts had it. Every analysis takes BOS from there."""
    if wanted is None or not model.has_tokenizer or model.tokenizer.bos_token_id is None:
        return
    if bool(bos_prefix(model.tokenizer, None)) == wanted:
        return
    choices = {spliced.dictionary.metadata.get("prepend_bos") for spliced in model.dictionaries.values()}
    if choices >= {True, False}:
        raise InterpError(
            "One of these dictionaries was trained with BOS, and one without. Use them on separate copies."
        )
    model.tokenizer = copy.deepcopy(model.tokenizer)
    model.tokenizer.add_bos_token = wanted
    if bool(bos_prefix(model.tokenizer, None)) != wanted:
        raise InterpError(
            f"The dictionary needs prepend_bos={wanted}, and this tokenizer cannot be set so. Load another."
        )
    if wanted:
        change = "Texts start with BOS, as its dictionary's did in training. Without the dictionary they do not."
    else:
        change = "Texts start without BOS, as its dictionary's did in training. Without the dictionary they have it."
    model.origin = replace(model.origin, bos_change=change)
