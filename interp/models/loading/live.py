"""Reading and copying a module that is in memory, without changing it."""

import copy
from typing import Any

import torch
from torch import nn

from interp.models.adapter_layers import adapter_layers, unmerge_disabled, unmerges_when_run
from interp.models.config import ModelConfig
from interp.models.loading.checkpoint import Checkpoint
from interp.models.loading.families import dual_attention_forms, dual_attention_live


def config_of(module: nn.Module) -> dict[str, Any] | None:
    """Return a module's configuration, or None if it is from neither `dual-attention` nor `transformers`."""
    config = dual_attention_live.live_config(module) or dual_attention_forms.live_config(module)
    if config is None and hasattr(getattr(module, "config", None), "to_dict"):
        # Whether its own code or the standard code was loaded shows in its logits.
        config = {key: value for key, value in settings_of(module, "config").items() if key != "auto_map"}
    return config


def read_module(module: nn.Module) -> Checkpoint:
    config = config_of(module) or {}
    tensors = dict(module.state_dict())
    return Checkpoint(config, tensors, settings_of(module, "generation_config"))


def rounded_like(module: nn.Module, cfg: ModelConfig) -> ModelConfig:
    """Return `cfg` with its rotary frequencies and its embedding's scale rounded as the module has them.

    Casting a module rounds the constants in its buffers too, and rounded frequencies drift along a prompt.
    """
    buffers = [
        buffer.float().cpu()
        for name, buffer in module.named_buffers()
        if name.endswith(("inv_freq", "embed_scale")) and not buffer.is_meta
    ]
    values = cfg.model_dump()
    scale = _as_buffered(cfg.embedding_scale, buffers)
    if scale != cfg.embedding_scale:
        values["scale_embedding"] = scale
    window = values["window"] or {}
    for rotary in (values["rotary"], window.get("rotary")):
        if rotary:
            rotary["frequencies"] = _as_buffered(rotary["frequencies"], buffers)
    return ModelConfig(**values)


def _as_buffered(constant: Any, buffers: list[torch.Tensor]) -> Any:
    """Return a constant's rounded copy from among the buffers. If none holds one, return the constant unchanged."""
    exact = torch.tensor(constant).float()
    for buffer in buffers:
        if buffer.shape == exact.shape and buffer.allclose(exact, rtol=2**-8, atol=1e-7):
            return constant if buffer.equal(exact) else buffer.tolist()
    return constant


def settings_of(module: nn.Module, attribute: str) -> dict[str, Any]:
    """Return a module's `config` or `generation_config` as a dictionary, which is empty if it has none."""
    settings = getattr(module, attribute, None)
    return settings.to_dict() if settings is not None else {}


def is_quantised(module: nn.Module) -> bool:
    config = getattr(module, "config", None)
    if getattr(config, "quantization_config", None) is not None:
        return True
    matrices = [parameter for parameter in module.parameters() if parameter.ndim > 1]
    if any(type(matrix) is not nn.Parameter or matrix.dtype.itemsize == 1 for matrix in matrices):
        return True
    return any(type(part).__module__.startswith("torch.ao.") for part in module.modules())


def is_spread(module: nn.Module) -> bool:
    """Say whether the module lies on several devices, or is offloaded."""
    devices = {parameter.device for parameter in module.parameters()}
    is_dispatched = any(hasattr(part, "_hf_hook") for part in module.modules())
    return is_dispatched and (len(devices) > 1 or torch.device("meta") in devices)


def stored_dtype(module: nn.Module) -> torch.dtype:
    """Return the type of the module's first matrix."""
    return next((parameter.dtype for parameter in module.parameters() if parameter.ndim > 1), torch.float32)


def turn_training_off(module: nn.Module) -> None:
    """Turn dropout off without calling `eval()`, which some layers override to rewrite their weights."""
    for part in module.modules():
        part.training = False


def sharing_weights(module: nn.Module) -> Any:
    """Return a copy of a module whose parts can be replaced, and whose tensors take no more memory."""
    duplicate = copy.deepcopy(module, _objects_to_share(module))
    unmerge_disabled(duplicate)
    return duplicate


def _objects_to_share(module: nn.Module) -> dict[int, Any]:
    """Return a memo for `deepcopy`: by the id of each object that is not to be copied, what stands in its place."""
    shared: dict[int, Any] = {id(buffer): buffer for buffer in module.buffers() if not buffer.is_inference()}
    for parameter in module.parameters():
        if not parameter.is_inference():  # those made in inference mode give no gradients, so they are copied
            shared[id(parameter)] = _on_same_memory(parameter)
    for part in module.modules():
        dispatch_hook = getattr(part, "_hf_hook", None)
        offloaded_weights = getattr(dispatch_hook, "weights_map", None)
        shared[id(offloaded_weights)] = offloaded_weights
    for layer in filter(unmerges_when_run, adapter_layers(module)):  # these rewrite their weights, so they are copied
        for parameter in layer.parameters():
            shared.pop(id(parameter), None)
    return shared


def _on_same_memory(parameter: nn.Parameter) -> nn.Parameter:
    """Return a new parameter with the same values, so that gradients and a quantiser's state are not the user's."""
    if type(parameter) is nn.Parameter:
        return nn.Parameter(parameter.detach(), parameter.requires_grad)
    if hasattr(parameter, "__tensor_flatten__"):  # it wraps other tensors, and has no memory of its own
        return parameter
    twin = parameter.data.as_subclass(type(parameter))
    for name, value in vars(parameter).items():  # bitsandbytes moves or rewrites these at the first forward pass
        vars(twin)[name] = value if isinstance(value, torch.Tensor | nn.Module) else copy.deepcopy(value)
    return twin
