"""What the cells of a grid share, so that each model is loaded once, and a cluster is started once."""

import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

from interp.data.options import Options
from interp.data.sampler import Sampler
from interp.engine.cluster import ClusterExecutor
from interp.engine.core import Engine
from interp.engine.shards import Executor, LocalExecutor, Output, Shard
from interp.models.loading.load import ModelSource, load
from interp.models.model import HookedModel
from interp.results.run import Run


class Workplace:
    """The models and the cluster of one call. All its sessions have the same options for where the work runs."""

    def __init__(self) -> None:
        self._models: dict[Hashable, HookedModel] = {}
        self._cluster: ClusterExecutor | None = None
        self._local: LocalExecutor | None = None
        self._holders = 0

    def model(self, source: ModelSource, options: Options) -> HookedModel:
        """Load a model, unless it has been loaded here already."""
        key = os.fspath(source) if isinstance(source, str | os.PathLike) else id(source)
        if key not in self._models:
            # With a cluster, the workers need the accelerators; this process only builds prompts.
            remote = (options.scheduler or options.workers) and not isinstance(source, HookedModel)
            self._models[key] = load(source, device="cpu" if remote else options.device)
        return self._models[key].within(options.stack)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep a cluster that is started meanwhile, until the outermost such block ends."""
        self._holders += 1
        try:
            yield
        finally:
            self._holders -= 1
            if self._cluster and not self._holders:
                self._cluster.close()
                self._cluster = None

    @contextmanager
    def executor(self, options: Options, memory: int | None, reuse: int) -> Iterator[Executor]:
        """Give what runs a session's shards. One in this process is new, and so has no other session's clean runs."""
        if not (options.scheduler or options.workers):
            if self._local:
                self._local.close()  # a study's own clean runs make room for those of its cells
            self._local = LocalExecutor(memory, reuse)
            with closing(self._local) as executor:
                yield executor
            return
        with self.held():
            if self._cluster is None:
                self._cluster = ClusterExecutor(options.scheduler, options.workers, options.device, memory, reuse)
            yield self._cluster


@dataclass(frozen=True)
class InGrid:
    """What a session is told if it is one cell of a grid.

    A rehearsal makes all the checks that come before the first work on a model, stops there, and saves nothing.
    """

    workplace: Workplace
    cell: str  # as notes and progress name it
    is_rehearsal: bool
    samplers: dict[Hashable, Sampler]  # which keep the prompts that the cell's rehearsal drew
    runs: list[Run] = field(default_factory=list)  # the session adds its own, for the grid to describe


class RehearsalOver(BaseException):
    """A rehearsal has reached its first work. This is no `Exception`, so that nothing on the way takes it for one."""


class RehearsingExecutor:
    """This executor runs nothing, and ends the rehearsal when it is asked to."""

    width = 1

    def map(
        self, model: HookedModel, work: Callable[[Engine, Shard], Output], shards: Sequence[Shard]
    ) -> Iterator[Output]:
        raise RehearsalOver

    def close(self) -> None:
        pass
