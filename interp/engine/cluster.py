"""Running shards, and other jobs, on Dask workers."""

import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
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
    """A Dask scheduler at `address`, or a local cluster of `workers` processes."""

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
                # A worker would import the user's script before Dask assigns its GPU, and so could take the first.
                # `multiprocessing` imports no script of this name, and Dask sends the script's functions by value.
                main = sys.modules["__main__"]
                held.callback(setattr, main, "__spec__", getattr(main, "__spec__", None))
                main.__spec__ = ModuleSpec("__main__", None)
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
        return max(1, len(self._client.nthreads()))

    def run(self, jobs: Sequence[Callable[[], Output]]) -> Iterator[Output]:
        """Each job's result, in order."""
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

        idle = 0
        while idle < WORKER_SECONDS:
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
            try:
                idle = 0 if self._client.nthreads() else idle + CONNECT_SECONDS
            except OSError:
                raise InterpError(_LOST) from None
            if idle == CONNECT_SECONDS:
                logging.getLogger("interp").warning("The scheduler has no workers. Waiting for one.")
        raise InterpError(f"The scheduler had no workers for {WORKER_SECONDS} s. Start some with `dask worker`.")


class ClusterExecutor(Cluster):
    def __init__(self, address: str | None, workers: int | None, device: str, memory: int | None, reuse: int) -> None:
        super().__init__(address, workers, device)
        self._settings = device, memory, reuse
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
            weights = model.origin.source, model.origin.similar_items, model.fingerprint()
            self._jobs[model] = _Job(*weights, model.stack, model.dtype, *self._settings, version("interp"))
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
    key = job.fingerprint, job.stack, job.device
    if key not in _Worker.models:
        _Worker.models[key] = _load_same(job).within(job.stack)
    if (job.memory, job.reuse) not in _Worker.executors:
        _Worker.executors = {(job.memory, job.reuse): LocalExecutor(job.memory, job.reuse)}
    return work(_Worker.executors[job.memory, job.reuse].engine(_Worker.models[key]), shard)


def _load_same(job: _Job) -> HookedModel:
    if version("interp") != job.version:
        raise InterpError(
            f"A worker has interp {version('interp')}, and this process {job.version}. Install one version."
        )
    model = load(job.source, device=job.device, dtype=job.dtype)
    model = job.similar_items.applied_to(model) if job.similar_items else model
    if model.fingerprint() != job.fingerprint:
        raise InterpError(
            f"A worker's copy of {job.source} has other weights than the one loaded here. "
            "Give every machine the same files. If you edited the weights in memory, run without a cluster."
        )
    return model


def worker_environments(workers: int, gpus: Sequence[str], cores: int) -> list[dict[str, str]]:
    """For each local worker: its share of the cores and, where there are GPUs, one of them."""
    if gpus and workers > len(gpus):
        raise InterpError(
            f"{workers} workers need {workers} GPUs, and there are {len(gpus)}. Use fewer, or the device cpu."
        )
    threads = str(max(1, cores // workers))
    shared = {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}
    return [shared | ({"CUDA_VISIBLE_DEVICES": gpus[index]} if gpus else {}) for index in range(workers)]


def _local_cluster(workers: int, device: str, security: Any) -> Any:
    import dask
    from distributed import Nanny, SpecCluster

    from interp.engine.private_nodes import PrivateScheduler, PrivateWorker

    count = torch.cuda.device_count() if device in ("auto", "cuda") else 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else [str(index) for index in range(count)]
    environments = worker_environments(workers, gpus[:count], torch.get_num_threads())
    connection = {"host": "127.0.0.1", "protocol": "tls", "security": security}
    options = connection | {"worker_class": PrivateWorker, "nthreads": 1, "memory_limit": 0}
    options["silence_logs"] = logging.ERROR
    # Dask's defaults here would pin one thread, and have malloc return every freed tensor to the system.
    defaults = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "MALLOC_TRIM_THRESHOLD_"))
    with dask.config.set({"distributed.nanny.pre-spawn-environ": defaults}):
        return SpecCluster(
            scheduler={"cls": PrivateScheduler, "options": connection | {"dashboard": False}},
            workers={
                index: {"cls": Nanny, "options": options | {"env": env}} for index, env in enumerate(environments)
            },
            security=security,
            silence_logs=logging.ERROR,
        )
