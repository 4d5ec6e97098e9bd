"""A hooked encoder-decoder."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from interp.errors import InterpError, require_choice
from interp.models.alterations import require_called
from interp.models.config import ModelConfig
from interp.models.inputs import AnyPrompt, Input
from interp.models.model import HookedModel
from interp.models.nn.attention import Attention
from interp.models.nn.block import Block
from interp.models.nn.sites import NO_EDITS, Tap
from interp.models.nn.stack import Stack
from interp.models.text import Ids
from interp.models.tokens import as_ids, require_ids

STACKS = ("encoder", "decoder", "cross")
_ARROW = "->"


class EncoderDecoder(HookedModel):
    """Hooks are under `encoder.` and `decoder.`. Heads, layers and positions count within one `stack` at a time."""

    form = "an encoder-decoder"
    reads_text = False
    stack = "encoder"

    def build(self, cfg: ModelConfig, retriever: object = None) -> Stack:
        assert cfg.encoder is not None
        self._encoder_cfg = cfg.encoder
        self.encoder = Stack().build(cfg.encoder)
        shared = cfg.symbols and cfg.symbols == cfg.encoder.symbols and cfg.symbols.shared == "retriever"
        self.decoder = Stack().build(cfg, self.encoder.blocks[0].symbols if shared else None)
        return self

    def within(self, stack: str | None) -> HookedModel:
        if not stack or stack == self.stack:
            return self
        require_choice("stack", stack, STACKS)
        view = copy.copy(self)
        view.stack = stack
        return view

    @property
    def cfg(self) -> ModelConfig:
        """Of the chosen stack."""
        chosen = {"encoder": self._encoder_cfg, "decoder": self._cfg, "cross": self._cfg.of_cross_attention()}
        return chosen[self.stack].model_copy(update={"device": str(self.device)})

    @property
    def blocks(self) -> Sequence[Block]:  # type: ignore[override]
        return (self.encoder if self.stack == "encoder" else self.decoder).blocks

    @property
    def embeddings(self) -> tuple[nn.Module, nn.Embedding | None]:
        stack = self.encoder if self.stack == "encoder" else self.decoder
        return stack.embed, stack.pos_embed

    @property
    def attentions(self) -> list[Attention]:
        return [block.cross if block.cross and self.stack == "cross" else block.attn for block in self.blocks]

    @property
    def read_positions(self) -> Ids | None:
        return None if self.stack == "encoder" else (-1,)

    def hook_name(self, layer: int, name: str) -> str:
        if self.stack == "cross":
            name = name.replace("attn.", "cross.").replace("hook_attn_out", "hook_cross_out")
        return f"{'encoder' if self.stack == 'encoder' else 'decoder'}.{super().hook_name(layer, name)}"

    def forward(self, *inputs: Any, **options: Any) -> Tensor:
        """Logits [batch, target position, vocab] for `(source, target)`: ids, or vectors where the model takes them."""
        self.refuse_run_options(options)
        require_called(self)
        return self.to_logits(self._decode(self.prepare(*inputs), NO_EDITS))

    def to_tokens(self, text: Any, prepend_bos: bool | None = None) -> Tensor:
        raise self._refuse()

    def prepare(self, *inputs: Any) -> tuple[Tensor, ...]:
        parts = inputs[0] if len(inputs) == 1 and isinstance(inputs[0], tuple) else inputs
        if len(parts) != 2 or any(isinstance(part, str) for part in parts):
            raise self._refuse()
        source = self._checked(parts[0], self._encoder_cfg, "source")
        target = self._checked(parts[1], self._cfg, "target")
        if len(source) != len(target):
            raise InterpError(f"There are {len(source)} sources and {len(target)} targets. Give one of each a prompt.")
        return source, target

    def final(self, inputs: Sequence[Tensor], tap: Tap = NO_EDITS) -> Tensor:
        return self.read_at(self._decode(inputs, tap), tap)

    def prompt(self, *arrays: np.ndarray, text: str = "") -> AnyPrompt:
        if not text and all(array.ndim == 1 for array in arrays):
            text = f" {_ARROW} ".join(" ".join(map(str, array)) for array in arrays)
        return Input.of(arrays, len(arrays[self.stack != "encoder"]), text)

    def parse_prompt(self, text: str, folder: Path, bos: bool | None) -> AnyPrompt:
        """Such as `5 3 9 -> 0 1`: the source's ids, and the target's so far."""
        try:
            source, target = ([int(word) for word in side.split()] for side in text.split(_ARROW))
        except ValueError:
            raise InterpError(
                f"{text[:60]!r} is not a source and a target. Write their ids like 5 3 9 -> 0 1."
            ) from None
        return self.split(self.prepare(source, target))[0]

    def position_labels(self, prompt: AnyPrompt) -> list[str]:
        assert isinstance(prompt, Input)
        rows = prompt.arrays[self.stack != "encoder"]
        return [str(row) if rows.ndim == 1 else f"at {index}" for index, row in enumerate(rows)]

    def _decode(self, inputs: Sequence[Tensor], tap: Tap) -> Tensor:
        return self.decoder.residual(inputs[1], tap, context=self.encoder.residual(inputs[0], tap))

    def _checked(self, given: Any, cfg: ModelConfig, side: str) -> Tensor:
        name = f"the {side} of {self.origin.name}"
        if not cfg.d_input:
            ids = as_ids(given, name)
            require_ids(cfg, name, ids.shape[1], int(ids.min()), int(ids.max()))
            return ids.to(self.device, torch.long)
        vectors = torch.as_tensor(given)
        if vectors.ndim != 3 or vectors.shape[2] != cfg.d_input or not vectors.numel():
            raise InterpError(f"Expected vectors [batch, pos, {cfg.d_input}] as {name}, not {list(vectors.shape)}.")
        require_ids(cfg, name, vectors.shape[1])
        return vectors.to(self.device, self.activation_dtype)

    def _refuse(self) -> InterpError:
        return InterpError(f"{self.origin.name} is an encoder-decoder. Give it two rows of ids: (source, target).")
