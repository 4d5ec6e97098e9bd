"""Learning the directions within which a patch makes a model give the target."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from interp.data.prompts import Prompt
from interp.engine.changes import Where
from interp.engine.core import Engine
from interp.engine.scoring import Objective
from interp.engine.variants import Target, widths
from interp.metrics import LOGPROB
from interp.models.nn.sites import Tap

_STEP_LENGTH = 0.1  # about how far one step of Adam moves a direction of length 1
_PAIRS_PER_STEP = 16


def fit_subspace(engine: Engine, pairs: Sequence[Prompt], target: Target, rank: int, steps: int, seed: int) -> Tensor:
    """An orthonormal basis [rank, width] whose patch raises the log-probability of the pairs' targets."""
    model, site = engine.model, target.site(engine.model)
    units = list(target.units or range(model.n_units(target.hook)))

    def second_moments(indices: list[int]) -> Tensor:
        own, donated = engine.both_sides([pairs[index] for index in indices], [site], target.positions)
        differences = (donated[site] - own[site])[:, :, units].flatten(0, 2).float()
        moments.add_((differences.T @ differences).cpu())
        return torch.zeros(len(indices))

    moments = torch.zeros(2 * list(widths(model, target, pairs)))
    engine.in_batches(pairs, [target.positions], second_moments, every_layer=True, runs_each=2)
    directions = torch.linalg.eigh(moments).eigenvectors[:, -rank:].clone().requires_grad_()
    optimiser, rng = torch.optim.Adam([directions], _STEP_LENGTH / len(moments) ** 0.5), np.random.default_rng(seed)

    def backward(objective: Objective, indices: list[int]) -> Tensor:
        chosen = [objective.scorer.sequences[index] for index in indices]
        where, length = Where.of(chosen, target.positions, model.device), len(chosen[0].sequence)
        donors = engine.from_donors(chosen, [site], target.positions)[site][:, :, units]
        start = min(where.anywhere) if engine.restarts else 0
        cells = torch.arange(len(chosen))[:, None, None], (where.indices - start)[..., None], torch.tensor(units)

        def patch(activations: Tensor) -> Tensor:
            x, basis = site.to_units(activations), torch.linalg.qr(directions).Q.to(activations)
            return site.from_units(x.index_put(cells, x[cells] + (donors - x[cells]) @ basis @ basis.T))

        batch = engine.batch(chosen)
        with torch.enable_grad():
            final = batch.rerun(Tap({site: patch}), length - start, target.layer)
            raw = objective.scorer.read(final[:, None], final, torch.tensor(indices, device=model.device))
            (-objective(raw, indices)).backward(inputs=[directions])
        return torch.zeros(len(indices))

    for _ in range(steps):
        objective = Objective.of(
            engine, [pairs[each] for each in rng.permutation(len(pairs))[:_PAIRS_PER_STEP]], LOGPROB
        )
        optimiser.zero_grad()
        engine.in_batches(
            objective.scorer.sequences, [target.positions], partial(backward, objective), every_layer=True
        )
        optimiser.step()
    return torch.linalg.qr(directions.detach()).Q.T.contiguous()
