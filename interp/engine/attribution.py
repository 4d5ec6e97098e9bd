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

from interp.data.prompts import Positions, Prompt
from interp.edits import Block, Patch
from interp.engine.changes import chained
from interp.engine.core import Engine
from interp.engine.edges import Edges
from interp.engine.gradients import AdjustableEdits, DifferentiableRun, EditedCells, Scope, in_differentiable_runs
from interp.engine.rewiring import slope_tap
from interp.engine.scoring import Objective
from interp.engine.steps import Steps
from interp.engine.whole import Whole
from interp.metrics import Metric
from interp.models.inputs import shape_of
from interp.models.model import HookedModel
from interp.models.nn.sites import Site, Tap

_POINTS = (0.1, 0.3, 0.5, 0.7, 0.9)  # along a path, at which `integrated` takes the gradient
_SITES_AT_ONCE = 8  # for each layer: how many sites' worth of differences one pass holds
# These say how much memory a prompt takes, as a number of ordinary runs.
_RUNS_FOR_EDGES = 4  # every sender's output and every receiver's input is as wide as the residual stream
_RUNS_FOR_WHOLE_TEXT = 4

# Gives what happens at the sites, from a point on the path and the steps' sizes [prompt, ...], which are all zero.
TapAtPoint = Callable[[float, Tensor], Tap]


def attribute(
    engine: Engine,
    prompts: Sequence[Prompt],
    variants: Sequence[Steps] | np.ndarray,
    base: Steps,
    metric: Metric,
    integrated: bool,
) -> Tensor:
    """Give the baseline and then each variant's estimated effect, [prompt, 1 + variant].

    Edges come as their links [edge, 2], and have no base.

    With `integrated`, the gradient is averaged along a path. For edges and patches, that runs from the prompt's
    embedding to the donor's (Hanna et al., arXiv 2403.17806). For other edits it runs one site at a time, from the
    baseline to where all of that site's edits are made (Marks et al., arXiv 2403.19647).
    """
    objective = Objective.of(engine, prompts, metric, base)
    if isinstance(variants, np.ndarray):
        passes = [list(range(len(variants)))]
        results = [_estimate_edges(engine, objective, variants, integrated)]
    else:
        to_donor = integrated and _has_path_to_donors(prompts, variants)
        if integrated and not to_donor:
            passes = compatible(variants, by_site=True)
        else:
            passes = _passes_within_memory(engine.model, variants)
        results = [
            _estimate_edits(engine, objective, [variants[number] for number in numbers], base, integrated, to_donor)
            for numbers in passes
        ]

    width = objective.scorer.width
    baseline = objective.scorer.combine(results[0][:, None, :width].double())
    slopes = objective.by_prompt(torch.cat([result[:, width:] for result in results], dim=1))
    running_order = torch.tensor([number for numbers in passes for number in numbers])
    return torch.cat([baseline, slopes[:, running_order.argsort()]], dim=1)


def compatible(variants: Sequence[Steps], by_site: bool = False) -> list[list[int]]:
    """Put the variants' numbers in groups whose edits can be made together, since none undoes another's.

    An edit of the residual stream can undo any earlier one, so those go layer by layer. With `by_site`, all do.
    Blocks of different keys stay apart, since together they could leave a query nothing to attend to.
    """
    repeats: Counter[object] = Counter()
    groups: dict[object, list[int]] = {}
    for number, steps in enumerate(variants):
        targets = tuple(step.target for step in steps)
        sites = frozenset((target.hook, target.layer) for target in targets if by_site or "resid" in target.hook)
        blocked = {(step.target.positions, step.target.keys) for step in steps if type(step.edit) is Block}
        block_group = number if len(blocked) > 1 else frozenset(blocked)
        groups.setdefault((sites, block_group, repeats[targets]), []).append(number)
        repeats[targets] += 1
    return list(groups.values())


def _has_path_to_donors(prompts: Sequence[Prompt], variants: Sequence[Steps]) -> bool:
    """Say whether every edit patches its own place, and every prompt has the shape of the one where its path ends."""
    if not all(type(step.edit) is Patch and not step.elsewhere for steps in variants for step in steps):
        return False
    return all(shape_of(_end_of_path(prompt).tokens) == shape_of(prompt.tokens) for prompt in prompts)


