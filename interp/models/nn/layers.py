"""The parts of a block that treat each position alone."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from interp.models.config import ModelConfig, RotaryConfig
from interp.models.nn.kernels import ACTIVATIONS, linear
from interp.models.nn.sites import AXES, NO_EDITS, Site, Tap, is_altered
from interp.models.nn.sixteen_bits import at_least_float32


class Linear(nn.Linear):
    def forward(self, input: Tensor, activation: str = "identity") -> Tensor:
        return linear(input, self.weight, self.bias, activation)

    def bias_or_zeros(self) -> Tensor:
        return at_least_float32(self.weight.new_zeros(self.out_features)) if self.bias is None else self.bias


class Norm(nn.Module):
    """LayerNorm, RMSNorm or nothing, as `cfg.norm` says.

    Args:
        width: What it spans, by default the residual stream.
        present: False leaves a norm that does nothing, so that its owner needs no second code path.
        hooked: Whether it has `hook_scale`, its divisor, and `hook_normalized`, its output before gain and bias.
    """

    def __init__(self, cfg: ModelConfig, width: int | None = None, present: bool = True, hooked: bool = True) -> None:
        super().__init__()
        self.kind, self.eps = cfg.norm if present else "none", cfg.eps
        width, hooked = width or cfg.d_model, hooked and self.kind != "none"
        self.weight = nn.Parameter(torch.ones(width)) if self.kind != "none" else None
        self.bias = nn.Parameter(torch.zeros(width)) if self.kind == "layernorm" else None
        self.hook_scale = Site(AXES["hook_scale"]) if hooked else None
        self.hook_normalized = Site(AXES["hook_normalized"]) if hooked else None

    def forward(self, x: Tensor, tap: Tap = NO_EDITS) -> Tensor:
        weight, bias = self.weight, self.bias
        if weight is None:
            return x
        if tap.wants(self.hook_scale) or tap.wants(self.hook_normalized):
            output = self.normalized(x, tap) * weight
            return (output if bias is None else output + bias).to(x.dtype)
        if bias is None:
            return F.rms_norm(x, x.shape[-1:], weight.to(x.dtype), self.eps)
        return F.layer_norm(x, x.shape[-1:], weight.to(x.dtype), bias.to(x.dtype), self.eps)

    def normalized(self, x: Tensor, tap: Tap) -> Tensor:
        """The norm before its gain and bias, step by step so that hooks can reach each step."""
        scale = tap(self.hook_scale, self.scale(x))
        return tap(self.hook_normalized, (self.centre(at_least_float32(x)) / scale).to(x.dtype))

    def centre(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True) if self.kind == "layernorm" else x

    def scale(self, x: Tensor) -> Tensor:
        """What the norm divides `x` by, [..., 1]."""
        return (self.centre(at_least_float32(x)).square().mean(-1, keepdim=True) + self.eps).sqrt()

    def pull_back(self, direction: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """With the scale held at its value for `x`: (d, c) such that `direction · norm(y) = d · y + c`."""
        constant = direction.new_zeros(direction.shape[:-1])
        if self.weight is None:
            return direction, constant
        if self.bias is not None:
            constant = (direction * self.bias).sum(-1)
        return self.centre(direction * self.weight) / self.scale(x), constant


class MLP(nn.Module):
    """`down(activation(up(x)))`. In a gated MLP, a second projection, `gated`, multiplies the activations."""

    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self.activation = cfg.activation
        self.up = Linear(cfg.d_model, cfg.d_mlp, cfg.mlp_bias)
        self.gated = Linear(cfg.d_model, cfg.d_mlp, cfg.mlp_bias) if cfg.gated_mlp else None
        self.hook_pre = Site(AXES["hook_pre"])
        self.hook_pre_linear = Site(AXES["hook_pre_linear"]) if cfg.gated_mlp else None
        self.hook_post = Site(AXES["hook_post"])
        self.down = Linear(cfg.d_mlp, cfg.d_model, cfg.mlp_bias)

    def forward(self, x: Tensor, tap: Tap = NO_EDITS) -> Tensor:
        if tap.wants(self.hook_pre) or is_altered(self.up):
            hidden = ACTIVATIONS[self.activation](tap(self.hook_pre, self.up(x)))
        else:
            hidden = self.up(x, self.activation)  # one kernel for both steps
        if self.gated is not None:
            hidden = hidden * tap(self.hook_pre_linear, self.gated(x))
        return self.down(tap(self.hook_post, hidden))


class Rotary(nn.Module):
    """Rotary position encoding of [batch, pos, head, d_head]. With no `rotary`, it is a DAT's."""

    def __init__(self, d_head: int, rotary: RotaryConfig | None) -> None:
        super().__init__()
        self.halves, self.gain = rotary is not None, rotary.gain if rotary else 1.0
        standard = (10000 ** (torch.arange(0, d_head, 2, device="cpu") / d_head)).reciprocal()
        frequencies = torch.tensor(rotary.frequencies, device="cpu") if rotary else standard
        # Kept as integer bits, so that moving the model to a lower precision cannot round them.
        self.bits = nn.Buffer(frequencies.float().view(torch.int32), persistent=False)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        angles = positions[..., None, None] * self.bits.view(torch.float32)
        cos, sin, wide = angles.cos() * self.gain, angles.sin() * self.gain, at_least_float32(x)
        half = len(self.bits)
        if self.halves:
            first, second, rest = wide.split([half, half, x.shape[-1] - 2 * half], dim=-1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).to(x.dtype)
        pairs = torch.view_as_complex(wide[..., : 2 * half].contiguous().unflatten(-1, (-1, 2)))
        turned = torch.view_as_real(pairs * torch.complex(cos, sin)).flatten(-2).to(x.dtype)
        return turned if x.shape[-1] == 2 * half else torch.cat([turned, x[..., 2 * half :]], dim=-1)


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """The original Transformer's position encoding, [..., pos, width]."""
    rates = torch.exp(torch.arange(0, width, 2, device=positions.device) * (-math.log(10000) / width))
    angles = positions[..., None] * rates
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    """Squeeze `x` smoothly into the range from −cap to cap."""
    return x if cap is None else cap * torch.tanh(x / cap)
