"""Which heads carry the rule, and which the answer?"""

from collections.abc import Sequence
from functools import partial
from typing import Unpack

import numpy as np
import pandas as pd

from interp.analyses.pairs import pairs_to_patch, patch_of
from interp.analyses.patching.effects import effect_keys, effect_tables, label_patching, summarise_effects
from interp.analyses.wording import patching_setup
from interp.arguments import Pairs, Shots
from interp.data.columns import Data, Renaming
from interp.data.dataset import Dataset
from interp.data.options import Shared
from interp.data.prompts import Positions, PositionsLike
from interp.data.sampler import STAGES, Stage
from interp.engine.experiment import Experiment
from interp.engine.sweep import Method, Swept, require_method, sweep
from interp.metrics import MARGIN, Metric, MetricLike
from interp.plots.evidence import estimates_note, how_it_is_tested
from interp.plots.facets import by_model
from interp.plots.figure import Figure
from interp.plots.heads import (
    effect_scale,
    layer_map,
    significance_marks,
    stage_title,
    what_is_measured,
    what_is_shown,
)
from interp.plots.series import counts
from interp.results.catalogue import chart
from interp.results.declaration import analysis, run_analysis
from interp.results.overview import Printed
from interp.results.result import Result
from interp.results.session import Models, as_list, those_that_apply
from interp.results.summaries import Measure, head_columns, heads_of
from interp.results.tables import Tables, join_tables


@analysis(
    tables={
        **effect_keys("mediation", "", "layer head"),
        "mediation_streams": "stage shots place rule stream",
        "mediation_setup": "stage",
    },
    printed=Printed(
        "model stage layer head stream metric n clusters baseline effect effect_normalised p_fwer method",
        largest="effect",
        within="model stage",
    ),
)
def mediate(
    model: Models,
    *,
    stage: Stage | Sequence[Stage] | None = None,
    shots: Shots = 4,
    pairs: Pairs = 32,
    data: Data | None = None,
    columns: Renaming | None = None,
    positions: PositionsLike | None = None,
    method: Method = "exact",
    metric: MetricLike = "margin",
    unfiltered: bool = False,
    **options: Unpack[Shared],
) -> Result:
    """Patch every head in turn, and test its causal effect.

    A patch gives one head the output that it has in another prompt, the donor. Its effect is how far that moves the
    model from the recipient's answer toward the target, which the donor's information implies.

    Args:
        stage: Which donors: `abstraction` and `induction` follow the other rule, and `retrieval` asks another
            query. May be several. By default all three.
        positions: Where to patch, in place of the stage's own: indices such as `4,10`, `final`, `all`, or a name from
            the task (`third_items`, `newlines`, `examples`, `query`) or from the data. For your own texts
            the default is `final`, and for images and encoder-decoders it is `all`.
        metric: `margin`, `probability`, `logprob`, `accuracy`, `kl` or a function, as for `interp.sweep`, with the
            target as the correct answer. So a patch that moves the model toward the target has a positive effect.

    Returns:
        `mediation`: for each stage and head, `effect`, `effect_normalised` (its share of the change when the whole
        prompt is replaced) and the family-wise `p_fwer`. `mediation_rules`: the same for each rule.
        `mediation_streams`: sums over the sensory and the relational heads. `mediation_prompts`: each pair's effects.
        `mediation_pairs`: the pairs. `mediation_search`: how many were tried to find ones that the model gets right.
        `mediation_setup`: what was patched and scored, in words.

    Example:
        >>> import interp
        >>> table = interp.mediate("dat-tiny", stage="abstraction", pairs=12).table
        >>> table.nlargest(1, "effect")[["layer", "head", "stream"]].values.tolist()
        [[0, 4, 'relational']]
    """
    measured = Metric.of(metric)
    require_method([measured], method)

    def analyse(experiment: Experiment) -> Tables:
        def of_stage(name: str | None) -> Tables:
            dataset, where = pairs_to_patch(experiment, name, shots, pairs, unfiltered, positions, measured)
            return mediation_tables(experiment, dataset, where, method, measured)

        if stage is None and data is None and experiment.model.reads_text:
            stages = _stages_of_the_task(experiment, shots)
        else:
            stages = list(dict.fromkeys(as_list(stage or None)))
        steps = [(experiment, name, partial(of_stage, name)) for name in stages]
        return join_tables(tables for _, tables in those_that_apply(steps))

    return run_analysis(analyse)


def _stages_of_the_task(experiment: Experiment, shots: int) -> list[str]:
    if experiment.sampler(shots).has_rivals:
        return list(STAGES)
    experiment.note("only retrieval is measured: the other stages need two rules that answer the same questions.")
    return ["retrieval"]


def mediation_tables(
    experiment: Experiment,
    pairs: Dataset,
    positions: Positions,
    method: str,
    metric: Metric = MARGIN,
) -> Tables:
    """Patch each head on pairs whose correct answer is the target, and make the tables of `interp.mediate`."""
    model = experiment.model
    heads = head_columns(model.cfg)
    variants = [patch_of([head], positions) for head in heads_of(heads)]
    swept = sweep(experiment, pairs, variants, [metric], method)
    tables = effect_tables(experiment, "mediation", swept, positions, heads.assign(method=swept.methods))
    tables |= label_patching({"mediation_streams": _by_stream(tables, heads, swept)}, pairs, positions)
    return tables | patching_setup(
        "mediation", model, pairs, "each head's output is patched in turn", positions, metric
    )


def _by_stream(tables: Tables, heads: pd.DataFrame, swept: Swept) -> pd.DataFrame:
    """Sum each stream's single-head effects. That sum is not the effect of patching the heads together."""
    groups = tables["mediation_rules"].groupby(["rule", "stream"], sort=False)
    tallies = groups.agg(heads=("head", "size"), significant=("significant", "sum"), method=("method", _method_of_sum))
    streams = heads[["stream"]].drop_duplicates()
    members = [(heads.stream == stream).to_numpy() for stream in streams.stream]
    summed = Measure(
        np.column_stack([swept.effects[:, in_stream].sum(1) for in_stream in members]),
        is_measured=np.array([swept.is_measured[in_stream].all() for in_stream in members]),
        rounding=swept.rounding_of(swept.metrics[0]),
    )
    return tallies.reset_index().merge(summarise_effects(tables["mediation_pairs"], streams, summed))


def _method_of_sum(methods: pd.Series) -> str:
    """Name the method of a sum of effects, which is exact only if all of them are."""
    return next((method for method in methods if method != "exact"), "exact")


@chart("mediation", "mediation", each_model=True)
def draw_mediation(table: pd.DataFrame, column: str | None = None) -> Figure:
    """Draw a map of the heads for each model and stage."""
    column, scale = effect_scale(table, column)
    panels = [
        layer_map(rows, column, f"{model}\n{stage_title(rows, table)}", scale, marks=significance_marks(rows))
        for (model, _), rows in table.groupby(["model", "stage"], sort=False)
    ]
    caption = (
        f"The effect is the mean change in {what_is_measured(table)} when one head's output comes from the donor "
        f"prompt (n = {counts(table.n)} pairs). {what_is_shown(column)}{how_it_is_tested(table)}{estimates_note(table)}"
    )
    return by_model("Causal mediation", caption, panels)
