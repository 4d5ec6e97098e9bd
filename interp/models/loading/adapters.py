"""PEFT adapters, such as LoRA: in a folder, or attached to a module."""

import copy
import warnings
from pathlib import Path
from typing import Any

from torch import nn

from interp.errors import InterpError, first_line
from interp.io.files import read_json
from interp.models.loading.bridging import is_quantised, is_spread
from interp.models.loading.checkpoint import ADAPTER_CONFIG, WEIGHT_FILES
from interp.packages import require_package


def base_of(folder: Path, name: str) -> str:
    """The model that the adapter in this folder adapts: the one beside it, or else the one that it names."""
    require_package("peft", f"{name} has a PEFT adapter, which")
    if any((folder / each).is_file() for each in WEIGHT_FILES):
        return str(folder)
    settings = read_json(folder / ADAPTER_CONFIG)
    if not isinstance(base := settings.get("base_model_name_or_path"), str) or not base:
        raise InterpError(f"The adapter {name} names no model. Set base_model_name_or_path in its {ADAPTER_CONFIG}.")
    return f"{base}@{settings['revision']}" if settings.get("revision") else base


def attach(module: nn.Module, folder: Path, name: str) -> nn.Module:
    import peft

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*missing adapter keys")  # those would stay as they were drawn
            return peft.PeftModel.from_pretrained(module, str(folder))
    except Exception as error:  # each method of adapting fails in its own way
        raise InterpError(f"The adapter {name} does not fit the model that it names ({first_line(error)}).") from None


def plain(module: Any, is_ours: bool) -> tuple[nn.Module, bool]:
    """The module without PEFT's wrapper, and whether its adapter still lies beside its weights.

    An adapter is added into the weights where that loses nothing. That is done in a copy, unless the module `is_ours`.
    """
    if not getattr(module, "peft_config", None):
        return module, False
    if not hasattr(module, "merge_and_unload") and not hasattr(module, "active_peft_config"):
        return module, any(".base_layer." in key for key in module.state_dict())  # `transformers` attached it
    kind = module.active_peft_config
    if kind.is_prompt_learning or not hasattr(module, "merge_and_unload"):
        raise InterpError(
            f"The {kind.peft_type.value} adapter of {module.name_or_path or type(module).__name__} adds tokens or "
            "layers of its own, so it cannot be merged into weights."
        )
    if is_quantised(module) or is_spread(module) or module.dtype.itemsize < 4:
        return module.get_base_model(), True
    return (module if is_ours else copy.deepcopy(module)).merge_and_unload(), False
