"""Checking token ids, and the masks that go with them."""

import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from interp.errors import InterpError
from interp.models.config import ModelConfig


def as_ids(rows: Any, reader: str) -> Tensor:
    """Check token ids, and return them as [batch, pos]. `reader` names the model, for the errors."""
    first = rows[0] if isinstance(rows, Sequence) and rows else rows
    if isinstance(first, os.PathLike) or hasattr(first, "getpixel"):
        raise refuse_image(reader)
    if isinstance(first, Sequence) and isinstance(rows, Sequence):
        _require_one_length(rows)
    try:
        tokens = torch.atleast_2d(torch.as_tensor(rows))
    except (TypeError, ValueError, RuntimeError):
        raise InterpError(f"Expected text or token ids, not {type(rows).__name__}.") from None
    if not tokens.numel():
        raise InterpError("The prompt is empty. Give at least one token.")
    if tokens.ndim == 4 or (tokens.ndim == 3 and tokens.is_floating_point()):
        raise refuse_image(reader)
    if tokens.ndim != 2 or tokens.is_floating_point() or tokens.dtype == torch.bool:
        raise InterpError(f"Expected integer token ids [batch, pos], not {tokens.dtype} {list(tokens.shape)}.")
    return tokens


def _require_one_length(rows: Sequence[Any]) -> None:
    """Refuse mixed lengths. If we padded, logits[:, -1] or a hook's position would mean another token in some rows."""
    lengths = sorted({len(row) for row in rows})
    if len(lengths) > 1:
        raise InterpError(
            f"These prompts differ in length ({lengths[0]} to {lengths[-1]} tokens), and models never pad. "
            "Run each length on its own, or pad the ids and give an attention_mask. "
            "The analyses accept mixed lengths."
        )


def as_padding(attention_mask: Any, tokens: Tensor) -> Tensor | None:
    """Mark the padding, [batch, pos], from a mask that is 1 at each token. Return None if there is no padding."""
    if attention_mask is None:
        return None
    expected = f"attention_mask must hold a 0 or a 1 for each token, in the shape {list(tokens.shape)}."
    try:
        mask = torch.atleast_2d(torch.as_tensor(attention_mask, device=tokens.device))
    except (TypeError, ValueError, RuntimeError):
        raise InterpError(expected) from None
    is_zero_or_one = (mask == 0) | (mask == 1)
    if mask.shape != tokens.shape or not is_zero_or_one.all():
        raise InterpError(expected)
    # Windows and position-relative symbols count distances along the row, which a gap would lengthen.
    starts_a_run = F.pad(mask.long(), (1, 0)).diff() == 1
    if (starts_a_run.sum(-1) != 1).any():
        raise InterpError("Each row of attention_mask needs one unbroken run of 1s. Pad on the left or the right.")
    return None if mask.all() else mask == 0


def require_ids(cfg: ModelConfig, reader: str, length: int, lowest: int = 0, highest: int = 0) -> None:
    """Refuse a prompt that is too long, or whose lowest or highest id is outside the vocabulary."""
    if length > cfg.max_length:
        raise InterpError(
            f"A prompt of {length} tokens is too long: {reader} takes at most {cfg.max_length}. "
            "Use fewer shots or a shorter text."
        )
    if lowest < 0 or highest >= cfg.d_vocab:
        outside = lowest if lowest < 0 else highest
        raise InterpError(
            f"Token id {outside} is out of range: {reader} has ids 0 to "
            f"{cfg.d_vocab - 1}. Check that the ids come from this model's tokenizer."
        )


def refuse_image(reader: str) -> InterpError:
    return InterpError(
        f"Expected text or integer token ids [batch, pos], not an image: {reader} is not a vision model. "
        "For images, try dat-vision-tiny."
    )
