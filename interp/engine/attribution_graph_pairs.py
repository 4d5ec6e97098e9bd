"""Splitting a relation or an attention score into pairs of nodes.

Either is an inner product of a query at one token and a key at another. In the frozen model, each of those two is a sum
of terms, one for each node. So their product is exactly a sum over pairs of terms (Kamath et al., 2025).
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from interp.edits import At, Edit, Zero
from interp.engine.frozen import FrozenRun
from interp.models.model import HookedModel
from interp.models.nn.attention import Attention
from interp.models.nn.sites import NO_HOOKS, Site, Tap
from interp.models.nn.sixteen_bits import at_least_float32

RELATION = "relation"
SCORE = "score"
# The terms that belong to no node have these numbers, which index them from the end of a list of all terms.
BIAS = -2
POSITION = -1

_PAIRS_AT_ONCE = 2**20


class Comparison(NamedTuple):
    """One relation, or one head's attention score, between two tokens."""

    kind: str
    layer: int
    unit: int
    query: int
    key: int

    @property
    def removal(self) -> Edit:
        """The edit that zeroes this one relation or, for a score, the one weight of attention that it gives."""
        site = "relations" if self.kind == RELATION else "pattern"
        return Zero(At(site, self.layer, self.unit, positions=self.query, keys=self.key))

    def read(self, site: Site, activations: Tensor) -> Tensor:
        return site.to_units(activations)[0, self.query, self.unit, self.key]


@dataclass(frozen=True)
class Split:
    """A comparison's value, with its leading pairs. Those are numbers of nodes, or `BIAS` or `POSITION`."""

    value: float  # as the model computes it
    total: float  # of all the pairs
    query_terms: list[int]
    key_terms: list[int]
    weights: list[float]


def why_not_split(model: HookedModel, kind: str) -> str | None:
    """Say why a model's relations or scores are not sums of pairs, or return None if they are."""
    cfg = model.cfg
    name = model.origin.name
    if kind == RELATION and not cfg.n_relations:
        return f"{name} has no relations"
    if kind == RELATION and cfg.relational.relation_activation != "identity":
        return f"the relations of {name} pass through {cfg.relational.relation_activation}"
    if kind == SCORE and cfg.score_cap:
        return f"the attention scores of {name} are capped"
    if kind == SCORE and cfg.query_key_norm and cfg.norm == "layernorm":
        return f"the queries and keys of {name} pass through a LayerNorm"
    return None


def _site_of(kind: str, attention: Attention) -> Site:
    return cast(Site, attention.hook_relations if kind == RELATION else attention.hook_pattern)


def leading_comparisons(run: FrozenRun, direction: Tensor, counts: Mapping[str, int]) -> list[Comparison]:
    """List so many comparisons of each kind, of those that gradients say matter most to the output along `direction`.

    These are the real model's gradients. The frozen model's would miss a relation that works by steering a head.
    """
    if not counts:
        return []
    model = run.model
    with torch.enable_grad():
        last_stream = run.last_stream[None].clone().requires_grad_()
        output = model.ln_final.forward(last_stream[0, -1], NO_HOOKS) @ direction
        (slopes,) = torch.autograd.grad(output, last_stream)
    candidates: list[tuple[float, Comparison]] = []
    for layer in reversed(range(len(model.blocks))):
        slopes, estimates = _through_block(run, layer, slopes, list(counts))
        for kind, count in counts.items():
            candidates += _largest(estimates[kind], count, kind, layer)
    candidates.sort(reverse=True)
    leaders = []
    for kind, count in counts.items():
        leaders += [comparison for _, comparison in candidates if comparison.kind == kind][:count]
    return leaders


