"""Is the rule a low-rank variable? Distributed alignment search, after Geiger et al. (arXiv 2303.02536)."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Unpack

import numpy as np
import pandas as pd
import torch
from annotated_types import Interval

from interp import limits
from interp.analyses.pairs import find_pairs
from interp.arguments import Count, CountOrZero, Pairs, Shots
from interp.data.columns import Data, Renaming
from interp.data.dataset import Dataset
from interp.data.options import Shared
from interp.data.prompts import POOLED
from interp.data.sampler import Stage
from interp.edits import At, AtLike, Patch, Variant
from interp.engine.experiment import Experiment
from interp.engine.subspaces import fit_subspace
from interp.engine.sweep import prepare, sweep
from interp.engine.variants import Target, widths
from interp.errors import InterpError
from interp.metrics import ACCURACY, MARGIN
from interp.models.loading.weights import initialised
from interp.models.model import HookedModel
from interp.plots.facets import by_model
from interp.plots.figure import Figure
from interp.plots.panels import BLUE, SKY, Bars
from interp.plots.series import bars, counts
from interp.results.catalogue import chart
from interp.results.declaration import analysis, run_analysis
from interp.results.overview import Printed
from interp.results.result import Result
from interp.results.session import Models
from interp.results.summaries import Measure, summarise_by_rule
from interp.results.tables import Tables

_INITIAL_SCALE = 0.02  # of the untrained model's weights, as in GPT-2

_HITS = ("flipped", "forced_choice")  # proportions, even where they are means over random subspaces


@analysis(
    tables={"subspace": "rule condition", "subspace_random": "rule draw", "subspace_basis": "direction dimension"},
    printed=Printed("model condition rank n flipped forced_choice effect", "rule == 'all'"),
)
def subspace(
    model: Models,
    at: AtLike,
    *,
    rank: Count = 1,
    steps: CountOrZero = 100,
    controls: Annotated[int, Interval(ge=1, le=limits.CONTROLS)] = 19,
    data: Data | None = None,
    columns: Renaming | None = None,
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
        at: An `interp.edits.At`, a head such as `9.6`, or as text, `site:layer:unit@positions`: `resid_post:1@query`.
        rank: How many directions.
        steps: Of Adam, from the leading directions in which donors differ from their prompts.
        controls: How many random subspaces.
        pairs: How many of the task's pairs, in both halves together.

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
        experiment.model.require_native("The control with untrained weights")
        target = Target.of(place, experiment.model)
        if target.site(experiment.model) in experiment.model.dictionaries:
            raise InterpError(
                f"{place} belongs to a dictionary, which the control with untrained weights lacks. "
                "Choose the site that the dictionary reads."
            )

        def width_of(dataset: Dataset) -> int:
            prepare(experiment, dataset, [Patch(place)])
            width, *others = widths(experiment.model, target, dataset)
            if others or rank > width:
                raise InterpError(
                    f"{place} needs one width, of at least the rank {rank}, and it has {[width, *others]}."
                )
            return width

        given = find_pairs(experiment, stage, shots, pairs, unfiltered, check=width_of).toward_donor()
        width = width_of(given)
        held = given.shuffled_clusters(experiment.options.seed) % 2 == 0
        if held.all():
            raise InterpError("A subspace needs at least two independent pairs, so that one can be held out.")
        fitting, test = given.take(np.flatnonzero(~held)), given.take(np.flatnonzero(held))
        fit = partial(fit_subspace, target=target, rank=rank, steps=steps, seed=experiment.options.seed)

        (basis,) = experiment.map(fit, [fitting.prompts], "fitting")
        draws = torch.randn(controls, rank, width, generator=torch.Generator().manual_seed(experiment.options.seed))
        trained = _measure(experiment, test, [Patch(place), *(Patch(place, each) for each in (basis, *draws))])
        control = Experiment.alone(_untrained(experiment.model, experiment.options.seed))
        untrained = _measure(control, test, [Patch(place, next(control.map(fit, [fitting.prompts], "fitting")))])

        trials, random = test.paired_trials, {name: values[:, 3:] for name, values in trained.items()}
        conditions = ["no patch", "whole", "learned", "random", "untrained, no patch", "untrained, learned"]
        columns = {
            name: np.column_stack([trained[name][:, :3], random[name].mean(1), untrained[name]]) for name in trained
        }

        measures = {name: Measure(values, are_hits=name in _HITS) for name, values in columns.items()}
        table = summarise_by_rule(trials, pd.DataFrame({"condition": conditions}), measures)
        cells = pd.DataFrame(np.ndindex(rank, width), columns=["direction", "dimension"])
        return {
            "subspace": table.assign(rank=rank),
            "subspace_random": summarise_by_rule(trials, pd.DataFrame({"draw": range(controls)}), random),
            "subspace_basis": cells.assign(weight=basis.flatten().double().numpy()),
        }

    return run_analysis(analyse)


def _measure(experiment: Experiment, pairs: Dataset, variants: Sequence[Variant]) -> dict[str, np.ndarray]:
    top, margins = sweep(experiment, pairs, variants, [ACCURACY, MARGIN]).values.transpose(2, 0, 1)
    return {"flipped": top > 0, "forced_choice": margins > 0, "effect": margins - margins[:, :1]}


def _untrained(model: HookedModel, seed: int) -> HookedModel:
    with torch.inference_mode(False):
        fresh = initialised(model.whole_cfg, seed, _INITIAL_SCALE)
    fresh.origin = replace(model.origin, name=f"untrained {model.origin.name}", source=None)
    return fresh.to(model.device, model.dtype).eval().within(model.stack)


@chart("subspace", "subspace")
def draw_subspace(table: pd.DataFrame) -> Figure:
    pooled, panels = table[table.rule == POOLED], []
    for model, rows in pooled.groupby("model", sort=False):
        top = bars("the target is the top token", rows, "flipped", BLUE)
        series = [top, bars("the target beats the answer", rows, "forced_choice", SKY)]
        names, label = [each.replace(" ", "\n") for each in rows.condition], "share of held-out pairs"
        title = f"{model}\nrank {rows['rank'].iloc[0]}"
        panels.append(Bars(title=title, y_label=label, series=series, categories=names, y_range=(0, 1.03)))
    caption = (
        "How often patching within a subspace makes the model give the donor's target, with 95% intervals, on "
        f"{counts(pooled.n)} pairs that the fit did not see. Random is the mean of random "
        "subspaces. The last two bars are the same model with untrained weights."
    )
    return by_model("A learned subspace, and its controls", caption, panels, min(2, len(panels)))
