"""Is the rule a low-rank variable? Distributed alignment search, after Geiger et al. (arXiv 2303.02536)."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Unpack

import numpy as np
import pandas as pd
import torch
from annotated_types import Interval
from torch import Tensor

from interp import limits, stats
from interp.arguments import Count, CountOrZero, Pairs, Shots
from interp.data.options import Shared
from interp.data.prompts import Prompt
from interp.data.sampler import Stage
from interp.data.tables import ANSWERS
from interp.edits import At, AtLike, Patch
from interp.engine import metrics
from interp.engine.changes import Where
from interp.engine.circuits import choose_pairs, shuffled_sets
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.engine.metrics import ACCURACY, LOGPROB, MARGIN
from interp.engine.pairs import toward_donor
from interp.engine.sweep import run_variants
from interp.engine.variants import Target, Variant, bind, widths
from interp.errors import InterpError
from interp.io.records import Table
from interp.models.loading.weights import initialised
from interp.models.model import HookedModel
from interp.models.nn.sites import Tap
from interp.results.declaration import Printed, analysis
from interp.results.result import Result
from interp.results.session import Models, run_analysis
from interp.results.summaries import identify, summarise
from interp.results.tables import Tables

_STEP_LENGTH = 0.1  # about how far one step of Adam moves a direction of length 1
_PAIRS_PER_STEP = 16
_INITIAL_SCALE = 0.02  # of the untrained model's weights, as in GPT-2


@analysis(
    keys={"subspace": "rule condition", "subspace_random": "rule draw", "subspace_basis": "direction dimension"},
    printed=Printed("model condition rank n flipped forced_choice effect", "rule == 'all'"),
)
def subspace(
    model: Models,
    at: AtLike,
    *,
    rank: Count = 1,
    steps: CountOrZero = 100,
    controls: Annotated[int, Interval(ge=1, le=limits.CONTROLS)] = 19,
    data: Table | None = None,
    stage: Stage | None = None,
    shots: Shots = 4,
    pairs: Pairs = 128,
    unfiltered: bool = False,
    **options: Unpack[Shared],
) -> Result:
    """Learn a subspace in which a patch alone makes the model give the donor's target, and test it on held-out pairs.

    Half of the pairs fit it, and the other half score it. Its controls are random subspaces, and the same fit on the
    model with untrained weights, which shows what fitting alone can do.

    Args:
        model: A bundled model's name, a hub id, a folder or a .pt file; or several. In Python, also a loaded model,
            or a dictionary of them by label.
        at: An `interp.edits.At`, a head such as `9.6`, or as text, `site:layer:unit@positions`: `resid_post:1@query`.
        rank: How many directions.
        steps: Of Adam, from the leading directions in which donors differ from their prompts.
        controls: How many random subspaces.
        data: Your own pairs: a DataFrame or a file with the columns prompt, donor, correct and wrong, or as circuit
            papers name them. A donor is as long as its prompt. The target is the wrong answer.
        stage: Without data, which of the task's pairs: `induction` (the default), `abstraction` or `retrieval`.
        shots: How many solved examples come before the query.
        pairs: How many of the task's pairs, in both halves together.
        unfiltered: Also keep the pairs that the model gets wrong.
        **options: The options of every analysis.

    Returns:
        `subspace`: for each `condition`, the share of held-out pairs that are `flipped` (the target is the top token),
        the share in which the target beats the answer (`forced_choice`), and the `effect` on their margin.
        `subspace_random`: the same for each random `draw`. `subspace_basis`: the learned directions, one `weight` a
        row.

    Example:
        >>> import interp
        >>> from interp.edits import At
        >>> result = interp.subspace("dat-tiny", At("resid_post", 1, positions="query"), pairs=16, steps=5)
        >>> result.table.query("rule == 'all'").condition.tolist()
        ['no patch', 'whole', 'learned', 'random', 'untrained, no patch', 'untrained, learned']
    """
    place = At.of(at)

    def analyse(experiment: Experiment) -> Tables:
        choice = choose_pairs(data, stage, shots, pairs, unfiltered, experiment)
        given = toward_donor(choice.prompts_for(experiment, [Patch(place)], ANSWERS, donors=True))
        ((step,),) = bind(experiment.model, [Patch(place)], given)
        width, *others = widths(experiment.model, step.target, given)
        if others or rank > width:
            raise InterpError(f"{place} needs one width, of at least the rank {rank}, and it has {[width, *others]}.")
        held = shuffled_sets(given, experiment.options.seed) % 2 == 0
        if held.all():
            raise InterpError("A subspace needs at least two independent pairs, so that one can be held out.")
        fitting, test = list(itertools.compress(given, ~held)), list(itertools.compress(given, held))
        fit = partial(_fit, target=step.target, rank=rank, steps=steps, seed=experiment.options.seed)

        (basis,) = experiment.map(fit, [fitting], "fitting")
        draws = torch.randn(controls, rank, width, generator=torch.Generator().manual_seed(experiment.options.seed))
        trained = _measure(experiment, test, [Patch(place), *(Patch(place, each) for each in (basis, *draws))])
        control = Experiment.alone(_untrained(experiment.model, experiment.options.seed))
        untrained = _measure(control, test, [Patch(place, next(control.map(fit, [fitting], "fitting")))])

        trials, random = identify(test), {name: values[:, 3:] for name, values in trained.items()}
        conditions = ["no patch", "whole", "learned", "random", "untrained, no patch", "untrained, learned"]
        columns = {
            name: np.column_stack([trained[name][:, :3], random[name].mean(1), untrained[name]]) for name in trained
        }

        def shares(mask: np.ndarray, sets: np.ndarray) -> dict[str, stats.Array]:
            """With score intervals, which a column that holds a mean over draws would not get by itself."""
            parts = (
                stats.column_ratios(columns[name][mask], np.ones(len(sets)), sets, name, len(sets))
                for name in ("flipped", "forced_choice")
            )
            return {name: column for part in parts for name, column in part.items()}

        table = summarise(trials, pd.DataFrame({"condition": conditions}), columns, shares)
        cells = pd.DataFrame(np.ndindex(rank, width), columns=["direction", "dimension"])
        return {
            "subspace": table.assign(rank=rank),
            "subspace_random": summarise(trials, pd.DataFrame({"draw": range(controls)}), random),
            "subspace_basis": cells.assign(weight=basis.flatten().double().numpy()),
        }

    arguments = {"at": repr(place), "rank": rank, "steps": steps, "controls": controls}
    arguments |= choose_pairs(data, stage, shots, pairs, unfiltered).arguments()
    return run_analysis("subspace", model, arguments, options, analyse)


def _measure(experiment: Experiment, pairs: Sequence[Prompt], variants: Sequence[Variant]) -> dict[str, np.ndarray]:
    top, margins = run_variants(experiment, pairs, variants, [ACCURACY, MARGIN]).permute(2, 0, 1).numpy()
    return {"flipped": top > 0, "forced_choice": margins > 0, "effect": margins - margins[:, :1]}


def _fit(engine: Engine, pairs: Sequence[Prompt], target: Target, rank: int, steps: int, seed: int) -> Tensor:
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

    def backward(objective: metrics.Objective, indices: list[int]) -> Tensor:
        chosen = [objective.sequences[index] for index in indices]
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
            (-objective(final, final, indices)).backward(inputs=[directions])
        return torch.zeros(len(indices))

    for _ in range(steps):
        objective = metrics.objective(
            engine, [pairs[each] for each in rng.permutation(len(pairs))[:_PAIRS_PER_STEP]], LOGPROB
        )
        optimiser.zero_grad()
        engine.in_batches(objective.sequences, [target.positions], partial(backward, objective), every_layer=True)
        optimiser.step()
    return torch.linalg.qr(directions.detach()).Q.T.contiguous()


def _untrained(model: HookedModel, seed: int) -> HookedModel:
    with torch.inference_mode(False):
        fresh = initialised(model.whole_cfg, seed, _INITIAL_SCALE)
    fresh.origin = replace(model.origin, name=f"untrained {model.origin.name}", source=None)
    return fresh.to(model.device, model.dtype).eval().within(model.stack)
