"""What `interp train` reads."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from interp.schemas import Schema, read_toml, require_format

FORMAT_VERSION = 1
Share = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]


class Batch(Schema):
    shots: PositiveInt
    prompts: PositiveInt


class Data(Schema):
    items: PositiveInt = 64
    batches: tuple[Batch, ...] = Field(min_length=1)  # taken in turn
    bos_share: Share = 0.0


class Optimiser(Schema):
    learning_rate: PositiveFloat = 2e-3
    betas: tuple[Beta, Beta] = (0.9, 0.98)
    weight_decay: NonNegativeFloat = 0.01
    clip: PositiveFloat = 1.0
    decay_share: Share = 0.0  # the last share of the steps, over which the rate falls linearly to zero


class Validation(Schema):
    every: PositiveInt = 100
    shots: tuple[PositiveInt, ...] = Field((4, 10), min_length=1)
    prompts: PositiveInt = 256  # a rule
    early: tuple[Share, Share] | None = None  # also keep the checkpoint whose accuracies lie deepest in this range


class Recipe(Schema):
    format_version: int = FORMAT_VERSION
    seed: NonNegativeInt = 0
    steps: PositiveInt
    init_std: PositiveFloat = 0.1
    model: dict[str, Any]  # a ModelConfig, less the vocabulary size, which the data decides
    data: Data
    optimiser: Optimiser = Optimiser()
    validation: Validation = Validation()


def read_recipe(path: Path, **overrides: int | None) -> Recipe:
    values = read_toml(path)
    require_format(values.get("format_version", 1), FORMAT_VERSION, path)
    return Recipe.parse(values | {key: value for key, value in overrides.items() if value is not None}, path)
