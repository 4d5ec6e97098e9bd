"""Making a task harder, by making its items' embeddings alike."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from interp.models.copies import sharing_weights


def alike(rows: Tensor, similarity: float, shared: Tensor) -> Tensor:
    """Each row v becomes √ρ·u + √(1−ρ)·v, in directions, and keeps its length. Unrelated rows then have cosine ρ."""
    mixed = similarity**0.5 * F.normalize(shared, dim=-1) + (1 - similarity) ** 0.5 * F.normalize(rows, dim=-1)
    return rows.norm(dim=-1, keepdim=True) * F.normalize(mixed, dim=-1)


@dataclass(frozen=True)
class SimilarItems:
    """Which tokens are made alike, and how. A worker can repeat it on its own copy of the model."""

    ids: tuple[int, ...]
    similarity: float
    seed: tuple[int, ...]  # of the direction that they share

    @torch.no_grad()
    def applied_to(self, model: Any) -> Any:
        """A copy with those embeddings, in the output too. It shares every other weight."""
        model.require_native("Making items alike")
        tables = {id(each) for each in (model.get_parameter("embed.weight"), model.unembed.weight)}
        shared = torch.from_numpy(np.random.default_rng(self.seed).normal(size=model.cfg.d_model))
        copied, ids = sharing_weights(model, but=tables), list(self.ids)
        for table in {copied.get_parameter("embed.weight"), copied.unembed.weight}:
            table[ids] = alike(table[ids].cpu().double(), self.similarity, shared).to(table)
        copied.origin = replace(model.origin, similar_items=self)
        return copied
