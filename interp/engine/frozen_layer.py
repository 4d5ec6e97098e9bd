"""One block with its attention and its norms' scales frozen, and a transcoder in place of its MLP.

Such a block is linear. So the slopes of anything that is read after it can be carried back through it, many at once,
with no forward pass. Slopes are [row, position, d_model], with a row for each thing that is read. They stop at the last
position that any row reads, since no later one can matter.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from interp.models.features.linear import LinearFeatures
from interp.models.features.splice import Spliced
from interp.models.nn.block import Block
from interp.models.nn.kernels import linear
from interp.models.nn.layers import Linear, Norm
from interp.models.nn.sites import Site
from interp.models.nn.sixteen_bits import at_least_float32


@dataclass(frozen=True)
class Columns:
    """Where a layer's nodes are among all of a graph's. Symbols and errors have a node for each position."""

    symbols: range
    errors: range
    features: range


@dataclass(frozen=True)
class FrozenLayer:
    """A block, with what it computed on one prompt."""

    block: Block
    spliced: Spliced
    columns: Columns
    scales: Mapping[Site, Tensor]  # [position, 1], by each norm's `hook_scale`
    mixing: Tensor  # [head, query, key]: the weights of the values
    relation_queries: Tensor | None  # [position, relation, width], if the relations are linear in their keys
    symbols: Tensor | None  # [position, d_model], if each token has a symbol
    errors: Tensor  # [position, d_model]
    # The active features, in the order of their positions
    positions: Tensor
    units: Tensor
    activations: Tensor
    directions: LinearFeatures

    def pull_back(self, slopes: Tensor, edges: Tensor, through_features: bool = False) -> Tensor:
        """Turn slopes on the block's output into slopes on its input, and fill in `edges` [row, node] from its nodes.

        Paths end at the features, unless they go on `through_features`, with each active one taken as linear.
        """
        if not self.block.norm_first:
            slopes = self.through_norm(self.block.ln2, slopes)
        length = slopes.shape[1]
        edges[:, _first(self.columns.errors, length)] = _along(slopes, self.errors)
        read_slopes = self._into_features(slopes, edges, through_features)
        if self.directions.skip is not None:
            by_skip = slopes @ self.directions.skip
            by_skip[:, : self.spliced.skips_first] = 0
            read_slopes = by_skip if read_slopes is None else read_slopes + by_skip
        return self.from_mlp_input(read_slopes, slopes, edges)

    def _into_features(self, slopes: Tensor, edges: Tensor, through_features: bool) -> Tensor | None:
        """Fill in the features' edges. If paths go on through them, return the slopes on what the transcoder reads."""
        read_slopes = torch.zeros_like(slopes) if through_features else None
        of_features = edges[:, self.columns.features.start : self.columns.features.stop]
        for position, active in enumerate(self._active_by_position[: slopes.shape[1]]):
            feature_slopes = slopes[:, position] @ self.directions.decoders(active).T
            of_features[:, active] = feature_slopes * self.activations[active]
            if read_slopes is not None:
                read_slopes[:, position] = feature_slopes @ self.directions.encoders(active)
        return read_slopes

    @cached_property
    def _active_by_position(self) -> list[slice]:
        counts = torch.bincount(self.positions, minlength=len(self.errors))
        ends = counts.cumsum(0).tolist()
        return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]

    def from_mlp_input(self, read_slopes: Tensor | None, stream_slopes: Tensor, edges: Tensor) -> Tensor:
        """Carry slopes on what the transcoder reads, and on the stream that passes the MLP by, to the block's input."""
        if read_slopes is None:
            return self._through_attention(stream_slopes, edges)
        from_transcoder = self._from_source(read_slopes)
        if self.block.hook_resid_mid is None:  # the MLP of a parallel block reads the block's input
            return self._through_attention(stream_slopes, edges) + from_transcoder
        return self._through_attention(stream_slopes + from_transcoder, edges)

    def _from_source(self, slopes: Tensor) -> Tensor:
        """Carry slopes on what the transcoder reads back to the stream, before the MLP's norm."""
        block = self.block
        source = self.spliced.source
        if source in self.spliced.centred:
            slopes = slopes - slopes.mean(-1, keepdim=True)
        if source is block.ln2.hook_normalized:
            return self.through_norm(block.ln2, slopes, with_gain=False)
        if source is block.hook_mlp_normed and block.norm_first:
            return self.through_norm(block.ln2, slopes)
        return slopes

    def _through_attention(self, slopes: Tensor, edges: Tensor) -> Tensor:
        """Turn slopes on the stream after attention into slopes on the block's input."""
        block = self.block
        if not block.norm_first:
            slopes = self.through_norm(block.ln1, slopes)
        written_slopes = self.through_norm(block.ln1_post, slopes) if block.ln1_post else slopes
        for stream in block.attn.streams:
            stream_slopes = written_slopes[..., stream.written]
            z_slopes = _through(stream.out, stream_slopes).unflatten(-1, (stream.n_heads, -1))
            input_slopes: Tensor | None
            if stream is block.attn.sensory:
                input_slopes = self._through_values(z_slopes)
            else:
                input_slopes = self._through_relational_heads(z_slopes, edges)
            if input_slopes is not None:
                slopes = slopes + self.from_attention_input(input_slopes)
        return slopes

    def from_attention_input(self, slopes: Tensor) -> Tensor:
        """Carry slopes on what the heads read back to the block's input."""
        return self.through_norm(self.block.ln1, slopes) if self.block.norm_first else slopes

    def _through_values(self, z_slopes: Tensor) -> Tensor:
        """Turn slopes on the sensory heads' outputs [row, query, head, d_head] into slopes on what they read."""
        stream = self.block.attn.sensory
        assert stream is not None
        _, length, n_heads, d_head = z_slopes.shape
        value_slopes = torch.einsum("hqk,rqhd->rkhd", self.mixing[:n_heads, :length, :length], z_slopes)
        n_distinct_values = stream.v.out_features // d_head
        if n_distinct_values < n_heads:
            value_slopes = value_slopes.unflatten(2, (n_distinct_values, -1)).sum(3)
        return _through(stream.v, value_slopes.flatten(2))

    def _through_relational_heads(self, z_slopes: Tensor, edges: Tensor) -> Tensor | None:
        """Fill in the symbols' edges, and return the slopes that reach the heads' input by the relations' keys."""
        attention = self.block.attn
        _, length, n_heads, _ = z_slopes.shape
        mixing = self.mixing[-n_heads:, :length, :length]
        if self.symbols is not None:
            value_slopes = torch.einsum("hqk,rqhd->rkhd", mixing, z_slopes)
            edges[:, _first(self.columns.symbols, length)] = _along(value_slopes.flatten(2), self._symbol_values)
        if self.relation_queries is None:
            return None
        assert attention.relations is not None
        relation_slopes = torch.einsum("rqhd,hdl->rqhl", z_slopes, attention.relations.out)
        mixed_key_slopes = relation_slopes[..., None] * self.relation_queries[:length, None]
        key_slopes = torch.einsum("hqk,rqhw->rkw", mixing, mixed_key_slopes.flatten(3))
        return _through(attention.relations.k, key_slopes)

    @cached_property
    def _symbol_values(self) -> Tensor:
        """What each position's symbol adds to the relational heads' values, [position, head × d_head]."""
        stream = self.block.attn.relational
        assert stream is not None
        assert self.symbols is not None
        values = stream.values(self.symbols) - stream.values(torch.zeros_like(self.symbols[:1]))
        return values.flatten(1)

    def through_norm(self, norm: Norm, slopes: Tensor, with_gain: bool = True) -> Tensor:
        """Carry slopes back through one of the block's norms, whose scale is frozen."""
        if norm.weight is None or norm.hook_scale is None:
            return slopes
        gained = slopes * norm.weight if with_gain else slopes
        return norm.centre(gained) / self.scales[norm.hook_scale][: slopes.shape[1]]


def _through(projection: Linear, slopes: Tensor) -> Tensor:
    """Turn slopes on a projection's output into slopes on its input."""
    return linear(slopes, at_least_float32(projection.weight).T.contiguous())


def _along(slopes: Tensor, vectors: Tensor) -> Tensor:
    """Multiply slopes [row, position, width] with each position's vector [position, width], to give [row, position]."""
    return (slopes * vectors[: slopes.shape[1]]).sum(-1)


def _first(columns: range, count: int) -> slice:
    return slice(columns.start, columns.start + count)
