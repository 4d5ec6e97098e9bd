"""`interp.load`: from a name, a path or a live module to a hooked model."""

import copy
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, Never

import torch
from torch import nn

from interp.errors import InterpError, NotNativeError, first_line, suggest
from interp.models.adapter_layers import MergeWatch, adapter_layers
from interp.models.bridged.model import BridgedModel
from interp.models.bridged.probing import sample_tokens
from interp.models.devices import parse_device, place, sample_inputs
from interp.models.loading import adapters, bridging, live, sources
from interp.models.loading.address import Address
from interp.models.loading.checkpoint import Checkpoint, end_tokens, require_modest
from interp.models.loading.families import (
    dual_attention,
    dual_attention_forms,
    gemma,
    gpt2,
    llama,
    neox,
    relational_babylm,
    saved,
)
from interp.models.loading.reference import Inputs, Reference, text_tokens
from interp.models.loading.tokenizer import find_tokenizer, named_tokenizer, tokenizer_at_hand
from interp.models.loading.weights import Blueprint, assemble
from interp.models.model import HookedModel
from interp.models.nn.layers import soft_cap
from interp.models.nn.sixteen_bits import SIXTEEN_BITS
from interp.models.origin import Origin
from interp.models.text import Tokenizer
from interp.precision import standard_arithmetic

ModelSource = str | os.PathLike[str] | nn.Module

FAMILIES = (saved, gpt2, llama, gemma, neox, relational_babylm, dual_attention, dual_attention_forms)
_OPTIONS = "revision subfolder device dtype tokenizer device_map trust_remote_code native".split()
_DTYPES = {name: getattr(torch, name) for name in ("float32", "float64", "bfloat16", "float16")}
_TEST_LENGTH = 16  # tokens


@standard_arithmetic()
@torch.inference_mode(False)  # weights made in inference mode could never give gradients
def load(
    model: ModelSource,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    device: str | torch.device = "auto",
    dtype: torch.dtype | str | None = None,
    tokenizer: Tokenizer | str | None = None,
    device_map: str | Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
    native: bool | None = None,
    **others: Never,
) -> HookedModel:
    """Open a model with every hook readable and writable.

    DATs, GPT-2, Llama and their near relatives run on interp's own block. Any other decoder runs by its own code,
    through TransformerLens's bridge. `model.native` says which.

    Args:
        model: A bundled model's name, a hub id, a folder, a `.pt` training checkpoint, or a live module from
            `transformers`, `peft` or `dual-attention`, which is left as it was. A hub id or a folder may hold a PEFT
            adapter. A hub id may be written `name@revision`, or `name@revision:subfolder`.
        revision: A branch, a tag or a commit on the hub, such as Pythia's `step1000`. By default, `main`.
        subfolder: The checkpoint's folder within the repository, or within a folder on this machine.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. `auto` takes the first of CUDA, MPS and CPU that passes a self-check.
        dtype: The weights' type, or its name. By default a live module keeps its own, a bridged model has the stored
            one, and any other has float32. Weights of 16 bits take half the memory, and keep the effects.
        tokenizer: A `transformers` tokenizer, or its hub id or folder, in place of the model's own.
        device_map: Passed to `transformers`, to spread a model over several devices or to offload parts of it. The
            model then runs through the bridge.
        trust_remote_code: Run the code that a repository or folder has for its model.
        native: True refuses what our own block cannot run, and False always uses the bridge.
        others: Refused, each by name.

    Returns:
        The model. Its `origin` says where it came from: `revision` is the commit, and `step` the training step.

    Example:
        >>> import interp
        >>> model = interp.load("dat-tiny")
        >>> logits, cache = model.run_with_cache("la^li^la")
        >>> list(cache["relations", 0].shape)  # prompt, query, key, relation
        [1, 5, 5, 4]
    """
    for name in others:
        advice = "Give bos to an analysis, or prepend_bos to the model's methods" if "bos" in name else "Leave it out"
        raise InterpError(f"load has no argument {name!r}. {advice}.{suggest(name, _OPTIONS)}")
    dtype = None if dtype is None else _parse_dtype(dtype)
    for name, flag in (("trust_remote_code", trust_remote_code), ("native", native)):
        if not isinstance(flag, bool | None):
            raise InterpError(f"{name} must be True or False, not {flag!r}.")
    if isinstance(model, nn.Module) and (revision or subfolder or device_map or trust_remote_code):
        raise InterpError(
            "A module is already loaded. Give revision, subfolder, device_map and trust_remote_code with a name or a "
            "folder."
        )
    if isinstance(model, HookedModel):
        return _already_loaded(model, device, dtype, tokenizer, native)
    if device_map and (device != "auto" or native):
        raise InterpError("device_map places a model that runs through the bridge. Leave device and native out.")
    if device != "auto":
        parse_device(device)
    if isinstance(tokenizer, str | Path):
        tokenizer = named_tokenizer(str(tokenizer))
    request = _Request(device, dtype, device_map, trust_remote_code, False if device_map else native, tokenizer)
    if isinstance(model, nn.Module):
        hooked = _from_module(model, request)
    else:
        hooked = _from_name(sources.from_name(model, revision, subfolder, vet=request.vet), request)
    if tokenizer is not None:
        hooked.tokenizer = tokenizer
    return hooked


