"""Does a head matter more once another is gone?"""

from dataclasses import replace
from functools import partial
from typing import Literal, Unpack

import numpy as np
import pandas as pd

from interp.analyses.pairs import find_pairs
from interp.analyses.wording import NO_DONOR, describe_donors, describe_mean, describe_positions, describe_scores
from interp.arguments import Pairs, Shots
from interp.data.columns import Data, Renaming
from interp.data.dataset import Dataset
from interp.data.options import Shared
from interp.data.prompts import POOLED, Positions, PositionsLike, parse_positions
from interp.data.sampler import Stage
from interp.edits import At, Edit, Mean, Patch, Zero
from interp.engine.experiment import Experiment
from interp.engine.sweep import Swept, prepare, sweep
from interp.errors import InterpError
from interp.metrics import Metric, MetricLike
from interp.models.heads import HeadNames, all_heads, parse_heads
from interp.models.model import HookedModel
from interp.plots.evidence import how_it_is_tested
from interp.plots.facets import by_model
from interp.plots.figure import Figure
from interp.plots.heads import describe_cells
from interp.plots.panels import BLACK, ColourScale, Heatmap, Series
from interp.plots.series import counts
from interp.plots.wording import words
from interp.results.catalogue import chart
from interp.results.declaration import analysis, run_analysis
from interp.results.effects import effect_measure, with_baseline
from interp.results.overview import Printed
from interp.results.result import Result
from interp.results.session import Models
from interp.results.statements import setup_table
from interp.results.summaries import Measure, ranks_by_size, summarise_by_rule, with_unit_columns
from interp.results.tables import Tables

_DRAWN_HEADS = 24
_EDITS = {"patch": Patch, "mean": Mean, "zero": Zero}
_DONE_TO_HEADS = {"patch": "patched", "mean": "replaced with their means", "zero": "set to zero"}


@analysis(
    tables={"interactions": "rule first second", "interactions_heads": "rule head", "interactions_setup": ""},
    printed=Printed("model first second metric n clusters baseline interaction p_fwer", "rule == 'all' and rank <= 20"),
)
def interactions(
    model: Models,
    *,
    heads: HeadNames | None = None,
    mode: Literal["patch", "mean", "zero"] | None = None,
    positions: PositionsLike = "final",
    metric: MetricLike = "margin",
    data: Data | None = None,
    columns: Renaming | None = None,
    stage: Stage | None = None,
    shots: Shots = 4,
    pairs: Pairs = 32,
    unfiltered: bool = False,
    **options: Unpack[Shared],
) -> Result:
    """Remove every pair of heads, and test whether that differs from the sum of removing each alone.

    A backup head shows as an effect that appears only once another head is gone.

    Args:
        heads: Only the pairs among these, such as `9.6,9.9,10.10`. By default, among all heads.
        mode: How a head is removed: its output becomes the donor's (`patch`), its `mean`, or `zero`. By default `patch`
            if the data has donors, and otherwise `mean`.
        positions: Where: indices, `final`, `all`, or a name from the task or from the data.
        stage: Without data, which of the task's pairs. For `induction` (the default) and `abstraction`, the donor has
            the same query under the other rule. For `retrieval`, it has another query.

    Returns:
        `interactions`: for each pair of heads, `first` and `second`, the `effect` of removing both, the `interaction`
        (that less their separate effects), its `rank` by size, and its two-sided, family-wise `p_fwer`.
        `interactions_heads`: each head's `effect` alone. `interactions_setup`: what was edited and scored, in words.

    Example:
        >>> import interp
        >>> table = interp.interactions("dat-tiny", heads="2.0,2.1,2.4", pairs=8).table.query("rule == 'all'")
        >>> sorted(table["first"] + "+" + table.second)
        ['2.0+2.1', '2.0+2.4', '2.1+2.4']
    """
    measured = Metric.of(metric)
    where = parse_positions(positions)

    def analyse(experiment: Experiment) -> Tables:
        cfg = experiment.model.cfg
        chosen = sorted(all_heads(cfg) if heads is None else parse_heads(heads, cfg))
        if len(chosen) < 2:
            raise InterpError("An interaction needs at least two heads.")
        places = [At("z", head.layer, head.index, where) for head in chosen]
        check = partial(prepare, experiment, variants=[Zero(places[0])])
        prompts = find_pairs(experiment, stage, shots, pairs, unfiltered, measured.reads, check=check)
        prompts = prompts.with_counterfactual_donors()
        removal = mode or ("patch" if any(prompt.donor for prompt in prompts) else "mean")

        alone: list[Edit] = [_EDITS[removal](at) for at in places]
        firsts, seconds = np.triu_indices(len(chosen), 1)
        together = [[alone[first], alone[second]] for first, second in zip(firsts, seconds, strict=True)]
        swept = sweep(experiment, prompts, [*alone, *together], [measured])

        names = np.array(list(map(str, chosen)))
        tables = _interaction_tables(swept, names, firsts, seconds)
        tables = {name: with_baseline(table, swept, measured).assign(mode=removal) for name, table in tables.items()}
        return tables | _setup(experiment.model, prompts, removal, where, measured)

    return run_analysis(analyse)


