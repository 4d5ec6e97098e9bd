"""Running shards, and other jobs, on Dask workers."""

import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.metadata import version
from typing import Any, ClassVar

import torch

from interp.engine.core import Engine
from interp.engine.shards import LocalExecutor, Output, Shard
from interp.errors import InterpError, first_line
from interp.models.loading.load import load
from interp.models.model import HookedModel
from interp.models.similar import SimilarItems

CONNECT_SECONDS = 10
WORKER_SECONDS = 600  # long enough for a batch queue to start one
_LOST = "The connection to the Dask scheduler was lost. Start it and run again."


@dataclass(frozen=True)
class _Job:
    """What a worker needs to build the same engine as the client would."""

    source: str
    similar_items: SimilarItems | None
    fingerprint: str
    stack: str
    dtype: torch.dtype
    device: str
    memory: int | None
    reuse: int
    version: str


class Cluster:
    """A connection to a Dask scheduler at `address`, or to a new local cluster of `workers` processes."""

    def __init__(self, address: str | None, workers: int | None, device: str) -> None:
        try:
            import distributed

            # Keys that exist only in this process and its workers, so that nobody else on the machine can connect.
            security = distributed.Security.temporary() if workers else None
        except ImportError:
            raise InterpError(
                "Clusters need Dask and cryptography. In the project's folder, run: pip install '.[cluster]'"
            ) from None
        with ExitStack() as held:
            if workers:
                held.enter_context(_main_script_hidden())
                address = held.enter_context(closing(_local_cluster(workers, device, security)))
            try:
                self._client = distributed.Client(
                    address, timeout=CONNECT_SECONDS, set_as_default=False, security=security
                )
            except (OSError, ValueError) as error:
                raise InterpError(
                    f"Cannot reach a Dask scheduler at {address} ({first_line(error)}). "
                    "Check the address, or start one with `dask scheduler`."
                ) from None
            held.callback(self._client.close)
            self._held = held.pop_all()

    @property
    def width(self) -> int:
        """The number of jobs that run at once."""
        return max(1, len(self._client.nthreads()))

    def run(self, jobs: Sequence[Callable[[], Output]]) -> Iterator[Output]:
        """Yield each job's result, in order."""
        try:
            futures = [self._client.submit(_call, _Opaque(job), pure=False) for job in jobs]
        except TypeError as error:  # how Dask says that it cannot pickle something
            problem = first_line(error.__cause__ or error)
            raise InterpError(f"The work cannot be sent to a worker ({problem}). Run it without a cluster.") from None
        try:
            for future in futures:
                yield self._result(future)
        finally:
            for future in futures:
                future.release()

    def close(self) -> None:
        self._held.close()

    def _result(self, future: Any) -> Any:
        """Wait for a job. If its worker dies, Dask runs it again on another."""
        from distributed import KilledWorker
        from distributed.client import FutureCancelledError

        idle_seconds = 0
        while idle_seconds < WORKER_SECONDS:
            try:
                # The wait's TimeoutError looks just like a job's own, so only a job that is done is asked again.
                with suppress(TimeoutError):
                    return future.result(timeout=CONNECT_SECONDS)
                if future.done():
                    return future.result()
            except KilledWorker:
                raise InterpError(
                    "Several workers died on one piece of work. Give them more memory, or lower --memory."
                ) from None
            except FutureCancelledError:
                raise InterpError(_LOST) from None
            idle_seconds = 0 if self._has_workers() else idle_seconds + CONNECT_SECONDS
            if idle_seconds == CONNECT_SECONDS:
                logging.getLogger("interp").warning("The scheduler has no workers. Waiting for one.")
        raise InterpError(f"The scheduler had no workers for {WORKER_SECONDS} s. Start some with `dask worker`.")

    def _has_workers(self) -> bool:
        try:
            return bool(self._client.nthreads())
        except OSError:
            raise InterpError(_LOST) from None


class ClusterExecutor(Cluster):
    """Runs shards on a cluster's workers, each of which loads the model for itself."""

    def __init__(self, address: str | None, workers: int | None, device: str, memory: int | None, reuse: int) -> None:
        super().__init__(address, workers, device)
        self._device = device
        self._memory = memory
        self._reuse = reuse
        self._jobs: dict[HookedModel, _Job] = {}

    def map(
        self, model: HookedModel, work: Callable[[Engine, Shard], Output], shards: Sequence[Shard]
    ) -> Iterator[Output]:
        return self.run([partial(_run, self._job(model), work, shard) for shard in shards])

    def _job(self, model: HookedModel) -> _Job:
        if model.origin.source is None or model.is_hooked:
            raise InterpError(
                "Workers load a model by its name or path, so they cannot run a live module, your hooks or modules. "
                "Save it to a folder that they can read, or run without a cluster."
            )
        if model not in self._jobs:
            self._jobs[model] = _Job(
                source=model.origin.source,
                similar_items=model.origin.similar_items,
                fingerprint=model.fingerprint(),
                stack=model.stack,
                dtype=model.dtype,
                device=self._device,
                memory=self._memory,
                reuse=self._reuse,
                version=version("interp"),
            )
        return self._jobs[model]


