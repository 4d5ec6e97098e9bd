"""Embeddings for items that a model has never seen."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from interp.models.model import HookedModel
from interp.models.similar import alike

# From the rows that the items have now, [item, width], to as many new ones.
Draw = Callable[[Tensor, torch.Generator], Tensor]


def directions(norm: float) -> Draw:
    return lambda rows, generator: norm * F.normalize(torch.randn(rows.shape, generator=generator), dim=-1)


def at_scale(deviation: float) -> Draw:
    return lambda rows, generator: deviation * torch.randn(rows.shape, generator=generator)


def like(rows: Tensor, generator: torch.Generator) -> Tensor:
    """From the normal distribution that has the rows' mean and covariance."""
    mixture = torch.randn(len(rows), len(rows), generator=generator) / (len(rows) - 1) ** 0.5
    return rows.mean(0) + mixture @ (rows - rows.mean(0))


def similar(similarity: float, own: Draw | None) -> Draw:
    """The rows as they are, or new ones, turned toward one direction."""

    def draw(rows: Tensor, generator: torch.Generator) -> Tensor:
        shared = torch.randn(rows.shape[-1], generator=generator)
        return alike(own(rows, generator) if own else rows, similarity, shared)

    return draw


@torch.no_grad()
def set_rows(model: HookedModel, ids: Tensor, rows: Tensor) -> None:
    table = model.get_parameter("embed.weight")
    table[ids.to(table.device)] = rows.to(table)


@contextmanager
def renewed(model: HookedModel, items: Tensor, new: Tensor, draw: Draw, generator: torch.Generator) -> Iterator[None]:
    """For a while, the `new` ids among the `items` stand for items never seen, in the output too if it is not tied."""
    before = {table: table.detach().clone() for table in (model.get_parameter("embed.weight"), model.unembed.weight)}
    try:
        for table in before:
            rows = draw(table.detach()[items.to(table.device)].float().cpu(), generator)
            table.detach()[new.to(table.device)] = rows[: len(new)].to(table)
        yield
    finally:
        for table, values in before.items():
            table.detach().copy_(values)
