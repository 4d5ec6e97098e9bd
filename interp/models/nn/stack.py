"""An embedding and blocks: a whole language or vision model but for its output, or half of an encoder-decoder."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from interp.models.config import ImageConfig, ModelConfig
from interp.models.nn.block import Block
from interp.models.nn.layers import Linear, sinusoids
from interp.models.nn.sites import AXES, NO_EDITS, Site, Tap
from interp.models.nn.sixteen_bits import at_least_float32
from interp.models.nn.symbols import Retriever, build_retrievers


class Patches(nn.Module):
    """A class token, then the image's patches row by row."""

    def __init__(self, image: ImageConfig, d_model: int) -> None:
        super().__init__()
        self.size = image.patch_height, image.patch_width
        width = image.channels * image.patch_height * image.patch_width
        self.before, self.project, self.after = nn.LayerNorm(width), Linear(width, d_model), nn.LayerNorm(d_model)
        self.class_token = nn.Parameter(torch.randn(1, 1, d_model))

    def forward(self, images: Tensor) -> Tensor:
        cut = images.unflatten(3, (-1, self.size[1])).unflatten(2, (-1, self.size[0]))
        patches = self.after(self.project(self.before(cut.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2))))
        return torch.cat([self.class_token.expand(len(images), -1, -1), patches], dim=1)


class Stack(nn.Module):
    def build(self, cfg: ModelConfig, retriever: Retriever | None = None) -> "Stack":
        """Not `__init__`, so that a model can be a stack or hold two. `retriever` is another stack's, to share."""
        self.embedding_scale, self.document_start = cfg.embedding_scale, cfg.document_start
        self.embed: nn.Module
        if cfg.image:
            self.embed = Patches(cfg.image, cfg.d_model)
        else:
            self.embed = Linear(cfg.d_input, cfg.d_model) if cfg.d_input else nn.Embedding(cfg.d_vocab, cfg.d_model)
        self.pos_embed = nn.Embedding(cfg.n_ctx, cfg.d_model) if cfg.positions == "learned" else None
        self.hook_embed = Site(AXES["hook_embed"])
        self.hook_pos_embed = Site(AXES["hook_pos_embed"]) if cfg.positions != "rotary" else None
        retrievers = [retriever] * cfg.n_layers if retriever else build_retrievers(cfg)
        # Typed as what it holds, which ModuleList cannot express.
        self.blocks: Sequence[Block] = nn.ModuleList(  # type: ignore[assignment]
            Block(cfg, layer, each) for layer, each in enumerate(retrievers)
        )
        return self

    def add_positions(self, x: Tensor, positions: Tensor, tap: Tap = NO_EDITS) -> Tensor:
        """The first residual stream, from the output of `embed`: scaled where the model does that, plus positions."""
        x = at_least_float32(x)
        x = tap(self.hook_embed, x if self.embedding_scale == 1 else x * self.embedding_scale)
        if self.hook_pos_embed is None:
            return x
        encoded = self.pos_embed(positions) if self.pos_embed else sinusoids(positions, x.shape[-1])
        return x + tap(self.hook_pos_embed, encoded.to(x.dtype).expand_as(x))

    def segments(self, tokens: Tensor | None, padding: Tensor | None) -> Tensor | None:
        """[batch, pos]: −1 at the padding, and each token's document in a model whose attention stays within one."""
        documents = (
            None if self.document_start is None or tokens is None else (tokens == self.document_start).cumsum(-1)
        )
        return documents if padding is None else torch.where(padding, -1, 0 if documents is None else documents)

    def residual(
        self,
        inputs: Tensor,
        tap: Tap = NO_EDITS,
        context: Tensor | None = None,
        padding: Tensor | None = None,
        stop_at_layer: int | None = None,
        start_at_layer: int | None = None,
    ) -> Tensor:
        """The residual stream after the last block, or before block `stop_at_layer`. `Block.forward` has the rest.

        With `start_at_layer`, `inputs` is the residual stream before that block.
        """
        x = self.embed(inputs) if start_at_layer is None else inputs
        segments = self.segments(inputs if start_at_layer is None else None, padding)
        if padding is None:
            positions = torch.arange(x.shape[1], device=x.device)
        else:  # each prompt counts from its own first token
            positions = ((~padding).cumsum(-1) - 1).clamp(min=0)
        x = self.add_positions(x, positions, tap) if start_at_layer is None else x
        for block in list(self.blocks)[start_at_layer:stop_at_layer]:
            x = block(x, positions, tap=tap, context=context, segments=segments)
        return x
