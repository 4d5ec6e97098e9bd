"""The options that every analysis shares. Their descriptions here are the ones that `help()` and `--help` show."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self, TypedDict

import pandas as pd
import torch
from pydantic import Field, InstanceOf, NonNegativeInt, PositiveInt, model_validator

from interp.data.task import Task
from interp.io.files import PathLike, UserPath
from interp.io.schemas import Schema


class PromptOptions(Schema):
    """The options that change the prompts, and so the tables.

    Args:
        seed: Decides the prompts and every other random choice. The same seed gives the same tables.
        bos: Start each prompt with the beginning-of-sequence token.
        task: Patterns such as `ABBA,ABBB`; `letters`; `words`; a game of images; or in Python, your own `Task`.
        separator: The token between the items of a pattern.
        items: What a task draws on: a list, or a table with the column `item` (for `words`: `first`, `second` and
            `relation`). By default, the tokenizer's words.
        tokens: Draw items from `all` of the tokenizer's words, or from the `common` or `rare` third.
    """

    seed: NonNegativeInt = 0
    bos: bool = False
    task: str | InstanceOf[Task] = "ABA,ABB"
    separator: str = "^"
    items: InstanceOf[pd.DataFrame] | UserPath | Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    tokens: Literal["all", "common", "rare"] = "all"

    def for_prompts(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in PromptOptions.model_fields}


class Options(PromptOptions):
    """Those, and the options that say where the work runs and where it is saved.

    Args:
        stack: In an encoder-decoder, where layers and heads are counted: `encoder` (the default), `decoder` or `cross`.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
        memory: A budget for activations, such as `2GB`. By default, half of what is free.
        scheduler: The address of a Dask scheduler to run on.
        workers: Run on a local cluster of this many processes.
        out: A folder in which to save the tables. After a stop, the same call goes on from where it was.
        overwrite: Replace a different run in that folder.
        progress: Show a progress bar, with the time left.
    """

    stack: Literal["encoder", "decoder", "cross"] | None = None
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
    """The same options as keywords, for editors and type checkers: those of a function that saves nothing."""

    seed: int
    bos: bool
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
    """All of them."""

    out: PathLike | None
    overwrite: bool
