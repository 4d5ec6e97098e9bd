"""A hooked language model: embed, blocks, unembed."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from transformer_lens import ActivationCache

from interp.errors import InterpError
from interp.models.block import Block
from interp.models.config import ModelConfig
from interp.models.hooked import StrictRootModule
from interp.models.layers import Linear, Norm
from interp.models.origin import Origin
from interp.models.sites import NO_EDITS, Site, Tap
from interp.models.symbols import build_retrievers
from interp.text import Tokenizer, decode, encode

Tokens = Tensor | np.ndarray | str | Sequence[Any]


class Cache(ActivationCache):
    """Activations by hook name, with the ids that produced them in `tokens`."""

    def __init__(
        self, activations: dict[str, Tensor], model: "HookedModel", tokens: Tensor, batched: bool, sliced: bool
    ) -> None:
        super().__init__(activations, model, has_batch_dim=batched)
        self.tokens = self.input_ids = tokens
        self.owner = model  # `model` again, under a name that TransformerLens has not given another type
        self.sliced = sliced  # some positions were left out


class HookedModel(StrictRootModule):
    """A language model whose activations can all be read and written. Get one from `interp.load`."""

    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self._cfg = cfg
        self.origin = Origin("model")
        self.find_tokenizer: Callable[[], Tokenizer | None] | None = None
        self.embed = nn.Embedding(cfg.d_vocab, cfg.d_model)
        self.pos_embed = nn.Embedding(cfg.n_ctx, cfg.d_model) if cfg.positions == "learned" else None
        # Typed as what it holds, which ModuleList cannot express.
        self.blocks: Sequence[Block] = nn.ModuleList(  # type: ignore[assignment]
            Block(cfg, layer, retriever) for layer, retriever in enumerate(build_retrievers(cfg))
        )
        self.ln_final = Norm(cfg)
        self.unembed = Linear(cfg.d_model, cfg.d_vocab, bias=False)
        if cfg.tie_embeddings:
            self.unembed.weight = self.embed.weight
        self.setup()

    @property
    def cfg(self) -> ModelConfig:
        return self._cfg.model_copy(update={"device": str(self.device)})

    @property
    def device(self) -> torch.device:
        return self.embed.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.embed.weight.dtype

    @property
    def n_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """A `transformers` tokenizer, fetched on first use, since raw ids need none."""
        tokenizer = self.find_tokenizer() if self.find_tokenizer else None
        if tokenizer is None:
            raise InterpError(
                f"{self.origin.name} has no tokenizer. Give it token ids, "
                "save a tokenizer in its folder, or pass one: interp.load(model, tokenizer=...)."
            )
        return tokenizer

    def forward(self, tokens: Tokens) -> Tensor:
        """Logits [batch, pos, vocab] for token ids or text."""
        return self.unembed(self.ln_final(self.residual(self.to_tokens(tokens))))

    def embed_tokens(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x = self.embed(tokens)
        return x if self.pos_embed is None else x + self.pos_embed(positions)

    def residual(self, tokens: Tensor, tap: Tap = NO_EDITS) -> Tensor:
        """The residual stream after the last block."""
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        x = self.embed_tokens(tokens, positions)
        for block in self.blocks:
            x = block(x, positions, tap=tap)
        return x

    def run_with_cache(self, tokens: Tokens, **options: Any) -> tuple[Tensor, Cache]:  # type: ignore[override]
        """Logits and activations. Takes TransformerLens's `names_filter`, `pos_slice`, `remove_batch_dim`, `device`."""
        ids = self.to_tokens(tokens)
        logits, activations = super().run_with_cache(ids, **options)
        batched, sliced = not options.get("remove_batch_dim"), options.get("pos_slice") is not None
        return logits, Cache(activations, self, ids, batched, sliced)

    def to_tokens(self, text: Tokens, prepend_bos: bool = False) -> Tensor:
        """Checked ids [batch, pos] from a text, a list of texts, or ids. No BOS is added unless asked for."""
        rows: Any = [text] if isinstance(text, str) else text
        if isinstance(rows, Sequence) and rows and all(isinstance(row, str) for row in rows):
            rows = [encode(self.tokenizer, row, prepend_bos) for row in rows]
        elif prepend_bos:
            raise InterpError("prepend_bos applies to text. Token ids are used as they are.")
        tokens = _as_matrix(rows)
        self.require_fit(tokens.shape[1], int(tokens.min()), int(tokens.max()))
        return tokens.to(self.device, torch.long)

    def to_str_tokens(self, text: Tokens, prepend_bos: bool = False) -> list[str]:
        """The text of each token of one prompt."""
        tokens = self.to_tokens(text, prepend_bos)
        if len(tokens) != 1:
            raise InterpError(f"to_str_tokens takes one prompt, not {len(tokens)}.")
        return [decode(self.tokenizer, [index]) for index in tokens[0].tolist()]

    def require_fit(self, length: int, lowest: int = 0, highest: int = 0) -> None:
        """Refuse a prompt that is too long, or whose lowest or highest id is outside the vocabulary."""
        cfg, name = self._cfg, self.origin.name
        if length > cfg.max_length:
            raise InterpError(
                f"A prompt of {length} tokens is too long: {name} takes at most {cfg.max_length}. "
                "Use fewer shots or a shorter text."
            )
        if lowest < 0 or highest >= cfg.d_vocab:
            raise InterpError(
                f"Token id {lowest if lowest < 0 else highest} is out of range: {name} has ids 0 to "
                f"{cfg.d_vocab - 1}. Check that the ids come from this model's tokenizer."
            )

    def sites(self, name: str) -> list[Site]:
        """Each layer's site of one name, such as `attn.hook_z`."""
        return [
            cast(Site, self.hook_dict[each])
            for each in self.match([f"blocks.{n}.{name}" for n in range(len(self.blocks))])
        ]

    def n_units(self, name: str) -> int:
        """How many heads or relations that site has, or 1."""
        axes, cfg = self.sites(name)[0].axes, self._cfg
        if name.endswith(("z_relation", "z_symbol")):
            return cfg.relational.n_heads
        return cfg.n_heads if "head" in axes else cfg.n_relations if "relation" in axes else 1

    def fingerprint(self) -> str:
        """A checksum of the configuration and weights, the same on every device."""
        digest = hashlib.sha256(self._cfg.model_dump_json(exclude_defaults=True).encode())
        for parameter in self.parameters():
            digest.update(parameter.detach().cpu().contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()[:16]


def _as_matrix(rows: Any) -> Tensor:
    if isinstance(rows, Sequence) and rows and isinstance(rows[0], Sequence):
        lengths = sorted({len(row) for row in rows})
        if len(lengths) > 1:
            # With padding, logits[:, -1] or a hook's position would silently mean another token in some rows.
            raise InterpError(
                f"These prompts differ in length ({lengths[0]} to {lengths[-1]} tokens), and models never pad. "
                "Run each length on its own. The analyses accept mixed lengths."
            )
    try:
        tokens = torch.atleast_2d(torch.as_tensor(rows))
    except (TypeError, ValueError, RuntimeError):
        raise InterpError(f"Expected text or token ids, not {type(rows).__name__}.") from None
    if not tokens.numel():
        raise InterpError("The prompt is empty. Give at least one token.")
    if tokens.ndim != 2 or tokens.is_floating_point() or tokens.dtype == torch.bool:
        raise InterpError(f"Expected integer token ids [batch, pos], not {tokens.dtype} {list(tokens.shape)}.")
    return tokens
