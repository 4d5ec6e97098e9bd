"""Are the heads that mediate also necessary? Cumulative ablation, after Yang et al."""

import numpy as np
import pandas as pd

from interp.data.sampler import STAGES, Sampler
from interp.edits import At, Mean
from interp.engine.experiment import Experiment
from interp.engine.metrics import ACCURACY, MARGIN
from interp.engine.sweep import run_variants
from interp.models.heads import Head, format_heads
from interp.results.summaries import heads_of, identify, per_prompt, summarise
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

    test = sampler.prompts(prompts, "held_out")  # the test sets gave the pairs that ranked the heads
    variants = [[Mean(At("z", *head, STAGES[stage])) for head in heads] for *_, heads in runs]
    measured = run_variants(
        experiment, test, variants, [ACCURACY, MARGIN], reference=sampler.prompts(prompts, "discovery")
    )
    described = pd.DataFrame(
        {"stage": stage, "order": order, "draw": draw, "size": len(heads), "heads": format_heads(heads)}
        for order, draw, heads in [("baseline", None, ()), *runs]
    ).astype({"draw": "Int64"})
    trials, correct, margins = identify(test), measured[..., 0].numpy() > 0, measured[..., 1].numpy()
    return {
        "cumulative": summarise(trials, described, {"accuracy": correct, "margin": margins}),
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
