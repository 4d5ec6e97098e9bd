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
    """This model's hooks are under `encoder.` and `decoder.`. Heads, layers and positions count within one `stack`."""

    form = "an encoder-decoder"
    reads_text = False
    stack = "encoder"

    def build(self, cfg: ModelConfig, retriever: object = None) -> Stack:
        assert cfg.encoder is not None
        self._encoder_cfg = cfg.encoder
        self.encoder = Stack().build(cfg.encoder)
        shares_retriever = cfg.symbols and cfg.symbols == cfg.encoder.symbols and cfg.symbols.shared == "retriever"
        shared_retriever = self.encoder.blocks[0].symbols if shares_retriever else None
        self.decoder = Stack().build(cfg, shared_retriever)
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
        """The configuration of the chosen stack."""
        by_stack = {"encoder": self._encoder_cfg, "decoder": self._cfg, "cross": self._cfg.of_cross_attention()}
        return by_stack[self.stack].model_copy(update={"device": str(self.device)})

    @property
    def _half(self) -> Stack:
        """The half of the model that holds the chosen stack. Cross-attention lies in the decoder."""
        return self.encoder if self.stack == "encoder" else self.decoder

    @property
    def blocks(self) -> Sequence[Block]:  # type: ignore[override]
        return self._half.blocks

    @property
    def embeddings(self) -> tuple[nn.Module, nn.Embedding | None]:
        return self._half.embed, self._half.pos_embed

    @property
    def attentions(self) -> list[Attention]:
        if self.stack == "cross":
            return [block.cross or block.attn for block in self.blocks]
        return [block.attn for block in self.blocks]

    @property
    def read_positions(self) -> Ids | None:
        return None if self.stack == "encoder" else (-1,)

    def hook_name(self, layer: int, name: str) -> str:
        if self.stack == "cross":
            name = name.replace("attn.", "cross.").replace("hook_attn_out", "hook_cross_out")
        half = "encoder" if self.stack == "encoder" else "decoder"
        return f"{half}.{super().hook_name(layer, name)}"

    def forward(self, *inputs: Any, **options: Any) -> Tensor:
        """Compute logits [batch, target position, vocab] from a source and a target, which are ids or vectors."""
        self.refuse_run_options(options)
        require_called(self)
        residual = self._decode(self.prepare(*inputs), NO_EDITS)
        return self.to_logits(residual)

    def to_tokens(self, text: Any, prepend_bos: bool | None = None) -> Tensor:
        raise self._refuse()

    def prepare(self, *inputs: Any) -> tuple[Tensor, ...]:
        is_one_pair = len(inputs) == 1 and isinstance(inputs[0], tuple)
        parts = inputs[0] if is_one_pair else inputs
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
            sides = [" ".join(map(str, ids)) for ids in arrays]
            text = f" {_ARROW} ".join(sides)
        return Input.of(arrays, len(self._side_of_stack(arrays)), text)

    def parse_prompt(self, text: str, folder: Path, bos: bool | None) -> AnyPrompt:
        """Read a prompt such as `5 3 9 -> 0 1`, which gives the source's ids and the target's so far."""
        try:
            source_text, target_text = text.split(_ARROW)
            source = [int(word) for word in source_text.split()]
            target = [int(word) for word in target_text.split()]
        except ValueError:
            raise InterpError(
                f"{text[:60]!r} is not a source and a target. Write their ids like 5 3 9 -> 0 1."
            ) from None
        return self.split(self.prepare(source, target))[0]

    def position_labels(self, prompt: AnyPrompt) -> list[str]:
        assert isinstance(prompt, Input)
        side = self._side_of_stack(prompt.arrays)
        if side.ndim == 1:
            return [str(token) for token in side]
        return [f"at {position}" for position in range(len(side))]

    def _side_of_stack(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """Pick the side of a prompt whose positions the chosen stack has: its source, or its target."""
        source, target = arrays
        return source if self.stack == "encoder" else target

    def _decode(self, inputs: Sequence[Tensor], tap: Tap) -> Tensor:
        source, target = inputs
        encoded = self.encoder.residual(source, tap)
        return self.decoder.residual(target, tap, context=encoded)

    def _checked(self, rows: Any, cfg: ModelConfig, side: str) -> Tensor:
        name = f"the {side} of {self.origin.name}"
        if not cfg.d_input:
            ids = as_ids(rows, name)
            require_ids(cfg, name, ids.shape[1], int(ids.min()), int(ids.max()))
            return ids.to(self.device, torch.long)
        vectors = torch.as_tensor(rows)
        if vectors.ndim != 3 or vectors.shape[2] != cfg.d_input or not vectors.numel():
            raise InterpError(f"Expected vectors [batch, pos, {cfg.d_input}] as {name}, not {list(vectors.shape)}.")
        require_ids(cfg, name, vectors.shape[1])
        return vectors.to(self.device, self.activation_dtype)

    def _refuse(self) -> InterpError:
        return InterpError(f"{self.origin.name} is an encoder-decoder. Give it two rows of ids: (source, target).")
