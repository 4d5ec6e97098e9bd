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
    """A runner does jobs here or on a cluster, and shows their progress."""

    cluster: Cluster | None
    bar: Progress

    def __call__(self, jobs: Sequence[Callable[[], Any]], what: str) -> list[Any]:
        outcomes = self.cluster.run(jobs) if self.cluster else (job() for job in jobs)
        return list(self.bar.track(outcomes, len(jobs), what))


def run_seeds(
    design: Design, chosen: Sequence[tuple[Entry, Setting]], seeds: Sequence[int], place: Place, runner: Runner
) -> tuple[dict[int, Tables], list[str]]:
    """Train and study these seeds. Return each seed's tables, and a sentence for each model that diverged."""
    jobs = []
    for seed in seeds:
        for entry, setting in chosen:
            job_place = place.of(entry.condition).inside("models", entry.architecture, f"seed-{seed}")
            jobs.append(Training.of(entry, setting, seed, job_place))
    last_seed = f"seed {seeds[-1] - design.seed + 1} of {design.seeds}"
    trained = list(zip(jobs, runner(jobs, f"training, up to {last_seed}"), strict=True))
    failures = [f"{_name(job)}: {outcome}" for job, outcome in trained if isinstance(outcome, str)]
    finished = [job for job, outcome in trained if not isinstance(outcome, str)]

    studied = []
    if studies := _studies(design, finished, place):
        studied = list(zip(studies, runner(studies, f"studies, up to {last_seed}"), strict=True))
    return {seed: _tables_of_seed(design, seed, trained, studied) for seed in seeds}, failures


def _tables_of_seed(
    design: Design,
    seed: int,
    trained: Sequence[tuple[Training, Tables | str]],
    studied: Sequence[tuple[Studying, Tables]],
) -> Tables:
    """Pick out one seed's outcomes, and make its tables: its models, their logs, and the summaries of its studies."""
    models = []
    logs = []
    for job, outcome in trained:
        if job.recipe.seed != seed:
            continue
        models.append(_describe(design, job, outcome))
        if not isinstance(outcome, str):
            logs.append(labelled({"log": outcome["training"]}, **job.labels))
    tables = {"models": pd.DataFrame(models)} | join_tables(logs)

    studies = [labelled(outcome, **study.labels) for study, outcome in studied if study.labels["seed"] == seed]
    if studies:
        tables |= summarise_studies(design, join_tables(studies))
    return tables


def _name(job: Training) -> str:
    return ", ".join(f"{key} {value}".removeprefix("architecture ") for key, value in job.labels.items())


def _describe(design: Design, job: Training, outcome: Tables | str) -> dict[str, Any]:
    """Make a model's row of the table `comparison`."""
    row = job.labels | {
        "parameters": job.entry.parameters,
        "d_mlp": job.recipe.model["d_mlp"],
        "learning_rate": job.recipe.optimiser.learning_rate,
        "init_std": job.recipe.init_std,
        "flops_per_token": job.entry.flops_per_token,
        "diverged": isinstance(outcome, str),
    }
    if isinstance(outcome, str):
        return row
    (test_results,) = outcome["training_test"].to_dict("records")
    flops = job.entry.flops_per_token * test_results["tokens"]
    return row | test_results | time_to_target(outcome["training"], design) | {"flops": flops}


def _studies(design: Design, trained: list[Training], place: Place) -> list[Studying]:
    """Make a study for each condition, seed and saved step."""
    if not isinstance(design.data, Rules):  # the study is of identity rules, and not of images or of sorting
        return []
    if design.study is None:
        return []
    jobs_by_place: dict[Place, list[Training]] = {}
    for job in trained:
        seed_place = place.of(job.entry.condition).inside("studies", f"seed-{job.recipe.seed}")
        jobs_by_place.setdefault(seed_place, []).append(job)
    earlier_steps = {step for step in design.checkpoints if step < design.steps}
    steps = [*sorted(earlier_steps), design.steps]
    return [
        Studying(design, design.study, tuple(jobs), step, seed_place.inside(f"step-{step}"))
        for seed_place, jobs in jobs_by_place.items()
        for step in steps
    ]
