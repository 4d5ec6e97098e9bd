"""An embedding and blocks: a whole language or vision model but for its output, or half of an encoder-decoder."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from interp.models.config import ImageConfig, ModelConfig
from interp.models.nn.block import Block
from interp.models.nn.kept import Kept
from interp.models.nn.layers import Linear, sinusoids
from interp.models.nn.sites import AXES, NO_EDITS, Site, StepTap, Tap
from interp.models.nn.sixteen_bits import at_least_float32
from interp.models.nn.symbols import Retriever, build_retrievers


class Patches(nn.Module):
    """An image is embedded as a class token, and then its patches row by row."""

    def __init__(self, image: ImageConfig, d_model: int) -> None:
        super().__init__()
        self.size = image.patch_height, image.patch_width
        width = image.channels * image.patch_height * image.patch_width
        self.before = nn.LayerNorm(width)
        self.project = Linear(width, d_model)
        self.after = nn.LayerNorm(d_model)
        self.class_token = nn.Parameter(torch.randn(1, 1, d_model))

    def forward(self, images: Tensor) -> Tensor:
        """Embed images [batch, channel, height, width] as [batch, pos, d_model]."""
        patch_height, patch_width = self.size
        grid = images.unflatten(3, (-1, patch_width)).unflatten(2, (-1, patch_height))
        grid = grid.permute(0, 2, 4, 3, 5, 1)  # [batch, row, column, height, width, channel]
        patches = grid.flatten(3).flatten(1, 2)
        patches = self.before(patches)
        patches = self.project(patches)
        patches = self.after(patches)
        class_tokens = self.class_token.expand(len(images), -1, -1)
        return torch.cat([class_tokens, patches], dim=1)


class Stack(nn.Module):
    def build(self, cfg: ModelConfig, retriever: Retriever | None = None) -> "Stack":
        """Make the embedding and the blocks. `retriever` is another stack's, for this one to share.

        This is not `__init__`, so that a model can either be a stack or hold two.
        """
        self.embedding_scale = cfg.embedding_scale
        self.document_start = cfg.document_start
        self.embed: nn.Module
        if cfg.image:
            self.embed = Patches(cfg.image, cfg.d_model)
        elif cfg.d_input:
            self.embed = Linear(cfg.d_input, cfg.d_model)
        else:
            self.embed = nn.Embedding(cfg.d_vocab, cfg.d_model)
        self.pos_embed = nn.Embedding(cfg.n_ctx, cfg.d_model) if cfg.positions == "learned" else None
        self.hook_embed = Site(AXES["hook_embed"])
        self.hook_pos_embed = Site(AXES["hook_pos_embed"]) if cfg.positions != "rotary" else None
        retrievers = [retriever] * cfg.n_layers if retriever else build_retrievers(cfg)
        blocks = [Block(cfg, layer, retrievers[layer]) for layer in range(cfg.n_layers)]
        # Typed as what it holds, which ModuleList cannot express.
        self.blocks: Sequence[Block] = nn.ModuleList(blocks)  # type: ignore[assignment]
        return self

    def add_positions(self, x: Tensor, positions: Tensor, tap: Tap = NO_EDITS) -> Tensor:
        """Make the first residual stream from embeddings [batch, pos, d_model]: scale them, and add the positions."""
        x = at_least_float32(x)
        if self.embedding_scale != 1:
            x = x * self.embedding_scale
        x = tap(self.hook_embed, x)
        if self.hook_pos_embed is None:
            return x
        encoded = self.pos_embed(positions) if self.pos_embed else sinusoids(positions, x.shape[-1])
        return x + tap(self.hook_pos_embed, encoded.to(x.dtype).expand_as(x))

    def segments(self, tokens: Tensor | None, padding: Tensor | None) -> Tensor | None:
        """Number the stretches that attention stays within, [batch, pos]: a token's document, or −1 at the padding."""
        documents = None
        if self.document_start is not None and tokens is not None:
            documents = (tokens == self.document_start).cumsum(-1)
        if padding is None:
            return documents
        return torch.where(padding, -1, 0 if documents is None else documents)

    def residual(
        self,
        inputs: Tensor,
        tap: Tap = NO_EDITS,
        context: Tensor | None = None,
        padding: Tensor | None = None,
        stop_at_layer: int | None = None,
        start_at_layer: int | None = None,
    ) -> Tensor:
        """Compute the residual stream [batch, pos, d_model] after the last block, or before block `stop_at_layer`.

        With `start_at_layer`, `inputs` is the residual stream before that block. `padding` is [batch, pos], and
        `Block.forward` describes `tap` and `context`.
        """
        embeds = start_at_layer is None
        x = self.embed(inputs) if embeds else inputs
        segments = self.segments(inputs if embeds else None, padding)
        positions = torch.arange(x.shape[1], device=x.device) if padding is None else padded_positions(padding)
        if embeds:
            x = self.add_positions(x, positions, tap)
        for block in list(self.blocks)[start_at_layer:stop_at_layer]:
            x = block(x, positions, tap=tap, context=context, segments=segments)
        return x

    def step(self, tokens: Tensor, padding: Tensor | None, kept: Kept, tap: Tap) -> Tensor:
        """Run the last of `tokens` [row, pos] after those that are `kept`, and give its residual [row, d_model]."""
        tap = StepTap(tap)
        segments = self.segments(tokens, padding)
        positions = last_positions(tokens, padding)
        x = self.add_positions(self.embed(tokens[:, -1:]), positions, tap)
        for layer, block in enumerate(self.blocks):
            x = block.step(x, positions, kept, layer, tap, segments)
        kept.advance()
        return x[:, 0]


def last_positions(tokens: Tensor, padding: Tensor | None) -> Tensor:
    """Give the index of each row's last token in its own text: [row, 1], or [1] if there is no padding."""
    if padding is None:
        return tokens.new_full((1,), tokens.shape[1] - 1)
    return padded_positions(padding)[:, -1:]


def padded_positions(padding: Tensor) -> Tensor:
    """Count each prompt's positions from its own first token. `padding` and the result are [batch, pos]."""
    tokens_so_far = (~padding).cumsum(-1)
    return (tokens_so_far - 1).clamp(min=0)
