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
from interp.models.loading.checkpoint import Checkpoint, end_tokens, kind_in_words, require_modest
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
from interp.models.loading.sources import LocatedModel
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
    if others:
        raise _unknown_argument(next(iter(others)))
    dtype = None if dtype is None else _parse_dtype(dtype)
    _require_switch("trust_remote_code", trust_remote_code)
    _require_switch("native", native)
    if isinstance(model, nn.Module) and (revision or subfolder or device_map or trust_remote_code):
        raise InterpError(
            "A module is already loaded. Give revision, subfolder, device_map and trust_remote_code with a name or a "
            "folder."
        )
    if isinstance(model, HookedModel):
        return _already_loaded(model, device, dtype, tokenizer, native)
    _check_placement(device, device_map, native)
    if device_map:
        native = False
    if isinstance(tokenizer, str | Path):
        tokenizer = named_tokenizer(str(tokenizer))

    request = _Request(device, dtype, device_map, trust_remote_code, native, tokenizer)
    if isinstance(model, nn.Module):
        hooked = _from_module(model, request)
    else:
        located = sources.from_name(model, revision, subfolder, vet=request.vet)
        hooked = _from_name(located, request)
    if tokenizer is not None:
        hooked.tokenizer = tokenizer
    return hooked


def _unknown_argument(name: str) -> InterpError:
    advice = "Give bos to an analysis, or prepend_bos to the model's methods" if "bos" in name else "Leave it out"
    return InterpError(f"load has no argument {name!r}. {advice}.{suggest(name, _OPTIONS)}")


def _parse_dtype(dtype: object) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise InterpError(f"dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}.")
    return _DTYPES[name]


def _require_switch(name: str, value: object) -> None:
    if not isinstance(value, bool | None):
        raise InterpError(f"{name} must be True or False, not {value!r}.")


def _check_placement(device: str | torch.device, device_map: object, native: bool | None) -> None:
    if device_map and (device != "auto" or native):
        raise InterpError("device_map places a model that runs through the bridge. Leave device and native out.")
    if device != "auto":
        parse_device(device)  # for its refusal, before anything is downloaded


@dataclass(frozen=True)
class _Request:
    """How the user wants a model to be loaded: the checked arguments of `load`."""

    device: str | torch.device
    dtype: torch.dtype | None
    device_map: str | Mapping[str, Any] | None
    trusted: bool
    native: bool | None
    tokenizer: Tokenizer | None

    def vet(self, config: dict[str, Any], name: str, obstacle: str = "") -> str | None:
        """Return the bridge's name for a model, or None if our own block runs it, from its configuration alone.

        `obstacle` is a reason why our block cannot run the model that its configuration does not show.
        """
        require_modest(config, name)
        try:
            if obstacle:
                raise NotNativeError(f"{name} {obstacle}, so it cannot run on interp's own block.")
            if self.native is not False:
                _read_blueprint(Checkpoint(config, {}), name)
                return None
        except NotNativeError:
            if self.native:
                raise
        return bridging.architecture_of(config, name, self.trusted)

    def open(self, located: LocatedModel) -> nn.Module:
        """Open a folder as `transformers` does."""
        options: dict[str, Any] = {"dtype": self.dtype or "auto", "trust_remote_code": self.trusted}
        if self.device_map:
            options |= bridging.placement(self.device_map, located.name)
        location = str(located.folder)
        if self.trusted and located.revision:  # its code is fetched too
            address = Address.parse(str(located.source))
            location = address.name
            options |= {"revision": located.revision, "subfolder": address.subfolder or ""}
        module: Any = bridging.open_module(location, located.name, **options)
        if module.dtype == torch.float32:
            bridging.compute_in_float32(module)
        return module


def _from_name(located: LocatedModel, request: _Request) -> HookedModel:
    """Load a model that is bundled, in a folder or a file, or on the hub."""
    if located.is_adapter:
        return _from_adapter(located, request)
    architecture = request.vet(located.config, located.name)
    if architecture is None:
        hooked = _on_own_block(located, request.dtype or torch.float32)
        return place(hooked, request.device)
    module = request.open(located)
    reference = _take_reference(module, located, request)
    return _bridged(module, architecture, located, request, reference)


def _from_adapter(adapter: LocatedModel, request: _Request) -> HookedModel:
    """Open the model that an adapter adapts, attach the adapter, and load the two as one module."""
    folder = adapter.folder
    assert folder is not None
    base = adapter  # the model may lie in the adapter's folder
    base_name = adapters.base_of(folder, adapter.name)
    if base_name != str(folder):
        base = sources.from_name(base_name, revision=None, subfolder=None, vet=request.vet)
        if base.is_adapter:
            raise InterpError(f"{adapter.name} adapts another adapter. Merge that one first.")
    is_native = request.vet(base.config, base.name) is None
    base_request = request
    if is_native and request.dtype is None:
        base_request = replace(request, dtype=torch.float32)

    def open_adapted() -> nn.Module:
        module = base_request.open(base)  # with the adapter, if that lies in the same folder
        return module if base is adapter else adapters.attach(module, folder, adapter.name)

    opened_from = replace(adapter, tokenizer_homes=(*adapter.tokenizer_homes, *base.tokenizer_homes))
    return _from_module(open_adapted(), request, opened_from, reopen=open_adapted)


