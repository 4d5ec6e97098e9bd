"""Attention with identity terms (Boix-Adserà et al., arXiv 2310.09753): a head's `QK + a·I` and `OV + b·I`.

Each head is made wider by the whole residual stream, which passes through it unchanged but for `a` and `b`. So it is
an ordinary head, whose hooks, matrices and edges mean what they always do.
"""

import torch
from torch import Tensor, nn

from interp.models.config import ModelConfig
from interp.models.nn.kernels import linear
from interp.models.nn.layers import Linear
from interp.models.nn.streams import Stream


class IdentityStream(Stream):
    """This stream's heads have identity terms. The paper's `a` is `q.gain`, and its `b` is `out.gain`."""

    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__(cfg.model_copy(update={"identity_terms": False}), cfg.sensory)
        self.d_head = cfg.d_head
        self.key_dim = cfg.d_head
        for name in ("q", "k", "v", "out"):
            learned = getattr(self, name)
            widened = Widened(learned, self.n_heads, gained=name in ("q", "out"), writes=name == "out")
            setattr(self, name, widened)


class Widened(nn.Module):
    """A projection into the heads, or out of them if it `writes`, with an identity matrix beside each head's."""

    def __init__(self, learned: Linear, n_heads: int, gained: bool, writes: bool) -> None:
        super().__init__()
        self.learned_weight = learned.weight
        self.bias = learned.bias
        self.gain = nn.Parameter(torch.zeros(n_heads)) if gained else None
        self.n_heads = n_heads
        self.writes = writes

    @property
    def weight(self) -> Tensor:
        learned = self.learned_weight.T if self.writes else self.learned_weight
        learned = learned.unflatten(0, (self.n_heads, -1))  # [head, learned width, d_model]
        d_model = learned.shape[-1]
        identity = torch.eye(d_model, dtype=learned.dtype, device=learned.device).expand(self.n_heads, -1, -1)
        if self.gain is not None:
            identity = self.gain[:, None, None] * identity
        rows = torch.cat([learned, identity], dim=1).flatten(0, 1)
        return rows.T if self.writes else rows

    @property
    def out_features(self) -> int:
        return len(self.weight)

    def bias_or_zeros(self) -> Tensor:
        return self.learned_weight.new_zeros(self.out_features) if self.bias is None else self.bias

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)
