"""`interp.load`: from a name, a path or a live module to a hooked model."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, Never

import torch
from torch import nn

from interp.errors import InterpError, NotNativeError, first_line, suggest
from interp.models.devices import parse_device, place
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
from interp.models.loading.tokenizer import find_tokenizer, named_tokenizer
from interp.models.loading.weights import Blueprint, assemble
from interp.models.model import HookedModel
from interp.models.origin import Origin
from interp.models.text import Tokenizer
from interp.precision import standard_arithmetic

ModelSource = str | os.PathLike[str] | nn.Module

FAMILIES = (saved, gpt2, llama, gemma, neox, relational_babylm, dual_attention, dual_attention_forms)
_OPTIONS = "revision subfolder device dtype tokenizer device_map trust_remote_code native".split()
_DTYPES = {name: getattr(torch, name) for name in ("float32", "float64", "bfloat16", "float16")}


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
    request = _Request(device, dtype, device_map, trust_remote_code, False if device_map else native)
    if isinstance(model, nn.Module):
        hooked = _from_module(getattr(model, "_orig_mod", model), request)  # which is what torch.compile wrapped
    else:
        hooked = _from_name(sources.from_name(model, revision, subfolder, vet=request.vet), request)
    if tokenizer is not None:
        hooked.tokenizer = named_tokenizer(str(tokenizer)) if isinstance(tokenizer, str | Path) else tokenizer
    return hooked


@dataclass(frozen=True)
class _Request:
    device: str | torch.device
    dtype: torch.dtype | None
    device_map: str | Mapping[str, Any] | None
    trusted: bool
    native: bool | None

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

    def open(self, found: sources.Found) -> nn.Module:
        """As `transformers` has it."""
        address, dtype = Address.parse(str(found.source)), self.dtype or "auto"
        options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": self.trusted}
        if self.device_map:
            options |= bridging.placement(self.device_map, found.name)
        if self.trusted and found.revision:  # its code is fetched too
            return bridging.open_module(
                address.name, found.name, revision=found.revision, subfolder=address.subfolder or "", **options
            )
        return bridging.open_module(str(found.folder), found.name, **options)


def _from_name(found: sources.Found, request: _Request) -> HookedModel:
    if found.is_adapter:
        assert found.folder is not None
        adapted = adapters.base_of(found.folder, found.name)
        base = found if adapted == str(found.folder) else sources.from_name(adapted, None, None, vet=request.vet)
        if base is not found and base.is_adapter:
            raise InterpError(f"{found.name} adapts another adapter. Merge that one first.")
        is_native = request.vet(base.config, base.name) is None
        module = replace(request, dtype=request.dtype or (torch.float32 if is_native else None)).open(base)
        module = module if base is found else adapters.attach(module, found.folder, found.name)
        homes = (*found.tokenizer_homes, *base.tokenizer_homes)
        return _from_module(module, request, replace(found, tokenizer_homes=homes))
    if architecture := request.vet(found.config, found.name):
        return _bridged(request.open(found), architecture, found, request)
    return place(_on_own_block(found, request.dtype or torch.float32), request.device)


def _from_module(given: nn.Module, request: _Request, named: sources.Found | None = None) -> HookedModel:
    """`named` is where it came from, if we opened it ourselves."""
    module, has_adapter = adapters.plain(given, is_ours=named is not None)
    if (found := sources.from_module(module)) is None:
        raise InterpError(f"Cannot open a {type(given).__name__}. Give a module of transformers or dual-attention.")
    found = replace(named, config=found.config, read=found.read) if named else found
    obstacles = {"has an adapter beside its weights": has_adapter, "is offloaded or spread": bridging.is_spread(module)}
    obstacles["is quantised"] = bridging.is_quantised(module)
    config = (
        found.config | {"auto_map": {"AutoModel": type(module).__name__}} if _has_own_code(module) else found.config
    )
    obstacle = next((text for text, holds in obstacles.items() if holds), "")
    if architecture := replace(request, trusted=True).vet(config, found.name, obstacle):
        return _bridged(module if named else bridging.sharing_weights(module), architecture, found, request)
    own = next((each.dtype for each in module.parameters() if each.ndim > 1), torch.float32)
    return place(_on_own_block(found, request.dtype or own, module, given), request.device)


def _has_own_code(module: nn.Module) -> bool:
    return type(module).__module__.startswith("transformers_modules")


def _on_own_block(
    found: sources.Found, dtype: torch.dtype, module: nn.Module | None = None, original: nn.Module | None = None
) -> HookedModel:
    checkpoint = found.read()
    family, blueprint = _read(checkpoint, found.name)
    if module is not None:
        blueprint = replace(blueprint, cfg=live.rounded_like(module, blueprint.cfg))
    hooked = assemble(blueprint, found.name, dtype)
    steps = blueprint.training.get("steps"), checkpoint.step, found.step
    hooked.origin = replace(
        _origin(found, family.NAME, checkpoint.generation, blueprint.end_tokens),
        loaded=tuple(name for name in blueprint.tensors if name not in blueprint.skipped),
        skipped=blueprint.skipped,
        training=blueprint.training,
        step=next((step for step in steps if type(step) is int), None),
    )
    if original is not None:
        live.require_same_logits(original, hooked)
    hooked.find_tokenizer = partial(find_tokenizer, found.tokenizer_homes, blueprint.cfg.d_vocab, family.NAME)
    return hooked


def _bridged(module: Any, architecture: str, found: sources.Found, request: _Request) -> HookedModel:
    bridging.settle(module, request.device, request.dtype, found.name, is_ours=found.source is not None)
    names, generation = tuple(dict(module.named_parameters())), live.settings_of(module, "generation_config")
    hooked = bridging.bridge(module, architecture, found.name)
    ends = end_tokens(getattr(module.config.get_text_config(), "eos_token_id", None), found.name)
    hooked.origin = replace(_origin(found, architecture, generation, ends), loaded=names)
    if request.device_map or request.trusted or request.native is False:  # a worker would load it otherwise
        hooked.origin = replace(hooked.origin, source=None)
    hooked.find_tokenizer = partial(find_tokenizer, found.tokenizer_homes, hooked.cfg.d_vocab, architecture)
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