@dataclass(frozen=True)
class _Opaque:
    """Keeps Dask from searching a job's prompts for task keys."""

    call: Callable[[], Any]


class _Worker:
    """What a worker process keeps between shards: each model, loaded once, and one engine."""

    lock = threading.Lock()  # torch uses every core already, and an engine serves one batch at a time
    models: ClassVar[dict[tuple[str, str, str], HookedModel]] = {}
    executors: ClassVar[dict[tuple[int | None, int], LocalExecutor]] = {}


def _call(job: _Opaque) -> Any:
    with _Worker.lock:
        return job.call()


def _run(job: _Job, work: Callable[..., Any], shard: object) -> Any:
    """Run one shard on this worker, with the model and the engine that it already has, if they fit."""
    model_key = (job.fingerprint, job.stack, job.device)
    if model_key not in _Worker.models:
        _Worker.models[model_key] = _load_same(job).within(job.stack)
    budget = (job.memory, job.reuse)
    if budget not in _Worker.executors:
        _Worker.executors = {budget: LocalExecutor(job.memory, job.reuse)}
    engine = _Worker.executors[budget].engine(_Worker.models[model_key])
    return work(engine, shard)


def _load_same(job: _Job) -> HookedModel:
    """Load the client's model on a worker, and refuse other weights or another version of interp."""
    if version("interp") != job.version:
        raise InterpError(
            f"A worker has interp {version('interp')}, and this process {job.version}. Install one version."
        )
    model = load(job.source, device=job.device, dtype=job.dtype)
    if job.similar_items:
        model = job.similar_items.applied_to(model)
    if model.fingerprint() != job.fingerprint:
        raise InterpError(
            f"A worker's copy of {job.source} has other weights than the one loaded here. "
            "Give every machine the same files. If you edited the weights in memory, run without a cluster."
        )
    return model


def worker_environments(workers: int, gpus: Sequence[str], cores: int) -> list[dict[str, str]]:
    """Return the variables that give each local worker its share of the cores and, if there are GPUs, one of them."""
    if gpus and workers > len(gpus):
        raise InterpError(
            f"{workers} workers need {workers} GPUs, and there are {len(gpus)}. Use fewer, or the device cpu."
        )
    threads = str(max(1, cores // workers))
    environments = []
    for index in range(workers):
        environment = {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}
        if gpus:
            environment["CUDA_VISIBLE_DEVICES"] = gpus[index]
        environments.append(environment)
    return environments


@contextmanager
def _main_script_hidden() -> Iterator[None]:
    """Keep new workers from importing the user's script.

    A worker would import it before Dask assigns its GPU, and so could take the first. `multiprocessing` imports no
    script that is named `__main__`, and Dask sends the script's functions by value.
    """
    main = sys.modules["__main__"]
    original_spec = getattr(main, "__spec__", None)
    main.__spec__ = ModuleSpec("__main__", None)
    try:
        yield
    finally:
        main.__spec__ = original_spec


def _usable_gpus(device: str) -> list[str]:
    """Return the GPUs that workers may take, as `CUDA_VISIBLE_DEVICES` names them."""
    count = torch.cuda.device_count() if device in ("auto", "cuda") else 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible:
        return visible.split(",")[:count]
    return [str(index) for index in range(count)]


def _local_cluster(workers: int, device: str, security: Any) -> Any:
    import dask
    from distributed import Nanny, SpecCluster

    from interp.engine.private_nodes import PrivateScheduler, PrivateWorker

    environments = worker_environments(workers, _usable_gpus(device), torch.get_num_threads())
    connection = {"host": "127.0.0.1", "protocol": "tls", "security": security}
    options = connection | {
        "worker_class": PrivateWorker,
        "nthreads": 1,
        "memory_limit": 0,
        "silence_logs": logging.ERROR,
    }
    worker_specs = {}
    for index, environment in enumerate(environments):
        worker_specs[index] = {"cls": Nanny, "options": options | {"env": environment}}
    # Dask's defaults here would pin one thread, and have malloc return every freed tensor to the system.
    defaults = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "MALLOC_TRIM_THRESHOLD_"))
    with dask.config.set({"distributed.nanny.pre-spawn-environ": defaults}):
        return SpecCluster(
            scheduler={"cls": PrivateScheduler, "options": connection | {"dashboard": False}},
            workers=worker_specs,
            security=security,
            silence_logs=logging.ERROR,
        )
