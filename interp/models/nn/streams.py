"""The weights of a stream of heads, and what its heads send once they know where to look."""

import torch
from torch import Tensor, nn

from interp.models.config import ModelConfig, StreamConfig
from interp.models.nn.kernels import ACTIVATIONS
from interp.models.nn.keys import Keys, Mask, fused_attention
from interp.models.nn.layers import Linear, Norm

_QUERY_TILE = 16  # queries whose relations to a thousand keys still fit in a CPU's cache
_LARGE_PATTERN = 2**17  # weights a prompt, above which arithmetic outweighs the overhead of working by tiles


class Stream(nn.Module):
    """Heads that share an output matrix, and write to their own slice of the residual stream."""

    def __init__(self, cfg: ModelConfig, stream: StreamConfig) -> None:
        super().__init__()
        self.n_heads, self.d_head = stream.n_heads, cfg.d_head
        self.key_dim = stream.key_dim or cfg.d_head
        n_kv_heads, width = stream.n_kv_heads or stream.n_heads, stream.n_heads * cfg.d_head
        self.q = Linear(cfg.d_model, self.n_heads * self.key_dim, stream.query_bias)
        self.k = self.q if cfg.tie_query_key else Linear(cfg.d_model, n_kv_heads * self.key_dim, stream.kv_bias)
        self.v = Linear(cfg.d_model, n_kv_heads * self.d_head, stream.kv_bias)
        self.out = Linear(width, cfg.d_model * stream.n_heads // cfg.n_heads, stream.out_bias)
        # How many heads one norm spans.
        self.spans = {"q": self.n_heads, "k": n_kv_heads} if cfg.query_key_norm == "all_heads" else {"q": 1, "k": 1}
        self.q_norm, self.k_norm = (
            Norm(cfg, self.key_dim * span, hooked=False) if cfg.query_key_norm else None for span in self.spans.values()
        )

    def queries(self, x: Tensor) -> Tensor:
        return self.per_head(self.q(x), self.key_dim)

    def keys(self, x: Tensor) -> Tensor:
        return self.per_head(self.k(x), self.key_dim)

    def values(self, x: Tensor) -> Tensor:
        return self.per_head(self.v(x), self.d_head)

    def per_head(self, flat: Tensor, width: int) -> Tensor:
        """[..., head, width], where heads that share keys and values each get a copy."""
        grouped = flat.unflatten(-1, (-1, width))
        repeats = self.n_heads // grouped.shape[-2]
        return grouped if repeats == 1 else grouped.repeat_interleave(repeats, dim=-2)

    def normed(self, part: str, x: Tensor) -> Tensor:
        """Queries or keys [..., head, width] after their norm. If that spans heads, it sees each shared key once."""
        by_copy = x[..., : self.key_dim].unflatten(-2, (self.spans[part], -1)).transpose(-2, -3)
        return getattr(self, f"{part}_norm")(by_copy.flatten(-2)).view_as(by_copy).transpose(-2, -3).flatten(-3, -2)


class Relations(nn.Module):
    """`r_ij[l] = activation(<q_i^l, k_j^l> / sqrt(width))`, shared by a layer's relational heads."""

    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        stream = cfg.relational
        total = stream.n_heads * cfg.d_head
        self.width = total // cfg.n_relations
        self.activation = stream.relation_activation
        self.q = Linear(cfg.d_model, total, bias=False)
        self.k = self.q if stream.symmetric else Linear(cfg.d_model, total, stream.kv_bias and stream.kind == "disrca")
        if cfg.splits_relations:
            self.out = nn.Parameter(torch.randn(stream.n_heads, cfg.d_head, cfg.n_relations) * cfg.n_relations**-0.5)

    def queries(self, x: Tensor) -> Tensor:
        return self.q(x).unflatten(-1, (-1, self.width)) * self.width**-0.5

    def keys(self, x: Tensor) -> Tensor:
        return self.k(x).unflatten(-1, (-1, self.width))

    def tensor(self, queries: Tensor, keys: Keys) -> Tensor:
        """[batch, query, key, relation]."""
        products = keys.dot(queries)
        if self.activation == "softmax" and keys.segments is not None:  # it sums over keys, and padding must not count
            products = products.masked_fill(keys.segments[:, None, None] < 0, -torch.inf)
        return ACTIVATIONS[self.activation](products).permute(0, 2, 3, 1)

    def attended(self, pattern: Tensor, queries: Tensor, keys: Keys) -> Tensor:
        """`Σ_j pattern_ij r_ij` as [batch, query, head, relation], for linear relations, without their whole tensor.

        The sum moves inside the inner product: `<q_i, Σ_j pattern_ij k_j>`. The relation keys act as values.
        """
        batch, n_heads, n_queries, n_keys = pattern.shape
        is_large = n_heads * n_queries * n_keys >= _LARGE_PATTERN and n_heads >= 4
        if is_large and pattern.is_cpu and keys.past is None and not torch.is_grad_enabled():
            return torch.stack([_attended_by_tiles(*each) for each in zip(pattern, queries, keys.own, strict=True)])
        as_values = keys.map(lambda part: part.flatten(2).unsqueeze(2))
        mixed = as_values.mix(pattern.reshape(batch, 1, -1, n_keys)).view(batch, n_heads, n_queries, -1, self.width)
        return (mixed * queries.unsqueeze(1)).sum(-1).transpose(1, 2)

    def fused(
        self, queries: dict[str, Tensor], state: dict[str, Keys], scale: float, mask: Mask
    ) -> tuple[Tensor, Tensor]:
        """The heads' mixed symbol values and `attended`, from one fused attention that never builds the pattern.

        Each head's values are its symbol values side by side with the layer's relation keys.
        """
        symbols = state["v"].own
        shared = state["relation"].own.flatten(2).unsqueeze(2).expand(-1, -1, symbols.shape[2], -1)
        both = fused_attention(queries["q"], state["k"], torch.cat([symbols, shared], dim=-1), scale, mask)
        mixed, keys = both.split([symbols.shape[-1], shared.shape[-1]], dim=-1)
        return mixed, (keys.unflatten(-1, (-1, self.width)) * queries["relation"].unsqueeze(2)).sum(-1)

    def write(self, attended: Tensor) -> Tensor:
        """The relation term of each head's output."""
        return torch.einsum("bqhr,hdr->bqhd", attended, self.out)


def _attended_by_tiles(pattern: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
    """`Relations.attended` for one prompt, by computing the relations of a few queries at a time.

    The heads then share each inner product, where mixing the keys repeats that arithmetic for every head.
    """
    by_relation = keys.permute(1, 2, 0).contiguous()  # [relation, width, key]
    tiles = zip(pattern.transpose(0, 1).split(_QUERY_TILE), queries.split(_QUERY_TILE), strict=True)
    return torch.cat([weights @ (q.transpose(0, 1) @ by_relation).permute(1, 2, 0) for weights, q in tiles])
