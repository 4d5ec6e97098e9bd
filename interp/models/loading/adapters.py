"""PEFT adapters, such as LoRA: in a folder, or attached to a module."""

import sys
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from interp.errors import InterpError, first_line
from interp.io.files import read_json
from interp.models.adapter_layers import adapter_layers, is_adapter_layer, merged_names, unmerge_disabled
from interp.models.loading.checkpoint import ADAPTER_CONFIG, WEIGHT_FILES
from interp.models.loading.live import is_quantised, is_spread, stored_dtype
from interp.models.loading.reference import Reference, output_of
from interp.packages import require_package

_METHODS_WITH_OWN_PASS = ("ADAPTION_PROMPT", "POLY", "XLORA")
_TASKS_WITH_OWN_OUTPUT = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")


def base_of(folder: Path, name: str) -> str:
    """Name the model that the adapter in this folder adapts: the one beside it, or else the one in its settings."""
    require_package("peft", f"{name} has a PEFT adapter, which")
    if any((folder / file_name).is_file() for file_name in WEIGHT_FILES):
        return str(folder)
    settings = read_json(folder / ADAPTER_CONFIG)
    base = settings.get("base_model_name_or_path")
    if not isinstance(base, str) or not base:
        raise InterpError(f"The adapter {name} names no model. Set base_model_name_or_path in its {ADAPTER_CONFIG}.")
    revision = settings.get("revision")
    return f"{base}@{revision}" if revision else base


def attach(module: nn.Module, folder: Path, name: str) -> nn.Module:
    """Return the module with the adapter in `folder` attached, as PEFT wraps it."""
    import peft

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*missing adapter keys")  # those would stay as they were drawn
            return peft.PeftModel.from_pretrained(module, str(folder))
    except Exception as error:  # noqa: BLE001 - each method of adapting fails in its own way
        raise InterpError(f"The adapter {name} does not fit the model that it names ({first_line(error)}).") from None


def unwrapped(module: Any) -> nn.Module:
    """Return the module inside the wrappers of `torch.compile` and PEFT. It still has any adapted layers."""
    if hasattr(module, "_orig_mod"):
        return unwrapped(module._orig_mod)
    if "peft" not in sys.modules:
        return module
    from peft import PeftMixedModel, PeftModel
    from peft.tuners.tuners_utils import BaseTuner

    if isinstance(module, PeftModel):
        return unwrapped(module.get_base_model())
    if isinstance(module, PeftMixedModel):
        return unwrapped(module.base_model)
    if isinstance(module, BaseTuner):
        return unwrapped(module.model)
    return module


def require_supported(module: nn.Module, name: str) -> None:
    """Refuse an adapter that is in use and is more than a change to layers, since test prompts may not show it."""
    for config in _configs_in_use(module):
        method = getattr(config.peft_type, "value", config.peft_type)
        if getattr(config, "alora_invocation_tokens", None):
            raise InterpError(
                f"{name} has an Activated LoRA (alora_invocation_tokens), which acts only after those tokens, so no "
                "one set of weights describes it. Load its base model, or an ordinary LoRA."
            )
        if config.is_prompt_learning or method in _METHODS_WITH_OWN_PASS:
            raise InterpError(
                f"The {method} adapter of {name} adds tokens or layers of its own, so it cannot be merged into "
                "weights. Load its base model, or an adapter such as LoRA."
            )
        if config.task_type in _TASKS_WITH_OWN_OUTPUT:
            raise InterpError(
                f"The adapter of {name} has an output layer for classes (its task_type), and does not predict tokens. "
                "Load an adapter that was trained for CAUSAL_LM."
            )


def _configs_in_use(module: Any) -> list[Any]:
    """Return the configurations of the adapters that would act if the module ran now."""
    configs = getattr(module, "peft_config", None)
    if not configs:
        return []
    active = getattr(module, "active_peft_config", None)
    if active is not None and (active.is_prompt_learning or active.peft_type in _METHODS_WITH_OWN_PASS):
        # Inside `disable_adapter()`, PEFT puts the base model's forward in the place of prompt learning's.
        is_disabled = module.forward == module.base_model.forward
        return [] if is_disabled else [active]
    names_in_use = set()
    for layer in adapter_layers(module):
        if not layer.disable_adapters:
            names_in_use.update(layer.active_adapters)
    return [config for name, config in configs.items() if name in names_in_use]


def is_worth_merging(module: nn.Module) -> bool:
    """Say whether the module has adapters, and weights that are precise enough to hold them."""
    if not adapter_layers(module) or is_quantised(module) or is_spread(module):
        return False
    return stored_dtype(module).itemsize >= 4


@torch.no_grad()
def try_merging(module: nn.Module, reference: Reference) -> bool:
    """Turn a module's adapted layers into plain ones, in place. If this returns False, the module is spoilt."""
    try:
        unmerge_disabled(module)
        _replace_adapted_layers(module)
        _record_untying(module)
        reference.require_same(partial(output_of, module), "Merging changed the model", "")
    except Exception:  # noqa: BLE001 - each method that cannot be merged fails in its own way
        return False
    return True


def _replace_adapted_layers(parent: nn.Module) -> None:
    for name, child in list(parent.named_children()):
        while is_adapter_layer(child):  # adapters of several methods lie one around another
            child = _plain_layer(child)
            setattr(parent, name, child)
        _replace_adapted_layers(child)


def _plain_layer(layer: Any) -> nn.Module:
    """Return a layer that computes what this one does now. PEFT's own merging ignores the state that it is in."""
    # A layer that has any adapter merged applies no other, even an active one.
    applies_adapters = not layer.disable_adapters and not merged_names(layer)
    if applies_adapters:
        _untie(layer)
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(merge=applies_adapters, safe_merge=False, adapter_names=None)
    if applies_adapters:
        layer.merge()
    return layer.base_layer


def _untie(layer: nn.Module) -> None:
    """Give the layer weights of its own, so that merging into them changes no other layer."""
    for part in layer.modules():
        for name, parameter in list(part.named_parameters(recurse=False)):
            part.register_parameter(name, nn.Parameter(parameter.clone(), parameter.requires_grad))


def _record_untying(module: Any) -> None:
    """Note in the module's configuration if merging has made its embedding and its unembedding differ."""
    config: Any = getattr(module, "config", None)
    if not getattr(config, "tie_word_embeddings", False) or module.get_output_embeddings() is None:
        return
    if not torch.equal(module.get_input_embeddings().weight, module.get_output_embeddings().weight):
        config.tie_word_embeddings = False
