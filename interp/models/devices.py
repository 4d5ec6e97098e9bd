"""Choosing a device, and checking that it computes what the CPU does."""

from collections.abc import Sequence

import torch
from torch import nn

from interp.errors import InterpError, first_line, warn
from interp.models.config import ModelConfig
from interp.models.model import HookedModel

_TOLERANCE = 0.01  # of the logits' spread: far above float32 rounding, far below a broken kernel


def accelerators() -> list[str]:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    return [name for name, available in present.items() if available]


def parse_device(device: str | torch.device) -> torch.device:
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError, ValueError):
        raise InterpError(f"Unknown device {device!r}. Use auto, cpu, cuda, cuda:N or mps.") from None
    if parsed.type not in ("cpu", *accelerators()):
        raise InterpError(f"The device {device} is not available here. Use auto or cpu.")
    return parsed


def place(model: HookedModel, device: str | torch.device) -> HookedModel:
    """Move a model from the CPU to `device`. `auto` takes the first of CUDA, MPS and CPU that passes the check."""
    move_checked(model, sample_inputs(model.whole_cfg), device)
    return model


@torch.no_grad()
def move_checked(model: nn.Module, inputs: Sequence[torch.Tensor], device: str | torch.device) -> None:
    """Move anything that turns `inputs` into logits, as `place` moves a hooked model."""
    automatic = device == "auto"
    candidates = [torch.device(name) for name in accelerators()] if automatic else [parse_device(device)]
    for candidate in candidates:
        if candidate.type == "cpu":
            return
        problem = _disagreement(model, inputs, candidate)
        if problem is None:
            return
        model.to("cpu")
        if not automatic:
            raise InterpError(f"The device {candidate} failed its self-check: {problem}. Use the device cpu.")
        warn(f"Not using {candidate}, which failed its self-check: {problem}.")


def _disagreement(model: nn.Module, inputs: Sequence[torch.Tensor], device: torch.device) -> str | None:
    """Run the model on the CPU and then on `device`, and describe what went wrong there, if anything did."""
    expected = model(*inputs).float()
    try:
        logits = _logits_on(device, model, inputs)
    except (RuntimeError, TypeError) as error:  # MPS raises a TypeError for a type that it lacks
        return first_line(error)
    error_size = float((logits - expected).abs().max())
    allowed = float(expected.std()) * _TOLERANCE
    if error_size <= allowed:
        return None
    return f"its logits differ from the CPU's by {error_size:.3g}"


def sample_inputs(cfg: ModelConfig) -> list[torch.Tensor]:
    """Return two short prompts that suit a model, the same every time."""
    generator = torch.Generator().manual_seed(0)
    return [_sample(stack, generator) for stack in (cfg.encoder, cfg) if stack]


def _sample(cfg: ModelConfig, generator: torch.Generator) -> torch.Tensor:
    if cfg.image:
        return torch.rand(2, cfg.image.channels, cfg.image.height, cfg.image.width, generator=generator)
    shape = 2, min(16, cfg.max_length)
    if cfg.d_input:
        return torch.randn(*shape, cfg.d_input, generator=generator)
    return torch.randint(cfg.d_vocab, shape, generator=generator)


def _logits_on(device: torch.device, model: nn.Module, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    return model.to(device)(*inputs).float().cpu()
