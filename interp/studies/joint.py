"""A stage's top heads, chosen on one set of prompts and patched together on another."""

import pandas as pd

from interp.analyses.pairs import find_pairs, patch_of
from interp.analyses.stages import PAIR_KINDS, STAGE_POSITIONS, stage_pairs
from interp.data.dataset import Dataset
from interp.engine.experiment import Experiment
from interp.engine.sweep import full_effects, sweep
from interp.errors import NotApplicableError
from interp.models.heads import Head, format_heads
from interp.results.summaries import heads_of
from interp.studies.plan import Plan


def strongest_heads(experiment: Experiment, stage: str, stages: pd.DataFrame | None, top: int) -> tuple[Head, ...]:
    """From the table of `interp.locate`. Raises NotApplicableError."""
    rows = None if stages is None else stages[(stages.model == experiment.name) & (stages.stage == stage)]
    if rows is None or rows.empty:
        raise NotApplicableError(f"This stage could not be located in {experiment.name}. The run's notes say why.")
    return heads_of(rows.nlargest(top, "effect"))


def patched_together(
    experiment: Experiment, stage: str, plan: Plan, ranked: tuple[Head, ...], pairs: Dataset | None = None
) -> pd.DataFrame:
    """A row for each held-out pair. Unless `pairs` are given, those that the model gets wrong are kept too."""
    pairs = pairs or find_pairs(experiment, PAIR_KINDS[stage], plan.shots, plan.pairs, True, split="held_out")
    heads, where = _best_together(experiment, stage, plan, ranked), STAGE_POSITIONS[stage]
    swept = sweep(experiment, stage_pairs(experiment, stage, pairs, "held_out"), [patch_of(heads, (where,))])
    labels = {"model": experiment.name, "stage": stage, "heads": format_heads(heads)}
    rows = pd.DataFrame(labels | {"set": each.cluster, "rule": each.rule} for each in pairs)
    return rows.assign(effect=swept.effects[:, 0], swing=full_effects(experiment, swept), place=where)


def _best_together(experiment: Experiment, stage: str, plan: Plan, ranked: tuple[Head, ...]) -> tuple[Head, ...]:
    """As many of the first heads as carry the most, on the prompts that ranked them.

    A stage can have fewer heads than are allowed, and patching others too would only damage the model.
    """
    pairs = stage_pairs(
        experiment, stage, find_pairs(experiment, PAIR_KINDS[stage], plan.shots, plan.pairs, plan.unfiltered)
    )
    sets = [ranked[:size] for size in range(1, len(ranked) + 1)]
    effects = sweep(experiment, pairs, [patch_of(each, (STAGE_POSITIONS[stage],)) for each in sets]).effects
    return sets[int(effects.mean(0).argmax())]
