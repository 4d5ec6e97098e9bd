"""Passes in which every receiver has an input of its own: the slopes of all edges, and running a circuit alone."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from interp.engine.edges import Graph, input_site, input_sites, sender_sites
from interp.engine.targets import Target
from interp.models.model import HookedModel
from interp.models.nn.sites import Site, Tap

# Gives the inputs [prompt, position, receiver, d_model] of the receivers that read one sum, from their numbers and the
# residual stream [prompt, position, 1, d_model] that they would ordinarily read.
Inputs = Callable[[range, Tensor], Tensor]


class _NoStep(torch.autograd.Function):
    """This is residual + steps @ differences, for steps that are zero. Only the backward pass has to compute."""

    @staticmethod
    def forward(context: Any, residual: Tensor, steps: Tensor, differences: Tensor) -> Tensor:
        context.differences = differences
        return residual.expand(-1, -1, steps.shape[1], -1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        of_residual = gradient.sum(2, keepdim=True)
        of_steps = gradient.transpose(1, 2).flatten(2) @ context.differences.mT
        return of_residual, of_steps, None


def slope_tap(model: HookedModel, graph: Graph, steps: Tensor, differences: Tensor) -> Tap:
    """Each edge carries `steps` [prompt, receiver, sender] of its sender's difference. Their gradient is its slope.

    `differences` are [prompt, sender, position × d_model].
    """
    groups = list(_readers_by_sum(model, graph).values())
    parts = steps.split([len(numbers) for numbers in groups], dim=1)
    steps_of_group = dict(zip(groups, parts, strict=True))

    def inputs(numbers: range, residual: Tensor) -> Tensor:
        n_senders = graph.receivers[numbers.start].n_senders
        return _NoStep.apply(residual, steps_of_group[numbers][:, :, :n_senders], differences[:, :n_senders])

    return _rewired(model, graph, inputs, {})


class _Send(torch.autograd.Function):
    """Write some senders' differences into the table [circuit, sender, prompt, position, d_model] that receivers read.

    Autograd would copy that table for each receiver, so its gradient is kept by hand, in `table.grad`. `turn` only
    makes each step of the backward pass wait for the receivers that come after it.
    """

    @staticmethod
    def forward(context: Any, written: Tensor, turn: Tensor, table: Tensor, senders: slice) -> Tensor:
        table[:, senders] = written
        context.table = table
        context.senders = senders
        return turn.clone()

    @staticmethod
    def backward(context: Any, turn: Tensor) -> tuple[Tensor, Tensor, None, None]:
        return context.table.grad[:, context.senders], turn, None, None


class _Receive(torch.autograd.Function):
    """Give each receiver the sum of the table's rows, weighted by its row of `kept` [circuit, receiver, sender]."""

    @staticmethod
    def forward(context: Any, kept: Tensor, turn: Tensor, table: Tensor) -> Tensor:
        context.kept = kept
        context.table = table
        n_senders = kept.shape[2]
        return (kept @ table[:, :n_senders].flatten(2)).unflatten(2, table.shape[2:])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        kept = context.kept
        table = context.table
        n_senders = kept.shape[2]
        gradient = gradient.flatten(2)
        table.grad[:, :n_senders].flatten(2).baddbmm_(kept.mT, gradient)
        of_kept = gradient @ table[:, :n_senders].flatten(2).mT
        return of_kept, gradient.new_zeros(()), None


def circuit_tap(model: HookedModel, graph: Graph, kept: Tensor, donated: Mapping[Site, Tensor]) -> Tap:
    """A receiver reads the donor's residual stream, plus how far each of its senders in the circuit now differs.

    `kept` is [receiver, sender], and a gradient can flow to it. `donated` are [prompt, position, unit, width].
    For several circuits, `kept` is [circuit, receiver, sender], and the batch holds all the prompts once for each.
    """
    embedded = donated[model.blocks[0].hook_resid_pre][:, :, 0]
    kept = kept.to(embedded).view(-1, *graph.shape)
    n_circuits = len(kept)
    table = embedded.new_empty(n_circuits, len(graph.senders), *embedded.shape)
    table.grad = torch.zeros_like(table) if kept.requires_grad else None
    turn = embedded.new_zeros(())
    n_written = 0

    def send(site: Site, activations: Tensor) -> Tensor:
        """Sites are reached in the order of their senders, each of which is one unit."""
        nonlocal n_written, turn
        first = n_written
        n_written += activations.shape[2]
        difference = graph.difference(site, activations, donated[site].repeat(n_circuits, 1, 1, 1))
        written = graph.written({site: difference}, range(first, n_written)).unflatten(0, (n_circuits, -1))
        turn = _Send.apply(written.movedim(3, 1), turn, table, slice(first, n_written))
        return activations

    def inputs(numbers: range, _: Tensor) -> Tensor:
        first = graph.receivers[numbers.start]
        received = _Receive.apply(kept[:, numbers.start : numbers.stop, : first.n_senders], turn, table)
        of_donors = donated[input_site(model, first.hook, first.layer)]
        return (received.movedim(1, 3) + of_donors).flatten(0, 1)

    return _rewired(model, graph, inputs, {site: partial(send, site) for site in sender_sites(model)})


def _readers_by_sum(model: HookedModel, graph: Graph) -> dict[Site, range]:
    """Give, for each of the `input_sites`, the numbers of the receivers that read it. Those are consecutive."""
    readers: dict[Site, range] = {}
    for number, receiver in enumerate(graph.receivers):
        site = input_site(model, receiver.hook, receiver.layer)
        first = readers[site].start if site in readers else number
        readers[site] = range(first, number + 1)
    return readers


def _rewired(
    model: HookedModel, graph: Graph, inputs: Inputs, beforehand: Mapping[Site, Callable[[Tensor], Tensor]]
) -> Tap:
    """Recompute each receiver's site from `inputs`. The functions in `beforehand` get their sites before that."""
    readers = _readers_by_sum(model, graph)
    sites = [Target(receiver.hook, receiver.layer, None, ()).site(model) for receiver in graph.receivers]
    receiver_at = dict(zip(sites, graph.receivers, strict=True))  # a site's receivers differ only in their head
    waiting: dict[Site, Tensor] = {}  # the inputs of receivers that the pass has yet to reach

    def hand_out_inputs(numbers: range, residual: Tensor) -> None:
        """All the receivers of one sum get their inputs from one product."""
        counts = Counter(sites[number] for number in numbers)
        parts = inputs(numbers, residual).split(list(counts.values()), dim=2)
        waiting.update(zip(counts, parts, strict=True))

    def receive(site: Site, activations: Tensor) -> Tensor:
        receiver = receiver_at[site]
        site_inputs = waiting.pop(site)
        heads = () if receiver.head is None else range(site_inputs.shape[2])
        received = graph.receive(receiver.hook, receiver.layer, heads, site_inputs)
        if received.shape == activations.shape:
            return received
        # A relational head's values come from the symbols, and stay as they are.
        return torch.cat([received, activations[:, :, len(heads) :]], dim=2)

    def edit(site: Site, activations: Tensor) -> Tensor:
        activations = site.to_units(activations)
        if site in beforehand:
            activations = beforehand[site](activations)
        if site in readers:
            hand_out_inputs(readers[site], activations)
        if site in receiver_at:
            activations = receive(site, activations)
        return site.from_units(activations)

    return Tap({site: partial(edit, site) for site in {*receiver_at, *beforehand, *input_sites(model)}})
