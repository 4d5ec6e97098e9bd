"""What a study will do: a preset, then a study file, then the caller's arguments."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveInt, model_validator

from interp import limits
from interp.analyses.patching.interventions import SCALES
from interp.arguments import Seed, Shots, Similarity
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
    """The other ways of writing prompts under which the study is repeated."""

    bos: tuple[bool, ...] = ()
    separator: tuple[str, ...] = ()
    tokens: tuple[Literal["all", "common", "rare"], ...] = ()
    task: tuple[str, ...] | None = None
    shots: tuple[Shots, ...] | None = None
    seed: tuple[Seed, ...] | None = None

    @model_validator(mode="before")
    @classmethod
    def _lists_only(cls, table: Any) -> Any:
        for key, values in table.items() if isinstance(table, dict) else ():
            if key in cls.model_fields and not isinstance(values, list | tuple | None):
                raise ValueError(f"{key} needs a list of values here. A single value belongs in another table")
        return table

    @property
    def axes(self) -> dict[str, list[Any]]:
        """The distinct values of each key that has any."""
        return {key: list(dict.fromkeys(values)) for key, values in self if values}


class Sizes(Schema):
    """The sample sizes that one model has in place of the study's."""

    prompts: int | None = Field(None, ge=2, le=limits.ROWS)
    pairs: int | None = Field(None, ge=2, le=limits.ROWS)
    held_out_pairs: int | None = Field(None, ge=2, le=limits.ROWS)
    draws: int | None = Field(None, ge=2, le=limits.CONTROLS)


class Plan(PromptOptions):
    """All the settings of a study."""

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
        """Give the similarity of this model's items, which is 0 if they are left as they are."""
        if isinstance(self.similarity, dict):
            return self.similarity.get(model, 0)
        return self.similarity or 0

    def sized_for(self, model: str) -> "Plan":
        """Give the plan with this model's own numbers of prompts, pairs and draws."""
        sizes = self.sizes.get(model, Sizes())
        return self.model_copy(update=sizes.model_dump(exclude_none=True))

    @property
    def further_entries(self) -> list[dict[str, Any]]:
        """The further analyses, each as its `name` and arguments. `read_plan` gives every entry that form."""
        return [entry for entry in self.analyses if isinstance(entry, dict)]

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
    """A plan, with what is known of where its models come from."""

    plan: Plan
    sources: dict[str, str]  # for each model of the file, what to load
    models_are_defaults: bool


def read_plan(file: Path | None, preset: str | None, given: Mapping[str, Any]) -> Reading:
    """Merge a preset, a study file and the arguments that were `given`, in which None means "not given"."""
    in_file = _read(file) if file else {}
    in_file.pop("vary", None)  # by now the plan is that of one cell
    preset_in_file = in_file.pop("preset", "quick")
    preset = preset or preset_in_file
    require_choice("preset", preset, PRESETS)
    arguments = {key: value for key, value in given.items() if value is not None}
    chosen = _overridden(in_file, arguments)
    defaults = _read(PRESETS[preset])
    if "models" in chosen:  # these suit the preset's own models. One that the user names is studied as it is
        defaults |= {"similarity": None, "sizes": {}}
    plan = Plan.parse(_overridden(defaults, chosen), file or "study", also=["preset", "vary"])

    if isinstance(plan.similarity, dict):
        _require_among_models("similarity", plan.similarity, plan)
    _require_among_models("sizes", plan.sizes, plan)
    if "draws" in chosen and not plan.similarity:
        raise InterpError("draws has no effect without similarity. Leave it out.")
    # A pair that the user declares must be there. One that is inherited lapses when its models are replaced.
    if "comparable" in arguments or ("comparable" in in_file and "models" not in arguments):
        _require_among_models("comparable", itertools.chain(*plan.comparable), plan)

    sources = {}
    if file and "models" in in_file and "models" not in arguments:
        sources = {name: beside(file, name) for name in plan.models}
    folder = file.parent if file else Path()
    resolved: dict[str, Any] = {
        "comparable": tuple(pair for pair in plan.comparable if set(pair) <= set(plan.models)),
        "analyses": tuple(parse_entry(entry, folder) for entry in plan.analyses),
    }
    if isinstance(plan.items, Path) and "items" not in arguments:
        resolved["items"] = folder / plan.items
    return Reading(plan.model_copy(update=resolved), sources, models_are_defaults="models" not in chosen)


def _overridden(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two sets of keys. A size that the later set gives holds for every model, whatever the earlier one says."""
    merged = {**earlier, **later}
    sizes = earlier.get("sizes")
    is_well_formed = isinstance(sizes, dict) and all(isinstance(table, dict) for table in sizes.values())
    if "sizes" in later or not is_well_formed:
        return merged

    replaced = set(later)
    if "prompts" in later or "pairs" in later:
        replaced.add("held_out_pairs")
    merged["sizes"] = {}
    for model, table in earlier["sizes"].items():
        merged["sizes"][model] = {key: size for key, size in table.items() if key not in replaced}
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
