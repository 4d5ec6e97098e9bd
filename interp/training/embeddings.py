"""Embeddings for items that a model has never seen."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from interp.models.model import HookedModel
from interp.models.similar import alike

# Takes the embeddings that the items have now, [item, width], and draws as many new ones.
Draw = Callable[[Tensor, torch.Generator], Tensor]


def directions(norm: float) -> Draw:
    """Return a draw of random directions that have this length."""

    def draw(rows: Tensor, generator: torch.Generator) -> Tensor:
        return norm * F.normalize(torch.randn(rows.shape, generator=generator), dim=-1)

    return draw


def at_scale(deviation: float) -> Draw:
    """Return a draw of independent normal numbers that have this standard deviation."""

    def draw(rows: Tensor, generator: torch.Generator) -> Tensor:
        return deviation * torch.randn(rows.shape, generator=generator)

    return draw


def like(rows: Tensor, generator: torch.Generator) -> Tensor:
    """Draw from the normal distribution that has the mean and the covariance of `rows`, [item, width]."""
    count = len(rows)
    mean = rows.mean(0)
    mixture = torch.randn(count, count, generator=generator) / (count - 1) ** 0.5
    return mean + mixture @ (rows - mean)


def similar(similarity: float, redraw: Draw | None) -> Draw:
    """Return a draw that turns the rows toward one random direction. With `redraw`, it first replaces them."""

    def draw(rows: Tensor, generator: torch.Generator) -> Tensor:
        shared_direction = torch.randn(rows.shape[-1], generator=generator)
        if redraw:
            rows = redraw(rows, generator)
        return alike(rows, similarity, shared_direction)

    return draw


@torch.no_grad()
def set_rows(model: HookedModel, ids: Tensor, rows: Tensor) -> None:
    """Set the embeddings of the tokens `ids`, [item], to `rows`, [item, width]."""
    table = model.get_parameter("embed.weight")
    table[ids.to(table.device)] = rows.to(table)


@contextmanager
def renewed(model: HookedModel, items: Tensor, new: Tensor, draw: Draw, generator: torch.Generator) -> Iterator[None]:
    """Give the `new` ids among the `items` fresh embeddings, until the context ends.

    If the model's unembedding is not tied to its embedding, it gets fresh rows too.
    """
    tables = (model.get_parameter("embed.weight"), model.unembed.weight)
    before = {table: table.detach().clone() for table in tables}  # tied tables are one key
    try:
        for table in before:
            weights = table.detach()
            item_rows = weights[items.to(table.device)].float().cpu()
            new_rows = draw(item_rows, generator)[: len(new)]
            weights[new.to(table.device)] = new_rows.to(table)
        yield
    finally:
        for table, values in before.items():
            table.detach().copy_(values)
