"""The options that every analysis shares. `interp/descriptions.py` explains each."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self, TypedDict

import pandas as pd
import torch
from pydantic import Field, InstanceOf, NonNegativeInt, PositiveInt, model_validator

from interp.data.task import Task
from interp.io.files import PathLike, UserPath
from interp.io.schemas import Schema


class PromptOptions(Schema):
    """The options that change the prompts, and so the tables."""

    seed: NonNegativeInt = 0
    bos: bool | None = None
    task: str | InstanceOf[Task] = "ABA,ABB"
    separator: str = "^"
    items: InstanceOf[pd.DataFrame] | UserPath | Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    tokens: Literal["all", "common", "rare"] = "all"

    def for_prompts(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in PromptOptions.model_fields}


class Options(PromptOptions):
    """All shared options: those that change the prompts, and those that say where the work runs and is saved."""

    stack: Literal["encoder", "decoder", "cross"] | None = None
    vary: Mapping[str, Any] | str | Sequence[str] | None = None
    device: str = "auto"
    memory: int | float | str | None = None
    scheduler: str | None = None
    workers: PositiveInt | None = None
    out: UserPath | None = None
    overwrite: bool = False
    progress: bool = True

    @model_validator(mode="before")
    @classmethod
    def _device_by_name(cls, values: dict[str, Any]) -> dict[str, Any]:
        return values | {"device": str(values.get("device", "auto"))}

    @model_validator(mode="after")
    def _one_cluster(self) -> Self:
        if self.scheduler and self.workers:
            raise ValueError("Give scheduler to use a running cluster, or workers to start one, but not both")
        return self


class Unsaved(TypedDict, total=False):
    """The keywords of an analysis that saves nothing, declared for editors and type checkers."""

    seed: int
    bos: bool | None
    task: str | Task
    separator: str
    items: pd.DataFrame | PathLike | Sequence[str] | None
    tokens: Literal["all", "common", "rare"]
    stack: Literal["encoder", "decoder", "cross"] | None
    device: str | torch.device
    memory: int | float | str | None
    scheduler: str | None
    workers: int | None
    progress: bool


class Shared(Unsaved, total=False):
    """The keywords of an analysis that can save its results."""

    vary: Mapping[str, Any] | str | Sequence[str] | None
    out: PathLike | None
    overwrite: bool
