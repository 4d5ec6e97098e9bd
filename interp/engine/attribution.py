"""Estimating the effects of many variants from a few backward passes.

Every variant's edits are made a step of zero size, and the gradient of that step is the variant's estimate. That is
the slope of the metric as all of its edits go a fraction of the way together (attribution patching).
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from interp.data.prompts import Prompt
from interp.edits import Patch
from interp.engine.changes import Change, Changes, Sources, chained, in_batch
from interp.engine.core import Engine, Reads
from interp.engine.edges import Edges
from interp.engine.restart import Restart
from interp.engine.rewiring import slope_tap
from interp.engine.scoring import Objective
from interp.engine.variants import Forks, Steps
from interp.engine.whole import Whole
from interp.metrics import Metric
from interp.models.inputs import shape_of
from interp.models.model import HookedModel
from interp.models.nn.sites import Site, Tap

_POINTS = (0.1, 0.3, 0.5, 0.7, 0.9)  # along a path, at which `integrated` takes the gradient
_SITES_AT_ONCE = 8  # for each layer: how many sites' worth of differences one pass holds
_PASSES_OF_MEMORY = 4  # of edges: every sender's output and every receiver's input is as wide as the residual stream
# Gives what happens at the sites, from a point on the path and the steps [prompt, ...] whose gradient is wanted.
Probe = Callable[[float, Tensor], Tap]


def attribute(
    engine: Engine,
    prompts: Sequence[Prompt],
    variants: Sequence[Steps] | np.ndarray,
    base: Steps,
    metric: Metric,
    integrated: bool,
) -> Tensor:
    """The baseline, and then each variant's estimated effect, [prompt, 1 + variant]. Edges come as their links.

    With `integrated`, the gradient is averaged along a path. For edges and patches, that runs from the prompt's
    embedding to the donor's (Hanna et al., arXiv 2403.17806). For other edits it runs one site at a time, from the
    baseline to where all of that site's edits are made (Marks et al., arXiv 2403.19647).
    """
    objective, model = Objective.of(engine, prompts, metric), engine.model
    run = partial(_run, engine, objective, base=base, points=_POINTS if integrated else (0.0,))
    if isinstance(variants, np.ndarray):
        numbers, found = list(range(len(variants))), [run(Edges(engine.graph, variants), to_donor=integrated)]
    else:
        patches = all(type(step.edit) is Patch for steps in variants for step in steps)
        to_donor = integrated and patches and all(_has_path(each) for each in prompts)
        passes = compatible(variants, by_site=True) if integrated and not to_donor else _passes(model, variants)
        numbers = [number for each in passes for number in each]
        found = [run([variants[number] for number in each], to_donor=to_donor) for each in passes]
    width = objective.scorer.width
    slopes = objective.by_prompt(torch.cat([each[:, width:] for each in found], dim=1))
    baseline = objective.scorer.combine(found[0][:, None, :width].double())
    return torch.cat([baseline, slopes[:, torch.tensor(numbers).argsort()]], dim=1)


def compatible(variants: Sequence[Steps], by_site: bool = False) -> list[list[int]]:
    """The variants in groups whose edits can be made together, since none undoes another's.

    An edit of the residual stream can undo any earlier one, so those go layer by layer. With `by_site`, all do.
    """
    repeats, groups = Counter[object](), dict[object, list[int]]()
    for number, steps in enumerate(variants):
        targets = tuple(step.target for step in steps)
        sites = frozenset((each.hook, each.layer) for each in targets if by_site or "resid" in each.hook)
        groups.setdefault((sites, repeats[targets]), []).append(number)
        repeats[targets] += 1
    return list(groups.values())


def _has_path(prompt: Prompt) -> bool:
    return shape_of(cast(Prompt, prompt.counterfactual or prompt.donor).tokens) == shape_of(prompt.tokens)


def _passes(model: HookedModel, variants: Sequence[Steps]) -> list[list[int]]:
    n_units = {hook: model.n_units(hook) for hook in {step.target.hook for steps in variants for step in steps}}
    sizes = [
        sum(len(s.target.units) / n_units[s.target.hook] if s.target.units else 1 for s in steps) for steps in variants
    ]
    parts = (np.cumsum(sizes) - sizes) // (_SITES_AT_ONCE * model.cfg.n_layers)
    return [np.flatnonzero(parts == part).tolist() for part in np.unique(parts)]


def _run(
    engine: Engine,
    objective: Objective,
    variants: Sequence[Steps],
    base: Steps,
    points: Sequence[float],
    to_donor: bool,
) -> Tensor:
    """For each of the objective's sequences: what its scorer reads at the baseline, and then the slopes."""
    model, scorer, edges = engine.model, objective.scorer, variants if isinstance(variants, Edges) else None
    steps = [*base, *(() if edges else (step for each in variants for step in each))]
    reads = Reads([], {Edges}) if edges else Reads.of(model, steps)
    positions = [engine.graph.positions] if edges else list(dict.fromkeys(step.target.positions for step in steps))
    # A restart needs a clean run first, which pays only if it then leaves most of the prompt out.
    is_late = (
        at > len(each.sequence) // 2 for each in scorer.sequences for own in positions for at in each.resolve(own)
    )
    restarts = engine.restarts and bool(edges or (not to_donor and all(is_late)))

    def run(indices: list[int]) -> Tensor:
        chosen, index = [scorer.sequences[each] for each in indices], torch.tensor(indices, device=model.device)
        length, resolved = max(len(each.sequence) for each in chosen), [in_batch(chosen, at) for at in positions]
        edited = [[at for each in resolved for at in each[row]] for row in range(len(chosen))]
        start = min(min(each, default=length - 1) for each in edited) * restarts
        if restarts:
            engine.run_with_donors(chosen)
        sources, whole = engine.sources(chosen, reads), partial(Whole, model, [each.sequence for each in chosen])
        batch: Restart | Whole = engine.batch(chosen, scorer.whole_text) if restarts else whole(scorer.whole_text)
        at = torch.arange(start, length, device=model.device)

        first = Changes.of(model, Forks.of([base] * bool(base)), chosen, sources)
        before = first.tap(first.select(range(1)), range(1), at)
        shifts = _toward_counterfactual(model, whole(), chosen, edited, start) if to_donor else {}
        probe, shape = _of_edges(model, sources) if edges else _of_edits(model, variants, chosen, sources, at, to_donor)
        sizes = torch.zeros(len(chosen), *shape, dtype=model.activation_dtype, device=model.device, requires_grad=True)

        def output(point: float) -> Tensor:
            moved = Tap({site: partial(torch.add, other=shift, alpha=point) for site, shift in shifts.items()})
            return batch.rerun(chained([before, moved, probe(point, sizes)]), length - start)

        baseline, slopes = (batch.final() if edges else output(0.0)) if any(points) else None, torch.zeros_like(sizes)
        for point in points:
            with torch.enable_grad():
                found = output(point)
                baseline = found.detach() if baseline is None else baseline
                value = objective(scorer.read(found[:, None], baseline, index), indices)
                if value.requires_grad:  # it does not where the positions are empty
                    slopes += torch.autograd.grad(value, sizes, materialize_grads=True)[0] / len(points)
        slopes = slopes[:, edges.links[:, 1], edges.links[:, 0]] if edges else slopes
        return torch.cat(
            [scorer.read(cast(Tensor, baseline)[:, None], cast(Tensor, baseline), index)[:, 0], slopes], dim=1
        )

    runs_each = _PASSES_OF_MEMORY if edges else 1 + 3 * scorer.whole_text
    sites = {step.target.site(model) for step in steps}
    pads = restarts and not (to_donor or scorer.whole_text) and engine.can_pad(sites, positions, scorer.sequences)
    return engine.in_batches(scorer.sequences, positions, run, every_layer=True, runs_each=runs_each, pads=pads)


