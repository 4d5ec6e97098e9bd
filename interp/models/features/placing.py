"""Deciding where a dictionary reads and writes, from its metadata and from the user's `at` and `reads`."""

from collections.abc import Mapping
from typing import Any

from interp.errors import InterpError
from interp.models.features.dictionary import Dictionary
from interp.models.features.places import Place, checked_place
from interp.models.features.recorded_names import recorded_place

MLP_INPUTS = ("hook_resid_mid", "hook_mlp_in", "ln2.hook_normalized", "hook_mlp_normed")
_SHARED_BY_HEADS = ("attn.hook_k", "attn.hook_rot_k", "attn.hook_v")
_AFTER_VALUES = ("attn.hook_v", "attn.hook_z", "attn.hook_result")
_CHANGED_BY = {  # options of TransformerLens that rewrite a model's weights, and the sites that they change
    "fold_value_biases": _AFTER_VALUES,
    "refactor_factored_attn_matrices": ("attn.hook_q", "attn.hook_k", *_AFTER_VALUES),
}


def find_places(model: Any, dictionary: Dictionary, at: Any, reads: Any) -> tuple[Place, Place]:
    """Return the place that the dictionary reads, and the place that it writes."""
    metadata = dictionary.metadata
    host = None if at is None else _from_at(model, at)
    source = None if reads is None else _from_at(model, reads)

    if not dictionary.is_transcoder:
        name = metadata.get("hook_name")
        units = _trained_units(metadata)
        host = _as_trained(model, name, units, host)
        source = _as_trained(model, name, units, source or host)
    else:
        source = _as_trained(model, metadata.get("hook_name"), None, source)
        host = _as_trained(model, metadata.get("hook_name_out"), None, host)
        if host is None and source is not None:
            host = checked_place(model, Place("hook_mlp_out", source.layer))
        if source is None and host is not None:
            source = checked_place(model, Place("hook_mlp_normed", host.layer))
    if host is None:
        raise InterpError("The dictionary does not say where it belongs. Give at, such as At('resid_post', 3).")

    source = source or host
    if source.layer != host.layer:
        raise InterpError(
            f"A transcoder that goes from {source} to {host} is part of a cross-layer transcoder, which interp cannot "
            "read. Use one that reads an MLP's input and writes that MLP's output."
        )
    spans_an_mlp = source.hook in MLP_INPUTS and host == Place("hook_mlp_out", source.layer)
    if source != host and not spans_an_mlp:
        raise InterpError(
            f"A transcoder reads an MLP's input and writes that MLP's output, and this one would go from {source} to "
            f"{host}."
        )
    _require_same_heads(model, metadata, host)
    return _after_folding(model, dictionary, source), _after_folding(model, dictionary, host)


def _from_at(model: Any, at: Any) -> Place:
    """Find the place that an `interp.edits.At` names."""
    if not isinstance(getattr(at, "layer", None), int) or at.positions != ("all",) or at.keys:
        raise InterpError(f"A dictionary goes at one site of one layer, such as At('resid_post', 3), not at {at!r}.")
    hook, numbers = model.find_site(at.site)
    units = None
    if at.units:
        if not all(unit in numbers for unit in at.units):
            raise InterpError(f"A unit of {at} is out of range: that site has units {numbers[0]} to {numbers[-1]}.")
        units = tuple(unit - numbers[0] for unit in at.units)
    layer = at.layer + model.cfg.n_layers if at.layer < 0 else at.layer
    return checked_place(model, Place(hook, layer, units))


def _trained_units(metadata: Mapping[str, Any]) -> tuple[int, ...] | None:
    if metadata.get("hook_units"):
        return tuple(metadata["hook_units"])
    head = metadata.get("hook_head_index")
    return None if head is None else (head,)


def _as_trained(model: Any, name: str | None, units: tuple[int, ...] | None, asked: Place | None) -> Place | None:
    """Return the place that the metadata names, which must be the one that the user `asked` for, if any."""
    if not name:
        return asked
    trained = recorded_place(model, name, units, asked)
    if asked is not None and asked != trained:
        raise InterpError(f"This dictionary was trained at {trained}, and not at {asked}.")
    return trained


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
        return checked_place(model, place._replace(hook="ln2.hook_normalized"))
    return place
