"""The one block that every model is made of."""

import torch
from torch import Tensor, nn

from interp.models.config import ModelConfig
from interp.models.nn.attention import Attention, PairValues, PerPosition
from interp.models.nn.keys import Keys
from interp.models.nn.layers import MLP, Norm
from interp.models.nn.sites import AXES, NO_EDITS, RELATIVE_SYMBOL_AXES, Site, Tap
from interp.models.nn.symbols import RelativeSymbols, Retriever


class Block(nn.Module):
    """Attention, a decoder's cross-attention, then an MLP, in three steps: `project`, `attend`, `finish`.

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
        """The residual stream after this block.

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
        return self.finish(x, self.attend(queries, state, past, tap, segments), tap, context)

    def project(
        self, x: Tensor, positions: Tensor, tap: Tap = NO_EDITS, asking: slice = slice(None)
    ) -> tuple[PerPosition, PerPosition]:
        """The queries of the `asking` positions, and the state of all."""
        symbols = None
        if self.hook_symbols and self.symbols and not isinstance(self.symbols, RelativeSymbols):
            symbols = tap(self.hook_symbols, self.symbols(x, positions))  # from the input before its norm
        normed = _call(self.ln1, x, tap) if self.norm_first else x
        if self.attn.filter:  # its second step passes through other positions' attention, so it keeps their queries
            q = self.attn.queries(normed, positions, tap)["q"]
            return {"q": q[:, asking]}, {"q": q, **self.attn.state(normed, symbols, positions, tap)}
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
        """Each head's output. `past` is the state of earlier positions, once a prompt however many variants it has."""
        keys = {name: Keys.of(own, past[name] if past else None, segments) for name, own in state.items()}
        return self.attn.attend(queries, keys, self._pair_values(len(keys["k"]), tap), tap)

    def finish(self, x: Tensor, z: Tensor, tap: Tap = NO_EDITS, context: Tensor | None = None) -> Tensor:
        """Add the heads' outputs `z` to the block's input `x`, and then the MLP's."""
        written = self.attn.write(z, tap)
        middle = x + tap(self.hook_attn_out, _call(self.ln1_post, written, tap) if self.ln1_post else written)
        middle = tap(self.hook_resid_mid, middle if self.norm_first else _call(self.ln1, middle, tap))
        if context is not None:
            middle = self._read_context(middle, context, tap)
        read = tap(self.hook_mlp_in, middle if self.hook_resid_mid else x)  # a parallel block has no middle
        read = tap(self.hook_mlp_normed, _call(self.ln2, read, tap) if self.norm_first else read)
        written = _call(self.mlp, read, tap)
        x = middle + tap(self.hook_mlp_out, _call(self.ln2_post, written, tap) if self.ln2_post else written)
        return tap(self.hook_resid_post, x if self.norm_first else _call(self.ln2, x, tap))

    def _read_context(self, x: Tensor, context: Tensor, tap: Tap) -> Tensor:
        assert self.cross is not None
        assert self.ln_cross is not None
        unused = x.new_empty(0)  # cross-attention encodes no positions
        queries = self.cross.queries(_call(self.ln_cross, x, tap) if self.norm_first else x, unused, tap)
        keys = {name: Keys(own) for name, own in self.cross.state(context, None, unused, tap).items()}
        x = x + tap(self.hook_cross_out, self.cross.write(self.cross.attend(queries, keys, None, tap), tap))
        return tap(self.hook_resid_cross, x if self.norm_first else _call(self.ln_cross, x, tap))

    def _pair_values(self, length: int, tap: Tap) -> PairValues | None:
        symbols, stream = self.symbols, self.attn.relational
        if stream is None or not isinstance(symbols, RelativeSymbols):
            return None
        if tap.wants(self.hook_symbols):
            positions = torch.arange(length, device=symbols.library.device)
            edited = stream.values(tap(self.hook_symbols, symbols.library[symbols.rows(positions, positions)]))
            return lambda queries, keys: edited[queries[:, None], keys]
        by_offset = stream.values(symbols.library)
        return lambda queries, keys: by_offset[symbols.rows(queries, keys)]


def _call(module: nn.Module, x: Tensor, tap: Tap) -> Tensor:
    """A user may have put a module of their own in the place of a norm or the MLP, and it takes no tap."""
    return module(x, tap) if isinstance(module, Norm | MLP) else module(x)
