"""Is the rule a low-rank variable? Distributed alignment search, after Geiger et al. (arXiv 2303.02536)."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Unpack, cast

import numpy as np
import pandas as pd
import torch
from annotated_types import Interval
from torch import Tensor

from interp import limits
from interp.analyses.pairs import find_pairs
from interp.analyses.wording import describe_donors, describe_part, describe_positions, describe_scores
from interp.arguments import Count, CountOrZero, Pairs, Shots
from interp.data.columns import Data, Renaming
from interp.data.dataset import Dataset
from interp.data.holdout import fitting_and_test
from interp.data.options import Shared
from interp.data.prompts import POOLED, Positions
from interp.data.sampler import Stage
from interp.edits import At, AtLike, Learn, Patch, Variant
from interp.engine.experiment import Experiment
from interp.engine.fitting import Open, Schedule, learn, of_untrained_copy, opened
from interp.engine.sweep import prepare, sweep
from interp.engine.targets import Target
from interp.errors import InterpError
from interp.metrics import ACCURACY, LOGPROB, MARGIN
from interp.models.model import HookedModel
from interp.plots.facets import by_model
from interp.plots.figure import Figure
from interp.plots.panels import BLUE, SKY, Bars
from interp.plots.series import bars, counts
from interp.plots.wording import words
from interp.results.catalogue import chart
from interp.results.declaration import analysis, run_analysis
from interp.results.overview import Printed
from interp.results.result import Result
from interp.results.session import Models
from interp.results.statements import setup_table
from interp.results.summaries import Measure, summarise_by_rule
from interp.results.tables import Tables

_HITS = ("flipped", "forced_choice")  # proportions, even where they are means over random subspaces
_CONDITIONS = ["no patch", "whole", "learned", "random", "untrained, no patch", "untrained, learned"]
_N_BEFORE_RANDOM = _CONDITIONS.index("random")

# Holds each measure's values, [pair, 1 + variant]: without a patch, and then with each variant.
Measured = dict[str, np.ndarray]


@analysis(
    tables={
        "subspace": "rule condition",
        "subspace_random": "rule draw",
        "subspace_basis": "direction dimension",
        "subspace_setup": "",
    },
    printed=Printed("model condition rank n clusters flipped forced_choice effect", "rule == 'all'"),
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
    model with untrained weights, which shows what fitting alone can do. This is a preset of `interp.fit`.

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
        row. `subspace_setup`: what was patched and scored, in words.

    Example:
        >>> import interp
        >>> from interp.edits import At
        >>> result = interp.subspace("dat-tiny", At("resid_post", 1, positions="query"), pairs=16, steps=5)
        >>> result.table.query("rule == 'all'").condition.tolist()
        ['no patch', 'whole', 'learned', 'random', 'untrained, no patch', 'untrained, learned']
    """
    place = At.of(at)

    def analyse(experiment: Experiment) -> Tables:
        seed = experiment.options.seed
        _require_no_dictionary(place, experiment.model)
        checked_patch = partial(_checked_patch, experiment, place, rank)
        dataset = find_pairs(experiment, stage, shots, pairs, unfiltered, check=checked_patch).toward_donor()
        fitting, test = fitting_and_test(dataset, seed)
        fit = partial(learn, dataset=fitting, variants=[checked_patch(dataset)], signs=[1])
        schedule = Schedule(LOGPROB, steps, seed=seed)

        ((basis,),) = fit(experiment, schedule=schedule)
        random_bases = torch.randn(controls, *basis.shape, generator=torch.Generator().manual_seed(seed))
        patches = [Patch(place), Patch(place, basis), *(Patch(place, random_basis) for random_basis in random_bases)]
        trained = _measure(experiment, test, patches)

        control = of_untrained_copy(experiment)
        ((control_basis,),) = fit(control, schedule=schedule)
        untrained = _measure(control, test, [Patch(place, control_basis)])
        return _tables(test.paired_trials, trained, untrained, basis, controls) | _setup(experiment.model, test, place)

    return run_analysis(analyse)


def _require_no_dictionary(place: At, model: HookedModel) -> None:
    if Target.of(place, model).site(model) in model.dictionaries:
        raise InterpError(
            f"{place} belongs to a dictionary, which the control with untrained weights lacks. "
            "Choose the site that the dictionary reads."
        )


def _checked_patch(experiment: Experiment, place: At, rank: int, pairs: Dataset) -> Open:
    """Give the patch to learn, and refuse pairs that cannot be patched there within a subspace of this rank."""
    prepare(experiment, pairs, [Patch(place)])
    return opened(experiment.model, [Patch(place, Learn(rank))], pairs)


def _measure(experiment: Experiment, pairs: Dataset, variants: Sequence[Variant]) -> Measured:
    swept = sweep(experiment, pairs, variants, [ACCURACY, MARGIN])
    margins = swept.of(MARGIN)
    return {"flipped": swept.of(ACCURACY), "forced_choice": margins > 0, "effect": margins - margins[:, :1]}


def _tables(trials: pd.DataFrame, trained: Measured, untrained: Measured, basis: Tensor, controls: int) -> Tables:
    """Summarise the conditions and each random subspace, and list the `basis` [rank, width]."""
    of_random = {name: values[:, _N_BEFORE_RANDOM:] for name, values in trained.items()}
    measures = {}
    for name, values in trained.items():
        by_condition = np.column_stack([values[:, :_N_BEFORE_RANDOM], of_random[name].mean(1), untrained[name]])
        measures[name] = Measure(by_condition, are_hits=name in _HITS)
    table = summarise_by_rule(trials, pd.DataFrame({"condition": _CONDITIONS}), measures)

    rank, width = basis.shape
    cells = pd.DataFrame(np.ndindex(rank, width), columns=["direction", "dimension"])
    return {
        "subspace": table.assign(rank=rank),
        "subspace_random": summarise_by_rule(trials, pd.DataFrame({"draw": range(controls)}), of_random),
        "subspace_basis": cells.assign(weight=basis.flatten().double().numpy()),
    }


def _setup(model: HookedModel, pairs: Dataset, place: At) -> Tables:
    positions = describe_positions(model, pairs, cast(Positions, place.positions))
    return setup_table(
        "subspace",
        edit=f"a subspace of {describe_part(place)} is patched at {positions}",
        donor=describe_donors(pairs),
        score=describe_scores([ACCURACY, MARGIN], toward_donor=True),
    )


@chart("subspace", "subspace")
def draw_subspace(table: pd.DataFrame, column: str | None = None) -> Figure:
    pooled = table[table.rule == POOLED]
    panels = []
    for model, rows in pooled.groupby("model", sort=False):
        panel = Bars(
            title=f"{model}\nrank {rows['rank'].iloc[0]}",
            y_label="share of held-out pairs",
            series=[
                bars("the target is the top token", rows, "flipped", BLUE),
                bars("the target beats the answer", rows, "forced_choice", SKY),
            ],
            categories=[condition.replace(" ", "\n") for condition in rows.condition],
            y_range=(0, 1.03),
        )
        if column:
            panel = replace(panel, y_label=words(column), series=[bars("", rows, column, BLUE)], y_range=None)
        panels.append(panel)
    shown = "How often patching within a subspace makes the model give the donor's target"
    if column:
        shown = f"The {words(column)} when a subspace is patched"
    caption = (
        f"{shown}, with 95% intervals, on "
        f"{counts(pooled.n)} pairs that the fit did not see. Random is the mean of random "
        "subspaces. The last two bars are the same model with untrained weights."
    )
    return by_model("A learned subspace, and its controls", caption, panels, min(2, len(panels)))
