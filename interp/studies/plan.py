"""What a study will do: a preset, then a study file, then the caller's arguments."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveInt

from interp import limits
from interp.analyses.interventions import SCALES
from interp.arguments import Similarity
from interp.data.options import PromptOptions
from interp.engine.sweep import Method
from interp.errors import InterpError, require_choice, suggest
from interp.io.files import read_toml
from interp.io.schemas import Schema, require_format
from interp.models.loading.sources import beside
from interp.results.migration import upgrade_study
from interp.studies.further import parse_entry

FORMAT_VERSION = 2
PRESETS = {path.stem: path for path in sorted((Path(__file__).parent / "presets").glob("*.toml"))}
_CURVE = (1, 2, 4, 10)


class Robustness(Schema):
    bos: tuple[bool, ...] = ()
    separator: tuple[str, ...] = ()
    tokens: tuple[Literal["all", "common", "rare"], ...] = ()

    def cells(self) -> list[dict[str, Any]]:
        axes = {name: dict.fromkeys(values) for name, values in self if values}
        return [dict(zip(axes, cell, strict=True)) for cell in itertools.product(*axes.values())] if axes else []


class Plan(PromptOptions):
    models: tuple[str, ...] = Field(min_length=1)
    comparable: tuple[tuple[str, str], ...] = ()
    shots: int = Field(gt=0, le=limits.SHOTS)
    prompts: int = Field(ge=2, le=limits.ROWS)
    pairs: int = Field(ge=2, le=limits.ROWS)
    controls: int = Field(ge=0, le=limits.CONTROLS)
    top: PositiveInt | None = None
    scales: tuple[float, ...] = Field(SCALES, min_length=1)
    method: Method = "exact"
    unfiltered: bool = False
    similarity: Similarity | dict[str, Similarity] | None = None  # of the items: in every model, or by its name
    robustness: Robustness = Robustness()
    analyses: tuple[str | dict[str, Any], ...] = ()

    def similarity_of(self, model: str) -> float:
        return self.similarity.get(model, 0) if isinstance(self.similarity, dict) else self.similarity or 0

    @property
    def curve(self) -> list[int]:
        """The numbers of shots at which behaviour is measured."""
        return [*(shots for shots in _CURVE if shots < self.shots), self.shots]


@dataclass(frozen=True)
class Reading:
    plan: Plan
    sources: dict[str, str]  # for each model of the file, what to load
    models_are_defaults: bool


def read_plan(file: Path | None, preset: str | None, given: Mapping[str, Any]) -> Reading:
    in_file = _read(file) if file else {}
    named = in_file.pop("preset", "quick")
    preset = preset or named
    require_choice("preset", preset, PRESETS)
    chosen = in_file | {key: value for key, value in given.items() if value is not None}
    # A preset makes items alike for the sake of its own models. One that the user names is studied as it is.
    usual = _read(PRESETS[preset]) | ({"similarity": None} if "models" in chosen else {})
    plan = Plan.parse(usual | chosen, file or "study", also=["preset"])
    for name in plan.similarity.keys() - plan.models if isinstance(plan.similarity, dict) else ():
        raise InterpError(f"similarity names {name!r}, which is not among the models.{suggest(name, plan.models)}")

    # A pair that the user declares must be there. One that is inherited lapses when its models are replaced.
    declared = given.get("comparable") is not None or ("comparable" in in_file and given.get("models") is None)
    for name in itertools.chain(*plan.comparable) if declared else ():
        if name not in plan.models:
            raise InterpError(f"comparable names {name!r}, which is not among the models.{suggest(name, plan.models)}")
    pairs = tuple(pair for pair in plan.comparable if set(pair) <= set(plan.models))

    from_file = file and "models" in in_file and given.get("models") is None
    sources = {name: beside(file, name) for name in plan.models} if file and from_file else {}
    folder = file.parent if file else Path()
    resolved: dict[str, Any] = {
        "comparable": pairs,
        "analyses": tuple(parse_entry(each, folder) for each in plan.analyses),
    }
    if isinstance(plan.items, Path) and given.get("items") is None:
        resolved["items"] = folder / plan.items
    return Reading(plan.model_copy(update=resolved), sources, "models" not in chosen)


def _read(file: Path) -> dict[str, Any]:
    keys = read_toml(file)
    require_format(version := keys.get("format_version", 1), FORMAT_VERSION, file)
    return upgrade_study(keys) if version == 1 else {key: keys[key] for key in keys if key != "format_version"}
