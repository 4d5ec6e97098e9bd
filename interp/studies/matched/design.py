"""What a comparison file says, and the recipes that follow from it."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from interp import limits
from interp.arguments import Similarity
from interp.errors import suggest
from interp.io.schemas import Schema
from interp.models.config import ModelConfig
from interp.models.model import HookedModel
from interp.studies.matched.strengths import STRENGTHS, WITH_SIMILAR_ITEMS
from interp.training.architectures import Architecture, flops_per_token, match_mlp_width
from interp.training.recipe import Recipe, Rules, Share, Text
from interp.training.rules import FURTHER_MEASURES, measures_with_similar_items
from interp.training.sources import open_data
from interp.training.train import outline

Names = Annotated[tuple[str, ...], Field(min_length=1)]  # of architectures
Condition = dict[str, Any]  # values of [data] that a comparison varies
_FIXED_DATA_KEYS = {"text", "tokenizer", "vocabulary", "batches", "patterns", "start"}  # which cannot be varied


class Search(Schema):
    """The settings to try for each architecture. By default there is one, from the file's optimiser and init_std."""

    learning_rate: tuple[PositiveFloat, ...] = ()
    init_std: tuple[PositiveFloat, ...] = ()
    seed: NonNegativeInt = 1_000_000
    seeds: int = Field(1, gt=0, le=1000)  # from `seed` on

    @property
    def seed_list(self) -> range:
        return range(self.seed, self.seed + self.seeds)


class Study(Schema):
    """The sizes of the identity-rule study that each seed's models get."""

    shots: PositiveInt | None = None  # by default, the most of validation.shots
    prompts: int = Field(100, ge=2, le=limits.ROWS)
    pairs: int = Field(32, ge=2, le=limits.ROWS)
    controls: int = Field(19, ge=0, le=limits.CONTROLS)
    top: PositiveInt | None = None
    similarity: Similarity | None = None  # of the items, at which the claims are judged and the mechanisms measured


class Prediction(Schema):
    """A prediction says that `architecture` has a lower or higher `measure` `than` another, `by` at least so much.

    Or it says that the two are the same, to `within` so much. A side that lists several architectures stands for their
    mean, so that the difference can be a main effect.
    """

    architecture: str | Names
    measure: str
    direction: Literal["lower", "higher", "same"] = Field(alias="is")
    than: str | Names
    by: float = Field(0.0, ge=0)
    within: PositiveFloat | None = None  # a difference nearer to zero than this is no effect
    family: str | None = Field(None, min_length=1)  # Holm's correction is over the predictions of one family

    @model_validator(mode="after")
    def _bounds_fit(self) -> Self:
        if self.direction == "same" and (self.within is None or self.by):
            raise ValueError("A prediction that two are the same takes within, in place of by")
        if self.direction != "same" and self.within and self.within > self.by:
            raise ValueError("within can be at most by, or one difference could meet the prediction and be no effect")
        return self

    @property
    def sides(self) -> tuple[Names, Names]:
        """The architectures that the prediction is about, and those that it compares them with."""
        return _as_names(self.architecture), _as_names(self.than)


def _as_names(side: str | Names) -> Names:
    return (side,) if isinstance(side, str) else side


