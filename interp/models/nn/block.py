"""The one block that every model is made of."""

import torch
from torch import Tensor, nn

from interp.models.config import ModelConfig
from interp.models.nn.attention import Attention, PairValues, PerPosition
from interp.models.nn.kept import Kept
from interp.models.nn.keys import Keys
from interp.models.nn.layers import MLP, Norm
from interp.models.nn.sites import AXES, NO_EDITS, RELATIVE_SYMBOL_AXES, Site, Tap
from interp.models.nn.symbols import RelativeSymbols, Retriever


class Block(nn.Module):
    """A block runs attention, a decoder's cross-attention and an MLP, in the steps `project`, `attend` and `finish`.

    Only `attend` looks across positions. The engine runs the other two, which hold nearly all of the
    arithmetic, on just the positions that it has not computed before.
    """

    def __init__(self, cfg: ModelConfig, layer: int, retriever: Retriever | None) -> None:
        super().__init__()
        self.norm_first = cfg.norm_first
        symbol_axes = RELATIVE_SYMBOL_AXES if cfg.relative_symbols else AXES["hook_symbols"]
        self.hook_resid_pre = Site(AXES["hook_resid_pre"])
        self.symbols = retriever
        # On the block, because one retriever usually serves every layer.
        self.hook_symbols = Site(symbol_axes) if cfg.relational.n_heads else None
        self.ln1 = Norm(cfg, present=cfg.norm_inputs)
        self.ln1_post = Norm(cfg) if cfg.norm_outputs else None
        self.attn = Attention(cfg, layer, self.ln1_post)
        self.hook_attn_out = Site(AXES["hook_attn_out"])
        self.hook_resid_mid = None if cfg.parallel else Site(AXES["hook_resid_mid"])
        self.ln_cross = Norm(cfg) if cfg.cross else None
        self.cross = Attention(cfg.of_cross_attention(), layer) if cfg.cross else None
        self.hook_cross_out = Site(AXES["hook_cross_out"]) if cfg.cross else None
        self.hook_resid_cross = Site(AXES["hook_resid_cross"]) if cfg.cross else None
        self.hook_mlp_in = Site(AXES["hook_mlp_in"])
        self.ln2 = Norm(cfg, present=cfg.norm_inputs)
        self.hook_mlp_normed = Site(AXES["hook_mlp_normed"])
        self.mlp = MLP(cfg)
        self.ln2_post = Norm(cfg) if cfg.norm_outputs else None
        self.hook_mlp_out = Site(AXES["hook_mlp_out"])
        self.hook_resid_post = Site(AXES["hook_resid_post"])

    def forward(
        self,
        x: Tensor,
        positions: Tensor,
        past: PerPosition | None = None,
        tap: Tap = NO_EDITS,
        context: Tensor | None = None,
        segments: Tensor | None = None,
    ) -> Tensor:
        """Compute the residual stream after this block.

        Args:
            x: The residual stream before it, [batch, pos, d_model].
            positions: Each position's index in its prompt: [pos], or [batch, pos] where prompts are padded.
            past: The state of earlier positions, as `project` gave it.
            tap: The edits of this pass.
            context: What cross-attention reads.
            segments: [prompt, key]. Attention stays within each: see `Keys`.
        """
        x = tap(self.hook_resid_pre, x)
        queries, state = self.project(x, positions, tap)
        z = self.attend(queries, state, past, tap, segments)
        return self.finish(x, z, tap, context)

    def step(self, x: Tensor, positions: Tensor, kept: Kept, layer: int, tap: Tap, segments: Tensor | None) -> Tensor:
        """Do what `forward` does, for one new position `x` [row, 1, d_model] after those that are `kept`."""
        x = tap(self.hook_resid_pre, x)
        queries, state = self.project(x, positions, tap)
        z = self._attend_to(kept.extend(layer, state, segments), queries, tap)
        return self.finish(x, z, tap)

    def project(
        self, x: Tensor, positions: Tensor, tap: Tap = NO_EDITS, asking: slice = slice(None)
    ) -> tuple[PerPosition, PerPosition]:
        """Compute the queries of the `asking` positions, and the state of all, from `x` [batch, pos, d_model]."""
        symbols = None
        if self.hook_symbols and self.symbols and not isinstance(self.symbols, RelativeSymbols):
            symbols = tap(self.hook_symbols, self.symbols(x, positions))  # from the input before its norm
        normed = _call(self.ln1, x, tap) if self.norm_first else x
        if self.attn.filter:  # its second step passes through other positions' attention, so it keeps their queries
            q = self.attn.queries(normed, positions, tap)["q"]
            state = self.attn.state(normed, symbols, positions, tap)
            return {"q": q[:, asking]}, {"q": q, **state}
        queries = self.attn.queries(normed[:, asking], positions[..., asking], tap)
        return queries, self.attn.state(normed, symbols, positions, tap)

    def attend(
        self,
        queries: PerPosition,
        state: PerPosition,
        past: PerPosition | None = None,
        tap: Tap = NO_EDITS,
        segments: Tensor | None = None,
    ) -> Tensor:
        """Compute the heads' outputs z, [batch, query, head, d_head].

        `past` is the state of earlier positions. It has one row for a prompt, however many variants that has.
        """
        keys = {}
        for name, later in state.items():
            earlier = past[name] if past else None
            keys[name] = Keys.of(later, earlier, segments)
        return self._attend_to(keys, queries, tap)

    def _attend_to(self, keys: dict[str, Keys], queries: PerPosition, tap: Tap) -> Tensor:
        pair_values = self._pair_values(len(keys["k"]), tap)
        return self.attn.attend(queries, keys, pair_values, tap)

    def finish(self, x: Tensor, z: Tensor, tap: Tap = NO_EDITS, context: Tensor | None = None) -> Tensor:
        """Add the heads' outputs `z` to the block's input `x` [batch, pos, d_model], and then the MLP's output."""
        written = self.attn.write(z, tap)
        if self.ln1_post:
            written = _call(self.ln1_post, written, tap)
        middle = x + tap(self.hook_attn_out, written)
        if not self.norm_first:
            middle = _call(self.ln1, middle, tap)
        middle = tap(self.hook_resid_mid, middle)
        if context is not None:
            middle = self._read_context(middle, context, tap)

        mlp_input = middle if self.hook_resid_mid else x  # a parallel block has no middle
        mlp_input = tap(self.hook_mlp_in, mlp_input)
        if self.norm_first:
            mlp_input = _call(self.ln2, mlp_input, tap)
        mlp_input = tap(self.hook_mlp_normed, mlp_input)
        written = _call(self.mlp, mlp_input, tap)
        if self.ln2_post:
            written = _call(self.ln2_post, written, tap)
        x = middle + tap(self.hook_mlp_out, written)
        if not self.norm_first:
            x = _call(self.ln2, x, tap)
        return tap(self.hook_resid_post, x)

    def _read_context(self, x: Tensor, context: Tensor, tap: Tap) -> Tensor:
        """Add to `x` what cross-attention reads from `context`. Both are [batch, pos, d_model]."""
        assert self.cross is not None
        assert self.ln_cross is not None
        no_positions = x.new_empty(0)  # cross-attention encodes none
        normed = _call(self.ln_cross, x, tap) if self.norm_first else x
        queries = self.cross.queries(normed, no_positions, tap)
        state = self.cross.state(context, None, no_positions, tap)
        keys = {name: Keys(part) for name, part in state.items()}
        z = self.cross.attend(queries, keys, None, tap)
        x = x + tap(self.hook_cross_out, self.cross.write(z, tap))
        if not self.norm_first:
            x = _call(self.ln_cross, x, tap)
        return tap(self.hook_resid_cross, x)

    def _pair_values(self, length: int, tap: Tap) -> PairValues | None:
        """Return a look-up of the relational heads' values, if the symbols depend on both the query and the key."""
        retriever = self.symbols
        stream = self.attn.relational
        if stream is None or not isinstance(retriever, RelativeSymbols):
            return None
        if tap.wants(self.hook_symbols):
            positions = torch.arange(length, device=retriever.library.device)
            symbols = retriever.library[retriever.rows(positions, positions)]
            symbols = tap(self.hook_symbols, symbols)
            by_pair = stream.values(symbols)
            return lambda queries, keys: by_pair[queries[:, None], keys]
        by_offset = stream.values(retriever.library)
        return lambda queries, keys: by_offset[retriever.rows(queries, keys)]


def _call(module: nn.Module, x: Tensor, tap: Tap) -> Tensor:
    """Call a norm or the MLP. A user may have put a module of their own in its place, which takes no tap."""
    return module(x, tap) if isinstance(module, Norm | MLP) else module(x)
