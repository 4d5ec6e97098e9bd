"""What a study will do: a preset, then a study file, then the caller's arguments."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveInt

from interp import limits
from interp.analyses.patching.interventions import SCALES
from interp.arguments import Similarity
from interp.data.options import PromptOptions
from interp.engine.sweep import Method
from interp.errors import InterpError, require_choice, suggest
from interp.io.files import read_toml
from interp.io.schemas import Schema, require_format
from interp.models.loading.sources import beside
from interp.results.migration import upgrade_study
from interp.studies.identity_rules.further import parse_entry

FORMAT_VERSION = 3
PRESETS = {path.stem: path for path in sorted((Path(__file__).parent / "presets").glob("*.toml"))}
_CURVE = (1, 2, 4, 10)


class Robustness(Schema):
    bos: tuple[bool, ...] = ()
    separator: tuple[str, ...] = ()
    tokens: tuple[Literal["all", "common", "rare"], ...] = ()

    def cells(self) -> list[dict[str, Any]]:
        axes = {name: dict.fromkeys(values) for name, values in self if values}
        return [dict(zip(axes, cell, strict=True)) for cell in itertools.product(*axes.values())] if axes else []


class Sizes(Schema):
    """The sample sizes that one model has in place of the study's."""

    prompts: int | None = Field(None, ge=2, le=limits.ROWS)
    pairs: int | None = Field(None, ge=2, le=limits.ROWS)
    held_out_pairs: int | None = Field(None, ge=2, le=limits.ROWS)
    draws: int | None = Field(None, ge=2, le=limits.CONTROLS)


class Plan(PromptOptions):
    models: tuple[str, ...] = Field(min_length=1)
    comparable: tuple[tuple[str, str], ...] = ()
    shots: int = Field(gt=0, le=limits.SHOTS)
    prompts: int = Field(ge=2, le=limits.ROWS)
    pairs: int = Field(ge=2, le=limits.ROWS)
    held_out_pairs: int | None = Field(None, ge=2, le=limits.ROWS)  # for claim 2. By default as many as the prompts
    controls: int = Field(ge=0, le=limits.CONTROLS)
    top: PositiveInt | None = None
    scales: tuple[float, ...] = Field(SCALES, min_length=1)
    method: Method = "exact"
    unfiltered: bool = False
    similarity: Similarity | dict[str, Similarity] | None = None  # of the items: in every model, or by its name
    draws: int = Field(20, ge=2, le=limits.CONTROLS)  # of the direction that similar items share
    sizes: dict[str, Sizes] = Field(default_factory=dict)  # by a model's name
    robustness: Robustness = Robustness()
    analyses: tuple[str | dict[str, Any], ...] = ()

    def similarity_of(self, model: str) -> float:
        return self.similarity.get(model, 0) if isinstance(self.similarity, dict) else self.similarity or 0

    def sized_for(self, model: str) -> "Plan":
        """Give the plan with this model's own numbers of prompts, pairs and draws."""
        return self.model_copy(update=self.sizes.get(model, Sizes()).model_dump(exclude_none=True))

    @property
    def judged_pairs(self) -> int:
        """The number of held-out pairs on which claim 2 is judged. Few variants run on them, so they can be many."""
        return self.held_out_pairs or max(self.pairs, self.prompts)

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
    arguments = {key: value for key, value in given.items() if value is not None}
    chosen = _overridden(in_file, arguments)
    usual = _read(PRESETS[preset])
    if "models" in chosen:  # these suit the preset's own models. One that the user names is studied as it is
        usual |= {"similarity": None, "sizes": {}}
    plan = Plan.parse(_overridden(usual, chosen), file or "study", also=["preset"])
    if isinstance(plan.similarity, dict):
        _require_among_models("similarity", plan.similarity, plan)
    _require_among_models("sizes", plan.sizes, plan)
    if "draws" in chosen and not plan.similarity:
        raise InterpError("draws has no effect without similarity. Leave it out.")

    # A pair that the user declares must be there. One that is inherited lapses when its models are replaced.
    declared = given.get("comparable") is not None or ("comparable" in in_file and given.get("models") is None)
    if declared:
        _require_among_models("comparable", itertools.chain(*plan.comparable), plan)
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


def _overridden(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two sets of keys. A size that the later set gives holds for every model, whatever the earlier one says."""
    merged = {**earlier, **later}
    replaced = {*later, "held_out_pairs"} if later.keys() & {"prompts", "pairs"} else set(later)
    sizes = earlier.get("sizes")
    if "sizes" not in later and isinstance(sizes, dict) and all(isinstance(table, dict) for table in sizes.values()):
        merged["sizes"] = {
            model: {key: size for key, size in table.items() if key not in replaced} for model, table in sizes.items()
        }
    return merged


def _require_among_models(key: str, names: Iterable[str], plan: Plan) -> None:
    for name in names:
        if name not in plan.models:
            raise InterpError(f"{key} names {name!r}, which is not among the models.{suggest(name, plan.models)}")


def _read(file: Path) -> dict[str, Any]:
    keys = read_toml(file)
    version = keys.get("format_version", 1)
    require_format(version, FORMAT_VERSION, file)
    return upgrade_study(keys, version)