def _end_of_path(pair: Prompt) -> Prompt:
    """Give a prompt whose answer is the pair's target.

    A task's donor may also swap the query, and then the slopes near the two ends of the path would cancel.
    """
    return cast(Prompt, pair.counterfactual or pair.donor)


def _passes_within_memory(model: HookedModel, variants: Sequence[Steps]) -> list[list[int]]:
    """Divide the variants' numbers among passes, so that no pass holds too many differences."""
    hooks = {step.target.hook for steps in variants for step in steps}
    n_units = {hook: model.n_units(hook) for hook in hooks}

    def sites_worth(steps: Steps) -> float:
        targets = (step.target for step in steps)
        return sum(len(target.units) / n_units[target.hook] if target.units else 1 for target in targets)

    sizes = [sites_worth(steps) for steps in variants]
    size_before = np.cumsum(sizes) - sizes
    pass_of_variant = size_before // (_SITES_AT_ONCE * model.cfg.n_layers)
    return [np.flatnonzero(pass_of_variant == number).tolist() for number in np.unique(pass_of_variant)]


def _estimate_edges(engine: Engine, objective: Objective, links: np.ndarray, integrated: bool) -> Tensor:
    """Give, for each of the objective's sequences, what its scorer reads at the baseline and then each edge's slope."""
    model = engine.model
    graph = engine.graph
    senders, receivers = links.T

    def estimate(run: DifferentiableRun) -> Tensor:
        shifts = _embedding_shifts(run) if integrated else {}
        all_senders = range(len(graph.senders))
        differences = graph.written(run.sources.differences, all_senders).transpose(1, 2).flatten(2)

        def tap_at(point: float, sizes: Tensor) -> Tap:
            return chained([_shift_tap(shifts, point), slope_tap(model, graph, sizes, differences)])

        sizes = _zero_sizes(run, *graph.shape)
        if integrated:
            baseline = run.unedited_output()
            slopes = _slopes_along_path(run, objective, tap_at, sizes, baseline)
        else:
            baseline, slopes = _baseline_and_slopes(run, objective, tap_at, sizes)
        return _beside_baseline(run, objective, baseline, slopes[:, receivers, senders])

    return in_differentiable_runs(
        engine,
        objective.scorer.sequences,
        Scope.of_graph(graph, Edges),
        estimate,
        whole_text=objective.scorer.whole_text,
        may_pad=not integrated,
        runs_each=_RUNS_FOR_EDGES,
    )


def _estimate_edits(
    engine: Engine, objective: Objective, variants: Sequence[Steps], base: Steps, integrated: bool, to_donor: bool
) -> Tensor:
    """Give, for each of the objective's sequences, what its scorer reads at the baseline and each variant's slope."""
    scorer = objective.scorer
    every_step = [*base, *(step for steps in variants for step in steps)]
    scope = Scope.of_steps(engine.model, every_step, scorer.outcome)

    def estimate(run: DifferentiableRun) -> Tensor:
        tap_at = _path_to_donor(run, variants, base) if to_donor else _path_of_edits(run, variants, base)
        sizes = _zero_sizes(run, len(variants))
        if integrated:
            baseline = run.output(tap_at(0.0, sizes))
            slopes = _slopes_along_path(run, objective, tap_at, sizes, baseline)
        else:
            baseline, slopes = _baseline_and_slopes(run, objective, tap_at, sizes)
        return _beside_baseline(run, objective, baseline, slopes)

    return in_differentiable_runs(
        engine,
        scorer.sequences,
        scope,
        estimate,
        whole_text=scorer.whole_text,
        may_restart=not to_donor and _restart_pays(scorer.sequences, scope.extent.positions),
        runs_each=_RUNS_FOR_WHOLE_TEXT if scorer.whole_text else 1,
    )


def _restart_pays(prompts: Sequence[Prompt], positions: Sequence[Positions]) -> bool:
    """A restart needs a clean run first, which pays only if it then leaves most of every prompt out."""
    for prompt in prompts:
        middle = len(prompt.sequence) // 2
        if any(index <= middle for places in positions for index in prompt.resolve(places)):
            return False
    return True


def _zero_sizes(run: DifferentiableRun, *shape: int) -> Tensor:
    return torch.zeros(len(run.prompts), *shape, dtype=run.model.activation_dtype, device=run.model.device)


