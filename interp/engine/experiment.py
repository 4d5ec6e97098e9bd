"""A model with its data and options, and the one `map` through which all work on it goes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from interp import limits
from interp.data.options import Options
from interp.data.sources import PromptSource
from interp.engine.core import Engine
from interp.engine.progress import Progress
from interp.engine.shards import SHARD_SIZE, Executor, LocalExecutor, Output, Shard, split
from interp.errors import warn
from interp.models.model import HookedModel
from interp.models.similar import SimilarItems

Item = TypeVar("Item")


@dataclass(frozen=True)
class Experiment(PromptSource):
    name: str  # as the tables give it
    executor: Executor
    progress: Progress
    notes: list[str] = field(default_factory=list, repr=False)  # shared by the models of a run
    variation: str = ""  # how its options differ from the run's
    shard_size: int = SHARD_SIZE

    @classmethod
    def alone(cls, model: HookedModel, memory: int | None = None, seed: int = 0) -> "Experiment":
        """For work in this process that is not saved, and so gains nothing from small shards."""
        return cls(
            model,
            Options(seed=seed),
            model.origin.name,
            LocalExecutor(memory, 0),
            Progress(False),
            shard_size=limits.ROWS,
        )

    def map(self, work: Callable[[Engine, Shard], Output], shards: Sequence[Shard], what: str) -> Iterator[Output]:
        """`work(engine, shard)` for each shard, in order. That gives it progress, resuming and clusters.

        `work` must be a module-level function, or a `partial` of one, that depends on its arguments alone.
        """
        return self.progress.track(self.executor.map(self.model, work, shards), len(shards), f"{self.name}: {what}")

    def rows(self, work: Callable[[Engine, Sequence[Item]], Tensor], items: Sequence[Item], what: str) -> Tensor:
        """For work that gives one row for each item: all the rows."""
        return torch.cat(list(self.map(work, split(items, self.shard_size), what)))

    def note(self, message: str) -> None:
        """Warn now, and keep the message in the manifest."""
        note = f"{self.name}{self.variation}: {message}"
        if note not in self.notes:
            self.notes.append(note)
            warn(note)

    def with_similar_items(self, similarity: float, direction: int = 0) -> "Experiment":
        """On a copy of the model whose items are alike. The seed and `direction` decide what they share."""
        if not similarity:
            return self
        items = SimilarItems(self.sampler(1).item_ids, similarity, (self.options.seed, direction))
        return replace(self, model=items.applied_to(self.model))

    def varied(self, **options: Any) -> "Experiment":
        changes = ", ".join(f"{name}={value!r}" for name, value in options.items())
        return replace(self, options=self.options.model_copy(update=options), variation=f" ({changes})", samplers={})