def _setup(model: HookedModel, prompts: Dataset, mode: str, positions: Positions, metric: Metric) -> Tables:
    donor = NO_DONOR
    if mode == "patch":
        donor = describe_donors(prompts)
    elif mode == "mean":
        donor = describe_mean(prompts)
    where = describe_positions(model, prompts, positions)
    edit = f"heads' outputs are {_DONE_TO_HEADS[mode]}, alone and two at a time, at {where}"
    return setup_table("interactions", edit=edit, donor=donor, score=describe_scores([metric]))


def _interaction_tables(swept: Swept, names: np.ndarray, first: np.ndarray, second: np.ndarray) -> Tables:
    """Summarise a sweep of each head alone, and then of the pairs of heads that `first` and `second` index."""
    effect = effect_measure(swept, swept.metrics[0])
    reads_donors = bool(swept.reads_donors.any())
    alone = replace(effect, values=effect.values[:, : len(names)], is_measured=True, reads_donors=reads_donors)
    together = replace(alone, values=effect.values[:, len(names) :])

    changes_alone, changes_together = np.split(swept.effects, [len(names)], axis=1)
    differences = changes_together - changes_alone[:, first] - changes_alone[:, second]
    interaction = Measure(differences, rounding=3 * effect.rounding)  # it sums three effects, each with its rounding

    pairs = pd.DataFrame({"first": names[first], "second": names[second]})
    table = summarise_by_rule(swept.trials, pairs, {"interaction": interaction, "effect": together}, "interaction")
    table = with_unit_columns(table, rank=ranks_by_size(differences.mean(0)))
    return {
        "interactions": table.sort_values("rank", kind="stable", ignore_index=True),
        "interactions_heads": summarise_by_rule(swept.trials, pd.DataFrame({"head": names}), {"effect": alone}),
    }


@chart("interactions", "interactions")
def draw_interactions(table: pd.DataFrame, column: str = "interaction") -> Figure:
    """Draw a map of heads against heads for each model."""
    pooled = table[table.rule == POOLED]
    values = pooled[column].to_numpy(dtype=float)
    scale = ColourScale.fitted(words(column), [values], signed=column == "interaction" or bool((values < 0).any()))
    panels = [_map_of_pairs(model, rows, column, scale) for model, rows in pooled.groupby("model", sort=False)]
    caption = (
        "An interaction is the effect of removing two heads together, less their separate effects. On the margin, a "
        "negative one means that one head stands in for the other. The heads with the largest are shown. "
        f"{how_it_is_tested(pooled)} n = {counts(pooled.n)} prompts."
    )
    return by_model("Interactions between heads", caption, panels)


def _map_of_pairs(model: str, rows: pd.DataFrame, column: str, scale: ColourScale) -> Heatmap:
    """Map one model's pairs of heads, among the heads that have the largest interactions."""
    mirrored = rows.rename(columns={"first": "second", "second": "first"})
    cells = pd.concat([rows, mirrored])
    largest_by_head = cells.interaction.abs().groupby(cells["first"]).max()
    heads = sorted(largest_by_head.nlargest(_DRAWN_HEADS).index, key=lambda head: tuple(map(int, head.split("."))))
    names = [f"heads {first} and {second}" for first, second in zip(cells["first"], cells.second, strict=True)]
    cells["text"] = describe_cells(cells, names, column, scale)

    def grid_of(name: str) -> pd.DataFrame:
        return cells.pivot(index="first", columns="second", values=name).reindex(index=heads, columns=heads)

    y, x = np.nonzero(grid_of("significant").eq(True).to_numpy())
    return Heatmap(
        title=f"{model}\n{len(heads)} of {cells['first'].nunique()} heads",
        x_label="head",
        y_label="head",
        values=grid_of(column).to_numpy(dtype=float),
        x_ticks=heads,
        y_ticks=heads,
        scale=scale,
        marks=[Series("significant", x, y, BLACK, marker="square")] if len(x) else [],
        named="xy",
        descriptions=grid_of("text").to_numpy(dtype=object),
    )
