"""The same search over learning rate and initial scale for every architecture, on seeds of its own."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from interp.errors import DivergedError
from interp.results.tables import Tables
from interp.studies.matched.design import Design, Entry
from interp.studies.matched.jobs import Place, Training

_ASCENDING = {"steps_to_target": True, "perplexity": True, "accuracy": False}  # best first


def search_jobs(design: Design, entries: Sequence[Entry], place: Place) -> list[Training]:
    """None where there is only one setting."""
    jobs = []
    for entry in entries if len(design.settings) > 1 else ():
        # Where steps are what counts, nothing after the target would change the choice.
        stop_at = design.target if design.measures[0] == "steps_to_target" else None
        validation = entry.recipe.validation.model_copy(update={"stop_at": stop_at})
        entry = replace(entry, recipe=entry.recipe.model_copy(update={"validation": validation, "checkpoints": ()}))
        for (rate, scale), seed in itertools.product(design.settings, design.search.seed_list):
            name = f"rate-{rate}-scale-{scale}" + f"-seed-{seed}" * (seed != design.search.seed)
            own = place.of(entry.condition).inside("search", entry.architecture, name)
            jobs.append(Training.of(entry, (rate, scale), seed, own))
    return jobs


def search_table(design: Design, jobs: Sequence[Training], outcomes: Sequence[Tables | str]) -> pd.DataFrame:
    """Judged on the validation data alone: by the main measure's mean over the seeds, and ties by accuracy."""
    rows = []
    for job, outcome in zip(jobs, outcomes, strict=True):
        row = job.labels | {"learning_rate": job.recipe.optimiser.learning_rate, "init_std": job.recipe.init_std}
        if not isinstance(outcome, str):
            last = outcome["training"].iloc[-1]
            row |= time_to_target(outcome["training"], design) | last.filter(_ASCENDING).to_dict()
        rows.append(row | {"diverged": isinstance(outcome, str)})
    table, entry = pd.DataFrame(rows), [*design.vary, "architecture"]
    setting = [*entry, "learning_rate", "init_std"]
    diverged = table.groupby(setting).diverged.transform("any")  # on one seed is enough
    for (*_, name), settings in table.assign(diverged=diverged).groupby(entry):
        if settings.diverged.all():
            raise DivergedError(f"The loss of {name} became non-finite in every setting. Lower search.learning_rate.")
    keys = list(dict.fromkeys([design.measures[0], "accuracy"]))
    scores = table[~diverged].groupby(setting, sort=False)[keys].mean().reset_index()
    best = scores.sort_values(keys, ascending=[_ASCENDING[key] for key in keys], kind="stable").groupby(entry).head(1)
    chosen = pd.MultiIndex.from_frame(table[setting]).isin(pd.MultiIndex.from_frame(best[setting]))
    return table.astype({"reached_target": "boolean"}).assign(chosen=chosen)


def time_to_target(log: pd.DataFrame, design: Design) -> dict[str, Any]:
    """The first validation at which every accuracy reaches the target. A run that never does counts as its budget."""
    steps = log.step[log.lowest_accuracy >= design.target]
    return {"steps_to_target": int(steps.min()) if len(steps) else design.steps, "reached_target": bool(len(steps))}