@dataclass(frozen=True)
class _Request:
    device: str | torch.device
    dtype: torch.dtype | None
    device_map: str | Mapping[str, Any] | None
    trusted: bool
    native: bool | None
    tokenizer: Tokenizer | None

    def vet(self, config: dict[str, Any], name: str, obstacle: str = "") -> str | None:
        """From the configuration alone: the bridge's name for the model, or None if our own block runs it."""
        require_modest(config, name)
        try:
            if obstacle:
                raise NotNativeError(f"{name} {obstacle}, so it cannot run on interp's own block.")
            if self.native is not False:
                _read(Checkpoint(config, {}), name)
                return None
        except NotNativeError:
            if self.native:
                raise
        return bridging.architecture_of(config, name, self.trusted)

    def open(self, source: sources.Found) -> nn.Module:
        """Open a folder as `transformers` does."""
        options: dict[str, Any] = {"dtype": self.dtype or "auto", "trust_remote_code": self.trusted}
        if self.device_map:
            options |= bridging.placement(self.device_map, source.name)
        location = str(source.folder)
        if self.trusted and source.revision:  # its code is fetched too
            address = Address.parse(str(source.source))
            location = address.name
            options |= {"revision": source.revision, "subfolder": address.subfolder or ""}
        module: Any = bridging.open_module(location, source.name, **options)
        if module.dtype == torch.float32:
            bridging.compute_in_float32(module)
        return module


def _from_name(source: sources.Found, request: _Request) -> HookedModel:
    if source.is_adapter:
        return _from_adapter(source, request)
    if architecture := request.vet(source.config, source.name):
        module = request.open(source)
        return _bridged(module, architecture, source, request, _reference(module, source, request))
    return place(_on_own_block(source, request.dtype or torch.float32), request.device)


def _from_adapter(adapter: sources.Found, request: _Request) -> HookedModel:
    folder = adapter.folder
    assert folder is not None
    base_name = adapters.base_of(folder, adapter.name)
    base = adapter if base_name == str(folder) else sources.from_name(base_name, None, None, vet=request.vet)
    if base is not adapter and base.is_adapter:
        raise InterpError(f"{adapter.name} adapts another adapter. Merge that one first.")
    is_native = request.vet(base.config, base.name) is None
    base_request = replace(request, dtype=request.dtype or (torch.float32 if is_native else None))

    def open_adapted() -> nn.Module:
        module = base_request.open(base)  # with the adapter, if that lies in the same folder
        return module if base is adapter else adapters.attach(module, folder, adapter.name)

    named = replace(adapter, tokenizer_homes=(*adapter.tokenizer_homes, *base.tokenizer_homes))
    return _from_module(open_adapted(), request, named, open_adapted)


