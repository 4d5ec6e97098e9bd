"""`model.with_features`: where a dictionary goes, whether it belongs there, and the copy of the model that has it."""

import copy
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from interp.errors import InterpError
from interp.models.copies import sharing_weights
from interp.models.features.dictionary import Dictionary
from interp.models.features.splice import FEATURE_AXES, Spliced
from interp.models.nn.sites import AXES, EMBED, Site, Tap
from interp.models.text import bos_prefix

_MLP_INPUTS = ("hook_resid_mid", "hook_mlp_in", "ln2.hook_normalized", "hook_mlp_normed")
_IN_THE_STREAM = ("hook_resid_pre", "hook_resid_mid", "hook_resid_post", "hook_attn_out", "hook_mlp_out", EMBED)
Place = tuple[str, int, tuple[int, ...] | None]  # a hook's name within a block, its layer, and its units from 0


def with_features(model: Any, given: Any, at: Any, reads: Any, name: str, any_model: bool) -> Any:
    if model.stack:
        raise InterpError(f"{model.origin.name} is {model.form}. A dictionary needs a model with one stack.")
    dictionary = Dictionary(given)
    metadata, loading = dictionary.metadata, dictionary.metadata.get("model_from_pretrained_kwargs") or {}
    if not any_model:
        _require_its_model(model, metadata)
    source, host = _places(model, dictionary, at, reads)
    if loading.get("fold_value_biases") and host[0] in ("attn.hook_v", "attn.hook_z"):
        raise InterpError("This dictionary was trained with the values' biases folded away, which changes that site.")

    model = sharing_weights(model)
    source_site, host_site = (model.hook_dict[model.hook_name(layer, hook)] for hook, layer, _ in (source, host))
    inputs, outputs = (_sample(model, site, host[2]) for site in (source_site, host_site))
    dictionary.head_width = inputs.shape[-1]
    probed = dictionary.probe(inputs.flatten(2), outputs.flatten(2).shape[-1])
    sites = Site(FEATURE_AXES, (probed[0].shape[-1], 1)), Site(AXES["hook_resid_pre"], (1, probed[1].shape[-1]))
    _add_sites(model, host[1], name, sites)

    # A published dictionary that says nothing of its first token has usually left it out, as it is huge.
    skips_bos = metadata.get("prepend_bos") and metadata.get("exclude_special_tokens", True)
    skips_first = bool(skips_bos or (metadata.get("seqpos_slice") or [0])[0]) and model.reads_text
    centred = bool(loading.get("center_writing_weights")) and source[0] in _IN_THE_STREAM
    weights = dictionary.module.state_dict().values() if isinstance(dictionary.module, nn.Module) else ()
    label = torch.tensor(list(repr((name, source, host, centred, skips_first)).encode()))
    signature = [label, *(weights or probed)]
    spliced = Spliced(dictionary, source_site, host_site, host[2], centred, skips_first, sites, signature)
    for site in {source_site, host_site}:
        site.splices += (spliced,)
    model.dictionaries |= dict.fromkeys(sites, spliced)
    model.origin = replace(model.origin, source=None)  # a worker would load it without the dictionary
    _follow_bos(model, metadata.get("prepend_bos"))
    return model


def _require_its_model(model: Any, metadata: Mapping[str, Any]) -> None:
    own, wanted, fingerprint = model.origin.name, metadata.get("model_name"), metadata.get("model_fingerprint")
    if fingerprint and model.dtype == torch.float32:
        matches = fingerprint == model.fingerprint(of_dictionaries=False)
    else:
        matches = not wanted or _short_name(wanted) == _short_name(own)
    if not matches:
        other = "other weights" if wanted == own else wanted
        raise InterpError(
            f"This dictionary was trained on {other}, and this model is {own}. If that is the same model under another "
            "name, or you mean to try it on another, pass any_model=True."
        )


def _short_name(name: str) -> str:
    """The same for a model's name on the hub, and for TransformerLens's."""
    from transformer_lens.supported_models import get_official_model_name

    try:
        name = get_official_model_name(name)
    except ValueError:
        name = name.partition("@")[0]
    return name.rstrip("/").rpartition("/")[2].casefold()


