"""Learning the vectors and the bases that some edits leave open, while the model stays as it is."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from interp.data.dataset import Dataset
from interp.data.prompts import Prompt
from interp.edits import Add, At, Edit, Learn, Patch, Project, Set
from interp.engine.batches import alike, even_parts
from interp.engine.core import Engine
from interp.engine.descent import descend
from interp.engine.experiment import Experiment
from interp.engine.extent import Extent
from interp.engine.gradients import DifferentiableRun, Differentiated, Scope, summed_gradient
from interp.engine.scoring import Objective, scorers_of
from interp.engine.steps import Steps
from interp.engine.sweep import prepare
from interp.engine.targets import Target, count_units, targets_of, widths
from interp.errors import InterpError
from interp.metrics import ACCURACY, LOGPROB, Metric
from interp.models.loading.untrained import untrained_copy
from interp.models.model import HookedModel

_PROMPTS_PER_STEP = 16
_MOST_MEASURED = 512  # prompts, on which a start is chosen
_VECTOR_SCALE = 0.25  # of the activation's typical length: at a rate of 1, one step would move a vector so far


@dataclass(frozen=True)
class Schedule:
    """A schedule says what is learned from, and for how long."""

    metric: Metric
    steps: int
    rate: float = 0.1  # about how far one step of Adam moves a direction of length 1
    seed: int = 0


class Open(NamedTuple):
    """A variant whose learned edits each have one layer, and hold a stand-in of the shape that is to be learned."""

    edits: list[Edit]
    learned: list[int]  # which of them

    def filled(self, arrays: Sequence[Tensor]) -> list[Edit]:
        """Give the variant with these arrays, one for each learned edit, in place of the stand-ins."""
        edits = list(self.edits)
        for index, array in zip(self.learned, arrays, strict=True):
            edits[index] = edits[index].with_settings(**{array_name(edits[index]): array})
        return edits


def array_name(edit: Edit) -> str:
    """Name the setting of an edit that can be learned."""
    return "value" if isinstance(edit, Add | Set) else "basis"


def opened(model: HookedModel, variant: Sequence[Edit], prompts: Sequence[Prompt]) -> Open:
    """Give each layer of a `Learn` an edit of its own, and refuse what cannot be learned on these prompts."""
    edits: list[Edit] = []
    learned = []
    for edit in variant:
        if not edit.learned_part:
            edits.append(edit)
            continue
        if isinstance(edit, Patch) and edit.to is not None:
            raise InterpError(f"{edit} cannot be learned along its paths. Learn it without to, and add to afterwards.")
        for target in targets_of(model, cast(At, edit.at)):
            stand_in = _stand_in(model, edit, target, prompts)
            learned.append(len(edits))
            edits.append(edit.narrowed(layer=target.layer).with_settings(**{edit.learned_part: stand_in}))
    if not learned:
        described = ", ".join(map(repr, variant)) or "An empty variant"
        raise InterpError(f"{described} has nothing to learn. Give Learn() as a value or a basis, or use interp.sweep.")
    return Open(edits, learned)


def _stand_in(model: HookedModel, edit: Edit, target: Target, prompts: Sequence[Prompt]) -> Tensor:
    """A value is [1, 1, unit, width], and so the same at every token. A basis is [rank, width]."""
    rank = cast(Learn, getattr(edit, array_name(edit))).rank
    width, *others = widths(model, target, prompts)
    if others or rank > width:
        raise InterpError(f"{edit.at} needs one width, of at least the rank {rank}, and it has {[width, *others]}.")
    if isinstance(edit, Add | Set):
        return torch.zeros(1, 1, count_units(model, target), width)
    return torch.eye(rank, width)


def learn(
    experiment: Experiment,
    dataset: Dataset,
    variants: Sequence[Open],
    signs: Sequence[int],
    schedule: Schedule,
    base: Sequence[Edit] = (),
) -> list[list[Tensor]]:
    """Learn each variant's arrays by itself. Its sign is 1 to raise the metric, and −1 to lower it."""
    if schedule.metric == ACCURACY:  # which is flat everywhere
        schedule = replace(schedule, metric=LOGPROB)
    edits = [variant.edits for variant in variants]
    prompts, base_steps, bound = prepare(experiment, dataset, edits, [schedule.metric], base)
    jobs = []
    for variant, steps, sign in zip(variants, bound, signs, strict=True):
        learned_edits = {id(variant.edits[index]) for index in variant.learned}
        learned = [len(base_steps) + number for number, step in enumerate(steps) if id(step.edit) in learned_edits]
        jobs.append(_Job(base_steps, base_steps + steps, learned, sign))
    work = partial(_fit, prompts=prompts[: len(dataset)], schedule=schedule)
    return list(experiment.map(work, jobs, "fitting"))


