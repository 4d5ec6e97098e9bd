"""The pieces of a comparison. Each has a folder of its own, and is done only if that folder lacks its result."""

import re
import warnings
from dataclasses import dataclass
from pathlib import Path

from interp import runs
from interp.analyses.result import Tables
from interp.errors import DivergedError, InterpWarning
from interp.training.recipe import Recipe
from interp.training.train import train_recipe, training_manifest
from interp.workflows.matched.design import Condition, Entry
from interp.workspace import is_finished


@dataclass(frozen=True)
class Training:
    entry: Entry
    recipe: Recipe
    folder: Path
    device: str

    @classmethod
    def of(cls, entry: Entry, setting: tuple[float, float], seed: int, folder: Path, device: str) -> "Training":
        optimiser = entry.recipe.optimiser.model_copy(update={"learning_rate": setting[0]})
        recipe = entry.recipe.model_copy(update={"optimiser": optimiser, "init_std": setting[1], "seed": seed})
        return cls(entry, recipe, folder, device)

    def __call__(self) -> Tables | str:
        """The run's tables, or how it diverged."""
        if not is_finished(self.folder, training_manifest(self.recipe)):
            try:
                train_recipe(self.recipe, self.folder, self.entry.architecture, self.device, True, False)
            except DivergedError as error:
                return str(error)
        return runs.read_run(self.folder)[1]


def condition_path(condition: Condition) -> Path:
    return Path(*(re.sub(r"[^\w.+-]", "_", f"{key}-{value}") for key, value in condition.items()))