def _from_module(
    original: nn.Module,
    request: _Request,
    opened_from: LocatedModel | None = None,
    reopen: Callable[[], nn.Module] | None = None,
) -> HookedModel:
    """Load a user's module, which is left as it was, or a module that we opened.

    Args:
        opened_from: Where a module that we opened came from.
        reopen: Opens that module again, in case a failed merge of its adapters has spoilt it.
    """
    module = adapters.unwrapped(original)
    located = _describe(module, opened_from)
    adapters.require_supported(original, located.name)
    _choose_architecture(module, located, request)  # a model that nothing runs is refused by name, and is not tried
    reference = _take_reference(original, located, request)

    belongs_to_user = reopen is None
    if adapters.is_worth_merging(module):
        merged = copy.deepcopy(module) if belongs_to_user else module
        if adapters.try_merging(merged, reference):
            module = merged
            located = _describe(module, opened_from)
        elif reopen is not None:
            module = adapters.unwrapped(reopen())
    is_shared_with_user = belongs_to_user and module is adapters.unwrapped(original)

    architecture = _choose_architecture(module, located, request, has_adapter=bool(adapter_layers(module)))
    if architecture is None:
        hooked = _on_own_block(located, request.dtype or live.stored_dtype(module), module)
        _require_same_on_own_block(hooked, original if is_shared_with_user else module, reference)
        return place(hooked, request.device)
    if not is_shared_with_user:
        return _bridged(module, architecture, located, request, reference)
    bridged = _bridged(live.sharing_weights(module), architecture, located, request, reference)
    bridged.runner.merges = MergeWatch(module)
    return bridged


def _describe(module: nn.Module, opened_from: LocatedModel | None) -> LocatedModel:
    """Describe a module as it is now. One that we opened keeps the name and the place that it came from."""
    in_memory = sources.from_module(module)
    if in_memory is None:
        raise InterpError(f"Cannot open a {type(module).__name__}. Give a module of transformers or dual-attention.")
    if opened_from is None:
        return in_memory
    return replace(opened_from, config=in_memory.config, read=in_memory.read)


def _choose_architecture(
    module: nn.Module, located: LocatedModel, request: _Request, has_adapter: bool = False
) -> str | None:
    """Return the bridge's name for a module, or None if our own block runs it."""
    obstacle = ""
    if has_adapter:
        obstacle = "has an adapter beside its weights"
    elif live.is_spread(module):
        obstacle = "is offloaded or spread"
    elif live.is_quantised(module):
        obstacle = "is quantised"
    config = located.config
    if type(module).__module__.startswith("transformers_modules"):  # its code came from its repository
        config = config | {"auto_map": {"AutoModel": type(module).__name__}}
    return replace(request, trusted=True).vet(config, located.name, obstacle)


def _take_reference(original: nn.Module, located: LocatedModel, request: _Request) -> Reference:
    """Run a module on random ids and, if its tokenizer is at hand, on a text."""
    module: Any = adapters.unwrapped(original)
    is_from_transformers = hasattr(getattr(module, "config", None), "get_text_config")
    if is_from_transformers:
        config = module.config.get_text_config()
        d_vocab = config.vocab_size
        max_length = bridging.context_length(module)
        batches: list[Inputs] = [[_random_tokens(config, max_length)]]
    else:  # it is from dual-attention, and may read images or vectors
        _, blueprint = _read_blueprint(Checkpoint(located.config, {}), located.name)
        cfg = blueprint.cfg
        batches = [sample_inputs(cfg)]
        if cfg.image or cfg.encoder or cfg.d_input:
            return Reference.take(original, located.name, batches)
        d_vocab = cfg.d_vocab
        max_length = cfg.max_length

    tokenizer = request.tokenizer
    if tokenizer is None:
        tokenizer = tokenizer_at_hand(located.tokenizer_homes)
    if tokenizer is not None:
        ids = text_tokens(tokenizer, located.name)[:max_length]
        if ids and max(ids) < d_vocab:
            batches.append([torch.tensor([ids])])
    return Reference.take(original, located.name, batches)


def _random_tokens(config: Any, max_length: int) -> torch.Tensor:
    """Draw two test prompts for a module of `transformers`, as [prompt, position]."""
    tokens = sample_tokens(config.vocab_size, torch.device("cpu"), 2, min(_TEST_LENGTH, max_length))
    padding_id = getattr(config, "pad_token_id", None)
    if isinstance(padding_id, int):  # some modules mask it unasked
        tokens[tokens == padding_id] = (padding_id + 1) % config.vocab_size
    return tokens