def of_untrained_copy(experiment: Experiment) -> Experiment:
    """Give the same experiment on the model with untrained weights, which only this process has."""
    model = untrained_copy(experiment.model, experiment.options.seed)
    options = experiment.options
    executor = Experiment.alone(model).executor if options.workers or options.scheduler else experiment.executor
    return replace(experiment, model=model, name=model.origin.name, executor=executor)


class _Job(NamedTuple):
    """One variant, as it is fitted."""

    base: Steps
    steps: Steps  # those of the base, and then its own
    learned: list[int]  # which of them
    sign: int


@dataclass(frozen=True)
class _Arrays:
    """All the arrays of one variant are learned as one flat parameter, in units in which one rate suits them all."""

    starts: Sequence[Tensor]
    scales: Sequence[float]

    def at(self, parameter: Tensor) -> list[Tensor]:
        parts = parameter.split([start.numel() for start in self.starts])
        moves = zip(self.starts, self.scales, parts, strict=True)
        return [start + scale * part.view_as(start) for start, scale, part in moves]


def _fit(engine: Engine, job: _Job, prompts: Sequence[Prompt], schedule: Schedule) -> list[Tensor]:
    rng = np.random.default_rng(schedule.seed)
    (scorer,) = scorers_of(engine, prompts[:1], [schedule.metric])
    scope = Scope.of_steps(engine.model, job.steps, scorer.outcome)
    measured = [prompts[row] for row in sorted(rng.permutation(len(prompts))[:_MOST_MEASURED])]
    arrays = _Arrays(*zip(*(_start(engine, measured, job.steps, number, rng) for number in job.learned), strict=True))
    parameter = torch.zeros(sum(start.numel() for start in arrays.starts))
    pads = not scorer.whole_text and engine.can_pad_for(scope.extent, prompts)
    batches = _batches(rng, alike(prompts, scope.extent.counted, pads))

    def steps_at(parameter: Tensor) -> Steps:
        steps = list(job.steps)
        for number, array in zip(job.learned, arrays.at(parameter), strict=True):
            edit = steps[number].edit
            steps[number] = replace(steps[number], edit=edit.with_unchecked(**{array_name(edit): array}))
        return tuple(steps)

    def differentiate_loss(objective: Objective, run: DifferentiableRun) -> Differentiated:
        baseline = run.output(run.fixed_tap(job.base)) if schedule.metric.is_divergence else None

        def loss_of(output: Tensor) -> Tensor:
            return -job.sign * run.value(objective, output, output if baseline is None else baseline)

        return run.differentiate(parameter, lambda leaf: run.fixed_tap(steps_at(leaf)), loss_of)

    def gradient_at(_: int) -> Tensor:
        batch = [prompts[row] for row in next(batches)]
        objective = Objective.of(engine, batch, schedule.metric, steps_at(parameter))
        work = partial(differentiate_loss, objective)
        _loss, gradient = summed_gradient(engine, objective.scorer.sequences, scope, work, scorer.whole_text)
        return gradient

    for _ in descend(parameter, gradient_at, schedule.steps, schedule.rate):
        pass
    return [array if array.ndim == 4 else torch.linalg.qr(array.T).Q.T.contiguous() for array in arrays.at(parameter)]


