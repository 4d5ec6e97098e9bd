"""Positions and keys, as the prompts of one batch count them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from interp.data.prompts import Positions, Prompt
from interp.engine.targets import Target
from interp.models.inputs import shape_of
from interp.models.model import HookedModel


@dataclass(frozen=True)
class Where:
    """Positions in the prompts of a batch. Each prompt has equally many, though not always the same ones.

    The prompts of a batch end together, so a shorter one's positions are counted from where the longest starts.
    """

    indices: Tensor  # [prompt, position]
    anywhere: frozenset[int]  # those that any prompt has

    @classmethod
    def of(cls, prompts: Sequence[Prompt], positions: Positions, device: torch.device) -> "Where":
        indices = in_batch(prompts, positions)
        return cls(torch.tensor(indices, dtype=torch.long, device=device), frozenset().union(*indices))

    def pick(self, values: Tensor, first: int = 0) -> Tensor:
        """Take each prompt's positions from `values` [prompt, position, ...], whose positions start at `first`."""
        prompts = torch.arange(len(values), device=values.device)
        return values[prompts[:, None], self.indices - first]

    def pick_among(self, values: Tensor, positions: Sequence[int]) -> Tensor:
        """Take each prompt's positions from `values` [prompt, variant, position, unit, width] at `positions`."""
        available = torch.tensor(positions, dtype=torch.long, device=values.device)
        columns = torch.searchsorted(available, self.indices)
        return values.take_along_dim(columns[:, None, :, None, None], dim=2)


def in_batch(prompts: Sequence[Prompt], positions: Positions) -> list[list[int]]:
    """Return each prompt's positions, as `Where` counts them."""
    lengths = [len(prompt.sequence) for prompt in prompts]
    longest = max(lengths)
    indices = []
    for prompt, length in zip(prompts, lengths, strict=True):
        padding = longest - length
        indices.append([padding + position for position in prompt.resolve(positions)])
    return indices


def narrow(activations: Tensor, target: Target, prompts: Sequence[Prompt]) -> Tensor:
    """Keep the target's units and keys, of a batch's activations [prompt, ..., unit, width]."""
    if target.units:
        activations = activations[..., list(target.units), :]
    if target.keys:
        keys = Where.of(prompts, target.keys, activations.device).indices
        middle_axes = [1] * (activations.ndim - 2)
        activations = activations.take_along_dim(keys.view(len(prompts), *middle_axes, keys.shape[1]), dim=-1)
    return activations


def alignment(model: HookedModel, target: Target, prompt: Prompt) -> object:
    """Return a key that is equal for prompts whose activations at the target can be averaged or exchanged."""
    n_inside_prompt = sum(position < len(prompt.tokens) for position in prompt.resolve(target.positions))
    shape = shape_of(prompt.tokens) if target.needs_one_length(model) else None
    n_keys = sum(key < len(prompt.tokens) for key in prompt.resolve(target.keys))
    return n_inside_prompt, n_keys, shape


def mean_over_tokens(activations: Tensor, model: HookedModel, target: Target, prompts: Sequence[Prompt]) -> Tensor:
    """Average a batch's activations [prompt, ..., position, unit, width] over the positions, and over any named keys.

    Those axes stay, with size 1. A key that comes after its query does not count.
    """
    if not target.keys:
        return activations.mean(-3, keepdim=True)
    queries = Where.of(prompts, target.positions, activations.device).indices
    keys = Where.of(prompts, target.keys, activations.device).indices
    is_pair = (keys[:, None] <= queries[..., None]) | (not model.cfg.causal)  # [prompt, position, key]
    middle_axes = [1] * (activations.ndim - 4)
    is_pair = is_pair.view(len(prompts), *middle_axes, queries.shape[1], 1, keys.shape[1])
    totals = activations.where(is_pair, 0).sum((-3, -1), keepdim=True)
    return totals / is_pair.sum((-3, -1), keepdim=True)