def _of_edges(model: HookedModel, sources: Sources) -> tuple[Probe, tuple[int, ...]]:
    graph = sources.graph
    assert graph is not None
    differences = graph.written(sources.differences, range(len(graph.senders))).transpose(1, 2).flatten(2)
    return lambda _, sizes: slope_tap(model, graph, sizes, differences), graph.shape


def _of_edits(
    model: HookedModel,
    variants: Sequence[Steps],
    prompts: Sequence[Prompt],
    sources: Sources,
    positions: Tensor,
    to_donor: bool,
) -> tuple[Probe, tuple[int, ...]]:
    """With `to_donor`, the path is the embedding's, and each edit's difference stays what it is at the baseline."""
    everyone = range(len(variants))
    changes = Changes.of(model, Forks(list(variants), [], []), prompts, sources)
    by_site, kept = dict[Site, list[Change]](), dict[int, Tensor]()
    for change in changes.select(everyone):
        by_site.setdefault(change.target.site(model), []).append(change)

    def step(site: Site, point: float, sizes: Tensor, activations: Tensor) -> Tensor:
        x = moved = site.to_units(activations)
        for change in by_site[site]:
            prompt, variant, *cells = change.index(x, everyone, positions)
            prompt = prompt.expand(-1, *variant.shape[1:])
            if id(change) not in kept or not to_donor:
                own = (x if point else x.detach())[prompt, *cells]
                kept[id(change)] = change.act(own, slice(None)).to(x.dtype) - own
                for dim, index in enumerate(cells, 2):  # a cell that is named twice is edited once
                    copies = (index.unsqueeze(-1) == index.unsqueeze(-1).transpose(dim, -1)).sum(-1)
                    kept[id(change)] = kept[id(change)] / copies.view(*copies.shape, *[1] * (5 - copies.ndim))
            size = (sizes[prompt, variant] + (0 if to_donor else point)).view(len(x), -1, 1, 1, 1)
            moved = moved.index_put((prompt, *cells), size * kept[id(change)], accumulate=True)
        return site.from_units(moved)

    return lambda point, sizes: Tap({site: partial(step, site, point, sizes) for site in by_site}), (len(variants),)


def _toward_counterfactual(
    model: HookedModel, own: Whole, pairs: Sequence[Prompt], edited: list[list[int]], start: int
) -> Mapping[Site, Tensor]:
    """How far each stack's first residual stream is from that of a prompt whose answer is the target.

    A task's donor may also swap the query, and then the slopes near the two ends would cancel. For the same reason,
    tokens after the last edited one stay as they are.
    """
    ends = Whole(model, [cast(Prompt, pair.counterfactual or pair.donor).sequence for pair in pairs]).embeddings()
    shifts = {site: ends[site] - x for site, x in own.embeddings().items()}
    if not (model.reads_text and model.cfg.causal):
        return shifts
    moves = torch.arange(own.length) <= torch.tensor([max(each, default=-1) for each in edited])[:, None]
    return {site: (shift * moves[..., None].to(shift))[:, start:] for site, shift in shifts.items()}