def _batches(rng: np.random.Generator, groups: Sequence[list[int]]) -> Iterator[list[int]]:
    """Yield the rows of each step, for ever. Every row is taken once before any is taken again.

    The rows of a group can be run together, so a step takes as few groups as give it enough rows.
    """
    n_rows = sum(map(len, groups))
    batch: list[int] = []
    while True:
        parts = [part for group in groups for part in even_parts(rng.permutation(group).tolist(), _PROMPTS_PER_STEP)]
        for number in rng.permutation(len(parts)):
            batch += parts[number]
            if len(batch) > _PROMPTS_PER_STEP // 2 or len(batch) == n_rows:
                yield batch
                batch = []


def _start(
    engine: Engine, prompts: Sequence[Prompt], steps: Steps, number: int, rng: np.random.Generator
) -> tuple[Tensor, float]:
    """Give the array from which one of the steps is learned, and how large a change in each of its numbers is."""
    step = steps[number]
    stand_in = cast(Tensor, getattr(step.edit, array_name(step.edit))).float()
    if isinstance(step.edit, Add | Set):
        mean, typical_size = _mean_and_size(engine, prompts, step.target)
        return mean.view_as(stand_in) if isinstance(step.edit, Set) else stand_in, _VECTOR_SCALE * typical_size
    rank, width = stand_in.shape
    if isinstance(step.edit, Project):
        return torch.from_numpy(rng.standard_normal((rank, width), np.float32)) / math.sqrt(width), width**-0.5
    whole_patch = replace(step, edit=step.edit.with_settings(basis=None))
    return _leading_directions(engine, prompts, (whole_patch,), rank), width**-0.5


def _mean_and_size(engine: Engine, prompts: Sequence[Prompt], target: Target) -> tuple[Tensor, float]:
    """Give the target's mean activation [unit, width], and the typical size of one of its numbers.

    That size is a median over tokens, since the first token's activation can be many times larger than the others'.
    """

    def of_tokens(indices: list[int]) -> Tensor:
        (activations,) = engine.under_edits([prompts[index] for index in indices], (), [target])
        return activations.flatten(0, 1).float().cpu()

    total = torch.zeros(())
    sizes = []
    extent = Extent.of(engine.model, [], [target])
    pads = engine.can_pad_for(extent, prompts)
    for _, tokens in engine.run_batches(prompts, extent.counted, of_tokens, pads=pads, runs_ahead=True):
        total = total + tokens.sum(0)
        sizes.append(tokens.square().mean((1, 2)).sqrt())
    by_token = torch.cat(sizes)
    active = by_token[by_token > 0]
    return total / len(by_token), float(active.median()) if len(active) else 1.0


def _leading_directions(engine: Engine, prompts: Sequence[Prompt], patch: Steps, rank: int) -> Tensor:
    """Find the directions [rank, width] in which a patch of the whole activation changes it most."""
    target = patch[0].target

    def moments_of(indices: list[int]) -> Tensor:
        batch = [prompts[index] for index in indices]
        (patched,) = engine.under_edits(batch, patch, [target])
        (unedited,) = engine.under_edits(batch, (), [target])
        differences = (patched - unedited).flatten(0, 2).float()
        return (differences.T @ differences).cpu()

    extent = Extent.of(engine.model, patch)
    pads = engine.can_pad_for(extent, prompts)
    batches = engine.run_batches(prompts, extent.counted, moments_of, every_layer=True, runs_each=2, pads=pads)
    second_moments = sum((moments for _, moments in batches), torch.zeros(()))
    return torch.linalg.eigh(second_moments).eigenvectors[:, -rank:].T.clone()
