"""Which heads carry the rule, and which the answer?"""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Literal, Unpack

import numpy as np
import pandas as pd

from interp import stats
from interp.arguments import Pairs, Shots
from interp.data.options import Shared
from interp.data.prompts import PositionsLike
from interp.data.sampler import STAGES, Stage
from interp.engine.experiment import Experiment
from interp.engine.metrics import Measure, Metric, require_slope
from interp.engine.pairs import PairChoice, Patching, prepare_patching
from interp.engine.patching import Method, head_effects
from interp.io.records import Table
from interp.results.declaration import Printed, analysis
from interp.results.effects import Alternative, effect_keys, effect_tables, label_patching, shares_of_swing
from interp.results.result import Result
from interp.results.session import Models, as_list, run_analysis, those_that_apply, unless_usual
from interp.results.summaries import head_columns, summarise
from interp.results.tables import Tables, join_tables


@analysis(
    keys=effect_keys("mediation", "", "layer head") | {"mediation_streams": "stage shots place rule stream"},
    printed=Printed(
        "model stage layer head stream n effect effect_normalised p_fwer method", largest="effect", within="model stage"
    ),
)
def mediate(
    model: Models,
    *,
    stage: Stage | Literal["custom"] | Sequence[Stage] | None = None,
    shots: Shots = 4,
    pairs: Pairs = 32,
    pairs_file: Table | None = None,
    positions: PositionsLike | None = None,
    method: Method = "exact",
    metric: Metric = "margin",
    alternative: Alternative = "greater",
    unfiltered: bool = False,
    **options: Unpack[Shared],
) -> Result:
    """Patch every head in turn, and test its causal effect.

    A patch gives one head the output that it has in another prompt, the donor. Its effect is how far that moves the
    model from the recipient's answer toward the target, which the donor's information implies.

    Args:
        model: A bundled model's name, a hub id, a folder or a .pt file; or several. In Python, also a loaded model,
            or a dictionary of them by label.
        stage: Which donors: `abstraction` and `induction` follow the other rule, and `retrieval` asks another
            query. May be several. By default all three.
        shots: How many solved examples come before the query.
        pairs: How many pairs of prompts for each stage, both directions together.
        pairs_file: Your own pairs, in place of the task's: a table with the columns donor, recipient, target and
            answer, or as circuit papers have them, clean, corrupted and the answers. All its rows are used.
        positions: Where to patch, in place of the stage's own: indices such as `4,10`, `final`, `all`, or a name from
            the task (`third_items`, `newlines`, `examples`, `query`) or from a column `at_NAME`. For a file of texts
            the default is `final`, and for images and encoder-decoders it is `all`.
        method: `exact`; `gradient`, a first-order estimate; `integrated`, a slower estimate that also holds where the
            model is saturated; or `screen`, which makes the largest estimates exact.
        metric: `margin`, `probability`, `logprob`, `accuracy`, `kl` or a function, as for `interp.sweep`, with the
            target as the correct answer. So a patch that moves the model toward the target has a positive effect.
        alternative: The test: for an effect above zero (`greater`), or of either sign (`two-sided`).
        unfiltered: Also keep the pairs that the model gets wrong.
        **options: The options of every analysis.

    Returns:
        `mediation`: for each stage and head, `effect`, `effect_normalised` (its share of the change when the whole
        prompt is replaced) and the family-wise `p_fwer`. `mediation_rules`: the same for each rule.
        `mediation_streams`: sums over the sensory and the relational heads. `mediation_prompts`: each pair's effects.
        `mediation_pairs`: the pairs. `mediation_search`: how many were tried to find ones that the model gets right.

    Example:
        >>> import interp
        >>> table = interp.mediate("dat-tiny", stage="abstraction", pairs=12).table
        >>> table.nlargest(1, "effect")[["layer", "head", "stream"]].values.tolist()
        [[0, 4, 'relational']]
    """
    measure = Measure.of(metric)
    require_slope(measure, method)
    stages = dict.fromkeys(as_list(stage or (STAGES if pairs_file is None else [None])))
    choices = [PairChoice.of(each, shots, pairs, unfiltered, pairs_file) for each in stages]

    def analyse(experiment: Experiment) -> Tables:
        chosen = choices
        if not experiment.model.reads_text:
            chosen = [choices[0].suited_to(experiment, stage is not None)]
        elif stage is None and pairs_file is None and not experiment.sampler(shots).has_rivals:
            experiment.note(
                "only retrieval is measured: the other stages need two rules that answer the same questions."
            )
            chosen = choices[-1:]

        def of_stage(choice: PairChoice) -> Tables:
            return mediation_tables(
                experiment, prepare_patching(experiment, choice, positions, measure), method, alternative
            )

        steps = [(experiment, choice.stage, partial(of_stage, choice)) for choice in chosen]
        return join_tables(tables for _, tables in those_that_apply(steps))

    arguments = asdict(choices[0]) | {"stage": [each.stage for each in choices], "positions": positions}
    arguments |= {"method": method} | unless_usual(measure, alternative)
    return run_analysis("mediate", model, arguments, options, analyse, functions=callable(metric))


def mediation_tables(
    experiment: Experiment, patching: Patching, method: str = "exact", alternative: Alternative = "greater"
) -> Tables:
    cfg = experiment.model.cfg
    effects, methods = head_effects(experiment, patching.pairs, patching.positions, method, patching.measure)
    heads = head_columns(cfg).assign(method=methods)
    tables = effect_tables(experiment, patching, "mediation", heads, effects.flatten(1), alternative)
    streams = _by_stream(tables, heads, effects.flatten(1).numpy(), patching.swings.numpy())
    return tables | label_patching({"mediation_streams": streams}, patching)


def _by_stream(tables: Tables, heads: pd.DataFrame, effects: stats.Array, swings: stats.Array) -> pd.DataFrame:
    """The sum of a stream's single-head effects, which is not the effect of patching them together."""
    counts = (
        tables["mediation_rules"]
        .groupby(["rule", "stream"], sort=False)
        .agg(
            heads=("head", "size"),
            significant=("significant", "sum"),
            significant_t=("significant_t", "sum"),
            method=("method", lambda methods: next((each for each in methods if each != "exact"), "exact")),
        )
    )
    streams = heads[["stream"]].drop_duplicates()
    summed = np.stack([effects[:, heads.stream == stream].sum(1) for stream in streams.stream], axis=1)
    estimates = summarise(
        tables["mediation_pairs"],
        streams,
        {"effect": summed},
        lambda mask, sets: shares_of_swing(summed[mask], swings[mask], sets),
    )
    return counts.reset_index().merge(estimates)
