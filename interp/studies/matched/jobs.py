"""The pieces of a comparison. Each has a folder of its own, and is done only if that folder lacks its result."""

import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from interp.data.options import Options
from interp.errors import DivergedError, InterpWarning
from interp.io.files import read_json
from interp.io.ownership import OutputFolder
from interp.results import storage
from interp.results.tables import Tables, join_tables
from interp.studies.identity_rules.plan import Plan
from interp.studies.identity_rules.study import REUSE, run_plan, similarity_curve, study_session
from interp.studies.identity_rules.verdicts import RULES_VERSION
from interp.studies.matched.design import Condition, Design, Entry
from interp.studies.matched.strengths import strengths
from interp.training.recipe import Recipe
from interp.training.train import train_recipe, training_run

_SUMMARIES = ("verdicts", "behaviour", "stages", "strengths", "similarity")
Setting = tuple[float, float]  # a learning rate and an initial scale


@dataclass(frozen=True)
class Place:
    """Where a job works."""

    folder: Path
    device: str
    overwrite: bool

    def inside(self, *names: str) -> "Place":
        return Place(self.folder.joinpath(*names), self.device, self.overwrite)

    def of(self, condition: Condition) -> "Place":
        return self.inside(*(re.sub(r"[^\w.+-]", "_", f"{key}-{value}") for key, value in condition.items()))


@dataclass(frozen=True)
class Training:
    entry: Entry
    recipe: Recipe
    place: Place

    @classmethod
    def of(cls, entry: Entry, setting: Setting, seed: int, place: Place) -> "Training":
        optimiser = entry.recipe.optimiser.model_copy(update={"learning_rate": setting[0]})
        recipe = entry.recipe.model_copy(update={"optimiser": optimiser, "init_std": setting[1], "seed": seed})
        return cls(entry, recipe, place)

    @property
    def labels(self) -> dict[str, object]:
        return self.entry.condition | {"architecture": self.entry.architecture, "seed": self.recipe.seed}

    def __call__(self) -> Tables | str:
        """The run's tables, or how it diverged."""
        place = self.place
        run = training_run(self.recipe, place.folder, place.overwrite)
        if not run.is_finished:
            try:
                train_recipe(self.recipe, run, self.entry.architecture, place.device, progress=False)
            except DivergedError as error:
                return str(error)
        return storage.read_run(place.folder)[1]


@dataclass(frozen=True)
class Studying:
    """The study of one seed's models at one step."""

    design: Design
    trained: tuple[Training, ...]
    step: int
    place: Place

    @property
    def labels(self) -> dict[str, object]:
        return self.trained[0].entry.condition | {"seed": self.trained[0].recipe.seed, "step": self.step}

    def __call__(self) -> Tables:
        final = self.step == self.design.steps
        folders = {
            job.entry.architecture: job.place.folder / ("" if final else f"step-{self.step}") for job in self.trained
        }
        plan = self._plan(folders)
        # A study here with other models is out of date: one of its seed's has since been trained again.
        options = {"out": self.place.folder, "overwrite": True, "device": self.place.device}
        session = study_session(plan, Options(**plan.for_prompts(), **options, progress=False))
        for name, folder in folders.items():
            session.add(folder, name)
        if not session.run.is_finished or not self._is_current():
            OutputFolder(self.place.folder, overwrite=self.place.overwrite).require_room(["strengths.csv"])
            # Every unfinished model would warn. The notes are in the manifest.
            with (
                warnings.catch_warnings(action="ignore", category=InterpWarning),
                session.experiments(REUSE) as experiments,
            ):
                level = self.design.study.similarity or 0
                curves = join_tables(similarity_curve(each, plan, level) for each in experiments if level)
                experiments = [each.with_similar_items(level, plan.draws) for each in experiments]
                tables = run_plan(experiments, plan, plan.comparable) | curves
                tables["strengths"] = pd.DataFrame(strengths(experiment, plan, tables) for experiment in experiments)
                session.finish({name: rows for name, rows in tables.items() if final or not name.endswith("_prompts")})
        return self._saved()[1]

    def _is_current(self) -> bool:
        manifest, tables = self._saved()
        return manifest.get("verdict_rules") == RULES_VERSION and "strengths" in tables

    def _saved(self) -> tuple[dict[str, Any], Tables]:
        return storage.read_run(self.place.folder, _SUMMARIES)

    def _plan(self, folders: dict[str, Path]) -> Plan:
        design, dual = self.design, {each.name: each.kind == "dat" for each in self.design.architectures}
        baseline = next((name for name in folders if not dual[name]), None)
        record = read_json(next(iter(folders.values())) / "config.json")["training"]
        return Plan(
            **design.study.model_dump() | {"shots": design.study_shots},
            models=tuple(folders),
            comparable=tuple((baseline, name) for name in folders if baseline and dual[name]),
            seed=self.trained[0].recipe.seed,
            bos=False,  # as in training
            items=record.get("rule_items"),
            unfiltered=True,  # so that every architecture and checkpoint gets the same pairs
        )
