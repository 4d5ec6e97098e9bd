"""A model's weights under TransformerLens's names and in its shapes, and what a DAT's weights say about tokens."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformer_lens import FactoredMatrix

from interp.errors import NotApplicableError
from interp.models.config import ModelConfig
from interp.models.heads import in_range
from interp.models.nn.attention import Attention
from interp.models.nn.block import Block
from interp.models.nn.layers import Linear, Norm
from interp.models.nn.sites import NO_HOOKS
from interp.models.nn.sixteen_bits import at_least_float32
from interp.models.nn.streams import Relations, Stream
from interp.models.origin import Origin


class Matrices:
    """The part of `HookedModel` that shows its weights.

    A matrix multiplies from the right, as in `x @ W_in[layer]`. No norm is folded in, and a bias that the model lacks
    reads as zeros. They are for reading: nearly all are copies, so writing to one does not change the model.
    """

    if TYPE_CHECKING:  # what the model supplies
        origin: Origin
        stack: str
        blocks: Sequence[Block]
        ln_final: Norm
        unembed: Linear

        @property
        def cfg(self) -> ModelConfig: ...
        @property
        def attentions(self) -> list[Attention]: ...
        @property
        def embeddings(self) -> tuple[nn.Module, nn.Embedding | None]: ...

    @property
    def W_E(self) -> Tensor:
        """The token embedding, [vocab, d_model]. As at `hook_embed`, it is scaled if the model does so, like Gemma."""
        table, _ = self.embeddings
        scale = self.cfg.embedding_scale
        if not isinstance(table, nn.Embedding):
            raise self._lacks("token embedding, since it does not read ids")
        rows = at_least_float32(table.weight.detach())
        return rows if scale == 1 else rows * scale

    @property
    def W_pos(self) -> Tensor:
        """The position embedding, [pos, d_model]."""
        _, table = self.embeddings
        if table is None:
            raise self._lacks(f"table of positions, since they are {self.cfg.positions}")
        return at_least_float32(table.weight.detach())

    @property
    def W_U(self) -> Tensor:
        """The unembedding, [d_model, vocab]. It reads the output of `ln_final`, gain and bias included."""
        return at_least_float32(self.unembed.weight.detach()).T

    @property
    def b_U(self) -> Tensor:
        """The logits' bias, [vocab]."""
        return self.unembed.bias_or_zeros().detach()

    @property
    def W_Q(self) -> Tensor:
        """The query matrices, [layer, head, d_model, d_head]."""
        return self._by_head("q", _matrix).transpose(1, 2)

    @property
    def W_K(self) -> Tensor:
        """The key matrices, [layer, group, d_model, d_head]. A group is the one or more heads that share keys."""
        return self._by_head("k", _matrix).transpose(1, 2)

    @property
    def W_V(self) -> Tensor:
        """The value matrices, [layer, group, d_model, d_head]. A relational head's reads symbols, not the stream."""
        return self._by_head("v", _matrix).transpose(1, 2)

    @property
    def W_O(self) -> Tensor:
        """The output matrices, [layer, head, d_head, d_model]. A DAT's are zero outside their stream's part."""
        return _stacked(attention.output_weights()[0] for attention in self.attentions)

    @property
    def b_Q(self) -> Tensor:
        """The queries' biases, [layer, head, d_head]."""
        return self._by_head("q", Linear.bias_or_zeros)

    @property
    def b_K(self) -> Tensor:
        """The keys' biases, [layer, group, d_head]."""
        return self._by_head("k", Linear.bias_or_zeros)

    @property
    def b_V(self) -> Tensor:
        """The values' biases, [layer, group, d_head]."""
        return self._by_head("v", Linear.bias_or_zeros)

    @property
    def b_O(self) -> Tensor:
        """The biases of attention's output, [layer, d_model]."""
        return _stacked(attention.output_weights()[1] for attention in self.attentions)

    @property
    def QK(self) -> FactoredMatrix:
        """Each head's QK circuit, [layer, head, d_model, d_model], query by key.

        It leaves out rotation, and any norm of queries and keys.
        """
        queries = self.W_Q
        keys = self._by_head("k", _matrix, copies=True)  # [layer, d_model, head, d_head]
        return FactoredMatrix(queries, keys.permute(0, 2, 3, 1))

    @property
    def OV(self) -> FactoredMatrix:
        """Each head's OV circuit, [layer, head, d_model, d_model], from what its values read to what it writes."""
        values = self._by_head("v", _matrix, copies=True)  # [layer, d_model, head, d_head]
        return FactoredMatrix(values.transpose(1, 2), self.W_O)

    @property
    def W_in(self) -> Tensor:
        """The MLPs' input matrices, [layer, d_model, neuron], for `mlp.hook_pre` or, if gated, `hook_pre_linear`."""
        return _stacked(_matrix(block.mlp.gated or block.mlp.up) for block in self.blocks)

    @property
    def b_in(self) -> Tensor:
        """The biases that go with `W_in`, [layer, neuron]."""
        return _stacked((block.mlp.gated or block.mlp.up).bias_or_zeros() for block in self.blocks)

    @property
    def W_gate(self) -> Tensor | None:
        """The gates' matrices, [layer, d_model, neuron], for `mlp.hook_pre`. It is None unless the MLPs are gated."""
        if not self.cfg.gated_mlp:
            return None
        return _stacked(_matrix(block.mlp.up) for block in self.blocks)

    @property
    def W_out(self) -> Tensor:
        """The MLPs' output matrices, [layer, neuron, d_model]."""
        return _stacked(_matrix(block.mlp.down) for block in self.blocks)

    @property
    def b_out(self) -> Tensor:
        """The biases of the MLPs' output, [layer, d_model]."""
        return _stacked(block.mlp.down.bias_or_zeros() for block in self.blocks)

    @property
    def W_Q_relation(self) -> Tensor:
        """The relations' query matrices, [layer, relation, d_model, width].

        A relation is its query times its key, over `sqrt(width)`.
        """
        return _stacked(_by_relation(relations.q, relations.width) for relations in self._relations()).transpose(1, 2)

    @property
    def W_K_relation(self) -> Tensor:
        """The relations' key matrices, [layer, relation, d_model, width]."""
        return _stacked(_by_relation(relations.k, relations.width) for relations in self._relations()).transpose(1, 2)

    @property
    def W_R(self) -> Tensor:
        """The maps from a head's attended relations to its `z`, [layer, relational head, relation, d_head]."""
        if not self.cfg.splits_relations:
            raise self._lacks("heads that send relations")
        return _stacked(relations.out.mT for relations in self._relations())

    @property
    def symbol_library(self) -> Tensor:
        """The symbols, [layer, symbol, d_model]. Layers that share a library each have a copy."""
        return _stacked(self._library(layer) for layer in range(self.cfg.n_layers))

    @torch.no_grad()
    def relation_form(self, layer: int, relation: int) -> FactoredMatrix:
        """Compute a relation between every two tokens of the vocabulary, to see which it calls alike.

        Each token's embedding goes through the layer's norm and the relation's query or key. That is the relation
        itself, before any activation, in layer 0 of a model with rotary positions. Elsewhere it leaves out what
        positions and earlier layers add to the residual stream.

        Args:
            layer: The layer, counted from 0.
            relation: The relation, as along the last axis of `attn.hook_relations`.

        Returns:
            [query token, key token], kept as two thin factors. `form.AB` is the whole matrix, and
            `form.A[token] @ form.B` is one row of it.
        """
        layer = in_range("layer", layer, self.cfg.n_layers)
        relations = self._relations()[layer]
        block = self.blocks[layer]
        relation = in_range("relation", relation, self.cfg.n_relations)
        tokens = block.ln1(self.W_E, NO_HOOKS) if block.norm_first else self.W_E
        queries = relations.queries(tokens)[:, relation].clone()
        keys = relations.keys(tokens)[:, relation].clone()
        return FactoredMatrix(at_least_float32(queries), at_least_float32(keys).T)

    def relation_logits(self, layer: int, relation: int) -> Tensor:
        """Compute what one unit of a relation writes straight to the logits, through each relational head.

        Args:
            layer: The layer, counted from 0.
            relation: The relation, as along the last axis of `attn.hook_relations`.

        Returns:
            [relational head, vocab]. The final norm's centring and gain are included, but its scale depends on the
            prompt: divide by `ln_final.hook_scale` to get the logits of one.
        """
        layer = in_range("layer", layer, self.cfg.n_layers)
        relation_maps = self.W_R[layer]
        relation = in_range("relation", relation, self.cfg.n_relations)
        return self._direct_logits(layer, relation_maps[:, relation])

    @torch.no_grad()
    def symbol_logits(self, layer: int, symbol: int) -> Tensor:
        """Compute what a symbol of the library writes straight to the logits, through each relational head.

        Args:
            layer: The layer, counted from 0.
            symbol: A row of `symbol_library[layer]`.

        Returns:
            [relational head, vocab], on the scale of `relation_logits`. The values' bias is left out, since it is the
            same for every symbol.
        """
        layer = in_range("layer", layer, self.cfg.n_layers)
        library = self._library(layer)
        stream = self.attentions[layer].relational
        assert stream is not None
        symbol = in_range("symbol", symbol, len(library))
        values = library[symbol] @ _matrix(stream.v)
        return self._direct_logits(layer, stream.per_head(values, stream.d_head))

    @torch.no_grad()
    def _direct_logits(self, layer: int, z: Tensor) -> Tensor:
        """Carry the relational heads' outputs [relational head, d_head] to the logits [relational head, vocab]."""
        if not self.cfg.norm_first or self.cfg.norm_outputs:
            raise self._lacks("direct path to the logits: more norms lie on the way. interp.route follows them")
        if self.stack == "encoder":
            raise self._lacks("direct path from its encoder to the logits. Use model.within('decoder')")
        output_maps, _ = self.attentions[layer].output_weights()
        relational_maps = output_maps[self.cfg.sensory.n_heads :]
        written = torch.einsum("hd,hdm->hm", z, relational_maps)
        written = self.ln_final.centre(written)
        gain = 1 if self.ln_final.weight is None else self.ln_final.weight
        return (written * gain) @ self.W_U

    def _by_head(self, name: str, read: Callable[[Linear], Tensor], copies: bool = False) -> Tensor:
        """Stack what `read` takes from each layer's `q`, `k` or `v` projections, as [layer, ..., group, width].

        With `copies`, each head of a group has its own.
        """
        if name == "q" and self.cfg.role_filler:
            raise self._lacks("query matrix: a role-filler query is a product of two projections. Read attn.hook_q")
        return _stacked(_join_streams(attention.streams, name, read, copies) for attention in self.attentions)

    def _relations(self) -> list[Relations]:
        if not self.cfg.n_relations:
            raise self._lacks("relations")
        return [attention.relations for attention in self.attentions if attention.relations]

    def _library(self, layer: int) -> Tensor:
        retriever = self.blocks[layer].symbols
        if retriever is None or not self.cfg.relational.n_heads:
            raise self._lacks("symbols")
        return retriever.library

    def _lacks(self, what: str) -> NotApplicableError:
        return NotApplicableError(f"{self.origin.name} has no {what}.")


def _matrix(linear: Linear) -> Tensor:
    return at_least_float32(linear.weight).T


def _by_relation(projection: Linear, width: int) -> Tensor:
    """Divide a projection's matrix into [d_model, relation, width]."""
    return _matrix(projection).unflatten(1, (-1, width))


def _join_streams(streams: list[Stream], name: str, read: Callable[[Linear], Tensor], copies: bool) -> Tensor:
    """Do the work of `Matrices._by_head` for one layer, to give [..., group, width]."""
    parts = []
    for stream in streams:
        flat = read(getattr(stream, name))
        width = stream.d_head if name == "v" else stream.key_dim
        parts.append(stream.per_head(flat, width) if copies else flat.unflatten(-1, (-1, width)))
    widest = max(part.shape[-1] for part in parts)  # narrower keys are padded with zeros, as at their hooks
    padded = [F.pad(part, (0, widest - part.shape[-1])) for part in parts]
    return torch.cat(padded, dim=-2)


@torch.no_grad()
def _stacked(by_layer: Iterable[Tensor]) -> Tensor:
    return torch.stack(list(by_layer))
