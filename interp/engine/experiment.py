"""A model with its data and options, and the one `map` through which all work on it goes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from interp import limits
from interp.data.dataset import Dataset
from interp.data.options import Options
from interp.data.prompts import Prompt
from interp.data.sources import PromptSource
from interp.engine.core import Engine
from interp.engine.progress import Progress
from interp.engine.shards import SHARD_SIZE, Executor, LocalExecutor, Output, Shard, split
from interp.errors import warn
from interp.models.model import HookedModel
from interp.models.similar import SimilarDraws

Item = TypeVar("Item")


@dataclass(frozen=True)
class Experiment(PromptSource):
    """One model of a run, with the means to draw its prompts and to run work on it."""

    name: str  # as the tables give it
    executor: Executor
    progress: Progress
    notes: list[str] = field(default_factory=list, repr=False)  # shared by the models of a run
    variation: str = ""  # its cell of a grid, or how its options differ from the run's
    shard_size: int = SHARD_SIZE
    similar: SimilarDraws | None = None  # where the items are made alike, in another way for each cluster of prompts
    draw: int | None = None  # the one of those that `model` has

    def __post_init__(self) -> None:
        if self.model.origin.bos_change and self.options.bos is None:
            self.readings[self.model.origin.bos_change] = None

    @classmethod
    def alone(cls, model: HookedModel, memory: int | None = None, seed: int = 0) -> "Experiment":
        """Make an experiment for work in this process that is not saved, and so gains nothing from small shards."""
        return cls(
            model,
            Options(seed=seed),
            model.origin.name,
            LocalExecutor(memory, 0),
            Progress(False),
            shard_size=limits.ROWS,
        )

    def map(self, work: Callable[[Engine, Shard], Output], shards: Sequence[Shard], what: str) -> Iterator[Output]:
        """Yield `work(engine, shard)` for each shard, in order, with progress, resuming and any workers.

        `work` must be a module-level function, or a `partial` of one, that depends on its arguments alone.
        """
        assert not self._has_many_draws, "each draw has a model of its own, so work must go through by_draw"
        outputs = self.executor.map(self.model, work, shards)
        return self.progress.track(outputs, len(shards), f"{self.name}{self.variation}: {what}")

    def rows(self, work: Callable[[Engine, Sequence[Item]], Tensor], items: Sequence[Item], what: str) -> Tensor:
        """Run work that gives one row for each item, and return all the rows."""
        if not self._has_many_draws:
            return torch.cat(list(self.map(work, split(items, self.shard_size), what)))
        draws = self.by_draw(cast(Sequence[Prompt], items))
        by_draw = (draw.rows(work, [items[row] for row in rows], what) for draw, rows in draws)
        outputs = list(self.track_draws(by_draw, len(draws), what))
        order = [row for _, rows in draws for row in rows]
        return torch.cat(outputs)[torch.tensor(order).argsort()]

    def note(self, message: str) -> None:
        """Warn now, and keep the message in the manifest."""
        note = f"{self.name}{self.variation}: {message}"
        if note not in self.notes:
            self.notes.append(note)
            warn(note)

    def with_similar_items(self, similarity: float, draws: int) -> "Experiment":
        """Make the items alike. The prompts are dealt among `draws` random directions, which are their clusters."""
        if not similarity:
            return self
        similar = SimilarDraws(self.model, self.sampler(1).item_ids, similarity, self.options.seed, draws)
        return replace(self, similar=similar)

    def clustered(self, dataset: Dataset) -> Dataset:
        """Make the draws of similar items, if there are any, the clusters of a task's prompts."""
        return replace(dataset, draws=self.similar.count) if self.similar else dataset

    def dataset(
        self, shots: int, prompts: int, needs: Sequence[str] = (), uses: Sequence[str] = (), single_tokens: bool = False
    ) -> Dataset:
        return self.clustered(super().dataset(shots, prompts, needs, uses, single_tokens))

    def for_choosing(self) -> "Experiment":
        """Give the experiment on which to choose heads. Its draws, if it has any, are not those that judge them."""
        return replace(self, similar=self.similar.others()) if self.similar else self

    def by_draw(self, prompts: Sequence[Prompt]) -> list[tuple["Experiment", Sequence[int]]]:
        """Pair each draw's experiment with the rows of its prompts. Without draws, this experiment has every row."""
        if self.similar is None or not self._has_many_draws:
            return [(self, range(len(prompts)))]
        rows_of_draw: dict[int, list[int]] = {}
        for row, prompt in enumerate(prompts):
            rows_of_draw.setdefault(self.similar.draw_of(prompt.cluster), []).append(row)
        return [(self._on_draw(self.similar, draw), rows) for draw, rows in rows_of_draw.items()]

    def _on_draw(self, similar: SimilarDraws, draw: int) -> "Experiment":
        return replace(self, model=similar.model(draw), progress=Progress(False), draw=draw)

    def with_one_draw(self) -> "Experiment":
        """Give every prompt the first draw of the items, for an analysis that needs a single model."""
        return replace(self, model=self.similar.model(0), similar=None) if self.similar else self

    def of_this_draw(self, prompts: Sequence[Prompt]) -> Sequence[Prompt]:
        """Keep the prompts that belong to this experiment's draw. A mean over other draws would have other items."""
        if self.similar is None:
            return prompts
        return [prompt for prompt in prompts if self.similar.draw_of(prompt.cluster) == self.draw]

    def track_draws(self, outputs: Iterator[Item], count: int, what: str) -> Iterator[Item]:
        """Pass on the output of each of `count` draws, and show the progress through them."""
        return self.progress.track(outputs, count, f"{self.name}{self.variation}: {what}")

    @property
    def _has_many_draws(self) -> bool:
        return self.similar is not None and self.draw is None

    def varied(self, **options: Any) -> "Experiment":
        """Give the same experiment with other options. Its notes say which."""
        changes = ", ".join(f"{name}={value!r}" for name, value in options.items())
        variation = f"{self.variation} ({changes})"
        return replace(self, options=self.options.model_copy(update=options), variation=variation, samplers={})
