"""Copying a module that is in memory, and checking that the copy computes what the module does."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from interp.errors import InterpError, first_line
from interp.models.config import ModelConfig
from interp.models.devices import sample_inputs
from interp.models.loading.checkpoint import Checkpoint, refuse_adapter
from interp.models.loading.families import dual_attention_forms, dual_attention_live
from interp.models.model import HookedModel
from interp.models.nn.layers import soft_cap

_TOLERANCE = 0.01  # of the logits' spread over the vocabulary


def read_module(module: nn.Module) -> Checkpoint | None:
    """The module's configuration and tensors, or None if it is of no kind that has a configuration."""
    module = _merged(getattr(module, "_orig_mod", module))  # `_orig_mod` is what torch.compile wrapped
    config = dual_attention_live.live_config(module) or dual_attention_forms.live_config(module)
    if config is None and hasattr(getattr(module, "config", None), "to_dict"):
        # Whether its own code or the standard code was loaded shows in its logits.
        config = {key: value for key, value in _as_dict(module, "config").items() if key != "auto_map"}
    if config is None:
        return None
    return Checkpoint(config, dict(module.state_dict()), _as_dict(module, "generation_config"))


def rounded_like(module: nn.Module, cfg: ModelConfig) -> ModelConfig:
    """Casting a module rounds the constants in its buffers too, and rounded frequencies drift along a prompt."""
    named = module.named_buffers()
    buffers = [x.float().cpu() for name, x in named if name.endswith(("inv_freq", "embed_scale")) and not x.is_meta]

    def kept(value: Any) -> Any:
        exact = torch.tensor(value).float()
        near = next((x for x in buffers if x.shape == exact.shape and x.allclose(exact, rtol=2**-8, atol=1e-7)), exact)
        return value if near.equal(exact) else near.tolist()

    values, scale = cfg.model_dump(), kept(cfg.embedding_scale)
    values["scale_embedding"] = cfg.scale_embedding if scale == cfg.embedding_scale else scale
    for rotary in filter(None, (values["rotary"], (values["window"] or {}).get("rotary"))):
        rotary["frequencies"] = kept(rotary["frequencies"])
    return ModelConfig(**values)


@torch.no_grad()
def require_same_logits(module: nn.Module, model: HookedModel) -> None:
    """Weights and configuration do not show a hook, a subclass's `forward` or a changed buffer. The logits do."""
    module = getattr(module, "_orig_mod", module)  # so as not to start a compilation
    name, inputs, in_float32 = model.origin.name, sample_inputs(model), _InFloat32(model.dtype)
    try:
        with _evaluating(module), torch.random.fork_rng(devices=[]), in_float32:
            expected = _logits_of(module, inputs, model)
    except Exception as error:  # a user's module can fail in any way
        raise InterpError(f"{name} failed on a test prompt ({first_line(error)}), so no copy can be checked.") from None
    with in_float32:
        found = model(*inputs)
    if not (expected.isfinite().all() and found.isfinite().all()):
        raise InterpError(f"The logits of {name} are not finite, so no copy can be checked. Use another checkpoint.")
    if found.ndim == expected.ndim == 3:  # some modules give only the last position
        found = found[:, -expected.shape[1] :]
    difference = float((found - expected).abs().max()) if found.shape == expected.shape else torch.inf
    if difference > _allowance(expected):
        raise InterpError(
            f"{name} does not compute what its weights and configuration describe: its logits differ from theirs by "
            f"{difference:.3g}. Remove any hooks, changed buffers or overridden forward, and hook the loaded model. "
            "If casting it below float32 rounded its buffers, give its name or folder instead."
        )


def _allowance(logits: Tensor) -> float:
    """Their spread is taken between quartiles, since the unused ids of a padded vocabulary lie far from the rest."""
    ordered, size = logits.sort(-1).values, logits.shape[-1]
    spread = (ordered[..., 3 * size // 4] - ordered[..., size // 4]).mean()
    # The second term is for logits with a large offset, such as Pythia's, which are rounded at that size.
    return float(_TOLERANCE * spread + 256 * torch.finfo(torch.float32).eps * logits.abs().max())


def _merged(module: Any) -> nn.Module:
    """With any PEFT adapter added into the weights, in a copy."""
    if not getattr(module, "peft_config", None):
        return module
    name = getattr(module, "name_or_path", None) or type(module).__name__
    if "PeftModel" not in dual_attention_live.class_names(module):  # `transformers` attached it, and cannot merge it
        if any(".base_layer." in key for key in module.state_dict()):
            raise refuse_adapter(name)
        return module  # merged already, which leaves the attribute behind
    try:
        return copy.deepcopy(module).merge_and_unload()
    except Exception as error:  # each method of adapting has its own way of saying so
        kind = module.active_peft_config.peft_type.value
        raise InterpError(
            f"The {kind} adapter of {name} cannot be merged into weights ({first_line(error)})."
        ) from None


def _as_dict(module: nn.Module, attribute: str) -> dict[str, Any]:
    settings = getattr(module, attribute, None)
    return settings.to_dict() if settings is not None else {}


class _InFloat32(TorchFunctionMode):
    """Runs any module in float32, converting one operation's tensors at a time so that no whole copy is needed.

    In bfloat16 a real model's logits are off by more than a hook would move them. Matrices are first rounded to
    `stored`, the type that the copy keeps them in.
    """

    def __init__(self, stored: torch.dtype) -> None:
        super().__init__()
        self._stored = stored

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*map(self._convert, args), **{key: self._convert(each) for key, each in (kwargs or {}).items()})

    def _convert(self, value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.is_floating_point()):
            return value
        return (value.to(self._stored) if isinstance(value, nn.Parameter) and value.ndim > 1 else value).float()


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    """Turn dropout off, and then put each part back in the mode that it had."""
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for part, training in modes.items():
            part.training = training


def _logits_of(module: nn.Module, inputs: list[Tensor], model: HookedModel) -> Tensor:
    output = module(*(each.to(next(module.parameters()).device) for each in inputs))
    first = (output if isinstance(output, Tensor) else output[0]).float().cpu()
    if getattr(module, "base_model", None) is module:  # a `transformers` model with no output layer
        return soft_cap(first @ model.W_U.float(), model.cfg.logit_cap)
    return first
