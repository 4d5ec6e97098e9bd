"""A layer's heads, sensory and relational, behind one set of hooks."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from interp.models.config import ModelConfig
from interp.models.nn.graph_filter import GraphFilter
from interp.models.nn.identity import IdentityStream
from interp.models.nn.kernels import ACTIVATIONS, fuses_relational_heads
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

QUERY_BLOCK = 128


class Attention(nn.Module):
    """The heads of one layer. `output_norm` is the block's norm of their joint output, where it has one."""

    def __init__(self, cfg: ModelConfig, layer: int, output_norm: Norm | None = None) -> None:
        super().__init__()
        self.cfg, window = cfg, cfg.window_of(layer)
        self.mask = Mask(cfg.masked, window.size if window else None)
        self._output_norm = (output_norm,)  # in a tuple, so that torch does not list it here as well
        self.scale = _score_scale(cfg) / (layer + 1 if cfg.scale_by_depth else 1)
        self.sensory = _sensory_stream(cfg) if cfg.sensory.n_heads else None
        self.relational = Stream(cfg, cfg.relational) if cfg.relational.n_heads else None
        self.relations = Relations(cfg) if cfg.n_relations else None
        self.filter = None
        if cfg.graph_filter and (cfg.graph_filter.layers == "all" or layer % 2 == 0):
            self.filter = GraphFilter(cfg.graph_filter, cfg.n_heads)
        rotary = window.rotary if window and window.rotary else cfg.rotary
        self.rotary = Rotary(cfg.learned_head_width, rotary) if cfg.positions == "rotary" else None
        self.streams = [stream for stream in (self.sensory, self.relational) if stream]
        if cfg.share_attention:
            sensory, relational = self.streams
            sensory.q, sensory.k, sensory.key_dim = relational.q, relational.k, relational.key_dim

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
        """What each position asks."""
        queries, stream = {}, self.sensory
        if isinstance(stream, RoleFillerStream):
            sites = self.hook_role_match, self.hook_role_target, self.hook_role_output
            match, queries["target"], queries["output"] = map(stream.role, map(tap, sites, stream.choices(x)))
            q = bind(match, stream.fillers(x))
        else:
            q = _join_heads([stream.queries(x) for stream in self.streams])
        queries["q"] = tap(self.hook_rot_q, self._for_scores("q", tap(self.hook_q, q), positions))
        if self.relations:
            queries["relation"] = tap(self.hook_relation_q, self.relations.queries(x))
        return queries

    def state(self, x: Tensor, symbols: Tensor | None, positions: Tensor, tap: Tap) -> PerPosition:
        """What each position offers to later ones."""
        k = tap(self.hook_k, _join_heads([stream.keys(x) for stream in self.streams]))
        values = [self.sensory.values(x)] if self.sensory else []
        if self.relational:
            shape = (*x.shape[:2], self.relational.n_heads, self.cfg.d_head)
            values.append(x.new_zeros(shape) if symbols is None else self.relational.values(symbols))
        v = tap(self.hook_v, _join_heads(values))
        state = {"k": tap(self.hook_rot_k, self._for_scores("k", k, positions)), "v": v}
        if self.relations:
            state["relation"] = tap(self.hook_relation_k, self.relations.keys(x))
        return state

    def attend(self, queries: PerPosition, state: dict[str, Keys], pair_values: PairValues | None, tap: Tap) -> Tensor:
        """Each head's output z. The queries are those of the last positions in `state`."""
        z = self._filtered(queries, state, tap) if self.filter else self._mix(queries, state, pair_values, tap)
        if self.hook_filler:
            z = bind(queries["output"], tap(self.hook_filler, unbind(z, queries["target"])))
        return tap(self.hook_z, z)

    def _exposed(self, tap: Tap) -> bool:
        """Whether a whole query-by-key tensor is wanted."""
        return any(map(tap.wants, (self.hook_attn_scores, self.hook_pattern, self.hook_filter, self.hook_relations)))

    def _mix(self, queries: PerPosition, state: dict[str, Keys], pair_values: PairValues | None, tap: Tap) -> Tensor:
        """Sensory heads go through torch's fused kernel where it applies, and the rest a block of queries at a time."""
        exposed = self._exposed(tap)
        fusable = not (exposed or self.cfg.score_cap) and state["k"].past is None
        n_fused = self.cfg.sensory.n_heads if fusable else 0
        outputs = []
        if n_fused:
            q, v = queries["q"][:, :, :n_fused], state["v"].own[:, :, :n_fused]
            outputs.append(fused_attention(q, state["k"].heads_before(n_fused), v, self.scale, self.mask))
        if n_fused < self.cfg.n_heads:
            queries = {**queries, "q": queries["q"][:, :, n_fused:]}
            state = {**state, "k": state["k"].heads_from(n_fused), "v": state["v"].heads_from(n_fused)}
            if not (fusable and pair_values is None and self._fuses_relational_heads(queries["q"].device)):
                mixed, *relations = self._by_query_blocks(queries, state, pair_values, exposed, tap)
            elif self.relations:
                mixed, *relations = self.relations.fused(queries, state, self.scale, self.mask)
            else:
                mixed, relations = fused_attention(queries["q"], state["k"], state["v"].own, self.scale, self.mask), []
            if self.relations and relations:
                n_sensory = self.cfg.sensory.n_heads - n_fused
                relation_term = tap(self.hook_z_relation, self.relations.write(relations[0]))
                symbol_term = tap(self.hook_z_symbol, mixed[:, :, n_sensory:])
                outputs += [mixed[:, :, :n_sensory], relation_term + symbol_term]
            else:
                outputs.append(mixed)
        return _join_heads(outputs)

    def _fuses_relational_heads(self, device: torch.device) -> bool:
        """The fused kernel is a softmax and a sum of values, so relations fit it only while they are linear."""
        stream = self.cfg.relational
        linear = self.relations is None or (self.cfg.splits_relations and stream.relation_activation == "identity")
        return linear and stream.score_activation == "softmax" and fuses_relational_heads(device)

    def _filtered(self, queries: PerPosition, state: dict[str, Keys], tap: Tap) -> Tensor:
        """`H·V`, as `A·(A·V)` unless `H` is wanted. The second step needs `A·V` at the earlier positions too."""
        assert self.filter is not None
        keys, values, n_queries = state["k"], state["v"], queries["q"].shape[1]
        first = len(keys) - n_queries
        pattern = self._pattern(queries["q"], keys, first, tap) if self._exposed(tap) else None
        if pattern is not None and tap.wants(self.hook_filter):
            earlier = self._pattern(state["q"].joined()[:, :first], keys, 0, NO_EDITS) if first else pattern[:, :, :0]
            return values.mix(tap(self.hook_filter, self.filter.matrix(pattern, earlier)))

        def mix(q: Tensor, keys: Keys, values: Keys) -> Tensor:
            return self._mix({"q": q}, {"k": keys, "v": values}, None, NO_EDITS)

        def smooth(values: Keys) -> Tensor:
            return mix(queries["q"], keys, values) if pattern is None else values.mix(pattern)

        own = once = smooth(values)
        if first > keys.n_past:
            own = torch.cat([mix(state["q"].first(first).own, keys.first(first), values.first(first)), once], dim=1)
        q, k, v = (state[name].past for name in "qkv")
        past = None if q is None or k is None or v is None else mix(q, Keys(k), Keys(v))  # once for all variants
        return self.filter(values.own[:, -n_queries:], once, smooth(Keys(own, past)))

    def output_weights(self) -> tuple[Tensor, Tensor]:
        """Each head's map into the residual stream, [head, d_head, d_model], and the layer's bias, [d_model].

        A DAT's streams write to separate parts of the residual stream, so a head's map is zero outside its own part.
        """
        outs = [stream.out for stream in self.streams]
        weight = outs[0].weight if len(outs) == 1 else torch.block_diag(*(out.weight for out in outs))
        bias = torch.cat([out.bias_or_zeros() for out in outs])
        return at_least_float32(weight).T.unflatten(0, (self.cfg.n_heads, -1)), bias

    def write(self, z: Tensor, tap: Tap = NO_EDITS) -> Tensor:
        """The heads' joint output, before any norm of it."""
        if not tap.wants(self.hook_result):
            return self._project_out(z)
        weights, bias = self.output_weights()
        by_head = torch.einsum("...hd,hdm->...hm", z, weights)
        if any(is_altered(stream.out) for stream in self.streams):  # what that adds belongs to no one head
            bias = self._project_out(z) - by_head.sum(-2)
        return tap(self.hook_result, by_head).sum(-2) + bias

    def _project_out(self, z: Tensor) -> Tensor:
        parts = z.split([stream.n_heads for stream in self.streams], dim=-2)
        written = [stream.out(part.flatten(-2)) for stream, part in zip(self.streams, parts, strict=True)]
        return written[0] if len(written) == 1 else torch.cat(written, dim=-1)

    def pull_back(self, direction: Tensor) -> tuple[Tensor, Tensor]:
        """(d, c) such that `direction · write(z) = (d * z).sum() + c`."""
        parts = direction.split([stream.out.out_features for stream in self.streams], dim=-1)
        pulled, constant = [], direction.new_zeros(direction.shape[:-1])
        for stream, part in zip(self.streams, parts, strict=True):
            pulled.append(part @ stream.out.weight.to(part.dtype))
            if stream.out.bias is not None:
                constant = constant + (part * stream.out.bias).sum(-1)
        return torch.cat(pulled, dim=-1).unflatten(-1, (self.cfg.n_heads, -1)), constant

    def output_norms(self, z: Tensor) -> Tensor:
        """The length of what each head writes, [..., head], for z [..., head, d_head]."""
        weights, bias = (each.detach().to(z) for each in self.output_weights())
        (norm,), scale = self._output_norm, z.new_ones(())
        if norm is not None and norm.weight is not None:
            scale = norm.scale(z.flatten(-2) @ weights.flatten(0, 1) + bias)
            weights = weights * norm.weight.detach().to(z)
        return torch.einsum("...hd,hde,...he->...h", z, weights @ weights.mT, z).clamp(min=0).sqrt() / scale

    def _for_scores(self, part: str, x: Tensor, positions: Tensor) -> Tensor:
        """Queries or keys, normalised and then rotated, where the model does either."""
        if self.cfg.query_key_norm:
            own = x.split([stream.n_heads for stream in self.streams], dim=-2)
            x = _join_heads([stream.normed(part, each) for stream, each in zip(self.streams, own, strict=True)])
        return self.rotary(x, positions) if self.rotary else x

    def _by_query_blocks(
        self, queries: PerPosition, state: dict[str, Keys], pair_values: PairValues | None, exposed: bool, tap: Tap
    ) -> Sequence[Tensor]:
        """Unless a hook wants a whole query-by-key tensor, only a block of it exists at a time."""
        n_queries = queries["q"].shape[1]
        first = len(state["k"]) - n_queries
        if exposed or n_queries <= QUERY_BLOCK:
            return self._attend_block(queries, state, first, pair_values, tap)
        # Keeping every block for the backward pass would make memory quadratic again.
        run = partial(checkpoint, self._attend_block, use_reentrant=False)
        attend = run if torch.is_grad_enabled() else self._attend_block
        blocks = []
        for start in range(0, n_queries, QUERY_BLOCK):
            end = start + QUERY_BLOCK
            visible = {name: keys.first(first + end) for name, keys in state.items()} if self.cfg.causal else state
            block = {name: part[:, start:end] for name, part in queries.items()}
            blocks.append(attend(block, visible, first + start, pair_values, tap))
        return [torch.cat(parts, dim=1) for parts in zip(*blocks, strict=True)]

    def _attend_block(
        self, queries: PerPosition, state: dict[str, Keys], first: int, pair_values: PairValues | None, tap: Tap
    ) -> tuple[Tensor, ...]:
        """The mixed values, and the attended relations if heads send any, for queries from position `first`."""
        q = queries["q"]
        key_positions = torch.arange(len(state["k"]), device=q.device)
        query_positions = key_positions[first : first + q.shape[1]]
        pattern = tap(self.hook_filter, self._pattern(q, state["k"], first, tap))  # with no filter here, H is A
        n_sensory = q.shape[2] - self.cfg.relational.n_heads

        attended: tuple[Tensor, ...] = ()
        if self.relations:
            linear = self.cfg.splits_relations and self.relations.activation == "identity"
            if linear and not tap.wants(self.hook_relations):
                attended = (self.relations.attended(pattern[:, n_sensory:], queries["relation"], state["relation"]),)
            else:
                relations = tap(self.hook_relations, self.relations.tensor(queries["relation"], state["relation"]))
                if self.cfg.splits_relations:
                    attended = (torch.einsum("bhqk,bqkr->bqhr", pattern[:, n_sensory:], relations),)
                else:  # disrca: each head's relation weights the symbols
                    weighted = pattern[:, n_sensory:] * relations.permute(0, 3, 1, 2)
                    pattern = torch.cat([pattern[:, :n_sensory], weighted], dim=1)

        mixed = state["v"].mix(pattern)
        if pair_values:
            relative = torch.einsum(
                "bhqk,qkhd->bqhd", pattern[:, n_sensory:], pair_values(query_positions, key_positions)
            )
            mixed = mixed + F.pad(relative, (0, 0, n_sensory, 0))
        return mixed, *attended

    def _pattern(self, q: Tensor, keys: Keys, first: int, tap: Tap) -> Tensor:
        # Under autocast too, scores are float32, as in the fused kernel.
        scores = keys.map(at_least_float32).dot(at_least_float32(q) * self.scale)
        scores = tap(self.hook_attn_scores, soft_cap(scores, self.cfg.score_cap))
        if self.cfg.relational.score_activation == "softmax" and not tap.wants(self.hook_attn_scores):
            pattern = self.mask.hide_in_place(scores, first, keys).softmax(-1)  # nothing else holds these scores
        else:
            pattern = self._normalise(scores, self.mask.hidden(first, q.shape[1], keys))
        return tap(self.hook_pattern, pattern.to(q.dtype))

    def _normalise(self, scores: Tensor, hidden: Tensor) -> Tensor:
        pattern = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        stream = self.cfg.relational
        if not stream.n_heads or stream.score_activation == "softmax":
            return pattern
        relational = ACTIVATIONS[stream.score_activation](scores[:, -stream.n_heads :]).masked_fill(hidden, 0)
        return torch.cat([pattern[:, : -stream.n_heads], relational], dim=1)


def _sensory_stream(cfg: ModelConfig) -> Stream:
    if cfg.role_filler:
        return RoleFillerStream(cfg)
    return IdentityStream(cfg) if cfg.identity_terms else Stream(cfg, cfg.sensory)


def _score_scale(cfg: ModelConfig) -> float:
    if cfg.score_scale:
        return cfg.score_scale
    if cfg.role_filler:
        return 1 / (cfg.role_filler.temperature or (cfg.d_head // cfg.role_filler.roles) ** 0.5)
    return cfg.learned_head_width**-0.5 if cfg.scale_by_width else 1.0


def _join_heads(parts: list[Tensor]) -> Tensor:
    """Concatenate along heads. Narrower keys are padded with zeros, which leaves their scores as they were."""
    if len(parts) == 1:
        return parts[0]
    width = max(part.shape[-1] for part in parts)
    return torch.cat(
        [part if part.shape[-1] == width else F.pad(part, (0, width - part.shape[-1])) for part in parts], 2
    )
