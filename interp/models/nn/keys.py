"""Products with keys or values whose first positions are shared among variants of a prompt."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from interp.models.nn.kernels import matmul


@dataclass(frozen=True)
class Keys:
    """A tensor over key positions, in two parts, so that the shared part is never copied.

    `own` is [prompt × variant, later positions, head, width], each prompt's variants adjacent.
    `past` is [prompt, earlier positions, head, width].
    `segments` is [prompt, key]. A query sees only the keys of its own: one document, or with −1, the padding.
    """

    own: Tensor
    past: Tensor | None = None
    segments: Tensor | None = None

    @classmethod
    def of(cls, own: Tensor, past: Tensor | None, segments: Tensor | None = None) -> "Keys":
        if past is not None and past.shape[1] <= own.shape[1]:
            # A short past is cheaper to copy than to keep apart, and then the fused kernel applies.
            return cls(cls(own, past).joined(), None, segments)
        return cls(own, past, segments)

    @property
    def n_past(self) -> int:
        return 0 if self.past is None else self.past.shape[1]

    def __len__(self) -> int:
        return self.n_past + self.own.shape[1]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Keys":
        return Keys(function(self.own), None if self.past is None else function(self.past), self.segments)

    def first(self, length: int) -> "Keys":
        segments = None if self.segments is None else self.segments[:, :length]
        return Keys(self.own[:, : length - self.n_past], self.past, segments)

    def joined(self) -> Tensor:
        """One tensor, with the past copied for each variant."""
        if self.past is None:
            return self.own
        return torch.cat([self.past.repeat_interleave(len(self.own) // len(self.past), dim=0), self.own], dim=1)

    def heads_before(self, head: int) -> "Keys":
        return self.map(lambda part: part[:, :, :head])

    def heads_from(self, head: int) -> "Keys":
        return self.map(lambda part: part[:, :, head:])

    def dot(self, queries: Tensor) -> Tensor:
        """[batch, query, head, width] to [batch, head, query, key]."""
        if self.own.shape[1] == 1:  # thousands of 1×1 matrix products are slower than one reduction
            own = (queries * self.own).sum(-1).transpose(1, 2).unsqueeze(-1)
        else:
            own = queries.transpose(1, 2) @ self.own.permute(0, 2, 3, 1)
        if self.past is None:
            return own
        stacked = queries.unflatten(0, (len(self.past), -1))
        past = torch.einsum("bvqhd,bkhd->bvhqk", stacked, self.past)
        return torch.cat([past, own.unflatten(0, stacked.shape[:2])], dim=-1).flatten(0, 1)

    def mix(self, weights: Tensor) -> Tensor:
        """[batch, head, query, key] to [batch, query, head, width]."""
        later = weights[..., self.n_past :]
        if self.own.shape[1] == 1:
            own = later.transpose(1, 2) * self.own
        else:
            own = matmul(later, self.own.transpose(1, 2)).transpose(1, 2)
        if self.past is None:
            return own
        earlier = weights[..., : self.n_past].unflatten(0, (len(self.past), -1))
        past = torch.einsum("bvhqk,bkhd->bvqhd", earlier, self.past)
        return (own.unflatten(0, earlier.shape[:2]) + past).flatten(0, 1)


@dataclass(frozen=True)
class Mask:
    """Which keys a layer's queries may not see: later ones if it is `causal`, and those before its `window`."""

    causal: bool
    window: int | None = None

    def hidden(self, first: int, n_queries: int, keys: Keys) -> Tensor:
        """[query, key] for the queries from position `first` on, or [prompt, 1, query, key] if there are segments."""
        every = torch.ones(n_queries, len(keys), dtype=torch.bool, device=keys.own.device)
        hidden = every.triu(first + 1) if self.causal else ~every
        if self.window:
            hidden = hidden | every.tril(first - self.window)
        if keys.segments is None:
            return hidden
        segments = keys.segments.repeat_interleave(len(keys.own) // len(keys.segments), 0)[:, None]
        return hidden | (segments[..., first : first + n_queries, None] != segments[..., None, :])

    def hide_in_place(self, scores: Tensor, first: int, keys: Keys) -> Tensor:
        """Set the hidden ones among scores [batch, head, query, key] to −∞."""
        # Unless there is a window or segments, every query sees the keys before `first`, which are most of them.
        start = 0 if self.window or keys.segments is not None or scores.requires_grad else first
        part = scores[..., start:] if start else scores
        part.masked_fill_(self.hidden(first, scores.shape[-2], keys)[..., start:], -torch.inf)
        return scores


def fused_attention(queries: Tensor, keys: Keys, values: Tensor, scale: float, mask: Mask) -> Tensor:
    """Attention of the last positions over all of them, with no pattern kept. All are [batch, pos, head, _]."""
    n_queries, n_keys = queries.shape[1], len(keys)
    # The kernel is faster when it is given no mask, or makes the causal one itself.
    plain = keys.segments is None and n_keys <= (mask.window or n_keys)
    square = plain and mask.causal and n_queries == n_keys
    sees_all = plain and (n_queries == 1 or not mask.causal)
    visible = None if square or sees_all else ~mask.hidden(n_keys - n_queries, n_queries, keys)
    q, k, v = (part.transpose(1, 2) for part in (queries, keys.own, values))
    return F.scaled_dot_product_attention(q, k, v, attn_mask=visible, is_causal=square, scale=scale).transpose(1, 2)