def _require_same_on_own_block(hooked: HookedModel, module: nn.Module, reference: Reference) -> None:
    """Refuse a copy whose logits differ. They show a hook, a new `forward` or a changed buffer, as weights do not."""
    matrix_dtypes = {parameter.dtype for parameter in module.parameters() if parameter.ndim > 1}
    if hooked.dtype in SIXTEEN_BITS and matrix_dtypes != {hooked.dtype}:
        reference = reference.rounded(module, hooked.dtype)
    inner = adapters.unwrapped(module)
    if getattr(inner, "base_model", None) is inner:  # a `transformers` model with no output layer
        reference = reference.mapped(lambda residual: soft_cap(residual @ hooked.W_U.float(), hooked.cfg.logit_cap))
    reference.require_same(
        hooked,
        f"{reference.name} does not compute what its weights and configuration describe",
        "Remove any hooks, changed buffers or overridden forward, and hook the loaded model. If casting it below "
        "float32 rounded its buffers, give its name or folder instead.",
    )


def _on_own_block(located: LocatedModel, dtype: torch.dtype, module: nn.Module | None = None) -> HookedModel:
    """Copy a model's weights onto our own block. `module` is the live module that they come from, if there is one."""
    checkpoint = located.read()
    family, blueprint = _read_blueprint(checkpoint, located.name)
    if module is not None:
        blueprint = replace(blueprint, cfg=live.rounded_like(module, blueprint.cfg))
    hooked = assemble(blueprint, located.name, dtype)
    recorded_steps = (blueprint.training.get("steps"), checkpoint.step, located.step)  # the most reliable first
    hooked.origin = replace(
        _origin(located, family.NAME, checkpoint.generation, blueprint.end_tokens),
        loaded=tuple(name for name in blueprint.tensors if name not in blueprint.skipped),
        skipped=blueprint.skipped,
        training=blueprint.training,
        step=next((step for step in recorded_steps if type(step) is int), None),
    )
    hooked.find_tokenizer = partial(find_tokenizer, located.tokenizer_homes, blueprint.cfg.d_vocab, family.NAME)
    return hooked


def _bridged(
    module: Any, architecture: str, located: LocatedModel, request: _Request, reference: Reference
) -> BridgedModel:
    """Put the bridge around a module, and record where the module came from."""
    bridging.settle(module, request.device, request.dtype, reference, is_ours=located.source is not None)
    parameter_names = tuple(name for name, _ in module.named_parameters())
    generation = live.settings_of(module, "generation_config")
    hooked = bridging.bridge(module, architecture, reference)
    eos_token_id = getattr(module.config.get_text_config(), "eos_token_id", None)
    origin = _origin(located, architecture, generation, end_tokens(eos_token_id, located.name))
    hooked.origin = replace(origin, loaded=parameter_names)
    if request.device_map or request.trusted or request.native is False:  # a worker would load it otherwise
        hooked.origin = replace(hooked.origin, source=None)
    hooked.find_tokenizer = partial(find_tokenizer, located.tokenizer_homes, hooked.cfg.d_vocab, architecture)
    return hooked


def _already_loaded(
    model: HookedModel, device: str | torch.device, dtype: torch.dtype | None, tokenizer: object, native: bool | None
) -> HookedModel:
    """Return a hooked model as it is, and refuse arguments that ask for it in another form."""
    is_elsewhere = device != "auto" and torch.empty(0, device=parse_device(device)).device != model.device
    if is_elsewhere or dtype not in (None, model.dtype) or tokenizer is not None or native not in (None, model.native):
        raise InterpError(
            f"{model.origin.name} is already loaded, on {model.device}. "
            "Give the device, dtype, tokenizer and native to the call that first loads it."
        )
    return model


def _read_blueprint(checkpoint: Checkpoint, name: str) -> tuple[ModuleType, Blueprint]:
    """Return the first family that recognises a checkpoint, and that family's reading of it."""
    config = checkpoint.config
    family = next((family for family in FAMILIES if family.recognises(config)), None)
    if family is None:
        raise NotNativeError(f"{name} is {kind_in_words(config)}, which interp's own block does not run.")
    try:
        return family, family.read(checkpoint, name)
    except TypeError as error:
        raise InterpError(f"The configuration of {name} has a value of the wrong type ({first_line(error)}).") from None


def _origin(located: LocatedModel, family: str, generation: Mapping[str, Any], config_ends: frozenset[int]) -> Origin:
    # `transformers` generates by its generation settings, which for a chat model add the end of a turn.
    ends = end_tokens(generation.get("eos_token_id"), located.name) or config_ends
    return Origin(located.name, family, located.source, located.revision, step=located.step, end_tokens=ends)
