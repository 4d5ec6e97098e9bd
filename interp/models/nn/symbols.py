"""How a DAT gives tokens the symbols that its relational heads send."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from interp.models.config import ModelConfig, SymbolConfig
from interp.models.nn.kernels import lookup
from interp.models.nn.layers import Linear


class Retriever(nn.Module):
    def __init__(self, cfg: SymbolConfig, d_model: int, n_symbols: int) -> None:
        super().__init__()
        self.cfg = cfg
        self.library = nn.Parameter(torch.randn(n_symbols, d_model), requires_grad=cfg.trainable)


class SymbolicAttention(Retriever):
    """Each token attends over learned templates, and takes the matching mixture of the library."""

    def __init__(self, cfg: SymbolConfig, d_model: int) -> None:
        super().__init__(cfg, d_model, cfg.size)
        self.query = Linear(d_model, d_model)
        self.templates = nn.Parameter(torch.randn(cfg.size, d_model))

    def weights(self, x: Tensor) -> Tensor:
        """Compute how much of each symbol the retriever's heads take, [..., head, symbol], for `x` [..., d_model]."""
        query = self._by_head(self.query(x))
        templates = self._by_head(self.templates)
        scale = query.shape[-1] ** -0.5 if self.cfg.scale is None else self.cfg.scale
        scores = torch.einsum("...hd,shd->...hs", query, templates) * scale
        return scores.softmax(-1)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        query = self._by_head(self.query(x).flatten(0, -2))
        templates = self._by_head(self.templates)
        library = self._by_head(self.library)
        return lookup(query, templates, library, self.cfg.scale).reshape(x.shape)

    def _by_head(self, vectors: Tensor) -> Tensor:
        return vectors.unflatten(-1, (self.cfg.n_heads, -1))


class PositionalSymbols(Retriever):
    def __init__(self, cfg: SymbolConfig, d_model: int) -> None:
        super().__init__(cfg, d_model, cfg.size)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        return F.embedding(positions, self.library).expand_as(x)


class RelativeSymbols(Retriever):
    """A symbol for each offset from query to key, so no token has one of its own."""

    def __init__(self, cfg: SymbolConfig, d_model: int) -> None:
        super().__init__(cfg, d_model, 2 * cfg.size + 1)

    def rows(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Find the library's row, [query, key], for each pair of a query's position and a key's."""
        offsets = keys - queries[:, None]
        return offsets.clamp(-self.cfg.size, self.cfg.size) + self.cfg.size


_KINDS = {
    "symbolic_attention": SymbolicAttention,
    "positional_symbols": PositionalSymbols,
    "position_relative": RelativeSymbols,
}


def build_retrievers(cfg: ModelConfig) -> list[Retriever | None]:
    """Build a retriever for each layer, tied to the others as the configuration says."""
    if cfg.symbols is None:
        return [None] * cfg.n_layers
    build = _KINDS[cfg.symbols.kind]
    first = build(cfg.symbols, cfg.d_model)
    if cfg.symbols.shared == "retriever":
        return [first] * cfg.n_layers
    others = [build(cfg.symbols, cfg.d_model) for _ in range(cfg.n_layers - 1)]
    if cfg.symbols.shared == "library":
        for retriever in others:
            retriever.library = first.library
    return [first, *others]