def _from_module(
    original: nn.Module,
    request: _Request,
    named: sources.Found | None = None,
    reopen: Callable[[], nn.Module] | None = None,
) -> HookedModel:
    """Load a user's module, or one that we opened from `named`, which `reopen` would open again."""
    module = adapters.unwrapped(original)
    source = _describe(module, named)
    adapters.require_supported(original, source.name)
    _choose_architecture(module, source, request)  # a model that nothing runs is refused by name, and is not tried
    reference = _reference(original, source, request)

    is_users = reopen is None
    if adapters.is_worth_merging(module):
        merged = copy.deepcopy(module) if is_users else module
        if adapters.try_merging(merged, reference):
            module = merged
            source = _describe(module, named)
        elif reopen is not None:
            module = adapters.unwrapped(reopen())
    is_shared = is_users and module is adapters.unwrapped(original)

    architecture = _choose_architecture(module, source, request, has_adapter=bool(adapter_layers(module)))
    if architecture is None:
        hooked = _on_own_block(source, request.dtype or live.stored_dtype(module), module)
        _require_same_on_own_block(hooked, original if is_shared else module, reference)
        return place(hooked, request.device)
    if not is_shared:
        return _bridged(module, architecture, source, request, reference)
    bridged = _bridged(live.sharing_weights(module), architecture, source, request, reference)
    bridged.runner.merges = MergeWatch(module)
    return bridged


def _describe(module: nn.Module, named: sources.Found | None) -> sources.Found:
    source = sources.from_module(module)
    if source is None:
        raise InterpError(f"Cannot open a {type(module).__name__}. Give a module of transformers or dual-attention.")
    return replace(named, config=source.config, read=source.read) if named else source


def _choose_architecture(
    module: nn.Module, source: sources.Found, request: _Request, has_adapter: bool = False
) -> str | None:
    """Return the bridge's name for a module, or None if our own block runs it."""
    obstacle = ""
    if has_adapter:
        obstacle = "has an adapter beside its weights"
    elif live.is_spread(module):
        obstacle = "is offloaded or spread"
    elif live.is_quantised(module):
        obstacle = "is quantised"
    config = source.config
    if type(module).__module__.startswith("transformers_modules"):  # its code came from its repository
        config = config | {"auto_map": {"AutoModel": type(module).__name__}}
    return replace(request, trusted=True).vet(config, source.name, obstacle)


def _reference(original: nn.Module, source: sources.Found, request: _Request) -> Reference:
    """Run a module on random ids and, if its tokenizer is at hand, on a text."""
    module: Any = adapters.unwrapped(original)
    if not hasattr(getattr(module, "config", None), "get_text_config"):  # dual-attention's, which may read images
        _, blueprint = _read(Checkpoint(source.config, {}), source.name)
        cfg = blueprint.cfg
        batches: list[Inputs] = [sample_inputs(cfg)]
        if cfg.image or cfg.encoder or cfg.d_input:
            return Reference.take(original, source.name, batches)
        d_vocab = cfg.d_vocab
        longest = cfg.max_length
    else:
        config = module.config.get_text_config()
        d_vocab = config.vocab_size
        longest = bridging.context_length(module)
        tokens = sample_tokens(d_vocab, torch.device("cpu"), 2, min(_TEST_LENGTH, longest))
        padding_id = getattr(config, "pad_token_id", None)
        if isinstance(padding_id, int):  # some modules mask it unasked
            tokens[tokens == padding_id] = (padding_id + 1) % d_vocab
        batches = [[tokens]]

    tokenizer = tokenizer_at_hand(source.tokenizer_homes) if request.tokenizer is None else request.tokenizer
    ids = () if tokenizer is None else text_tokens(tokenizer, source.name)[:longest]
    if ids and max(ids) < d_vocab:
        batches.append([torch.tensor([ids])])
    return Reference.take(original, source.name, batches)


