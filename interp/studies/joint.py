"""A stage's top heads, chosen on one set of prompts and patched together on another."""

import pandas as pd

from interp.analyses.stages import PAIR_KINDS, StagePatching
from interp.data.prompts import Prompt
from interp.engine.experiment import Experiment
from interp.engine.pairs import PairChoice, find_pairs
from interp.engine.patching import patch_of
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
    experiment: Experiment, stage: str, plan: Plan, ranked: tuple[Head, ...], pairs: list[Prompt] | None = None
) -> pd.DataFrame:
    """A row for each held-out pair. Unless `pairs` are given, those that the model gets wrong are kept too."""
    choice = PairChoice(stage, plan.shots, plan.pairs, plan.unfiltered)
    if pairs is None:
        pairs, _ = find_pairs([experiment], PAIR_KINDS[stage], plan.shots, plan.pairs, "held_out", filtered=False)
    prepared = StagePatching.of(experiment, choice, pairs, "held_out")
    heads, patching = _best_together(experiment, choice, ranked), prepared.patching
    effects = prepared.effects([patch_of(heads, patching.positions)])
    labels = {"model": experiment.name, "stage": stage, "heads": format_heads(heads)}
    rows = pd.DataFrame(labels | {"set": each.cluster, "rule": each.rule} for each in pairs)
    return rows.assign(effect=effects[:, 0].numpy(), swing=patching.swings.numpy(), place=patching.place)


def _best_together(experiment: Experiment, choice: PairChoice, ranked: tuple[Head, ...]) -> tuple[Head, ...]:
    """As many of the first heads as carry the most, on the prompts that ranked them.

    A stage can have fewer heads than are allowed, and patching others too would only damage the model.
    """
    pairs, _ = find_pairs(
        [experiment], PAIR_KINDS[choice.stage], choice.shots, choice.pairs or 0, filtered=not choice.unfiltered
    )
    prepared = StagePatching.of(experiment, choice, pairs, "test")
    sets = [ranked[:size] for size in range(1, len(ranked) + 1)]
    return sets[int(prepared.effects([patch_of(each, prepared.patching.positions) for each in sets]).mean(0).argmax())]
