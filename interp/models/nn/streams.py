"""The weights of a stream of heads, and what its heads send once they know where to look."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from interp.models.config import ModelConfig, StreamConfig
from interp.models.nn.kernels import ACTIVATIONS
from interp.models.nn.keys import Keys, Mask, fused_attention
from interp.models.nn.layers import Linear, Norm

_QUERY_TILE = 16  # queries whose relations to a thousand keys still fit in a CPU's cache
_LARGE_PATTERN = 2**17  # weights a prompt, above which arithmetic outweighs the overhead of working by tiles


class Stream(nn.Module):
    """Heads that share an output matrix, and write to one slice of the residual stream."""

    def __init__(self, cfg: ModelConfig, stream: StreamConfig) -> None:
        super().__init__()
        self.n_heads = stream.n_heads
        self.d_head = cfg.d_head
        self.key_dim = stream.key_dim or cfg.d_head
        n_kv_heads = stream.n_kv_heads or stream.n_heads
        self.written = cfg.written_by(stream)
        self._padding = (self.written.start, cfg.d_model - self.written.stop)
        written_width = self.written.stop - self.written.start
        self.q = Linear(cfg.d_model, self.n_heads * self.key_dim, stream.query_bias)
        self.k = self.q if cfg.tie_query_key else Linear(cfg.d_model, n_kv_heads * self.key_dim, stream.kv_bias)
        self.v = Linear(cfg.d_model, n_kv_heads * self.d_head, stream.kv_bias)
        self.out = Linear(self.n_heads * self.d_head, written_width, stream.out_bias)
        # How many heads one norm spans.
        self.spans = {"q": self.n_heads, "k": n_kv_heads} if cfg.query_key_norm == "all_heads" else {"q": 1, "k": 1}
        self.q_norm = Norm(cfg, self.key_dim * self.spans["q"], hooked=False) if cfg.query_key_norm else None
        self.k_norm = Norm(cfg, self.key_dim * self.spans["k"], hooked=False) if cfg.query_key_norm else None

    def queries(self, x: Tensor) -> Tensor:
        return self.per_head(self.q(x), self.key_dim)

    def keys(self, x: Tensor) -> Tensor:
        return self.per_head(self.k(x), self.key_dim)

    def values(self, x: Tensor) -> Tensor:
        return self.per_head(self.v(x), self.d_head)

    def placed(self, output: Tensor) -> Tensor:
        """Widen what this stream writes, [..., written width], to [..., d_model], with zeros outside its slice."""
        return F.pad(output, self._padding) if any(self._padding) else output

    def per_head(self, flat: Tensor, width: int) -> Tensor:
        """Divide a projection's output into [..., head, width]. Heads that share keys and values each get a copy."""
        grouped = flat.unflatten(-1, (-1, width))
        repeats = self.n_heads // grouped.shape[-2]
        return grouped if repeats == 1 else grouped.repeat_interleave(repeats, dim=-2)

    def normed(self, part: str, x: Tensor) -> Tensor:
        """Normalise queries or keys [..., head, width]. A norm that spans heads sees each shared key once."""
        norm = getattr(self, f"{part}_norm")
        unpadded = x[..., : self.key_dim]
        by_copy = unpadded.unflatten(-2, (self.spans[part], -1)).transpose(-2, -3)  # [..., copy, spanned head, width]
        normed = norm(by_copy.flatten(-2)).view_as(by_copy)
        return normed.transpose(-2, -3).flatten(-3, -2)


