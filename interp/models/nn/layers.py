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
        if self.bias is None:
            return at_least_float32(self.weight.new_zeros(self.out_features))
        return self.bias


class Norm(nn.Module):
    """LayerNorm, RMSNorm or nothing, as `cfg.norm` says.

    Args:
        width: What it spans, by default the residual stream.
        present: False leaves a norm that does nothing, so that its owner needs no second code path.
        hooked: Whether it has `hook_scale`, its divisor, and `hook_normalized`, its output before gain and bias.
    """

    def __init__(self, cfg: ModelConfig, width: int | None = None, present: bool = True, hooked: bool = True) -> None:
        super().__init__()
        self.kind = cfg.norm if present else "none"
        self.eps = cfg.eps
        width = width or cfg.d_model
        hooked = hooked and self.kind != "none"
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
            if bias is not None:
                output = output + bias
            return output.to(x.dtype)
        if bias is None:
            return F.rms_norm(x, x.shape[-1:], weight.to(x.dtype), self.eps)
        return F.layer_norm(x, x.shape[-1:], weight.to(x.dtype), bias.to(x.dtype), self.eps)

    def normalized(self, x: Tensor, tap: Tap) -> Tensor:
        """Normalise `x` [..., width] without the gain and bias, step by step so that hooks can reach each step."""
        scale = tap(self.hook_scale, self.scale(x))
        normalized = self.centre(at_least_float32(x)) / scale
        return tap(self.hook_normalized, normalized.to(x.dtype))

    def centre(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True) if self.kind == "layernorm" else x

    def scale(self, x: Tensor) -> Tensor:
        """Compute what the norm divides `x` [..., width] by, as [..., 1]."""
        mean_square = self.centre(at_least_float32(x)).square().mean(-1, keepdim=True)
        return (mean_square + self.eps).sqrt()

    def pull_back(self, direction: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Carry a direction [..., width] back through the norm, with the scale held at its value for `x`.

        Returns:
            A slope and a constant, such that `direction · norm(y) = slope · y + constant`.
        """
        constant = direction.new_zeros(direction.shape[:-1])
        if self.weight is None:
            return direction, constant
        if self.bias is not None:
            constant = (direction * self.bias).sum(-1)
        return self.centre(direction * self.weight) / self.scale(x), constant


class MLP(nn.Module):
    """An MLP computes `down(activation(up(x)))`. If it is gated, the projection `gated` multiplies the activations."""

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
        self.halves = rotary is not None  # whether a dimension turns with one in the other half, or with its neighbour
        self.gain = rotary.gain if rotary else 1.0
        if rotary:
            frequencies = torch.tensor(rotary.frequencies, device="cpu")
        else:
            exponents = torch.arange(0, d_head, 2, device="cpu") / d_head
            frequencies = (10000**exponents).reciprocal()
        # Kept as integer bits, so that moving the model to a lower precision cannot round them.
        self.bits = nn.Buffer(frequencies.float().view(torch.int32), persistent=False)
        self._kind = d_head, rotary.model_dump_json() if rotary else ""  # layers of one kind turn by the same angles

    def forward(self, x: Tensor, positions: Tensor, tap: Tap = NO_EDITS) -> Tensor:
        factors = tap.once(self._kind, lambda: self._factors(positions))
        n_turned = factors.shape[-1] if self.halves else 2 * factors.shape[-1]
        if n_turned == x.shape[-1]:
            return self._turn(x, factors)
        return torch.cat([self._turn(x[..., :n_turned], factors), x[..., n_turned:]], dim=-1)

    def _factors(self, positions: Tensor) -> Tensor:
        """Give a complex factor for each pair of neighbours or, for halves, a dimension's own and its partner's."""
        angles = positions[..., None, None] * self.bits.view(torch.float32)
        cos = angles.cos() * self.gain
        sin = angles.sin() * self.gain
        if self.halves:
            return torch.stack([torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)])
        return torch.complex(cos, sin)

    def _turn(self, x: Tensor, factors: Tensor) -> Tensor:
        precise = at_least_float32(x)
        if self.halves:
            of_itself, of_partner = factors.unbind()
            partners = precise.roll(x.shape[-1] // 2, dims=-1)
            return torch.addcmul(precise * of_itself, partners, of_partner).to(x.dtype)
        pairs = torch.view_as_complex(precise.contiguous().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * factors).flatten(-2).to(x.dtype)


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """Compute the original Transformer's position encoding, [..., pos, width], for positions [..., pos]."""
    rates = torch.exp(torch.arange(0, width, 2, device=positions.device) * (-math.log(10000) / width))
    angles = positions[..., None] * rates
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    """Squeeze `x` smoothly into the range from −cap to cap."""
    return x if cap is None else cap * torch.tanh(x / cap)
