"""Where is each stage of the circuit: which heads carry the rule, at which tokens, and which fetch the answer?"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Unpack

import pandas as pd

from interp.analyses.pairs import find_pairs, patch_of
from interp.analyses.patching.effects import effect_keys, effect_tables, label_patching, summarise_effects
from interp.analyses.wording import patching_setup
from interp.arguments import Pairs, Shots
from interp.data.dataset import Dataset
from interp.data.options import Shared
from interp.data.sampler import TWINNED, roles_of
from interp.engine.experiment import Experiment
from interp.engine.sweep import Method, sweep
from interp.metrics import MARGIN
from interp.plots.evidence import estimates_note, how_it_is_tested
from interp.plots.facets import by_model
from interp.plots.figure import Figure
from interp.plots.heads import (
    describe_cells,
    effect_scale,
    has_streams,
    layer_map,
    significance_marks,
    what_is_shown,
)
from interp.plots.panels import ColourScale, Heatmap
from interp.plots.series import counts
from interp.results.catalogue import chart
from interp.results.declaration import analysis, run_analysis
from interp.results.effects import effect_measure
from interp.results.overview import Printed
from interp.results.result import Result
from interp.results.session import Models, those_that_apply
from interp.results.summaries import head_columns, heads_of
from interp.results.tables import Tables, join_tables

STAGE_POSITIONS = {"abstraction": "examples", "induction": "query", "retrieval": "final"}
PAIR_KINDS = {"abstraction": TWINNED, "induction": TWINNED, "retrieval": "retrieval"}  # as `find_pairs` names them
_WHERE = {"examples": "in the examples", "query": "in the query", "final": "at the final token"}
# A caption needs these two only where the result has no setup to say the same.
_HEADS = (
    "Each cell patches one head: at all of the examples' tokens for abstraction, all of the query's for induction, "
    "and the final token for retrieval."
)
_EFFECT = (
    "For abstraction and induction, the effect is how much further a donor under the other rule moves the answer than "
    "one under the same rule; both have new items. For retrieval, the donor has the query's items swapped."
)


@analysis(
    tables={
        "stages_roles": "stage shots place rule role layer stream",
        **effect_keys("stages", "", "layer head"),
        "stages_setup": "stage",
        "stages_roles_setup": "stage",
    },
    printed=Printed(
        "model stage place layer head stream metric n clusters baseline effect effect_normalised p_fwer method",
        largest="effect",
        within="model stage",
    ),
)
def locate(
    model: Models,
    *,
    shots: Shots = 4,
    pairs: Pairs = 32,
    method: Method = "exact",
    roles: bool = True,
    unfiltered: bool = False,
    **options: Unpack[Shared],
) -> Result:
    """Find the heads of each stage of the circuit, at whichever tokens the model has put that stage.

    Abstraction heads carry the rule within the examples, and induction heads bring it to the query. Each head is
    patched from two donors whose items are all new: one follows the other rule, and one the same rule. The effect is
    the difference, so a head that copies tokens scores zero, and so does mere damage. Retrieval heads fetch the answer
    at the final position, and are found as by `interp.mediate`.

    Args:
        pairs: How many prompts to patch for each stage, both rules together.
        roles: Also patch each layer's sensory and relational heads at each role in a line, such as its first item.

    Returns:
        `stages`: for each stage and head, the `place` of the patch, `effect`, `effect_normalised` (its share of the
        change when the whole prompt is replaced) and the family-wise `p_fwer`. `stages_roles`: the effect of each
        layer and stream at each role, and at `all` together. `stages_rules`: the heads' effects for each rule.
        `stages_prompts`: each prompt's. `stages_pairs`: the prompts, each with its `donor` and its `same_rule_donor`.
        `stages_search`: how many were tried to find ones that the model gets right. `stages_setup` and
        `stages_roles_setup`: what was patched and scored, in words.

    Example:
        >>> import interp
        >>> table = interp.locate("dat-tiny", pairs=12, roles=False).table
        >>> table.query("stage == 'induction'").nlargest(1, "effect")[["place", "layer", "head"]].values.tolist()
        [['query', 1, 1]]
    """
    return run_analysis(lambda experiment: stage_tables(experiment, shots, pairs, unfiltered, method, roles))


def stage_pairs(experiment: Experiment, stage: str, found: Dataset, split: str = "test") -> Dataset:
    """Make pairs ready to be patched for a stage. `found` are of its kind, and `find_pairs` drew them from `split`."""
    pairs = replace(found.toward_donor(), stage=stage)
    if PAIR_KINDS[stage] != TWINNED:
        return pairs
    sampler = experiment.sampler(found.shots or 0)
    fresh_donors = [sampler.fresh_donors(pair, split) for pair in found]
    other_rule, same_rule = zip(*fresh_donors, strict=True)
    prompts = [replace(pair, donor=donor) for pair, donor in zip(pairs, other_rule, strict=True)]
    return replace(pairs, prompts=prompts, control_donors=same_rule)


def stage_tables(
    experiment: Experiment, shots: int, pairs: int, unfiltered: bool, method: str, roles: bool = True
) -> Tables:
    """Make the tables of `interp.locate`, for the stages that apply to the task."""
    experiment.model.require_text("Locating stages")

    @cache  # abstraction and induction share their pairs
    def pairs_of_kind(kind: str) -> Dataset:
        return find_pairs(experiment, kind, shots, pairs, unfiltered)

    def of_stage(stage: str) -> Tables:
        if PAIR_KINDS[stage] == TWINNED:
            experiment.sampler(shots).require_rivals(f"The stage {stage}")
        dataset = stage_pairs(experiment, stage, pairs_of_kind(PAIR_KINDS[stage]))
        tables = _by_head(experiment, dataset, method)
        if roles:
            tables |= _by_role(experiment, dataset, tables["stages_pairs"])
        return tables

    steps = [(experiment, f"locating {stage}", partial(of_stage, stage)) for stage in STAGE_POSITIONS]
    return join_tables(tables for _, tables in those_that_apply(steps))


def _by_head(experiment: Experiment, dataset: Dataset, method: str) -> Tables:
    """Patch each head alone, at all the tokens where the stage could be."""
    model = experiment.model
    heads = head_columns(model.cfg)
    where = (STAGE_POSITIONS[dataset.stage],)
    swept = sweep(experiment, dataset, [patch_of([head], where) for head in heads_of(heads)], method=method)
    tables = effect_tables(experiment, "stages", swept, where, heads.assign(method=swept.methods))
    same_rule_donors = [model.describe(donor.tokens) for donor in dataset.control_donors]
    tables["stages_pairs"]["same_rule_donor"] = same_rule_donors or ""
    return tables | patching_setup("stages", model, dataset, "each head's output is patched in turn", where, MARGIN)


def _by_role(experiment: Experiment, dataset: Dataset, pairs: pd.DataFrame) -> Tables:
    """Patch all of a layer's heads of one stream together, at the tokens of one role at a time."""
    model = experiment.model
    place = STAGE_POSITIONS[dataset.stage]
    positions_by_role = roles_of(dataset[0], place)
    # The whole place is patched too, since a model can spread the rule so that no one role carries it.
    positions_by_role["all" if dataset.control_donors else "final"] = place
    groups = list(head_columns(model.cfg).groupby(["layer", "stream"], sort=False))

    rows = []
    variants = []
    for role, position in positions_by_role.items():
        for (layer, stream), heads in groups:
            rows.append({"role": role, "layer": layer, "stream": stream})
            variants.append(patch_of(heads_of(heads), (position,)))
    swept = sweep(experiment, dataset, variants)
    table = summarise_effects(pairs, pd.DataFrame(rows), effect_measure(swept, MARGIN))
    tables = label_patching({"stages_roles": table}, dataset, (place,))
    patched = "the heads' outputs are patched"
    if dataset.control_donors:
        patched += " for one role at a time, and then for all roles together"
    return tables | patching_setup("stages_roles", model, dataset, patched, (place,), MARGIN)


