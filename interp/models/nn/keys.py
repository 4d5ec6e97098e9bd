"""Products with keys or values whose first positions are shared among variants of a prompt."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from interp.models.nn.kernels import matmul
from interp.models.nn.sites import NO_EDITS, Tap


@dataclass(frozen=True)
class Keys:
    """A tensor over key positions, in two parts, so that the shared part is never copied.

    `later` is [prompt × variant, later positions, head, width], with each prompt's variants adjacent.
    `past` is [prompt, earlier positions, head, width].
    `segments` is [prompt, key]. A query sees only the keys of its segment, which is a document or, at −1, the padding.
    """

    later: Tensor
    past: Tensor | None = None
    segments: Tensor | None = None

    @classmethod
    def of(cls, later: Tensor, past: Tensor | None, segments: Tensor | None = None) -> "Keys":
        if past is not None and past.shape[1] <= later.shape[1]:
            # A short past is cheaper to copy than to keep apart, and then the fused kernel applies.
            joined = cls(later, past).joined()
            return cls(joined, None, segments)
        return cls(later, past, segments)

    @property
    def n_past(self) -> int:
        return 0 if self.past is None else self.past.shape[1]

    def __len__(self) -> int:
        return self.n_past + self.later.shape[1]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Keys":
        later = function(self.later)
        past = None if self.past is None else function(self.past)
        return Keys(later, past, self.segments)

    def first(self, length: int) -> "Keys":
        segments = None if self.segments is None else self.segments[:, :length]
        return Keys(self.later[:, : length - self.n_past], self.past, segments)

    def joined(self) -> Tensor:
        """Join the two parts into one tensor, in which each variant has a copy of its prompt's past."""
        if self.past is None:
            return self.later
        n_variants = len(self.later) // len(self.past)
        return torch.cat([self.past.repeat_interleave(n_variants, dim=0), self.later], dim=1)

    def heads_before(self, head: int) -> "Keys":
        return self.map(lambda part: part[:, :, :head])

    def heads_from(self, head: int) -> "Keys":
        return self.map(lambda part: part[:, :, head:])

    def dot(self, queries: Tensor) -> Tensor:
        """Multiply queries [batch, query, head, width] with every key, to give [batch, head, query, key]."""
        if self.later.shape[1] == 1:  # thousands of 1×1 matrix products are slower than one reduction
            with_later = (queries * self.later).sum(-1).transpose(1, 2).unsqueeze(-1)
        else:
            with_later = queries.transpose(1, 2) @ self.later.permute(0, 2, 3, 1)
        if self.past is None:
            return with_later
        by_prompt = queries.unflatten(0, (len(self.past), -1))  # [prompt, variant, query, head, width]
        with_past = torch.einsum("bvqhd,bkhd->bvhqk", by_prompt, self.past)
        with_later = with_later.unflatten(0, by_prompt.shape[:2])
        return torch.cat([with_past, with_later], dim=-1).flatten(0, 1)

    def mix(self, weights: Tensor) -> Tensor:
        """Sum over the keys with weights [batch, head, query, key], to give [batch, query, head, width]."""
        later_weights = weights[..., self.n_past :]
        if self.later.shape[1] == 1:
            from_later = later_weights.transpose(1, 2) * self.later
        else:
            from_later = matmul(later_weights, self.later.transpose(1, 2)).transpose(1, 2)
        if self.past is None:
            return from_later
        past_weights = weights[..., : self.n_past].unflatten(0, (len(self.past), -1))
        from_past = torch.einsum("bvhqk,bkhd->bvqhd", past_weights, self.past)
        from_later = from_later.unflatten(0, past_weights.shape[:2])
        return (from_later + from_past).flatten(0, 1)


@dataclass(frozen=True)
class Mask:
    """A mask hides keys from a layer's queries: later ones if it is `causal`, and those before its `window`."""

    causal: bool
    window: int | None = None

    def hidden(self, first: int, n_queries: int, keys: Keys) -> Tensor:
        """Mark the keys that are hidden from the queries at position `first` and after.

        The result is [query, key], or [batch, 1, query, key] if there are segments.
        """
        all_pairs = torch.ones(n_queries, len(keys), dtype=torch.bool, device=keys.later.device)
        hidden = all_pairs.triu(first + 1) if self.causal else ~all_pairs
        if self.window:
            hidden = hidden | all_pairs.tril(first - self.window)
        if keys.segments is None:
            return hidden
        n_variants = len(keys.later) // len(keys.segments)
        segments = keys.segments.repeat_interleave(n_variants, 0)[:, None]
        query_segments = segments[..., first : first + n_queries, None]
        key_segments = segments[..., None, :]
        return hidden | (query_segments != key_segments)

    def hide_in_place(self, scores: Tensor, first: int, keys: Keys) -> Tensor:
        """Set the hidden ones among scores [batch, head, query, key] to −∞."""
        # Unless there is a window or segments, every query sees the keys before `first`, which are most of them.
        may_hide_earlier = self.window or keys.segments is not None
        if not may_hide_earlier and first == len(keys) - 1:  # the last position, alone
            return scores
        hidden = self.hidden(first, scores.shape[-2], keys)
        if scores.requires_grad:  # a sum costs nothing in the backward pass, where a fill would be done again
            return scores.add_(scores.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf))
        start = 0 if may_hide_earlier else first
        maskable_scores = scores[..., start:] if start else scores
        maskable_scores.masked_fill_(hidden[..., start:], -torch.inf)
        return scores


def fused_attention(
    queries: Tensor, keys: Keys, values: Tensor, scale: float, mask: Mask, tap: Tap = NO_EDITS
) -> Tensor:
    """Attend from the last positions to all of them, and keep no pattern. Tensors are [batch, pos, head, width].

    For a single query, there may be one key and one value for each group of heads.
    """
    n_queries = queries.shape[1]
    n_keys = len(keys)

    # The kernel is faster when it is given no mask, or makes the causal one itself.
    fits_window = not mask.window or n_keys <= mask.window
    sees_all_earlier = keys.segments is None and fits_window
    is_triangle = sees_all_earlier and mask.causal and n_queries == n_keys
    sees_all = sees_all_earlier and (n_queries == 1 or not mask.causal)
    visible = None
    if not is_triangle and not sees_all:
        visible = tap.once(mask, lambda: ~mask.hidden(n_keys - n_queries, n_queries, keys))

    n_groups = keys.later.shape[2]
    if n_groups < queries.shape[2]:  # then a group's heads stand in for queries, and its keys are read once
        q = queries.reshape(len(queries), n_groups, -1, queries.shape[-1])
        mixed = F.scaled_dot_product_attention(
            q, keys.later.transpose(1, 2), values.transpose(1, 2), visible, scale=scale
        )
        return mixed.reshape(*queries.shape[:3], -1)
    q, k, v = (part.transpose(1, 2) for part in (queries, keys.later, values))
    mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=visible, is_causal=is_triangle, scale=scale)
    return mixed.transpose(1, 2)
