"""Passes in which every receiver has an input of its own: the estimates of all edges, and running a circuit alone."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from interp.data.prompts import Positions, Prompt
from interp.engine import metrics
from interp.engine.core import Engine, Readout
from interp.engine.edges import Graph, Link, Receiver, input_site, input_sites, receive, sender_sites, written
from interp.engine.metrics import Measure
from interp.engine.restart import can_restart
from interp.models.model import HookedModel
from interp.models.nn.sites import Site, Tap

DIFFERING = "differing"  # the name of a pair's positions from the first at which its two prompts differ
# Gives the inputs [prompt, position, receiver, d_model] of some consecutive receivers, from their numbers and the
# residual stream [prompt, position, 1, d_model] that they would ordinarily read.
Inputs = Callable[[range, Tensor], Tensor]
_PASSES_OF_MEMORY = 4  # every sender's output and every receiver's input is as wide as the residual stream


def edge_positions(model: HookedModel) -> Positions:
    """Before a pair's prompts differ, their activations agree, so a causal model need not be run there again."""
    return (DIFFERING, "continuation") if can_restart(model) else ("all",)


def edge_slopes(engine: Engine, pairs: Sequence[Prompt], measure: Measure, points: Sequence[float]) -> Tensor:
    """First-order estimates of every edge's effect, [pair, edge].

    The gradient is averaged over `points` on the line from the prompt's embedding (0) to the donor's (1).
    """
    model, positions, graph = engine.model, edge_positions(engine.model), Graph(engine.model)
    sites, embedding = sender_sites(model), model.blocks[0].hook_resid_pre
    objective = metrics.objective(engine, pairs, measure)

    def run(indices: list[int]) -> Tensor:
        chosen = [objective.sequences[index] for index in indices]
        own, donated = engine.both_sides(chosen, sites, positions)
        differences = written(model, {site: donated[site] - own[site] for site in sites}, range(len(graph.senders)))
        slopes = differences.new_zeros(len(chosen), len(graph.receivers), len(graph.senders))
        batch = engine.batch(chosen)
        unedited = batch.final()

        def add_slopes(numbers: range, gradient: Tensor) -> None:
            count = graph.receivers[numbers.start].n_senders
            slopes[:, numbers.start : numbers.stop, :count] += torch.einsum(
                "ptrd,ptsd->prs", gradient, differences[:, :, :count]
            )

        def watched(numbers: range, x: Tensor) -> Tensor:
            inputs = x.expand(-1, -1, len(numbers), -1)
            inputs.register_hook(partial(add_slopes, numbers))
            return inputs

        for point in points:
            with torch.enable_grad():
                start = torch.lerp(own[embedding], donated[embedding], point).requires_grad_()
                tap = _rewired(model, graph, watched, {embedding: lambda _, start=start: start})
                torch.autograd.grad(objective(batch.rerun(tap, start.shape[1]), unedited, indices), start)
        senders, receivers = torch.tensor(graph.links, device=slopes.device).T
        return slopes[:, receivers, senders] / len(points)

    by_sequence = engine.in_batches(
        objective.sequences, [positions], run, every_layer=True, runs_each=_PASSES_OF_MEMORY
    )
    return objective.by_prompt(by_sequence)


def run_circuits(
    engine: Engine, pairs: Sequence[Prompt], circuits: Sequence[Sequence[Link]], measure: Measure
) -> Tensor:
    """The measure of the whole model and then of each circuit, [pair, 1 + circuit].

    In a circuit's run, an edge that belongs to it carries its sender's output in this run, and any other edge carries
    that sender's output in the donor's unedited run.
    """
    model, positions, graph = engine.model, edge_positions(engine.model), Graph(engine.model)
    senders, sums = sender_sites(model), input_sites(model)
    kept = torch.zeros(len(circuits), len(graph.receivers), len(graph.senders), dtype=model.dtype)
    for mask, links in zip(kept, circuits, strict=True):
        mask[[receiver for _, receiver in links], [sender for sender, _ in links]] = 1

    def run(sequences: Sequence[Prompt], readout: Readout, indices: list[int]) -> Tensor:
        chosen = [sequences[index] for index in indices]
        donated = engine.from_donors(chosen, list(dict.fromkeys([*senders, *sums])), positions)
        batch, length = engine.batch(chosen), donated[senders[0]].shape[1]
        finals = [
            batch.final(),
            *(batch.rerun(_circuit_tap(model, graph, each, donated), length) for each in kept.to(model.device)),
        ]
        return readout(torch.stack(finals, dim=1), finals[0], torch.tensor(indices, device=model.device))

    def in_batches(sequences: Sequence[Prompt], readout: Readout) -> Tensor:
        return engine.in_batches(
            sequences, [positions], partial(run, sequences, readout), every_layer=True, runs_each=2
        )

    return metrics.score(model, pairs, [measure], in_batches)[..., 0]


def _circuit_tap(model: HookedModel, graph: Graph, kept: Tensor, donated: Mapping[Site, Tensor]) -> Tap:
    """A receiver reads the donor's residual stream, plus how far each of its senders in the circuit now differs."""
    embedded, n_written = donated[model.blocks[0].hook_resid_pre], [0]
    differences = embedded.new_empty(*embedded.shape[:2], len(graph.senders), embedded.shape[-1])

    def note(site: Site, x: Tensor) -> Tensor:
        """Sites are reached in the order of their senders, each of which is one unit."""
        senders = range(n_written[0], n_written[0] + x.shape[2])
        differences[:, :, senders.start : senders.stop] = written(model, {site: x - donated[site]}, senders)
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
            received = receive(model, receiver.hook, receiver.layer, heads, own)
            # A relational head's values come from the symbols, and stay as they are.
            x = received if received.shape == x.shape else torch.cat([received, x[:, :, len(numbers) :]], dim=2)
        return site.from_units(x)

    return Tap({site: partial(at, site) for site in {*groups, *first, *input_sites(model)}})