@torch.enable_grad()
def _through_block(
    run: FrozenRun, layer: int, slopes: Tensor, kinds: Sequence[str]
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the slopes on a block's input, and each kind's values times their slopes, [query, unit, key].

    The block is run again, so that only one block's graph of gradients is ever in memory.
    """
    block = run.model.blocks[layer]
    sites = {kind: _site_of(kind, block.attn) for kind in kinds}
    values: dict[str, Tensor] = {}

    def keep(kind: str, x: Tensor) -> Tensor:
        values[kind] = x
        return x

    stream = run.stream_before(layer).clone().requires_grad_()
    tap = Tap({site: partial(keep, kind) for kind, site in sites.items()})
    positions = torch.arange(len(run.ids), device=stream.device)
    output = block(stream, positions, tap=tap, segments=run.model.segments(run.tokens, None))
    stream_slopes, *value_slopes = torch.autograd.grad(output, [stream, *values.values()], slopes)
    estimates = {}
    for (kind, value), slope in zip(values.items(), value_slopes, strict=True):
        estimates[kind] = sites[kind].to_units(value.detach() * slope)[0]
    return stream_slopes, estimates


def _largest(estimates: Tensor, count: int, kind: str, layer: int) -> Iterator[tuple[float, Comparison]]:
    """Yield the comparisons with the largest estimates [query, unit, key], each after the size of its own."""
    sizes = estimates.abs()
    sizes.masked_fill_(torch.ones_like(sizes[:, 0], dtype=torch.bool).triu(1)[:, None], 0)
    if kind == SCORE:
        sizes[0] = 0  # the first token attends to itself, whatever its score
    largest, places = sizes.flatten().topk(min(count, sizes.numel()))
    cells = torch.stack(torch.unravel_index(places, sizes.shape), dim=1).tolist()
    for size, (query, unit, key) in zip(largest.tolist(), cells, strict=True):
        if size > 0:
            yield size, Comparison(kind, layer, unit, query, key)


def split_all(run: FrozenRun, comparisons: Sequence[Comparison], n_pairs: int) -> list[Split]:
    """Split each comparison into pairs, and keep the `n_pairs` largest."""
    if not comparisons:
        return []
    sites: set[Site] = set()
    for comparison in comparisons:
        sites.update(_sides(run.model, comparison).values())
    value_sites = {_value_site(run.model, comparison) for comparison in comparisons}
    constants = run.without_nodes(sites)
    seen = run.record(sites | value_sites)
    splits = []
    for comparison in comparisons:
        query_terms = _terms(run, comparison, "q", constants, seen)
        key_terms = _terms(run, comparison, "k", constants, seen)
        site = _value_site(run.model, comparison)
        value = float(comparison.read(site, seen[site]))
        total = float(query_terms.sum(0) @ key_terms.sum(0))
        queries, keys, weights = largest_products(query_terms, key_terms, n_pairs)
        splits.append(Split(value, total, _numbers(queries, run), _numbers(keys, run), weights.tolist()))
    return splits


def _numbers(terms: Tensor, run: FrozenRun) -> list[int]:
    return torch.where(terms < run.n_nodes, terms, terms - run.n_nodes + BIAS).tolist()


def _value_site(model: HookedModel, comparison: Comparison) -> Site:
    attention = model.blocks[comparison.layer].attn
    return cast(Site, attention.hook_attn_scores if comparison.kind == SCORE else attention.hook_relations)


def _sides(model: HookedModel, comparison: Comparison) -> dict[str, Site]:
    """Return the sites of a comparison's query and key, before any norm or rotation."""
    attention = model.blocks[comparison.layer].attn
    if comparison.kind == SCORE:
        return {"q": attention.hook_q, "k": attention.hook_k}
    return {"q": cast(Site, attention.hook_relation_q), "k": cast(Site, attention.hook_relation_k)}


def _terms(
    run: FrozenRun, comparison: Comparison, side: str, constants: Mapping[Site, Tensor], seen: Mapping[Site, Tensor]
) -> Tensor:
    """Divide the query (`q`) or the key (`k`) into [term, width]: each node's, the biases', and the positions'."""
    attention = run.model.blocks[comparison.layer].attn
    position = comparison.query if side == "q" else comparison.key
    site = _sides(run.model, comparison)[side]
    if comparison.kind == RELATION:
        weights = _relation_weights(attention, comparison.unit, side)
        to_compared = torch.eye(len(weights)).to(weights)
    else:
        weights, to_compared = _head_weights(attention, comparison.unit, side, position, seen[site][0, position])
    of_nodes = run.into_attention(comparison.layer, position, to_compared.T @ weights).T
    biases, with_positions = constants[site][:, position, comparison.unit, : len(weights)] @ to_compared
    return torch.cat([of_nodes, biases[None], (with_positions - biases)[None]])


def _relation_weights(attention: Attention, relation: int, side: str) -> Tensor:
    """Return the matrix [width, d_model] that makes one relation's query or key."""
    relations = attention.relations
    assert relations is not None
    weights = at_least_float32(getattr(relations, side).weight).unflatten(0, (-1, relations.width))[relation]
    return weights * relations.width**-0.5 if side == "q" else weights


def _head_weights(attention: Attention, head: int, side: str, position: int, actual: Tensor) -> tuple[Tensor, Tensor]:
    """Return the matrix [width, d_model] that makes one head's query or key, and what then multiplies that vector.

    The second is [width, width]. It holds any norm, with its scale frozen, any rotation, and the scores' scale.
    `actual` is the queries or keys of all the heads at this position, [head, width].
    """
    n_sensory = attention.cfg.sensory.n_heads
    stream = attention.sensory if head < n_sensory else attention.relational
    assert stream is not None
    first_head = 0 if head < n_sensory else n_sensory
    projection = at_least_float32(getattr(stream, side).weight)
    weights = stream.per_head(projection.T, stream.key_dim)[:, head - first_head].T

    gains = weights.new_full((stream.key_dim,), attention.scale if side == "q" else 1.0)
    if attention.cfg.query_key_norm:
        of_stream = actual[first_head : first_head + stream.n_heads, : stream.key_dim]
        by_norm = stream.normed(side, of_stream) / of_stream
        gains = gains * by_norm[head - first_head].nan_to_num()
    to_compared = torch.diag(gains)
    if attention.rotary:
        to_compared = attention.rotary(to_compared[None, None], torch.tensor([position], device=gains.device))[0, 0]
    return weights, to_compared


def largest_products(queries: Tensor, keys: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Find the largest inner products, by size, between rows of `queries` and of `keys`: two indices, and the value.

    No product exceeds that of its two lengths. So the longest rows go first, and most others need never be multiplied.
    """
    query_lengths, query_order = queries.norm(dim=1).sort(descending=True)
    key_lengths, key_order = keys.norm(dim=1).sort(descending=True)
    best_pairs = query_order.new_empty(0, 2)
    best_values = queries.new_empty(0)
    start = 0
    while start < len(queries):
        to_beat = float(best_values[-1].abs()) if len(best_values) == count else 0.0
        n_keys = int((query_lengths[start] * key_lengths > to_beat).sum())
        if not n_keys:
            break
        rows = query_order[start : start + max(1, _PAIRS_AT_ONCE // n_keys)]
        start += len(rows)
        products = queries[rows] @ keys[key_order[:n_keys]].T
        _, places = products.abs().flatten().topk(min(count, products.numel()))
        pairs = torch.stack([rows[places // n_keys], key_order[places % n_keys]], dim=1)
        values = torch.cat([best_values, products.flatten()[places]])
        order = values.abs().argsort(descending=True, stable=True)[:count]
        best_pairs = torch.cat([best_pairs, pairs])[order]
        best_values = values[order]
    is_nonzero = best_values != 0
    return best_pairs[is_nonzero, 0], best_pairs[is_nonzero, 1], best_values[is_nonzero]
