"""A layer's heads, sensory and relational, behind one set of hooks."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from interp.models.config import ModelConfig
from interp.models.nn.graph_filter import GraphFilter
from interp.models.nn.identity import IdentityStream
from interp.models.nn.kernels import ACTIVATIONS, fuses_relational_heads, softmax_reusing
from interp.models.nn.keys import Keys, Mask, fused_attention
from interp.models.nn.layers import Norm, Rotary, soft_cap
from interp.models.nn.roles import RoleFillerStream, bind, unbind
from interp.models.nn.sites import AXES, NO_EDITS, Site, Tap, is_altered
from interp.models.nn.sixteen_bits import at_least_float32
from interp.models.nn.streams import Relations, Stream

# Tensors of shape [batch, pos, ...]. The engine slices and stores them without looking inside.
PerPosition = dict[str, Tensor]
# Position-relative symbol values, [query, key, head, d_head], for given query and key positions.
PairValues = Callable[[Tensor, Tensor], Tensor]
# The mixed values [batch, query, head, d_head] and, if heads send any, the relations [batch, query, head, relation].
Mixed = tuple[Tensor, Tensor | None]

QUERY_BLOCK = 128


class Attention(nn.Module):
    """The heads of one layer. `output_norm` is the block's norm of their joint output, where it has one."""

    def __init__(self, cfg: ModelConfig, layer: int, output_norm: Norm | None = None) -> None:
        super().__init__()
        self.cfg = cfg
        window = cfg.window_of(layer)
        self.mask = Mask(cfg.masked, window.size if window else None)
        self._output_norm = (output_norm,)  # in a tuple, so that torch does not list it here as well
        depth_divisor = layer + 1 if cfg.scale_by_depth else 1
        self.scale = _score_scale(cfg) / depth_divisor
        self.sensory = _sensory_stream(cfg) if cfg.sensory.n_heads else None
        self.relational = Stream(cfg, cfg.relational) if cfg.relational.n_heads else None
        self.relations = Relations(cfg) if cfg.n_relations else None
        self.filter = None
        if cfg.graph_filter and (cfg.graph_filter.layers == "all" or layer % 2 == 0):
            self.filter = GraphFilter(cfg.graph_filter, cfg.n_heads)
        rotary = window.rotary if window and window.rotary else cfg.rotary
        self.rotary = Rotary(cfg.learned_head_width, rotary) if cfg.positions == "rotary" else None
        self.streams = [stream for stream in (self.sensory, self.relational) if stream]
        self._streams_tile = sum(stream.written.stop - stream.written.start for stream in self.streams) == cfg.d_model
        if cfg.share_attention:
            sensory, relational = self.streams
            sensory.q = relational.q
            sensory.k = relational.k
            sensory.key_dim = relational.key_dim
        self._add_sites(cfg)

    def _add_sites(self, cfg: ModelConfig) -> None:
        self.hook_role_match = Site(AXES["hook_role_match"]) if cfg.role_filler else None
        self.hook_role_target = Site(AXES["hook_role_target"]) if cfg.role_filler else None
        self.hook_role_output = Site(AXES["hook_role_output"]) if cfg.role_filler else None
        self.hook_q = Site(AXES["hook_q"])
        self.hook_k = Site(AXES["hook_k"])
        self.hook_v = Site(AXES["hook_v"])
        self.hook_rot_q = Site(AXES["hook_rot_q"]) if self.rotary else None
        self.hook_rot_k = Site(AXES["hook_rot_k"]) if self.rotary else None
        self.hook_relation_q = Site(AXES["hook_relation_q"]) if cfg.n_relations else None
        self.hook_relation_k = Site(AXES["hook_relation_k"]) if cfg.n_relations else None
        self.hook_attn_scores = Site(AXES["hook_attn_scores"])
        self.hook_pattern = Site(AXES["hook_pattern"])
        self.hook_filter = Site(AXES["hook_filter"]) if cfg.graph_filter else None
        self.hook_relations = Site(AXES["hook_relations"]) if cfg.n_relations else None
        self.hook_z_relation = Site(AXES["hook_z_relation"]) if cfg.splits_relations else None
        self.hook_z_symbol = Site(AXES["hook_z_symbol"]) if cfg.splits_relations else None
        self.hook_filler = Site(AXES["hook_filler"]) if cfg.role_filler else None
        self.hook_z = Site(AXES["hook_z"])
        self.hook_result = Site(AXES["hook_result"])

    def queries(self, x: Tensor, positions: Tensor, tap: Tap) -> PerPosition:
        """Compute what each position asks, from the normed residual stream [batch, pos, d_model]."""
        queries = {}
        if isinstance(self.sensory, RoleFillerStream):
            match_choice, target_choice, output_choice = self.sensory.choices(x)
            role_to_match = self.sensory.role(tap(self.hook_role_match, match_choice))
            queries["target"] = self.sensory.role(tap(self.hook_role_target, target_choice))
            queries["output"] = self.sensory.role(tap(self.hook_role_output, output_choice))
            q = bind(role_to_match, self.sensory.fillers(x))
        else:
            q = _join_heads([stream.queries(x) for stream in self.streams])
        q = tap(self.hook_q, q)
        queries["q"] = tap(self.hook_rot_q, self._for_scores("q", q, positions, tap))
        if self.relations:
            queries["relation"] = tap(self.hook_relation_q, self.relations.queries(x))
        return queries

    def state(self, x: Tensor, symbols: Tensor | None, positions: Tensor, tap: Tap) -> PerPosition:
        """Compute the keys and values that each position offers. `x` and `symbols` are [batch, pos, d_model]."""
        k = _join_heads([stream.keys(x) for stream in self.streams])
        k = tap(self.hook_k, k)
        v = tap(self.hook_v, self._values(x, symbols))
        k = tap(self.hook_rot_k, self._for_scores("k", k, positions, tap))
        state = {"k": k, "v": v}
        if self.relations:
            state["relation"] = tap(self.hook_relation_k, self.relations.keys(x))
        return state

    def _values(self, x: Tensor, symbols: Tensor | None) -> Tensor:
        values = []
        if self.sensory:
            values.append(self.sensory.values(x))
        if self.relational and symbols is not None:
            values.append(self.relational.values(symbols))
        elif self.relational:  # position-relative symbols belong to pairs of positions, and come as `PairValues`
            values.append(x.new_zeros(*x.shape[:2], self.relational.n_heads, self.cfg.d_head))
        return _join_heads(values)

    def attend(self, queries: PerPosition, state: dict[str, Keys], pair_values: PairValues | None, tap: Tap) -> Tensor:
        """Compute the heads' outputs z, [batch, query, head, d_head]. The queries are the last positions of `state`."""
        z = self._filtered(queries, state, tap) if self.filter else self._mix(queries, state, pair_values, tap)
        if self.hook_filler:
            filler = tap(self.hook_filler, unbind(z, queries["target"]))
            z = bind(queries["output"], filler)
        return tap(self.hook_z, z)

    def _is_exposed(self, tap: Tap) -> bool:
        """Say whether a hook or an edit wants a whole query-by-key tensor."""
        sites = self.hook_attn_scores, self.hook_pattern, self.hook_filter, self.hook_relations
        return any(map(tap.wants, sites))

    def _mix(self, queries: PerPosition, state: dict[str, Keys], pair_values: PairValues | None, tap: Tap) -> Tensor:
        """Mix the heads' values: by torch's fused kernel where it applies, and else a block of queries at a time."""
        is_exposed = self._is_exposed(tap)
        can_fuse = not is_exposed and not self.cfg.score_cap and state["k"].past is None
        n_fused = self.cfg.sensory.n_heads if can_fuse else 0
        if n_fused == self.cfg.n_heads:
            return fused_attention(queries["q"], state["k"], state["v"].later, self.scale, self.mask, tap)

        outputs = []
        if n_fused:
            q = queries["q"][:, :, :n_fused]
            v = state["v"].heads_before(n_fused).later
            outputs.append(fused_attention(q, state["k"].heads_before(n_fused), v, self.scale, self.mask, tap))
            queries = {**queries, "q": queries["q"][:, :, n_fused:]}
            state = {**state, "k": state["k"].heads_from(n_fused), "v": state["v"].heads_from(n_fused)}
        if can_fuse and pair_values is None and self._fuses_relational_heads(queries["q"].device):
            mixed, attended = self._attend_fused(queries, state)
        else:
            mixed, attended = self._by_query_blocks(queries, state, pair_values, is_exposed, tap)
        if self.relations is None or attended is None:
            return _join_heads([*outputs, mixed])

        n_sensory = self.cfg.sensory.n_heads - n_fused
        relation_term = tap(self.hook_z_relation, self.relations.write(attended))
        symbol_term = tap(self.hook_z_symbol, mixed[:, :, n_sensory:])
        return _join_heads([*outputs, mixed[:, :, :n_sensory], relation_term + symbol_term])

    def _fuses_relational_heads(self, device: torch.device) -> bool:
        """The fused kernel is a softmax and a sum of values, so relations fit it only while they are linear."""
        stream = self.cfg.relational
        is_linear = self.relations is None or (self.cfg.splits_relations and stream.relation_activation == "identity")
        return is_linear and stream.score_activation == "softmax" and fuses_relational_heads(device)

    def _attend_fused(self, queries: PerPosition, state: dict[str, Keys]) -> Mixed:
        """Run the relational heads through the fused kernel."""
        if self.relations:
            return self.relations.fused(queries, state, self.scale, self.mask)
        return fused_attention(queries["q"], state["k"], state["v"].later, self.scale, self.mask), None

    def _filtered(self, queries: PerPosition, state: dict[str, Keys], tap: Tap) -> Tensor:
        """Apply the graph filter to the values. `H·V` is computed by way of `A·(A·V)`, unless `H` itself is wanted."""
        assert self.filter is not None
        q = queries["q"]
        keys = state["k"]
        values = state["v"]
        n_queries = q.shape[1]
        first = len(keys) - n_queries
        pattern = self._pattern(q, keys, first, tap) if self._is_exposed(tap) else None
        if pattern is not None and tap.wants(self.hook_filter):
            if first:
                earlier_rows = self._pattern(state["q"].joined()[:, :first], keys, 0, NO_EDITS)
            else:
                earlier_rows = pattern[:, :, :0]
            filter_matrix = tap(self.hook_filter, self.filter.matrix(pattern, earlier_rows))
            return values.mix(filter_matrix)

        def apply_pattern(operand: Keys) -> Tensor:
            return self._mix_unedited(q, keys, operand) if pattern is None else operand.mix(pattern)

        once = apply_pattern(values)
        twice = apply_pattern(self._with_earlier_positions(once, state, first))
        return self.filter(values.later[:, -n_queries:], once, twice)

    def _with_earlier_positions(self, once: Tensor, state: dict[str, Keys], first: int) -> Keys:
        """Extend `A·V` from the queries' positions to those before `first`, which the filter's second step reads."""
        queries, keys, values = state["q"], state["k"], state["v"]
        later = once
        if first > keys.n_past:
            earlier = self._mix_unedited(queries.first(first).later, keys.first(first), values.first(first))
            later = torch.cat([earlier, once], dim=1)
        if queries.past is None or keys.past is None or values.past is None:
            return Keys(later)
        past = self._mix_unedited(queries.past, Keys(keys.past), Keys(values.past))  # once for all variants
        return Keys(later, past)

    def _mix_unedited(self, q: Tensor, keys: Keys, values: Keys) -> Tensor:
        return self._mix({"q": q}, {"k": keys, "v": values}, None, NO_EDITS)

    def output_weights(self) -> tuple[Tensor, Tensor]:
        """Return each head's map into the residual stream, [head, d_head, d_model], and the layer's bias, [d_model].

        A head's map is zero outside the slice that its stream writes.
        """
        weights = [stream.placed(stream.out.weight.T).T for stream in self.streams]
        weight = weights[0] if len(weights) == 1 else torch.cat(weights, dim=1)
        bias = self._join_streams([stream.out.bias_or_zeros() for stream in self.streams])
        return at_least_float32(weight).T.unflatten(0, (self.cfg.n_heads, -1)), bias

    def write(self, z: Tensor, tap: Tap = NO_EDITS) -> Tensor:
        """Project z [..., head, d_head] to the heads' joint output [..., d_model], before any norm of it."""
        if not tap.wants(self.hook_result):
            return self._project_out(z)
        weights, bias = self.output_weights()
        by_head = torch.einsum("...hd,hdm->...hm", z, weights)
        if any(is_altered(stream.out) for stream in self.streams):  # what that adds belongs to no one head
            bias = self._project_out(z) - by_head.sum(-2)
        return tap(self.hook_result, by_head).sum(-2) + bias

    def _project_out(self, z: Tensor) -> Tensor:
        written = [stream.out(stream_z.flatten(-2)) for stream, stream_z in self._by_stream(z)]
        return self._join_streams(written)

    def _join_streams(self, outputs: list[Tensor]) -> Tensor:
        """Put each stream's output [..., written width] in its slice of [..., d_model]. Slices that overlap add up."""
        if self._streams_tile:
            return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)
        first, *others = [stream.placed(output) for stream, output in zip(self.streams, outputs, strict=True)]
        return sum(others, first)

    def _by_stream(self, x: Tensor) -> Iterator[tuple[Stream, Tensor]]:
        """Pair each stream with its heads of `x`, which is [..., head, width]."""
        parts = x.split([stream.n_heads for stream in self.streams], dim=-2)
        return zip(self.streams, parts, strict=True)

    def pull_back(self, direction: Tensor) -> tuple[Tensor, Tensor]:
        """Carry a direction [..., d_model] back through the output projection.

        Returns:
            A slope and a constant, such that `direction · write(z) = (slope * z).sum() + constant`.
        """
        slopes = []
        constant = direction.new_zeros(direction.shape[:-1])
        for stream in self.streams:
            part = direction[..., stream.written]
            slopes.append(part @ stream.out.weight.to(part.dtype))
            if stream.out.bias is not None:
                constant = constant + (part * stream.out.bias).sum(-1)
        slope = torch.cat(slopes, dim=-1).unflatten(-1, (self.cfg.n_heads, -1))
        return slope, constant

    def output_norms(self, z: Tensor) -> Tensor:
        """Measure the length of what each head writes, [..., head], for z [..., head, d_head]."""
        weights, bias = self.output_weights()
        weights = weights.detach().to(z)
        bias = bias.detach().to(z)
        (norm,) = self._output_norm
        scale = z.new_ones(())
        if norm is not None and norm.weight is not None:
            scale = norm.scale(z.flatten(-2) @ weights.flatten(0, 1) + bias)
            weights = weights * norm.weight.detach().to(z)
        squared_lengths = torch.einsum("...hd,hde,...he->...h", z, weights @ weights.mT, z)
        return squared_lengths.clamp(min=0).sqrt() / scale

    def _for_scores(self, part: str, x: Tensor, positions: Tensor, tap: Tap) -> Tensor:
        """Normalise and then rotate queries or keys [batch, pos, head, width], where the model does either."""
        if self.cfg.query_key_norm:
            x = _join_heads([stream.normed(part, heads) for stream, heads in self._by_stream(x)])
        return self.rotary(x, positions, tap) if self.rotary else x

    def _by_query_blocks(
        self, queries: PerPosition, state: dict[str, Keys], pair_values: PairValues | None, is_exposed: bool, tap: Tap
    ) -> Mixed:
        """Attend a block of queries at a time, so that no whole query-by-key tensor exists unless a hook wants one."""
        n_queries = queries["q"].shape[1]
        first = len(state["k"]) - n_queries
        if is_exposed or n_queries <= QUERY_BLOCK:
            return self._attend_block(queries, state, first, pair_values, tap)

        attend: Callable[..., Mixed] = self._attend_block
        if torch.is_grad_enabled():  # keeping every block for the backward pass would make memory quadratic again
            attend = partial(checkpoint, self._attend_block, use_reentrant=False)
        mixed_blocks = []
        attended_blocks = []
        for start in range(0, n_queries, QUERY_BLOCK):
            end = start + QUERY_BLOCK
            visible = state
            if self.cfg.causal:
                visible = {name: keys.first(first + end) for name, keys in state.items()}
            block = {name: part[:, start:end] for name, part in queries.items()}
            mixed, attended = attend(block, visible, first + start, pair_values, tap)
            mixed_blocks.append(mixed)
            if attended is not None:
                attended_blocks.append(attended)
        mixed = torch.cat(mixed_blocks, dim=1)
        attended = torch.cat(attended_blocks, dim=1) if attended_blocks else None
        return mixed, attended

    def _attend_block(
        self, queries: PerPosition, state: dict[str, Keys], first: int, pair_values: PairValues | None, tap: Tap
    ) -> Mixed:
        """Attend with an explicit pattern, for the queries at position `first` and after."""
        q = queries["q"]
        pattern = self._pattern(q, state["k"], first, tap)
        pattern = tap(self.hook_filter, pattern)  # with no filter here, H is A
        n_sensory = q.shape[2] - self.cfg.relational.n_heads

        attended = None
        if self.relations and self.cfg.splits_relations:
            attended = self._attended_relations(pattern[:, n_sensory:], queries["relation"], state["relation"], tap)
        elif self.relations:  # disrca: each head's relation weights the symbols
            relations = tap(self.hook_relations, self.relations.tensor(queries["relation"], state["relation"]))
            weighted = pattern[:, n_sensory:] * relations.permute(0, 3, 1, 2)
            pattern = torch.cat([pattern[:, :n_sensory], weighted], dim=1)

        mixed = state["v"].mix(pattern)
        if pair_values:
            key_positions = torch.arange(len(state["k"]), device=q.device)
            query_positions = key_positions[first : first + q.shape[1]]
            symbol_values = pair_values(query_positions, key_positions)
            mixed_symbols = torch.einsum("bhqk,qkhd->bqhd", pattern[:, n_sensory:], symbol_values)
            del symbol_values
            mixed = mixed + F.pad(mixed_symbols, (0, 0, n_sensory, 0))
        return mixed, attended

    def _attended_relations(self, pattern: Tensor, queries: Tensor, keys: Keys, tap: Tap) -> Tensor:
        """Sum the relations under the relational heads' pattern, to give [batch, query, head, relation]."""
        assert self.relations is not None
        if self.relations.activation == "identity" and not tap.wants(self.hook_relations):
            return self.relations.attended(pattern, queries, keys)
        relations = tap(self.hook_relations, self.relations.tensor(queries, keys))
        return torch.einsum("bhqk,bqkr->bqhr", pattern, relations)

    def _pattern(self, q: Tensor, keys: Keys, first: int, tap: Tap) -> Tensor:
        """Compute the pattern [batch, head, query, key], for `q` [batch, query, head, width] from position `first`."""
        # Under autocast too, scores are float32, as in the fused kernel.
        scores = keys.map(at_least_float32).dot(at_least_float32(q) * self.scale)
        scores = tap(self.hook_attn_scores, soft_cap(scores, self.cfg.score_cap))
        if self.cfg.relational.score_activation == "softmax" and not tap.wants(self.hook_attn_scores):
            pattern = softmax_reusing(self.mask.hide_in_place(scores, first, keys))  # nothing else holds these scores
        else:
            pattern = self._normalise(scores, self.mask.hidden(first, q.shape[1], keys))
        return tap(self.hook_pattern, pattern.to(q.dtype))

    def _normalise(self, scores: Tensor, hidden: Tensor) -> Tensor:
        """Turn scores [batch, head, query, key] into a pattern: by a softmax, or the relational heads' activation."""
        pattern = softmax_reusing(scores.masked_fill(hidden, -torch.inf))
        stream = self.cfg.relational
        if not stream.n_heads or stream.score_activation == "softmax":
            return pattern
        activate = ACTIVATIONS[stream.score_activation]
        relational_pattern = activate(scores[:, -stream.n_heads :]).masked_fill(hidden, 0)
        sensory_pattern = pattern[:, : -stream.n_heads]
        return torch.cat([sensory_pattern, relational_pattern], dim=1)


def _sensory_stream(cfg: ModelConfig) -> Stream:
    if cfg.role_filler:
        return RoleFillerStream(cfg)
    return IdentityStream(cfg) if cfg.identity_terms else Stream(cfg, cfg.sensory)


def _score_scale(cfg: ModelConfig) -> float:
    if cfg.score_scale:
        return cfg.score_scale
    if cfg.role_filler:
        filler_width = cfg.d_head // cfg.role_filler.roles
        temperature = cfg.role_filler.temperature or filler_width**0.5
        return 1 / temperature
    return cfg.learned_head_width**-0.5 if cfg.scale_by_width else 1.0


def _join_heads(parts: list[Tensor]) -> Tensor:
    """Concatenate tensors [batch, pos, head, width] along their heads.

    Narrower keys are padded with zeros, which leaves their scores as they were.
    """
    if len(parts) == 1:
        return parts[0]
    width = max(part.shape[-1] for part in parts)
    padded = []
    for part in parts:
        missing = width - part.shape[-1]
        padded.append(F.pad(part, (0, missing)) if missing else part)
    return torch.cat(padded, dim=2)
