"""Are the heads that mediate also necessary? Cumulative ablation, after Yang et al."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from interp.data.dataset import Dataset
from interp.data.sampler import STAGES, Sampler
from interp.edits import At, Mean
from interp.engine.experiment import Experiment
from interp.engine.sweep import sweep
from interp.metrics import ACCURACY, MARGIN
from interp.models.heads import Head, format_heads
from interp.plots.facets import by_model
from interp.plots.figure import Figure
from interp.plots.panels import BLUE, VERMILION, Plot
from interp.plots.series import counts, curve, spread, value_range
from interp.plots.wording import words
from interp.results.catalogue import chart
from interp.results.summaries import heads_of, per_prompt, summarise_by_rule
from interp.results.tables import Tables

SIZES = (1, 2, 4, 8, 16)
RANDOM_DRAWS = 10


class _Ablation(NamedTuple):
    order: str  # top, lowest or random
    draw: int | None  # which of the random orders
    heads: tuple[Head, ...]


def cumulative_ablation(
    experiment: Experiment, sampler: Sampler, prompts: int, stage: str, effects: pd.DataFrame, draws: int
) -> Tables:
    """Mean-ablate, at the stage's positions: its top heads, the lowest of the same layers, and random ones."""
    ranked = list(heads_of(effects.sort_values("effect", ascending=False, kind="stable")))
    ablations = _choose_ablations(ranked, draws, experiment.options.seed)
    if not ablations:
        return {}

    test = Dataset(sampler.prompts(prompts, "held_out"))  # the test sets gave the pairs that ranked the heads
    variants = []
    for ablation in ablations:
        variants.append([Mean(At("z", *head, STAGES[stage])) for head in ablation.heads])
    swept = sweep(experiment, test, variants, [ACCURACY, MARGIN], reference=sampler.prompts(prompts, "discovery"))
    described = pd.DataFrame(
        {"stage": stage, "order": order, "draw": draw, "size": len(heads), "heads": format_heads(heads)}
        for order, draw, heads in [_Ablation("baseline", None, ()), *ablations]
    ).astype({"draw": "Int64"})
    correct = swept.of(ACCURACY)
    margins = swept.of(MARGIN)
    return {
        "cumulative": summarise_by_rule(test.trials, described, {"accuracy": correct, "margin": margins}),
        "cumulative_prompts": per_prompt(
            test.trials, described.drop(columns="heads"), {"correct": correct, "margin": margins}
        ),
    }


def _choose_ablations(ranked: list[Head], draws: int, seed: int) -> list[_Ablation]:
    """Choose the sets of heads of each size, up to half of all the heads."""
    rng = np.random.default_rng(seed)
    permutations = [rng.permutation(len(ranked)) for _ in range(draws)]
    ablations = []
    for size in SIZES:
        if size > len(ranked) // 2:
            continue
        ablations.append(_Ablation("top", None, tuple(ranked[:size])))
        if lowest := _lowest_of_same_layers(ranked, size):
            ablations.append(_Ablation("lowest", None, lowest))
        for draw, permutation in enumerate(permutations):
            ablations.append(_Ablation("random", draw, tuple(ranked[index] for index in permutation[:size])))
    return ablations


def _lowest_of_same_layers(ranked: list[Head], size: int) -> tuple[Head, ...]:
    """Match each top head with the lowest spare head of its layer. Give none if a layer has too few."""
    spare = list(reversed(ranked[size:]))
    chosen = []
    for head in ranked[:size]:
        match = next((other for other in spare if other.layer == head.layer), None)
        if match is None:
            return ()
        spare.remove(match)
        chosen.append(match)
    return tuple(chosen)


@chart("cumulative", "cumulative")
def draw_cumulative(table: pd.DataFrame, column: str = "accuracy") -> Figure:
    pooled = table[table.rule == "all"]
    panels = []
    for (model, stage), rows in pooled.groupby(["model", "stage"], sort=False):
        top = rows[rows.order.isin(["baseline", "top"])]
        lowest = rows[rows.order.isin(["baseline", "lowest"])]
        random = rows[rows.order.isin(["baseline", "random"])]
        series = [
            *spread("random heads", random, "size", column),
            curve("lowest of the same layers", lowest, "size", column, BLUE, "square"),
            curve("top heads", top, "size", column, VERMILION),
        ]
        # On a long axis, a tick at 1 would crowd its neighbours.
        ticks = [size for size in top["size"] if size != 1 or top["size"].max() < 8]
        panels.append(
            Plot(
                title=f"{model}\n{stage}",
                x_label="heads ablated",
                y_label=words(column),
                series=series,
                x_ticks=ticks,
                y_range=value_range(pooled, column),
            )
        )
    caption = (
        "Heads are mean-ablated at the stage's positions, in order of their mediation effect. Bars are 95% "
        f"intervals (n = {counts(pooled.n)}); the band is the range of {pooled.draw.nunique()} random draws."
    )
    return by_model("Cumulative ablation", caption, panels)
