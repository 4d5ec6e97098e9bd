"""What a comparison file says, and the recipes that follow from it."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from interp import limits
from interp.arguments import Similarity
from interp.errors import suggest
from interp.io.schemas import Schema
from interp.models.config import ModelConfig
from interp.models.model import HookedModel
from interp.studies.matched.strengths import STRENGTHS, WITH_SIMILAR_ITEMS
from interp.training.architectures import Architecture, flops_per_token, match_mlp_width
from interp.training.recipe import Recipe, Rules, Share, Text
from interp.training.rules import FURTHER_MEASURES
from interp.training.sources import open_data
from interp.training.train import outline

Condition = dict[str, Any]  # values of [data] that a comparison varies
_ON_REQUEST = (*STRENGTHS, *FURTHER_MEASURES)  # always measured on the identity rules, and tested if a prediction asks


class Search(Schema):
    """By default, the one setting that the file's optimiser and init_std give."""

    learning_rate: tuple[PositiveFloat, ...] = ()
    init_std: tuple[PositiveFloat, ...] = ()
    seed: NonNegativeInt = 1_000_000
    seeds: int = Field(1, gt=0, le=1000)  # from `seed` on

    @property
    def seed_list(self) -> range:
        return range(self.seed, self.seed + self.seeds)


class Study(Schema):
    shots: PositiveInt | None = None  # by default, the most of validation.shots
    prompts: int = Field(100, ge=2, le=limits.ROWS)
    pairs: int = Field(32, ge=2, le=limits.ROWS)
    controls: int = Field(19, ge=0, le=limits.CONTROLS)
    top: PositiveInt | None = None
    similarity: Similarity | None = None  # of the items, at which the claims are judged and the mechanisms measured


class Prediction(Schema):
    """Such as: `architecture` has a `lower` `measure` `than` another, by at least `by`."""

    architecture: str
    measure: str
    direction: Literal["lower", "higher"] = Field(alias="is")
    than: str
    by: float = Field(0.0, ge=0)


class Design(Recipe):
    seeds: int = Field(3, gt=0, le=1000)  # from `seed` on
    target: Share = 0.95
    architectures: tuple[Architecture, ...] = Field(min_length=2)  # the first is the baseline
    vary: dict[str, tuple[float | int | str, ...]] = Field(default_factory=dict)
    search: Search = Search()
    study: Study = Study()
    predictions: tuple[Prediction, ...] = ()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        names = self.names
        if len({name.casefold() for name in names}) < len(names):
            raise ValueError("Two architectures have the same name. Give each its own name, and a kind")
        for shared in sorted({*self.search.seed_list} & {*self.seed_list}):
            raise ValueError(f"search.seed, {shared}, must differ from the seeds that are compared")
        if self.validation.early or self.validation.stop_at is not None:
            raise ValueError("Compared models all see the same tokens, so leave out validation.early and stop_at")
        keys = set(type(self.data).model_fields) - {"text", "tokenizer", "vocabulary", "batches", "patterns", "start"}
        for key, values in self.vary.items():
            if key not in keys or not values:
                raise ValueError(f"vary.{key} needs to be a key of [data], with some values.{suggest(key, keys)}")
        if isinstance(self.data, Rules) and self.study_shots > max(
            *self.validation.shots, *(batch.shots for batch in self.data.batches)
        ):
            raise ValueError("study.shots must be no more than the most shots of data.batches or validation.shots")
        measurable = [*self._usual_measures, *(_ON_REQUEST if isinstance(self.data, Rules) else ())]
        measurable += WITH_SIMILAR_ITEMS if self.study.similarity else ()
        for each in self.predictions:
            for name, known in ((each.architecture, names), (each.than, names), (each.measure, measurable)):
                if name not in known:
                    raise ValueError(f"A prediction names {name!r}, which is not among {', '.join(known)}")
            if each.architecture == each.than:
                raise ValueError(f"A prediction compares {each.than} with itself")
        return self

    @property
    def names(self) -> list[str]:
        return [each.name for each in self.architectures]

    @property
    def seed_list(self) -> range:
        return range(self.seed, self.seed + self.seeds)

    @property
    def conditions(self) -> list[Condition]:
        axes = [dict.fromkeys(values) for values in self.vary.values()]
        return [dict(zip(self.vary, cell, strict=True)) for cell in itertools.product(*axes)]

    @property
    def measures(self) -> list[str]:
        """Those that are tested. The first is the main one."""
        return list(dict.fromkeys([*self._usual_measures, *(each.measure for each in self.predictions)]))

    @property
    def _usual_measures(self) -> list[str]:
        if not isinstance(self.data, Rules):
            return ["accuracy"]
        new_items = ["accuracy_new_items", "forced_choice_new_items"] * bool(self.data.new_items)
        text = ["perplexity"] * isinstance(self.data, Text)
        return [*text, "steps_to_target", "accuracy", *new_items, "accuracy_new_length"]

    @property
    def study_shots(self) -> int:
        return self.study.shots or max(self.validation.shots)

    @property
    def settings(self) -> list[tuple[float, float]]:
        """The learning rates and initial scales to search."""
        rates = self.search.learning_rate or [self.optimiser.learning_rate]
        return list(dict.fromkeys(itertools.product(rates, self.search.init_std or [self.init_std])))

    def recipe(self, model: Mapping[str, Any], condition: Condition, source: object) -> Recipe:
        values = self.model_dump(include=set(Recipe.model_fields))
        return Recipe.parse(values | {"model": model, "data": values["data"] | condition}, source)


@dataclass(frozen=True)
class Entry:
    """An architecture under one condition, matched to the baseline."""

    architecture: str
    condition: Condition
    recipe: Recipe
    parameters: int
    flops_per_token: float


def match_entries(design: Design, condition: Condition, source: object) -> list[Entry]:
    data, entries = open_data(design.recipe({}, condition, source)), list[Entry]()
    for architecture in design.architectures:
        name, values = architecture.name, architecture.model(design.model)

        def shape(name: str = name, values: dict[str, Any] = values, **changes: int) -> HookedModel:
            return outline(ModelConfig.parse(data.complete(values | changes), f"{source}, [model] of {name}"))

        if entries:
            values["d_mlp"] = match_mlp_width(name, entries[0].parameters, lambda each: shape(d_mlp=each).n_parameters)
        model = shape()
        data.require_fit(model)
        recipe = design.recipe(values, condition, source)
        entries.append(Entry(name, condition, recipe, model.n_parameters, flops_per_token(model, data)))
    return entries
