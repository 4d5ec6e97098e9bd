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
    """Make a job for each entry, setting and seed of the search. With only one setting, there are none."""
    if len(design.settings) == 1:
        return []
    # Where steps are what counts, nothing after the target would change the choice.
    stop_at = design.target if design.measures[0] == "steps_to_target" else None
    jobs = []
    for entry in entries:
        validation = entry.recipe.validation.model_copy(update={"stop_at": stop_at})
        recipe = entry.recipe.model_copy(update={"validation": validation, "checkpoints": ()})
        shortened = replace(entry, recipe=recipe)
        for (rate, scale), seed in itertools.product(design.settings, design.search.seed_list):
            name = f"rate-{rate}-scale-{scale}"
            if seed != design.search.seed:
                name += f"-seed-{seed}"
            job_place = place.of(entry.condition).inside("search", entry.architecture, name)
            jobs.append(Training.of(shortened, (rate, scale), seed, job_place))
    return jobs


def search_table(design: Design, jobs: Sequence[Training], outcomes: Sequence[Tables | str]) -> pd.DataFrame:
    """Make a row for each job of the search, and mark each entry's best setting as `chosen`.

    Settings are judged on the validation data alone: by the main measure's mean over the seeds, and ties by accuracy.
    """
    table = pd.DataFrame([_describe(design, job, outcome) for job, outcome in zip(jobs, outcomes, strict=True)])
    entry_columns = [*design.vary, "architecture"]
    setting_columns = [*entry_columns, "learning_rate", "init_std"]
    has_diverged = table.groupby(setting_columns).diverged.transform("any")  # on one seed is enough
    for (*_, name), of_entry in table.assign(diverged=has_diverged).groupby(entry_columns):
        if of_entry.diverged.all():
            raise DivergedError(f"The loss of {name} became non-finite in every setting. Lower search.learning_rate.")

    measures = list(dict.fromkeys([design.measures[0], "accuracy"]))
    scores = table[~has_diverged].groupby(setting_columns, sort=False)[measures].mean().reset_index()
    ranked = scores.sort_values(measures, ascending=[_ASCENDING[measure] for measure in measures], kind="stable")
    best = ranked.groupby(entry_columns).head(1)
    best_settings = pd.MultiIndex.from_frame(best[setting_columns])
    is_chosen = pd.MultiIndex.from_frame(table[setting_columns]).isin(best_settings)
    return table.astype({"reached_target": "boolean"}).assign(chosen=is_chosen)


def _describe(design: Design, job: Training, outcome: Tables | str) -> dict[str, Any]:
    row = job.labels | {"learning_rate": job.recipe.optimiser.learning_rate, "init_std": job.recipe.init_std}
    if isinstance(outcome, str):
        return row | {"diverged": True}
    log = outcome["training"]
    last_measures = log.iloc[-1].filter(_ASCENDING).to_dict()
    return row | time_to_target(log, design) | last_measures | {"diverged": False}


def time_to_target(log: pd.DataFrame, design: Design) -> dict[str, Any]:
    """Find the first validation at which every accuracy reaches the target. A run that never does gets its budget."""
    steps = log.step[log.lowest_accuracy >= design.target]
    if steps.empty:
        return {"steps_to_target": design.steps, "reached_target": False}
    return {"steps_to_target": int(steps.min()), "reached_target": True}
