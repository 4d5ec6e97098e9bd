"""Copying a module that is in memory, and checking that the copy computes what the module does."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from interp.errors import InterpError, first_line
from interp.models.config import ModelConfig
from interp.models.devices import sample_inputs
from interp.models.loading.checkpoint import Checkpoint
from interp.models.loading.families import dual_attention_forms, dual_attention_live
from interp.models.model import HookedModel
from interp.models.nn.layers import soft_cap
from interp.models.nn.sixteen_bits import InFloat32

_TOLERANCE = 0.01  # of the logits' spread over the vocabulary


def config_of(module: nn.Module) -> dict[str, Any] | None:
    """None if it is of no kind that has a configuration."""
    config = dual_attention_live.live_config(module) or dual_attention_forms.live_config(module)
    if config is None and hasattr(getattr(module, "config", None), "to_dict"):
        # Whether its own code or the standard code was loaded shows in its logits.
        config = {key: value for key, value in settings_of(module, "config").items() if key != "auto_map"}
    return config


def read_module(module: nn.Module) -> Checkpoint:
    return Checkpoint(config_of(module) or {}, dict(module.state_dict()), settings_of(module, "generation_config"))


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
    name, inputs, in_float32 = model.origin.name, sample_inputs(model), InFloat32(model.dtype)
    try:
        with _evaluating(module), torch.random.fork_rng(devices=[]), in_float32:
            expected = _logits_of(module, inputs, model)
    except Exception as error:  # a user's module can fail in any way
        raise InterpError(f"{name} failed on a test prompt ({first_line(error)}), so no copy can be checked.") from None
    with in_float32:
        found = model(*inputs)
    if found.ndim == expected.ndim == 3:  # some modules give only the last position
        found = found[:, -expected.shape[1] :]
    require_alike(found, expected, f"{name} does not compute what its weights and configuration describe")


def require_alike(found: Tensor, expected: Tensor, problem: str) -> None:
    if not (expected.isfinite().all() and found.isfinite().all()):
        raise InterpError(f"{problem}: its logits are not finite. Use another checkpoint.")
    difference = float((found - expected).abs().max()) if found.shape == expected.shape else torch.inf
    if difference > _allowance(expected):
        raise InterpError(
            f"{problem}: its logits differ by {difference:.3g}. Remove any hooks, changed buffers or overridden "
            "forward, and hook the loaded model. If casting it below float32 rounded its buffers, give its name or "
            "folder instead."
        )


def _allowance(logits: Tensor) -> float:
    """Their spread is taken between quartiles, since the unused ids of a padded vocabulary lie far from the rest."""
    ordered, size = logits.sort(-1).values, logits.shape[-1]
    spread = (ordered[..., 3 * size // 4] - ordered[..., size // 4]).mean()
    # The second term is for logits with a large offset, such as Pythia's, which are rounded at that size.
    return float(_TOLERANCE * spread + 256 * torch.finfo(torch.float32).eps * logits.abs().max())


def settings_of(module: nn.Module, attribute: str) -> dict[str, Any]:
    settings = getattr(module, attribute, None)
    return settings.to_dict() if settings is not None else {}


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
