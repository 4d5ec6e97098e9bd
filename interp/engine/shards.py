"""Work is split into shards: small pieces that can be run anywhere, in any order, and saved one by one."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

from interp.engine.core import Engine
from interp.models.model import HookedModel

Item = TypeVar("Item")
Shard = TypeVar("Shard")
Output = TypeVar("Output")

SHARD_SIZE = 32  # prompts or pairs; fixed, so that results do not depend on who runs them


class Executor(Protocol):
    """Runs shards, in this process or on a cluster."""

    def map(
        self, model: HookedModel, work: Callable[[Engine, Shard], Output], shards: Sequence[Shard]
    ) -> Iterator[Output]:
        """Yield `work(engine, shard)` for each shard, in order."""

    @property
    def width(self) -> int:
        """The number of shards that run at once."""

    def close(self) -> None: ...


class LocalExecutor:
    """Runs shards in this process. It keeps one engine at a time, so that only one model's clean runs are in memory."""

    width = 1

    def __init__(self, memory: int | None, reuse: int) -> None:
        self._memory = memory
        self._reuse = reuse
        self._engine: Engine | None = None

    def engine(self, model: HookedModel) -> Engine:
        if self._engine is None or self._engine.model is not model:
            self._engine = None  # let go of the old clean runs before measuring what is free
            self._engine = Engine(model, self._memory, self._reuse)
        return self._engine

    def map(
        self, model: HookedModel, work: Callable[[Engine, Shard], Output], shards: Sequence[Shard]
    ) -> Iterator[Output]:
        return (work(self.engine(model), shard) for shard in shards)

    def close(self) -> None:
        self._engine = None


def split(items: Sequence[Item], size: int = SHARD_SIZE) -> list[Sequence[Item]]:
    """Cut a sequence into shards of `size`, of which the last may be shorter."""
    return [items[start : start + size] for start in range(0, len(items), size)]
