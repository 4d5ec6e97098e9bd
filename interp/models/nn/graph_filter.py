"""Graph-filter attention (Choi et al., NeurIPS 2024): `H = w0·I + w1·A + wK·(A + (K−1)(A² − A))`."""

import torch
from torch import Tensor, nn

from interp.models.config import GraphFilterConfig


class GraphFilter(nn.Module):
    """A layer's coefficients, one of each for every head. They start at 0, 1 and 0, where `H = A`."""

    def __init__(self, cfg: GraphFilterConfig, n_heads: int) -> None:
        super().__init__()
        self.order = cfg.order
        self.w0 = nn.Parameter(torch.zeros(n_heads), requires_grad=cfg.learned == "all")
        self.w1 = nn.Parameter(torch.ones(n_heads), requires_grad=cfg.learned == "all")
        self.wK = nn.Parameter(torch.zeros(n_heads))

    def forward(self, unmixed: Tensor, once: Tensor, twice: Tensor) -> Tensor:
        """Compute `H·X` from `X`, `A·X` and `A·A·X`, which are all [batch, pos, head, width]."""
        w0 = self.w0[:, None].to(once.dtype)
        w1 = self.w1[:, None].to(once.dtype)
        w_k = self.wK[:, None].to(once.dtype)
        weight_of_once = w1 + w_k * (2 - self.order)
        weight_of_twice = w_k * (self.order - 1)
        return w0 * unmixed + weight_of_once * once + weight_of_twice * twice

    def matrix(self, pattern: Tensor, earlier_rows: Tensor) -> Tensor:
        """Compute the rows of `H` for `pattern`, the last rows of `A`. All are [batch, head, query, key]."""
        n_queries, n_keys = pattern.shape[-2:]
        identity = torch.eye(n_keys, dtype=pattern.dtype, device=pattern.device)
        identity = identity[-n_queries:].expand_as(pattern)
        squared = pattern @ torch.cat([earlier_rows, pattern], dim=2)
        by_query = self(identity.transpose(1, 2), pattern.transpose(1, 2), squared.transpose(1, 2))
        return by_query.transpose(1, 2)
