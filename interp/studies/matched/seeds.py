"""Training and studying some of a comparison's seeds, down to a few small tables for each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from interp.engine.cluster import Cluster
from interp.engine.progress import Progress
from interp.results.tables import Tables, join_tables, labelled
from interp.studies.matched.design import Design, Entry
from interp.studies.matched.development import summarise_studies
from interp.studies.matched.jobs import Place, Setting, Studying, Training
from interp.studies.matched.search import time_to_target
from interp.training.recipe import Rules


@dataclass(frozen=True)
class Runner:
    cluster: Cluster | None
    bar: Progress

    def __call__(self, jobs: Sequence[Callable[[], Any]], what: str) -> list[Any]:
        return list(
            self.bar.track(self.cluster.run(jobs) if self.cluster else (job() for job in jobs), len(jobs), what)
        )


def run_seeds(
    design: Design, chosen: Sequence[tuple[Entry, Setting]], seeds: Sequence[int], place: Place, run: Runner
) -> tuple[dict[int, Tables], list[str]]:
    """Each seed's tables, and a sentence for each model that diverged."""
    jobs = [
        Training.of(entry, each, seed, place.of(entry.condition).inside("models", entry.architecture, f"seed-{seed}"))
        for seed in seeds
        for entry, each in chosen
    ]
    which = f"seed {seeds[-1] - design.seed + 1} of {design.seeds}"
    outcomes = list(zip(jobs, run(jobs, f"training, up to {which}"), strict=True))
    studies = _studies(design, [job for job, outcome in outcomes if not isinstance(outcome, str)], place)
    studied = list(zip(studies, run(studies, f"studies, up to {which}") if studies else [], strict=True))

    def of_seed(seed: int) -> Tables:
        own = [(job, outcome) for job, outcome in outcomes if job.recipe.seed == seed]
        models = pd.DataFrame(_describe(design, job, outcome) for job, outcome in own)
        logs = [labelled({"log": each["training"]}, **job.labels) for job, each in own if not isinstance(each, str)]
        summaries = join_tables(labelled(each, **job.labels) for job, each in studied if job.labels["seed"] == seed)
        return {"models": models} | join_tables(logs) | (summarise_studies(design, summaries) if summaries else {})

    failures = [f"{_name(job)}: {outcome}" for job, outcome in outcomes if isinstance(outcome, str)]
    return {seed: of_seed(seed) for seed in seeds}, failures


def _name(job: Training) -> str:
    return ", ".join(f"{key} {value}".removeprefix("architecture ") for key, value in job.labels.items())


def _describe(design: Design, job: Training, outcome: Tables | str) -> dict[str, Any]:
    entry, recipe = job.entry, job.recipe
    row = job.labels | {"parameters": entry.parameters, "d_mlp": recipe.model["d_mlp"]}
    row |= {"learning_rate": recipe.optimiser.learning_rate, "init_std": recipe.init_std}
    row |= {"flops_per_token": entry.flops_per_token, "diverged": isinstance(outcome, str)}
    if isinstance(outcome, str):
        return row
    (tested,) = outcome["training_test"].to_dict("records")
    reached = time_to_target(outcome["training"], design)
    return row | tested | reached | {"flops": entry.flops_per_token * tested["tokens"]}


def _studies(design: Design, trained: list[Training], place: Place) -> list[Studying]:
    """The study is of identity rules, so models of images and of sorting have none."""
    groups: dict[Place, list[Training]] = {}
    for job in trained if isinstance(design.data, Rules) else ():
        groups.setdefault(place.of(job.entry.condition).inside("studies", f"seed-{job.recipe.seed}"), []).append(job)
    steps = sorted({design.steps, *(step for step in design.checkpoints if step < design.steps)})
    return [
        Studying(design, tuple(jobs), step, own.inside(f"step-{step}"))
        for own, jobs in groups.items()
        for step in steps
    ]
