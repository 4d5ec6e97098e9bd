"""The same search over learning rate and initial scale for every architecture, on a seed of its own."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from interp.analyses.result import Tables
from interp.errors import DivergedError
from interp.workflows.matched.design import Design, Entry
from interp.workflows.matched.jobs import Training

_RANKED_BY = {"steps_to_target": True, "perplexity": True, "accuracy": False}  # and whether lower is better


def search_jobs(design: Design, entries: Sequence[Entry], folder: Path, device: str) -> list[Training]:
    jobs = []
    for entry in entries:
        # Where steps are what counts, nothing after the target would change the choice.
        stop_at = design.target if design.measures[0] == "steps_to_target" else None
        validation = entry.recipe.validation.model_copy(update={"stop_at": stop_at})
        entry = replace(entry, recipe=entry.recipe.model_copy(update={"validation": validation, "checkpoints": ()}))
        for rate, scale in design.settings:
            place = folder / entry.architecture / f"rate-{rate}-scale-{scale}"
            jobs.append(Training.of(entry, (rate, scale), design.search.seed, place, device))
    return jobs


def search_table(design: Design, jobs: Sequence[Training], outcomes: Sequence[Tables | str]) -> pd.DataFrame:
    """Judged on the validation data alone: by the main measure, and ties by accuracy."""
    rows = []
    for job, outcome in zip(jobs, outcomes, strict=True):
        row: dict[str, Any] = {"architecture": job.entry.architecture, "diverged": isinstance(outcome, str)}
        row |= {"learning_rate": job.recipe.optimiser.learning_rate, "init_std": job.recipe.init_std}
        if not isinstance(outcome, str):
            last = outcome["training"].iloc[-1]
            row |= time_to_target(outcome["training"], design) | {
                name: last[name] for name in _RANKED_BY if name in last
            }
        rows.append(row)
    table = pd.DataFrame(rows)
    for name in set(design.names) - set(table.architecture[~table.diverged]):
        raise DivergedError(f"The loss of {name} became non-finite in every setting. Lower search.learning_rate.")
    keys = list(dict.fromkeys([design.measures[0], "accuracy"]))
    ranked = table[~table.diverged].sort_values(keys, ascending=[_RANKED_BY[key] for key in keys], kind="stable")
    return table.assign(chosen=table.index.isin(ranked.groupby("architecture").head(1).index))


def time_to_target(log: pd.DataFrame, design: Design) -> dict[str, Any]:
    """The first validation at which every accuracy reaches the target. A run that never does counts as its budget."""
    steps = log.step[log.lowest_accuracy >= design.target]
    return {"steps_to_target": int(steps.min()) if len(steps) else design.steps, "reached_target": bool(len(steps))}