class Relations(nn.Module):
    """A layer's relational heads share its relations, `r_ij[l] = activation(<q_i^l, k_j^l> / sqrt(width))`."""

    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        stream = cfg.relational
        total_width = stream.n_heads * cfg.d_head
        has_key_bias = stream.kv_bias and stream.kind == "disrca"
        self.width = total_width // cfg.n_relations
        self.activation = stream.relation_activation
        self.q = Linear(cfg.d_model, total_width, bias=False)
        self.k = self.q if stream.symmetric else Linear(cfg.d_model, total_width, has_key_bias)
        if cfg.splits_relations:
            self.out = nn.Parameter(torch.randn(stream.n_heads, cfg.d_head, cfg.n_relations) * cfg.n_relations**-0.5)

    def queries(self, x: Tensor) -> Tensor:
        return self.q(x).unflatten(-1, (-1, self.width)) * self.width**-0.5

    def keys(self, x: Tensor) -> Tensor:
        return self.k(x).unflatten(-1, (-1, self.width))

    def tensor(self, queries: Tensor, keys: Keys) -> Tensor:
        """Compute every relation, [batch, query, key, relation], for queries [batch, query, relation, width]."""
        products = keys.dot(queries)
        if self.activation == "softmax" and keys.segments is not None:  # it sums over keys, and padding must not count
            products = products.masked_fill(keys.segments[:, None, None] < 0, -torch.inf)
        return ACTIVATIONS[self.activation](products).permute(0, 2, 3, 1)

    def attended(self, pattern: Tensor, queries: Tensor, keys: Keys) -> Tensor:
        """Compute `Σ_j pattern_ij r_ij` for linear relations, without their whole tensor.

        The sum moves inside the inner product: `<q_i, Σ_j pattern_ij k_j>`. The relation keys act as values.

        Args:
            pattern: [batch, head, query, key].
            queries: [batch, query, relation, width].
            keys: [batch, key, relation, width].

        Returns:
            [batch, query, head, relation].
        """
        batch, n_heads, n_queries, n_keys = pattern.shape
        is_large = n_heads * n_queries * n_keys >= _LARGE_PATTERN and n_heads >= 4
        if is_large and pattern.is_cpu and keys.past is None and not torch.is_grad_enabled():
            prompts = zip(pattern, queries, keys.later, strict=True)
            return torch.stack([_attended_by_tiles(*prompt) for prompt in prompts])
        as_values = keys.map(lambda part: part.flatten(2).unsqueeze(2))
        mixed_keys = as_values.mix(pattern.reshape(batch, 1, -1, n_keys))
        mixed_keys = mixed_keys.view(batch, n_heads, n_queries, -1, self.width)
        return (mixed_keys * queries.unsqueeze(1)).sum(-1).transpose(1, 2)

    def fused(
        self, queries: dict[str, Tensor], state: dict[str, Keys], scale: float, mask: Mask
    ) -> tuple[Tensor, Tensor]:
        """Compute the heads' mixed symbol values and attended relations, in a fused attention that builds no pattern.

        Each head's values are its symbol values side by side with the layer's relation keys.
        """
        symbols = state["v"].later
        n_heads = symbols.shape[2]
        relation_keys = state["relation"].later.flatten(2).unsqueeze(2).expand(-1, -1, n_heads, -1)
        mixed = fused_attention(queries["q"], state["k"], torch.cat([symbols, relation_keys], dim=-1), scale, mask)
        mixed_symbols, mixed_keys = mixed.split([symbols.shape[-1], relation_keys.shape[-1]], dim=-1)
        mixed_keys = mixed_keys.unflatten(-1, (-1, self.width))
        attended = (mixed_keys * queries["relation"].unsqueeze(2)).sum(-1)
        return mixed_symbols, attended

    def write(self, attended: Tensor) -> Tensor:
        """Turn attended relations [batch, query, head, relation] into the relation term of each head's output."""
        return torch.einsum("bqhr,hdr->bqhd", attended, self.out)


def _attended_by_tiles(pattern: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
    """Do what `Relations.attended` does for one prompt, by computing the relations of a few queries at a time.

    The heads then share each inner product, where mixing the keys repeats that arithmetic for every head.
    """
    by_relation = keys.permute(1, 2, 0).contiguous()  # [relation, width, key]
    pattern_tiles = pattern.transpose(0, 1).split(_QUERY_TILE)  # each [query, head, key]
    attended = []
    for pattern_tile, query_tile in zip(pattern_tiles, queries.split(_QUERY_TILE), strict=True):
        relations = query_tile.transpose(0, 1) @ by_relation  # [relation, query, key]
        attended.append(pattern_tile @ relations.permute(1, 2, 0))
        del relations  # so that the next tile reuses memory that is still in the cache
    return torch.cat(attended)
