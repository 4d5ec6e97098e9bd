"""`interp.load`: from a name, a path or a live module to a hooked model."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, Never

import torch
from torch import nn

from interp.errors import InterpError, first_line, suggest, warn
from interp.models.devices import parse_device, place
from interp.models.loading import live, sources
from interp.models.loading.checkpoint import Checkpoint, end_tokens, require_modest
from interp.models.loading.families import dual_attention, dual_attention_forms, gemma, gpt2, llama, native, neox
from interp.models.loading.tokenizer import find_tokenizer, named_tokenizer
from interp.models.loading.weights import Blueprint, assemble
from interp.models.model import HookedModel
from interp.models.origin import Origin
from interp.models.text import Tokenizer
from interp.precision import standard_arithmetic

ModelSource = str | os.PathLike[str] | nn.Module

FAMILIES = (native, gpt2, llama, gemma, neox, dual_attention, dual_attention_forms)
_SUPPORTED = (
    "Supported: GPT-2, Llama, Mistral, Qwen2, Qwen3, OLMo 2, Gemma 2, Gemma 3, GPT-NeoX, dual-attention's language, "
    "vision and sequence-to-sequence models, and folders that interp saved."
)
_OPTIONS = ("revision", "subfolder", "device", "dtype", "tokenizer")
_DTYPES = {name: getattr(torch, name) for name in ("float32", "float64", "bfloat16", "float16")}


@standard_arithmetic()
@torch.inference_mode(False)  # weights made in inference mode could never give gradients
def load(
    model: ModelSource,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    device: str | torch.device = "auto",
    dtype: torch.dtype | str = torch.float32,
    tokenizer: Tokenizer | str | None = None,
    **others: Never,
) -> HookedModel:
    """Open a model with every hook readable and writable.

    Args:
        model: A bundled model's name, a hub id, a folder, a `.pt` training checkpoint, or a live module from
            `transformers`, `peft` or `dual-attention`, which is copied and left as it was. A hub id may be written
            `name@revision`, or `name@revision:subfolder`.
        revision: A branch, a tag or a commit on the hub, such as Pythia's `step1000`. By default, `main`.
        subfolder: The checkpoint's folder within the repository, or within a folder on this machine.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. `auto` takes the first of CUDA, MPS and CPU that passes a self-check.
        dtype: A torch type, or its name. Below float32 it warns, because rounding then swamps most heads' effects.
        tokenizer: A `transformers` tokenizer, or its hub id or folder, in place of the model's own.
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
    dtype = _parse_dtype(dtype)
    if isinstance(model, nn.Module) and (revision, subfolder) != (None, None):
        raise InterpError("A module is already one checkpoint. Give revision and subfolder with a name or a folder.")
    if isinstance(model, HookedModel):
        return _already_loaded(model, device, dtype, tokenizer)
    if device != "auto":
        parse_device(device)
    warn_if_imprecise(dtype)
    if isinstance(model, nn.Module):
        found = sources.from_module(model)
    else:
        found = sources.from_name(model, revision, subfolder, vet=_vet)
    if found is None:
        raise InterpError(f"Cannot open a {type(model).__name__}. {_SUPPORTED}")

    family, blueprint = _read(found.checkpoint, found.name)
    if isinstance(model, nn.Module):
        blueprint = replace(blueprint, cfg=live.rounded_like(model, blueprint.cfg))
    hooked = assemble(blueprint, found.name, dtype)
    hooked.origin = _origin(found, family.NAME, blueprint)
    if isinstance(model, nn.Module):
        live.require_same_logits(model, hooked)
    hooked.find_tokenizer = partial(find_tokenizer, found.tokenizer_homes, blueprint.cfg.d_vocab, family.NAME)
    if tokenizer is not None:
        hooked.tokenizer = named_tokenizer(str(tokenizer)) if isinstance(tokenizer, str | Path) else tokenizer
    return place(hooked.to(dtype), device)


def warn_if_imprecise(dtype: torch.dtype) -> None:
    if torch.finfo(dtype).bits < 32:
        warn(f"In {dtype}, rounding is larger than most heads' effects. Use float32 for numbers that you report.")


def _parse_dtype(dtype: object) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise InterpError(f"dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}.")
    return _DTYPES[name]


def _already_loaded(
    model: HookedModel, device: str | torch.device, dtype: torch.dtype, tokenizer: object
) -> HookedModel:
    elsewhere = device != "auto" and torch.empty(0, device=parse_device(device)).device != model.device
    if elsewhere or dtype not in (torch.float32, model.dtype) or tokenizer is not None:
        raise InterpError(
            f"{model.origin.name} is already loaded, on {model.device}. "
            "Give the device, dtype and tokenizer to the call that first loads it."
        )
    return model


def _vet(config: dict[str, Any], name: str) -> None:
    """Raise whatever the configuration alone is enough to raise."""
    _read(Checkpoint(config, {}), name)


def _read(checkpoint: Checkpoint, name: str) -> tuple[ModuleType, Blueprint]:
    config = checkpoint.config
    require_modest(config, name)
    family = next((family for family in FAMILIES if family.recognises(config)), None)
    if family is None:
        kind = f"a {config['model_type']!r} model" if "model_type" in config else "of an unknown architecture"
        raise InterpError(f"{name} is {kind}. {_SUPPORTED}")
    try:
        return family, family.read(checkpoint, name)
    except TypeError as error:
        raise InterpError(f"The configuration of {name} has a value of the wrong type ({first_line(error)}).") from None


def _origin(found: sources.Found, family: str, blueprint: Blueprint) -> Origin:
    steps = blueprint.training.get("steps"), found.checkpoint.step, found.step
    # `transformers` generates by its generation settings, which for a chat model add the end of a turn.
    generation_ends = end_tokens(found.checkpoint.generation.get("eos_token_id"), found.name)
    return Origin(
        name=found.name,
        family=family,
        source=found.source,
        revision=found.revision,
        loaded=tuple(name for name in blueprint.tensors if name not in blueprint.skipped),
        skipped=blueprint.skipped,
        training=blueprint.training,
        step=next((step for step in steps if type(step) is int), None),
        end_tokens=generation_ends or blueprint.end_tokens,
    )