def _require_same_on_own_block(hooked: HookedModel, module: nn.Module, reference: Reference) -> None:
    """Compare logits, which show a hook, a subclass's `forward` or a changed buffer where weights do not."""
    matrix_dtypes = {parameter.dtype for parameter in module.parameters() if parameter.ndim > 1}
    if hooked.dtype in SIXTEEN_BITS and matrix_dtypes != {hooked.dtype}:
        reference = reference.rounded(module, hooked.dtype)
    inner = adapters.unwrapped(module)
    if getattr(inner, "base_model", None) is inner:  # a `transformers` model with no output layer
        reference = reference.mapped(lambda final: soft_cap(final @ hooked.W_U.float(), hooked.cfg.logit_cap))
    reference.require_same(
        hooked,
        f"{reference.name} does not compute what its weights and configuration describe",
        "Remove any hooks, changed buffers or overridden forward, and hook the loaded model. If casting it below "
        "float32 rounded its buffers, give its name or folder instead.",
    )


def _on_own_block(source: sources.Found, dtype: torch.dtype, module: nn.Module | None = None) -> HookedModel:
    checkpoint = source.read()
    family, blueprint = _read(checkpoint, source.name)
    if module is not None:
        blueprint = replace(blueprint, cfg=live.rounded_like(module, blueprint.cfg))
    hooked = assemble(blueprint, source.name, dtype)
    steps = blueprint.training.get("steps"), checkpoint.step, source.step
    hooked.origin = replace(
        _origin(source, family.NAME, checkpoint.generation, blueprint.end_tokens),
        loaded=tuple(name for name in blueprint.tensors if name not in blueprint.skipped),
        skipped=blueprint.skipped,
        training=blueprint.training,
        step=next((step for step in steps if type(step) is int), None),
    )
    hooked.find_tokenizer = partial(find_tokenizer, source.tokenizer_homes, blueprint.cfg.d_vocab, family.NAME)
    return hooked


def _bridged(
    module: Any, architecture: str, source: sources.Found, request: _Request, reference: Reference
) -> BridgedModel:
    bridging.settle(module, request.device, request.dtype, reference, is_ours=source.source is not None)
    names = tuple(dict(module.named_parameters()))
    generation = live.settings_of(module, "generation_config")
    hooked = bridging.bridge(module, architecture, reference)
    ends = end_tokens(getattr(module.config.get_text_config(), "eos_token_id", None), source.name)
    hooked.origin = replace(_origin(source, architecture, generation, ends), loaded=names)
    if request.device_map or request.trusted or request.native is False:  # a worker would load it otherwise
        hooked.origin = replace(hooked.origin, source=None)
    hooked.find_tokenizer = partial(find_tokenizer, source.tokenizer_homes, hooked.cfg.d_vocab, architecture)
    return hooked


def _parse_dtype(dtype: object) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise InterpError(f"dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}.")
    return _DTYPES[name]


def _already_loaded(
    model: HookedModel, device: str | torch.device, dtype: torch.dtype | None, tokenizer: object, native: bool | None
) -> HookedModel:
    elsewhere = device != "auto" and torch.empty(0, device=parse_device(device)).device != model.device
    if elsewhere or dtype not in (None, model.dtype) or tokenizer is not None or native not in (None, model.native):
        raise InterpError(
            f"{model.origin.name} is already loaded, on {model.device}. "
            "Give the device, dtype, tokenizer and native to the call that first loads it."
        )
    return model


def _read(checkpoint: Checkpoint, name: str) -> tuple[ModuleType, Blueprint]:
    config = checkpoint.config
    family = next((family for family in FAMILIES if family.recognises(config)), None)
    if family is None:
        kind = f"a {config['model_type']!r} model" if "model_type" in config else "of an unknown architecture"
        raise NotNativeError(f"{name} is {kind}, which interp's own block does not run.")
    try:
        return family, family.read(checkpoint, name)
    except TypeError as error:
        raise InterpError(f"The configuration of {name} has a value of the wrong type ({first_line(error)}).") from None


def _origin(found: sources.Found, family: str, generation: Mapping[str, Any], ends: frozenset[int]) -> Origin:
    # `transformers` generates by its generation settings, which for a chat model add the end of a turn.
    ends = end_tokens(generation.get("eos_token_id"), found.name) or ends
    return Origin(found.name, family, found.source, found.revision, step=found.step, end_tokens=ends)