class Design(Recipe):
    """A comparison file: one recipe, and the architectures and seeds that share it."""

    seeds: int = Field(3, gt=0, le=1000)  # from `seed` on
    target: Share = 0.95
    architectures: tuple[Architecture, ...] = Field(min_length=2)  # the first is the baseline
    vary: dict[str, tuple[float | int | str, ...]] = Field(default_factory=dict)
    search: Search = Search()
    study: Study | None = Study()
    predictions: tuple[Prediction, ...] = ()

    @field_validator("study", mode="before")
    @classmethod
    def _false_is_none(cls, study: object) -> object:
        return None if study is False else study  # TOML has no None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len({name.casefold() for name in self.names}) < len(self.names):
            raise ValueError("Two architectures have the same name. Give each its own name, and a kind")
        shared_seeds = set(self.search.seed_list) & set(self.seed_list)
        if shared_seeds:
            raise ValueError(f"search.seed, {min(shared_seeds)}, must differ from the seeds that are compared")
        if self.validation.early or self.validation.stop_at is not None:
            raise ValueError("Compared models all see the same tokens, so leave out validation.early and stop_at")
        self._check_varied_keys()
        self._check_study_shots()
        self._check_predictions()
        return self

    def _check_varied_keys(self) -> None:
        keys = set(type(self.data).model_fields) - _FIXED_DATA_KEYS
        for key, values in self.vary.items():
            if key not in keys or not values:
                raise ValueError(f"vary.{key} needs to be a key of [data], with some values.{suggest(key, keys)}")

    def _check_study_shots(self) -> None:
        if not isinstance(self.data, Rules):
            return
        training_shots = [batch.shots for batch in self.data.batches]
        if self.study_shots > max(*self.validation.shots, *training_shots):
            raise ValueError("study.shots must be no more than the most shots of data.batches or validation.shots")

    def _check_predictions(self) -> None:
        for prediction in self.predictions:
            _require_among(prediction.measure, [*self._usual_measures, *self._measures_on_request])
            first, second = prediction.sides
            compared = [*first, *second]
            for name in compared:
                _require_among(name, self.names)
                if compared.count(name) > 1:
                    raise ValueError(f"A prediction compares {name} with itself")

    @property
    def names(self) -> list[str]:
        return [architecture.name for architecture in self.architectures]

    @property
    def seed_list(self) -> range:
        return range(self.seed, self.seed + self.seeds)

    @property
    def conditions(self) -> list[Condition]:
        """Every combination of the values that are varied."""
        axes = [dict.fromkeys(values) for values in self.vary.values()]
        return [dict(zip(self.vary, cell, strict=True)) for cell in itertools.product(*axes)]

    @property
    def measures(self) -> list[str]:
        """The measures that are tested. The first is the main one."""
        predicted = [prediction.measure for prediction in self.predictions]
        return list(dict.fromkeys([*self._usual_measures, *predicted]))

    @property
    def _usual_measures(self) -> list[str]:
        if not isinstance(self.data, Rules):
            return ["accuracy"]
        measures = ["perplexity"] if isinstance(self.data, Text) else []
        measures += ["steps_to_target", "accuracy"]
        if self.data.new_items:
            measures += ["accuracy_new_items", "forced_choice_new_items"]
        return [*measures, "accuracy_new_length"]

    @property
    def _measures_on_request(self) -> list[str]:
        """These are always measured, and are tested if a prediction names them."""
        if not isinstance(self.data, Rules):
            return []
        measures = [*FURTHER_MEASURES, *measures_with_similar_items(self.validation.similarity or ())]
        if self.study:
            measures += STRENGTHS
        if self.study and self.study.similarity:
            measures += WITH_SIMILAR_ITEMS
        return measures

    @property
    def study_shots(self) -> int:
        if self.study and self.study.shots:
            return self.study.shots
        return max(self.validation.shots)

    @property
    def settings(self) -> list[tuple[float, float]]:
        """The pairs of a learning rate and an initial scale to search."""
        rates = self.search.learning_rate or [self.optimiser.learning_rate]
        scales = self.search.init_std or [self.init_std]
        return list(dict.fromkeys(itertools.product(rates, scales)))

    def recipe(self, model: Mapping[str, Any], condition: Condition, source: object) -> Recipe:
        """Make the recipe for one model under one condition. Errors name `source` as their place."""
        values = self.model_dump(include=set(Recipe.model_fields))
        return Recipe.parse(values | {"model": model, "data": values["data"] | condition}, source)


def _require_among(name: str, known: list[str]) -> None:
    if name not in known:
        raise ValueError(f"A prediction names {name!r}, which is not among {', '.join(known)}")


@dataclass(frozen=True)
class Entry:
    """An architecture under one condition, with its recipe and its size."""

    architecture: str
    condition: Condition
    recipe: Recipe
    parameters: int
    flops_per_token: float


def match_entries(design: Design, condition: Condition, source: object) -> list[Entry]:
    """Make an entry for each architecture. One without its own MLP width gets as many parameters as the first."""
    data = open_data(design.recipe({}, condition, source))

    def outline_of(name: str, settings: dict[str, Any]) -> HookedModel:
        return outline(ModelConfig.parse(data.complete(dict(settings)), f"{source}, [model] of {name}"))

    def parameters_of(name: str, settings: dict[str, Any], d_mlp: int) -> int:
        return outline_of(name, settings | {"d_mlp": d_mlp}).n_parameters

    entries: list[Entry] = []
    for architecture in design.architectures:
        name = architecture.name
        settings = architecture.model(design.model)
        if entries and not architecture.d_mlp:
            settings["d_mlp"] = match_mlp_width(name, entries[0].parameters, partial(parameters_of, name, settings))
        model = outline_of(name, settings)
        data.require_fit(model)
        recipe = design.recipe(settings, condition, source)
        entries.append(Entry(name, condition, recipe, model.n_parameters, flops_per_token(model, data)))
    return entries