def _baseline_and_slopes(
    run: DifferentiableRun, objective: Objective, tap_at: TapAtPoint, sizes: Tensor
) -> tuple[Tensor, Tensor]:
    """Take the gradient at the start of the path. The output there is the baseline, so one pass gives both."""

    def value_of(output: Tensor) -> Tensor:
        return run.value(objective, output, baseline=output.detach())

    baseline, _, slopes = run.differentiate(sizes, partial(tap_at, 0.0), value_of)
    return baseline, slopes


def _slopes_along_path(
    run: DifferentiableRun, objective: Objective, tap_at: TapAtPoint, sizes: Tensor, baseline: Tensor
) -> Tensor:
    """Average the gradient over the points of the path."""
    value_of = partial(run.value, objective, baseline=baseline)
    slopes = torch.zeros_like(sizes)
    for point in _POINTS:
        slopes += run.differentiate(sizes, partial(tap_at, point), value_of).gradient / len(_POINTS)
    return slopes


def _beside_baseline(run: DifferentiableRun, objective: Objective, baseline: Tensor, slopes: Tensor) -> Tensor:
    """Put what the scorer reads from the baseline's output before the slopes [prompt, variant]."""
    at_baseline = objective.scorer.read(baseline[:, None], baseline, run.rows)[:, 0]
    return torch.cat([at_baseline, slopes], dim=1)


def _path_of_edits(run: DifferentiableRun, variants: Sequence[Steps], base: Steps) -> TapAtPoint:
    """At a point on this path, every edit goes that fraction of its way."""
    base_tap = run.fixed_tap(base)
    edits = AdjustableEdits(run, variants)

    def step(point: float, sizes: Tensor, cells: EditedCells, activations: Tensor) -> Tensor:
        if not point:  # the difference is multiplied by zero, so no gradient passes through it
            activations = activations.detach()
        return (_sizes_of(cells, sizes) + point) * cells.difference(activations)

    return lambda point, sizes: chained([base_tap, edits.tap(partial(step, point, sizes))])


def _path_to_donor(run: DifferentiableRun, variants: Sequence[Steps], base: Steps) -> TapAtPoint:
    """Only the embedding moves along this path. Each edit's difference stays what it is in the first pass, at 0."""
    base_tap = run.fixed_tap(base)
    shifts = _embedding_shifts(run)
    edits = AdjustableEdits(run, variants)
    differences: dict[int, Tensor] = {}

    def step(sizes: Tensor, cells: EditedCells, activations: Tensor) -> Tensor:
        key = id(cells.change)
        if key not in differences:
            differences[key] = cells.difference(activations.detach())
        return _sizes_of(cells, sizes) * differences[key]

    return lambda point, sizes: chained([base_tap, _shift_tap(shifts, point), edits.tap(partial(step, sizes))])


def _sizes_of(cells: EditedCells, sizes: Tensor) -> Tensor:
    """From `sizes` [prompt, variant], take those of the cells' variants, shaped to multiply their difference."""
    return sizes[cells.prompts, cells.variants].view(len(sizes), -1, 1, 1, 1)


def _shift_tap(shifts: Mapping[Site, Tensor], point: float) -> Tap:
    return Tap({site: partial(torch.add, other=shift, alpha=point) for site, shift in shifts.items()})


def _embedding_shifts(run: DifferentiableRun) -> Mapping[Site, Tensor]:
    """Give how far each stack's first residual stream [prompt, position, d_model] moves along the whole path.

    Tokens after the last edited one stay as they are, or the slopes near the two ends of the path would cancel.
    """
    model = run.model
    starts = Whole(model, [pair.sequence for pair in run.prompts])
    ends = Whole(model, [_end_of_path(pair).sequence for pair in run.prompts]).embeddings()
    shifts = {site: ends[site] - embedded for site, embedded in starts.embeddings().items()}
    if not (model.reads_text and model.cfg.causal):
        return shifts
    last_edited = torch.tensor([max(edited, default=-1) for edited in run.edited_positions])
    moves = torch.arange(starts.length) <= last_edited[:, None]
    return {site: (shift * moves[..., None].to(shift))[:, run.start :] for site, shift in shifts.items()}
