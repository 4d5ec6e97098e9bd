"""The pieces of a comparison. Each has a folder of its own, and is done only if that folder lacks its result."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from interp.data.options import Options
from interp.engine.experiment import Experiment
from interp.errors import DivergedError, InterpWarning
from interp.io.files import read_json
from interp.io.ownership import OutputFolder
from interp.results import storage
from interp.results.tables import Tables, join_tables
from interp.studies.identity_rules.plan import Plan
from interp.studies.identity_rules.study import REUSE, run_plan, similarity_curve, study_session
from interp.studies.identity_rules.verdicts import RULES_VERSION
from interp.studies.matched.design import Condition, Design, Entry, Study
from interp.studies.matched.strengths import strengths
from interp.training.recipe import Recipe
from interp.training.train import train_recipe, training_run

_SUMMARIES = ("verdicts", "behaviour", "stages", "strengths", "similarity")
Setting = tuple[float, float]  # a learning rate and an initial scale


@dataclass(frozen=True)
class Place:
    """A place is the folder and the device in which a job works."""

    folder: Path
    device: str
    overwrite: bool

    def inside(self, *names: str) -> "Place":
        return Place(self.folder.joinpath(*names), self.device, self.overwrite)

    def of(self, condition: Condition) -> "Place":
        """Give a condition's place, which has one level of folders for each value that is varied."""
        names = [re.sub(r"[^\w.+-]", "_", f"{key}-{value}") for key, value in condition.items()]
        return self.inside(*names)


@dataclass(frozen=True)
class Training:
    """The job of training one model."""

    entry: Entry
    recipe: Recipe
    place: Place

    @classmethod
    def of(cls, entry: Entry, setting: Setting, seed: int, place: Place) -> "Training":
        learning_rate, init_std = setting
        optimiser = entry.recipe.optimiser.model_copy(update={"learning_rate": learning_rate})
        recipe = entry.recipe.model_copy(update={"optimiser": optimiser, "init_std": init_std, "seed": seed})
        return cls(entry, recipe, place)

    @property
    def labels(self) -> dict[str, object]:
        return self.entry.condition | {"architecture": self.entry.architecture, "seed": self.recipe.seed}

    def __call__(self) -> Tables | str:
        """Train the model unless that is done. Return the run's tables, or a sentence on how it diverged."""
        place = self.place
        run = training_run(self.recipe, place.folder, place.overwrite)
        if not run.is_finished:
            try:
                train_recipe(self.recipe, run, self.entry.architecture, place.device, progress=False)
            except DivergedError as error:
                return str(error)
        _, tables = storage.read_run(place.folder)
        return tables


@dataclass(frozen=True)
class Studying:
    """The job of studying one seed's models at one step."""

    design: Design
    study: Study
    trained: tuple[Training, ...]
    step: int
    place: Place

    @property
    def labels(self) -> dict[str, object]:
        return self.trained[0].entry.condition | {"seed": self.trained[0].recipe.seed, "step": self.step}

    def __call__(self) -> Tables:
        """Run the study unless a current one is saved, and return its summaries."""
        is_final = self.step == self.design.steps
        checkpoint = "" if is_final else f"step-{self.step}"
        folders = {job.entry.architecture: job.place.folder / checkpoint for job in self.trained}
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
                tables = self._measure(experiments, plan)
                if not is_final:
                    tables = {name: rows for name, rows in tables.items() if not name.endswith("_prompts")}
                session.finish(tables)
        _, summaries = self._saved()
        return summaries

    def _measure(self, experiments: Sequence[Experiment], plan: Plan) -> Tables:
        curves = {}
        if similarity := self.study.similarity:
            curves = join_tables(similarity_curve(experiment, plan, similarity) for experiment in experiments)
            experiments = [experiment.with_similar_items(similarity, plan.draws) for experiment in experiments]
        tables = run_plan(experiments, plan, plan.comparable) | curves
        tables["strengths"] = pd.DataFrame(strengths(experiment, plan, tables) for experiment in experiments)
        return tables

    def _is_current(self) -> bool:
        manifest, tables = self._saved()
        return manifest.get("verdict_rules") == RULES_VERSION and "strengths" in tables

    def _saved(self) -> tuple[dict[str, Any], Tables]:
        return storage.read_run(self.place.folder, _SUMMARIES)

    def _plan(self, folders: dict[str, Path]) -> Plan:
        """Plan a study in which each DAT is compared with the first model that is not a DAT."""
        dats = {architecture.name for architecture in self.design.architectures if architecture.kind == "dat"}
        baselines = [name for name in folders if name not in dats]
        pairs = [(baselines[0], name) for name in folders if name in dats] if baselines else []
        first_folder = next(iter(folders.values()))
        training_record = read_json(first_folder / "config.json")["training"]
        sizes = self.study.model_dump() | {"shots": self.design.study_shots}
        return Plan(
            **sizes,
            models=tuple(folders),
            comparable=tuple(pairs),
            seed=self.trained[0].recipe.seed,
            bos=False,  # as in training
            items=training_record.get("rule_items"),
            unfiltered=True,  # so that every architecture and checkpoint gets the same pairs
        )
