"""Are the heads that mediate also necessary? Cumulative ablation, after Yang et al."""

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
from interp.plots.series import UNIT_RANGE, counts, curve, spread
from interp.results.catalogue import chart
from interp.results.summaries import heads_of, per_prompt, summarise_by_rule
from interp.results.tables import Tables

SIZES = (1, 2, 4, 8, 16)
RANDOM_DRAWS = 10


def cumulative_ablation(
    experiment: Experiment, sampler: Sampler, prompts: int, stage: str, effects: pd.DataFrame, draws: int
) -> Tables:
    """Mean-ablate, at the stage's positions: its top heads, the lowest of the same layers, and random ones."""
    ranked = list(heads_of(effects.sort_values("effect", ascending=False, kind="stable")))
    rng = np.random.default_rng(experiment.options.seed)
    orders = [[ranked[index] for index in rng.permutation(len(ranked))] for _ in range(draws)]
    runs: list[tuple[str, int | None, tuple[Head, ...]]] = []
    for size in (size for size in SIZES if size <= len(ranked) // 2):
        runs.append(("top", None, tuple(ranked[:size])))
        if lowest := _lowest_of_same_layers(ranked, size):
            runs.append(("lowest", None, lowest))
        runs += [("random", draw, tuple(order[:size])) for draw, order in enumerate(orders)]
    if not runs:
        return {}

    test = Dataset(sampler.prompts(prompts, "held_out"))  # the test sets gave the pairs that ranked the heads
    variants = [[Mean(At("z", *head, STAGES[stage])) for head in heads] for *_, heads in runs]
    measured = sweep(experiment, test, variants, [ACCURACY, MARGIN], reference=sampler.prompts(prompts, "discovery"))
    described = pd.DataFrame(
        {"stage": stage, "order": order, "draw": draw, "size": len(heads), "heads": format_heads(heads)}
        for order, draw, heads in [("baseline", None, ()), *runs]
    ).astype({"draw": "Int64"})
    trials, correct, margins = test.trials, measured.of(ACCURACY), measured.of(MARGIN)
    return {
        "cumulative": summarise_by_rule(trials, described, {"accuracy": correct, "margin": margins}),
        "cumulative_prompts": per_prompt(
            trials, described.drop(columns="heads"), {"correct": correct, "margin": margins}
        ),
    }


def _lowest_of_same_layers(ranked: list[Head], size: int) -> tuple[Head, ...]:
    """One for each of the top heads, or none if a layer has too few others."""
    spare, chosen = ranked[size:][::-1], []
    for head in ranked[:size]:
        match = next((other for other in spare if other.layer == head.layer), None)
        if match is None:
            return ()
        spare.remove(match)
        chosen.append(match)
    return tuple(chosen)


@chart("cumulative", "cumulative")
def draw_cumulative(table: pd.DataFrame) -> Figure:
    pooled, panels = table[table.rule == "all"], []
    for (model, stage), rows in pooled.groupby(["model", "stage"], sort=False):
        top, lowest, random = (rows[rows.order.isin(["baseline", order])] for order in ("top", "lowest", "random"))
        series = [
            *spread("random heads", random, "size", "accuracy"),
            curve("lowest of the same layers", lowest, "size", "accuracy", BLUE, "square"),
            curve("top heads", top, "size", "accuracy", VERMILION),
        ]
        ticks = [size for size in top["size"] if size != 1 or top["size"].max() < 8]
        panels.append(
            Plot(
                title=f"{model}\n{stage}",
                x_label="heads ablated",
                y_label="accuracy",
                series=series,
                x_ticks=ticks,
                y_range=UNIT_RANGE,
            )
        )
    caption = (
        "Heads are mean-ablated at the stage's positions, in order of their mediation effect. Bars are 95% "
        f"intervals (n = {counts(pooled.n)}); the band is the range of {pooled.draw.nunique()} random draws."
    )
    return by_model("Cumulative ablation", caption, panels)
