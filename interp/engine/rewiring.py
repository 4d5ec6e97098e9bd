"""Passes in which every receiver has an input of its own: the slopes of all edges, and running a circuit alone."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from interp.engine.edges import Graph, input_site, input_sites, sender_sites
from interp.engine.variants import Target
from interp.models.model import HookedModel
from interp.models.nn.sites import Site, Tap

# Gives the inputs [prompt, position, receiver, d_model] of the receivers that read one sum, from their numbers and the
# residual stream [prompt, position, 1, d_model] that they would ordinarily read.
Inputs = Callable[[range, Tensor], Tensor]


class _NoStep(torch.autograd.Function):
    """x + steps @ differences, for steps that are zero. Only the backward pass has anything to compute."""

    @staticmethod
    def forward(context: Any, x: Tensor, steps: Tensor, differences: Tensor) -> Tensor:
        context.differences = differences
        return x.expand(-1, -1, steps.shape[1], -1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient.sum(2, keepdim=True), gradient.transpose(1, 2).flatten(2) @ context.differences.mT, None


def slope_tap(model: HookedModel, graph: Graph, steps: Tensor, differences: Tensor) -> Tap:
    """Each edge carries `steps` [prompt, receiver, sender] of its sender's difference. Their gradient is its slope.

    `differences` are [prompt, sender, position × d_model].
    """
    sums = _sums(model, graph)
    parts = dict(zip(sums.values(), steps.split([len(each) for each in sums.values()], dim=1), strict=True))

    def inputs(numbers: range, x: Tensor) -> Tensor:
        count = graph.receivers[numbers.start].n_senders
        return _NoStep.apply(x, parts[numbers][:, :, :count], differences[:, :count])

    return _rewired(model, graph, inputs, {})


class _Send(torch.autograd.Function):
    """Write some senders' differences into the table that all receivers read.

    Autograd would copy that table for each receiver, so its gradient is kept by hand, in `table.grad`. `turn` only
    makes each step of the backward pass wait for the receivers that come after it.
    """

    @staticmethod
    def forward(context: Any, written: Tensor, turn: Tensor, table: Tensor, senders: slice) -> Tensor:
        table[senders], context.table, context.senders = written, table, senders
        return turn.clone()

    @staticmethod
    def backward(context: Any, turn: Tensor) -> tuple[Tensor, Tensor, None, None]:
        return context.table.grad[context.senders], turn, None, None


class _Receive(torch.autograd.Function):
    """For each receiver, the sum of the table's rows that its row of `kept` has."""

    @staticmethod
    def forward(context: Any, kept: Tensor, turn: Tensor, table: Tensor) -> Tensor:
        context.kept, context.table = kept, table
        return (kept @ table[: kept.shape[1]].flatten(1)).unflatten(1, table.shape[1:])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        kept, table, gradient = context.kept, context.table, gradient.flatten(1)
        table.grad[: kept.shape[1]].flatten(1).addmm_(kept.T, gradient)
        return gradient @ table[: kept.shape[1]].flatten(1).T, gradient.new_zeros(()), None


def circuit_tap(model: HookedModel, graph: Graph, kept: Tensor, donated: Mapping[Site, Tensor]) -> Tap:
    """A receiver reads the donor's residual stream, plus how far each of its senders in the circuit now differs.

    `kept` is [receiver, sender]. A gradient can flow to it.
    """
    embedded = donated[model.blocks[0].hook_resid_pre][:, :, 0]
    kept, table = kept.to(embedded), embedded.new_empty(len(graph.senders), *embedded.shape)
    table.grad = torch.zeros_like(table) if kept.requires_grad else None
    n_written, turn = 0, embedded.new_zeros(())

    def note(site: Site, x: Tensor) -> Tensor:
        """Sites are reached in the order of their senders, each of which is one unit."""
        nonlocal n_written, turn
        senders = range(n_written, n_written := n_written + x.shape[2])
        written = graph.written({site: graph.difference(site, x, donated[site])}, senders)
        turn = _Send.apply(written.movedim(2, 0), turn, table, slice(senders.start, senders.stop))
        return x

    def inputs(numbers: range, _: Tensor) -> Tensor:
        first = graph.receivers[numbers.start]
        received = _Receive.apply(kept[numbers.start : numbers.stop, : first.n_senders], turn, table)
        return received.movedim(0, 2) + donated[input_site(model, first.hook, first.layer)]

    return _rewired(model, graph, inputs, {site: partial(note, site) for site in sender_sites(model)})


def _sums(model: HookedModel, graph: Graph) -> dict[Site, range]:
    """For each of the `input_sites`, the numbers of the receivers that read it."""
    sites = (input_site(model, each.hook, each.layer) for each in graph.receivers)
    groups = (
        (site, [number for number, _ in group]) for site, group in groupby(enumerate(sites), lambda each: each[1])
    )
    return {site: range(numbers[0], numbers[-1] + 1) for site, numbers in groups}


def _rewired(model: HookedModel, graph: Graph, inputs: Inputs, first: Mapping[Site, Callable[[Tensor], Tensor]]) -> Tap:
    """Recompute each receiver's site from `inputs`. The functions in `first` get their sites before that."""
    sums, waiting = _sums(model, graph), dict[Site, Tensor]()
    sites = [Target(each.hook, each.layer, None, ()).site(model) for each in graph.receivers]
    receivers = dict(zip(sites, graph.receivers, strict=True))

    def at(site: Site, activations: Tensor) -> Tensor:
        x = site.to_units(activations)
        x = first[site](x) if site in first else x
        if site in sums:  # all of its receivers get their inputs from one product
            counts = {each: len(list(group)) for each, group in groupby(sites[number] for number in sums[site])}
            waiting.update(zip(counts, inputs(sums[site], x).split(list(counts.values()), dim=2), strict=True))
        if site in receivers:
            receiver, own = receivers[site], waiting.pop(site)
            heads = () if receiver.head is None else range(own.shape[2])
            received = graph.receive(receiver.hook, receiver.layer, heads, own)
            # A relational head's values come from the symbols, and stay as they are.
            x = received if received.shape == x.shape else torch.cat([received, x[:, :, len(heads) :]], dim=2)
        return site.from_units(x)

    return Tap({site: partial(at, site) for site in {*receivers, *first, *input_sites(model)}})
