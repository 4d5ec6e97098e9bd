"""Making a task harder, by making its items' embeddings alike."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from interp.models.copies import sharing_weights

_KEPT_BYTES = 2**28  # of all the draws' embeddings. A larger model's are made again whenever they are needed


def alike(rows: Tensor, similarity: float, shared: Tensor) -> Tensor:
    """Turn embeddings [item, d_model] toward a `shared` direction u, so that unrelated ones have the cosine ρ.

    A row with the direction v gets the direction of √ρ·u + √(1−ρ)·v, and keeps its length.
    """
    shared_part = similarity**0.5 * F.normalize(shared, dim=-1)
    mixed = shared_part + (1 - similarity) ** 0.5 * F.normalize(rows, dim=-1)
    return rows.norm(dim=-1, keepdim=True) * F.normalize(mixed, dim=-1)


@dataclass(frozen=True)
class SimilarItems:
    """Which tokens are made alike, and how. A worker can repeat it on its own copy of the model."""

    ids: tuple[int, ...]
    similarity: float
    seed: tuple[int, ...]  # of the direction that they share

    @torch.no_grad()
    def applied_to(self, model: Any) -> Any:
        """Copy a model, with these tokens alike in its embedding and its output. The copy shares all other weights."""
        model.require_native("Making items alike")
        table_ids = {id(table) for table in _token_tables(model)}
        blocks = () if model.dictionaries else model.blocks.modules()  # a dictionary ties its block to its model
        copied = sharing_weights(model, but=table_ids, shared=blocks)

        rng = np.random.default_rng(self.seed)
        direction = torch.from_numpy(rng.normal(size=model.cfg.d_model))
        ids = list(self.ids)
        for table in _token_tables(copied):
            rows = table[ids].cpu().double()
            table[ids] = alike(rows, self.similarity, direction).to(table)
        copied.origin = replace(model.origin, similar_items=self)
        return copied


def _token_tables(model: Any) -> set[Tensor]:
    """Return a model's embedding and unembedding, which are one tensor where they are tied."""
    return {model.get_parameter("embed.weight"), model.unembed.weight}


@dataclass(frozen=True)
class SimilarDraws:
    """Several ways of making one model's items alike, each toward another random direction.

    A model's accuracy depends on the direction, so the draws, and not the prompts, are the independent evidence.
    """

    original: Any  # the model
    ids: tuple[int, ...]
    similarity: float
    seed: int
    count: int
    is_for_choosing: bool = False
    _models: dict[tuple[int, ...], Any] = field(default_factory=dict, repr=False, compare=False)

    def draw_of(self, cluster: int) -> int:
        return cluster % self.count

    def others(self) -> "SimilarDraws":
        """Give as many draws again, which share no direction with these."""
        return replace(self, is_for_choosing=True)

    def model(self, draw: int) -> Any:
        seed = (self.seed, draw, 1) if self.is_for_choosing else (self.seed, draw)
        if seed in self._models:
            return self._models[seed]
        model = SimilarItems(self.ids, self.similarity, seed).applied_to(self.original)
        if self.count * model.unembed.weight.nbytes <= _KEPT_BYTES:
            self._models[seed] = model
        return model