def _places(model: Any, dictionary: Dictionary, at: Any, reads: Any) -> tuple[Place, Place]:
    """What it reads, and what it writes."""
    metadata, heads = dictionary.metadata, dictionary.metadata.get("hook_head_index")
    units = metadata.get("hook_units") or (None if heads is None else [heads])
    stated = _named(model, metadata["hook_name"], units) if metadata.get("hook_name") else None
    written = _named(model, metadata["hook_name_out"], None) if metadata.get("hook_name_out") else None
    if dictionary.is_transcoder and stated and not written:
        written = "hook_mlp_out", stated[1], None
    host, source = (None if each is None else _given(model, each) for each in (at, reads))
    for own, known in ((host, written or stated), (source, stated)):
        if own and known and own != known:
            raise InterpError(f"This dictionary was trained at {_described(known)}, and not at {_described(own)}.")
    if (host := host or written or stated) is None:
        raise InterpError("The dictionary does not say where it belongs. Give at, such as At('resid_post', 3).")
    source = source or stated or (("hook_mlp_normed", host[1], None) if dictionary.is_transcoder else host)
    if source != host and not (source[0] in _MLP_INPUTS and host == ("hook_mlp_out", source[1], None)):
        raise InterpError(
            f"A transcoder reads an MLP's input and writes that MLP's output, and this one would go from "
            f"{_described(source)} to {_described(host)}."
        )
    return source, host


def _named(model: Any, name: str, units: Any) -> Place:
    """From TransformerLens's name for a hook."""
    found = re.fullmatch(r"blocks\.(\d+)\.(.+)", name)
    layer, hook = (int(found[1]), found[2]) if found else (0, name)
    aliases = {"mlp.hook_in": "hook_mlp_normed", "hook_in": "hook_resid_pre", "hook_out": "hook_resid_post"}
    return _checked(model, (aliases.get(hook, hook), layer, units and tuple(units)))


def _given(model: Any, at: Any) -> Place:
    if isinstance(at, str):
        return _named(model, at, None)
    if not isinstance(getattr(at, "layer", None), int) or at.positions != ("all",):
        raise InterpError(f"A dictionary goes at one site of one layer, such as At('resid_post', 3), not at {at!r}.")
    hook, numbers = model.find_site(at.site)
    if not all(unit in numbers for unit in at.units or ()):
        raise InterpError(f"A unit of {at} is out of range: that site has units {numbers[0]} to {numbers[-1]}.")
    layer = at.layer + model.cfg.n_layers * (at.layer < 0)
    return _checked(model, (hook, layer, at.units and tuple(unit - numbers[0] for unit in at.units)))


def _checked(model: Any, place: Place) -> Place:
    site = model.hook_dict.get(model.hook_name(place[1], place[0]))
    if site is None:
        raise InterpError(f"{model.origin.name} has no site {_described(place)}, so the dictionary has no place in it.")
    require_readable(model, site)
    return place


def require_readable(model: Any, site: Site) -> None:
    if site.axes[:2] != ("batch", "pos") or site in model.dictionaries or not site.acts:
        raise InterpError(f"A dictionary needs a vector of the model's own for each token, which {site.name} is not.")


def _described(place: Place) -> str:
    return f"blocks.{place[1]}.{place[0]}" + (f", units {list(place[2])}" if place[2] else "")


@torch.no_grad()
def _sample(model: Any, site: Site, units: tuple[int, ...] | None) -> torch.Tensor:
    """The site's activation on some input, [1, position, unit, width]."""
    image, seen = model.cfg.image, []
    shape = (1, image.channels, image.height, image.width) if image else (1, 2)
    inputs = torch.zeros(shape, dtype=model.activation_dtype if image else torch.long, device=model.device)
    model.residual(inputs, Tap({site: lambda x: (seen.append(site.to_units(x)), x)[1]}))  # type: ignore[func-returns-value]
    return seen[0][:, :, list(units)] if units else seen[0]


def _add_sites(model: Any, layer: int, name: str, sites: tuple[Site, Site]) -> None:
    hooks = f"hook_{name}", f"hook_{name}_error"
    if not name.isidentifier() or any(hook in AXES or hasattr(model.blocks[layer], hook) for hook in hooks):
        raise InterpError(f"The name {name!r} is taken in layer {layer}, or is not one word. Give another as name=.")
    for hook, site in zip(hooks, sites, strict=True):
        if hook in model.block_hooks and model.sites(hook)[0].sizes != site.sizes:
            raise InterpError(f"Another layer's dictionary {name!r} has another size. Give this one its own name=.")
        model.blocks[layer].add_module(hook, site)
    model.setup()


def _follow_bos(model: Any, wanted: bool | None) -> None:
    """Every analysis takes BOS from the tokenizer, so that is where the dictionary's choice goes."""
    if wanted is None or not model.has_tokenizer or model.tokenizer.bos_token_id is None:
        return
    if bool(bos_prefix(model.tokenizer, None)) == wanted:
        return
    if any(each.dictionary.metadata.get("prepend_bos") == (not wanted) for each in model.dictionaries.values()):
        raise InterpError(
            "One of these dictionaries was trained with BOS, and one without. Use them on separate copies."
        )
    model.tokenizer = copy.deepcopy(model.tokenizer)
    model.tokenizer.add_bos_token = wanted
    if bool(bos_prefix(model.tokenizer, None)) != wanted:
        raise InterpError(
            f"The dictionary needs prepend_bos={wanted}, and this tokenizer cannot be set so. Load another."
        )
