"""Learning the directions within which a patch makes a model give the target."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from interp.data.prompts import Prompt
from interp.edits import At, Patch
from interp.engine.core import Engine
from interp.engine.gradients import (
    AdjustableEdits,
    DifferentiableRun,
    Differentiated,
    EditedCells,
    Scope,
    summed_gradient,
)
from interp.engine.scoring import Objective
from interp.engine.variants import Step, Steps, Target, widths
from interp.metrics import LOGPROB
from interp.models.nn.sites import Tap

_STEP_LENGTH = 0.1  # about how far one step of Adam moves a direction of length 1
_PAIRS_PER_STEP = 16


def fit_subspace(engine: Engine, pairs: Sequence[Prompt], target: Target, rank: int, steps: int, seed: int) -> Tensor:
    """Learn an orthonormal basis [rank, width] whose patch raises the log-probability of the pairs' targets."""
    patch = (Step(target, Patch(At(target.hook, target.layer))),)
    scope = Scope.of_steps(engine.model, patch)
    directions = _leading_directions(engine, pairs, target, rank)
    width = len(directions)
    optimiser = torch.optim.Adam([directions], _STEP_LENGTH / width**0.5)
    rng = np.random.default_rng(seed)
    for _ in range(steps):
        rows = rng.permutation(len(pairs))[:_PAIRS_PER_STEP]
        objective = Objective.of(engine, [pairs[row] for row in rows], LOGPROB)
        work = partial(_differentiate_loss, objective, patch, directions)
        _, directions.grad = summed_gradient(engine, objective.scorer.sequences, scope, work)
        optimiser.step()
    return torch.linalg.qr(directions).Q.T.contiguous()


def _leading_directions(engine: Engine, pairs: Sequence[Prompt], target: Target, rank: int) -> Tensor:
    """Find the directions [width, rank] in which the donors' activations differ most from their prompts'."""
    model = engine.model
    site = target.site(model)
    units = list(target.units or range(model.n_units(target.hook)))
    (width,) = widths(model, target, pairs)

    def moments_of(indices: list[int]) -> Tensor:
        of_prompts, of_donors = engine.both_sides([pairs[index] for index in indices], [site], target.positions)
        differences = (of_donors[site] - of_prompts[site])[:, :, units].flatten(0, 2).float()
        return (differences.T @ differences).cpu()

    second_moments = torch.zeros(width, width)
    for _, moments in engine.run_batches(pairs, [target.positions], moments_of, every_layer=True, runs_each=2):
        second_moments += moments
    return torch.linalg.eigh(second_moments).eigenvectors[:, -rank:].clone()


def _differentiate_loss(
    objective: Objective, patch: Steps, directions: Tensor, run: DifferentiableRun
) -> Differentiated:
    """Differentiate minus the objective, when the patch is made only within the span of `directions` [width, rank]."""
    edits = AdjustableEdits(run, [patch])

    def within_span(directions: Tensor) -> Tap:
        return edits.tap(partial(_projected_difference, directions))

    def loss_of(output: Tensor) -> Tensor:
        return -run.value(objective, output, baseline=output)

    return run.differentiate(directions, within_span, loss_of)


def _projected_difference(directions: Tensor, cells: EditedCells, activations: Tensor) -> Tensor:
    # A fixed basis is made orthonormal by an SVD. That has no gradient where singular values are equal, as they are
    # for orthonormal directions, so QR serves here.
    basis = torch.linalg.qr(directions).Q.to(activations)
    return cells.difference(activations) @ basis @ basis.T