@chart("stages", "stages_roles")
def draw_roles(tables: Mapping[str, pd.DataFrame], column: str | None = None) -> Figure:
    """Draw a row of panels for each model and stream, with a column for each stage."""
    table = tables["stages_roles"].query("rule == 'all'")
    column, scale = effect_scale(table, column)
    panels = []
    for (model, stream), of_stream in table.groupby(["model", "stream"], sort=False):
        name = f"{model}, {stream} heads" if has_streams(table[table.model == model]) else model
        for stage, rows in of_stream.groupby("stage", sort=False):
            panels.append(_map_of_roles(f"{name}\n{stage}", rows, column, scale))
    heads = "heads of one stream" if has_streams(table) else "heads"
    donors = "" if "stages_roles_setup" in tables else f"{_EFFECT} "
    caption = (
        f"Each cell patches all of a layer's {heads}, at the tokens that have one role in a line, or at all of them. "
        f"{donors}{what_is_shown(column)}n = {counts(table.n)} prompts."
    )
    return by_model("Where each stage is", caption, panels, table.stage.nunique())


def _map_of_roles(title: str, rows: pd.DataFrame, column: str, scale: ColourScale) -> Heatmap:
    names = [f"layer {layer}, {role}" for layer, role in zip(rows.layer, rows.role, strict=True)]
    cells = rows.assign(text=describe_cells(rows, names, column, scale))
    roles = rows.role.unique()
    grid = cells.pivot(index="layer", columns="role", values=column)[roles]
    texts = cells.pivot(index="layer", columns="role", values="text")[roles]
    has_several_roles = len(roles) > 1
    return Heatmap(
        title=title,
        x_label=f"token {_WHERE[rows.place.iloc[0]]}" if has_several_roles else "",
        y_label="layer",
        values=grid.to_numpy(dtype=float),
        x_ticks=list(grid.columns),
        y_ticks=list(map(str, grid.index)),
        scale=scale,
        divider=len(roles) - 1 if has_several_roles else None,  # before the column of all the roles together
        named="x",
        descriptions=texts.to_numpy(dtype=object),
    )


@chart("stage-heads", "stages")
def draw_heads(tables: Mapping[str, pd.DataFrame], column: str | None = None) -> Figure:
    """Draw a map of the heads for each model and stage."""
    table = tables["stages"]
    column, scale = effect_scale(table, column)
    panels = [
        layer_map(rows, column, f"{model}\n{stage}", scale, marks=significance_marks(rows))
        for (model, stage), rows in table.groupby(["model", "stage"], sort=False)
    ]
    opening = "Each cell is the effect of patching one head." if "stages_setup" in tables else f"{_HEADS} {_EFFECT}"
    caption = (
        f"{opening} {what_is_shown(column)}{how_it_is_tested(table)} "
        f"n = {counts(table.n)} prompts.{estimates_note(table)}"
    )
    return by_model("The heads of each stage", caption, panels)
