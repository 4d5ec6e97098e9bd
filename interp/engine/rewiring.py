"""Passes in which every receiver has an input of its own: the slopes of all edges, and running a circuit alone."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from interp.engine.edges import Graph, Receiver, input_site, input_sites, sender_sites
from interp.models.model import HookedModel
from interp.models.nn.sites import Site, Tap

# Gives the inputs [prompt, position, receiver, d_model] of some consecutive receivers, from their numbers and the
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
        return gradient.sum(2, keepdim=True), torch.einsum("ptrd,ptsd->prs", gradient, context.differences), None


def slope_tap(model: HookedModel, graph: Graph, steps: Tensor, differences: Tensor) -> Tap:
    """Each edge carries `steps` [prompt, receiver, sender] of its sender's difference. Their gradient is its slope."""

    def inputs(numbers: range, x: Tensor) -> Tensor:
        count = graph.receivers[numbers.start].n_senders
        return _NoStep.apply(x, steps[:, numbers.start : numbers.stop, :count], differences[:, :, :count])

    return _rewired(model, graph, inputs, {})


def circuit_tap(model: HookedModel, graph: Graph, kept: Tensor, donated: Mapping[Site, Tensor]) -> Tap:
    """A receiver reads the donor's residual stream, plus how far each of its senders in the circuit now differs."""
    embedded, n_written = donated[model.blocks[0].hook_resid_pre], [0]
    kept = kept.to(embedded)
    differences = embedded.new_empty(*embedded.shape[:2], len(graph.senders), embedded.shape[-1])

    def note(site: Site, x: Tensor) -> Tensor:
        """Sites are reached in the order of their senders, each of which is one unit."""
        senders = range(n_written[0], n_written[0] + x.shape[2])
        differences[:, :, senders.start : senders.stop] = graph.written(
            {site: graph.difference(site, x, donated[site])}, senders
        )
        n_written[0] = senders.stop
        return x

    def inputs(numbers: range, _: Tensor) -> Tensor:
        first = graph.receivers[numbers.start]
        mask, earlier = kept[numbers.start : numbers.stop, : first.n_senders], differences[:, :, : first.n_senders]
        return donated[input_site(model, first.hook, first.layer)] + mask @ earlier

    return _rewired(model, graph, inputs, {site: partial(note, site) for site in sender_sites(model)})


def _rewired(model: HookedModel, graph: Graph, inputs: Inputs, first: Mapping[Site, Callable[[Tensor], Tensor]]) -> Tap:
    """Recompute each receiver's site from `inputs`. The functions in `first` get their sites before that."""
    latest: dict[Site, Tensor] = {}
    groups: dict[Site, tuple[Receiver, range]] = {}
    for _, group in groupby(enumerate(graph.receivers), lambda each: (each[1].layer, each[1].hook)):
        numbers, (receiver, *_) = zip(*group, strict=True)
        groups[model.sites(receiver.hook)[receiver.layer]] = receiver, range(numbers[0], numbers[-1] + 1)

    def at(site: Site, activations: Tensor) -> Tensor:
        x = site.to_units(activations)
        latest[site] = x = first[site](x) if site in first else x
        if site in groups:
            receiver, numbers = groups[site]
            heads = () if receiver.head is None else range(len(numbers))
            own = inputs(numbers, latest[input_site(model, receiver.hook, receiver.layer)])
            received = graph.receive(receiver.hook, receiver.layer, heads, own)
            # A relational head's values come from the symbols, and stay as they are.
            x = received if received.shape == x.shape else torch.cat([received, x[:, :, len(numbers) :]], dim=2)
        return site.from_units(x)

    return Tap({site: partial(at, site) for site in {*groups, *first, *input_sites(model)}})
